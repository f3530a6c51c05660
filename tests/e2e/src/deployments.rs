//! The systemd unit and the container image, run with the settings that their files give.

use crate::capture::Capture;
use crate::harness::{Lab, output_of};
use crate::job::users_lab;
use crate::modes::{assert_node_was_recorded, record_node};

const UNIT: &str = include_str!("../../../recorder/deploy/ingero-record.service");
const SYSUSERS: &str = include_str!("../../../recorder/deploy/ingero-record.sysusers");
const MANIFEST: &str = include_str!("../../../recorder/deploy/daemonset.yaml");
const CONTAINERFILE: &str = include_str!("../../../recorder/deploy/Containerfile");

fn after(text: &'static str, start: &str) -> &'static str {
    text.lines().find_map(|line| line.trim().strip_prefix(start)).expect(start)
}

/// As `setpriv` takes them.
fn capabilities() -> String {
    let listed = after(UNIT, "AmbientCapabilities=").replace("CAP_", "");
    assert_eq!(after(MANIFEST, "add: "), format!("[{}]", listed.replace(' ', ", ")));
    format!("-all,+{}", listed.replace(' ', ",+").to_lowercase())
}

fn only_capture(lab: &Lab, folder: &str) -> Capture {
    Capture::read(&lab.path(&output_of(lab.command("find").args([folder, "-type", "f"]))))
}

#[test]
#[ignore = "needs root, Linux 6.10 and PyTorch's wheel"]
fn the_units_privileges_are_enough_and_its_group_can_read_the_captures() {
    // A dynamic user's folder lies where only root may look.
    assert!(
        !UNIT.contains("DynamicUser=") && after(SYSUSERS, "u ").starts_with(after(UNIT, "Group="))
    );
    let (lab, set) = (users_lab(), capabilities());
    output_of(lab.command("chmod").args(["777", "."]));
    let mode = after(UNIT, "StateDirectoryMode=");
    output_of(lab.command("install").args(["-d", "-o4321", "-g4321", "-m", mode, "state"]));
    let command = after(UNIT, "ExecStart=/usr/local/").replace("/var/lib/ingero", "state");
    let service = format!(
        "sh -c 'umask {}; exec setpriv --reuid=4321 --regid=4321 --clear-groups --no-new-privs \
         --inh-caps={set} --ambient-caps={set} --bounding-set={set} {}'",
        after(UNIT, "UMask="),
        command.replace("--quiet", ""),
    );
    record_node(&lab, &service);
    assert_node_was_recorded(&only_capture(&lab, "state"));

    let can_read = |groups| {
        let user = ["--reuid=5555", "--regid=5555", groups, "sh", "-c", "cat state/*.ingcap"];
        lab.command("setpriv").args(user).output().unwrap().status.success()
    };
    assert!(can_read("--groups=4321") && !can_read("--clear-groups"));
}

/// The image's base is stood in for by the libraries that the recorder links to, unless
/// `INGERO_BASE_IMAGE` names a folder with the real one.
#[test]
#[ignore = "needs root, Linux 6.10 and PyTorch's wheel"]
fn the_images_contents_record_a_node_from_a_read_only_root() {
    let lab = users_lab();
    let (program, folder) = after(CONTAINERFILE, "COPY ").split_once(' ').unwrap();
    let build = format!(
        r#"mkdir image captures
           if [ -n "$INGERO_BASE_IMAGE" ]; then cp -a "$INGERO_BASE_IMAGE"/. image
           else cp --parents $(ldd bin/{program} | grep -o '/[^ ]*') image; fi
           mkdir -p image{folder} image/proc image/sys image/captures; cp bin/{program} image{folder}"#
    );
    output_of(lab.command("sh").args(["-ec", &build]));

    let words = |list: &str| list.replace(['[', ']', '"', ','], "").replace("--quiet", "");
    let (entry, arguments) = (after(CONTAINERFILE, "ENTRYPOINT "), after(MANIFEST, "args: "));
    lab.compile("enter.c", "enter", &[]);
    let pod = format!(
        r#"mount --bind -o ro image image; mount --bind captures image/captures
           mount -t proc proc image/proc; mount -t sysfs -o ro sysfs image/sys
           exec setpriv --no-new-privs --bounding-set={},+sys_chroot,+setpcap ./enter image {} {}"#,
        capabilities(),
        words(entry),
        words(arguments),
    );
    std::fs::write(lab.path("pod"), pod).unwrap();
    record_node(&lab, "unshare --mount sh -e pod");
    assert_node_was_recorded(&only_capture(&lab, "captures"));
}
