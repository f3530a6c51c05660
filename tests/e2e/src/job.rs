//! The job must run as it would without the recorder.

use crate::capture::notes;
use crate::harness::{HERE, Lab, PYTHON, Running, eventually, output_of, program, script, signal};
use ingcap::Op;
use serde_json::json;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;

const NOBODY: u32 = 65534;
pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --init-groups";

/// A folder that belongs to an ordinary user, with the recorder, the libraries and the jobs in it.
pub fn users_lab() -> Lab {
    let mut lab = Lab::new();
    lab.copy_torch();
    let copy = "mkdir bin; cp $RECORD bin; cp $JOBS/*.py .; chown -R 65534:65534 .";
    output_of(lab.command("sh").args(["-ec", copy]));
    lab
}

#[test]
#[ignore = "needs root, sudo and PyTorch's wheel"]
fn the_readmes_command_keeps_the_users_identity_and_environment() {
    let readme = r#"sudo "$(which ingero-record)" -o capture.ingcap -- python train.py"#;
    assert!(
        output_of(std::process::Command::new(program("ingero-record")).arg("--help"))
            .contains(readme)
    );
    let lab = users_lab();
    std::fs::copy(format!("{HERE}/jobs/whoami.py"), lab.path("train.py")).unwrap();
    let session = format!(
        "export HOME=$PWD PATH=$PWD/bin:/usr/bin:/bin; python3 -m venv --without-pip venv; . venv/bin/activate
         export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True LD_LIBRARY_PATH=/opt/mine PYTHONPATH=/mine
         python train.py; {readme}"
    );
    // The rule for sudo exists only in this mount namespace.
    let outer = format!(
        "mount -t tmpfs -o mode=750 none /etc/sudoers.d
         echo 'nobody ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/test; chmod 440 /etc/sudoers.d/test
         exec {AS_NOBODY} bash -ec \"$0\""
    );
    let told = output_of(lab.command("unshare").args(["--mount", "sh", "-ec", &outer, &session]));
    let [plain, recorded] = Vec::from_iter(told.lines())[..] else { panic!("{told}") };
    assert_eq!(plain, recorded);
    assert!(
        plain.contains("/venv")
            && plain.contains("expandable_segments")
            && plain.contains("/opt/mine")
    );

    assert_eq!(lab.path("capture.ingcap").metadata().unwrap().uid(), NOBODY);
    let capture = crate::capture::Capture::read(&lab.path("capture.ingcap"));
    assert_eq!((capture.sizes(Op::Alloc), capture.of(Op::SegmentMap).len()), (vec![4242], 1));
}

#[test]
#[ignore = "needs root"]
fn without_permission_it_says_what_is_missing_and_runs_nothing() {
    let lab = users_lab();
    for command in ["--engine ebpf -o run.ingcap -- touch ran", "check --engine ebpf"] {
        let line = format!("{AS_NOBODY} bin/ingero-record {command} 2>&1; echo $?");
        let said = output_of(lab.command("sh").args(["-c", &line]));
        assert!(
            said.contains("lacks CAP_BPF and CAP_PERFMON") && said.contains("sudo /"),
            "{said}"
        );
        assert!(said.ends_with("\n1"));
    }
    assert!(!lab.path("ran").exists() && !lab.path("run.ingcap").exists());
    assert!(
        output_of(lab.command(program("ingero-record")).arg("check"))
            .ends_with("This node can record.")
    );
}

#[test]
#[ignore = "needs root"]
fn input_output_and_exit_status_pass_through() {
    let lab = Lab::new();
    let job = "read line; echo 42; echo trouble >&2; exit 7";
    let mut recorder = Running::start(lab.recorder(&["--quiet"]).args(["--", "sh", "-c", job]));
    recorder.proceed();
    assert_eq!(recorder.told(), 42);
    let (status, said) = recorder.finish();
    assert_eq!((status.code(), said.as_str()), (Some(7), "trouble\n"));

    let missing =
        lab.recorder(&["-o", "other.ingcap"]).args(["--", "no-such-job"]).output().unwrap();
    assert_eq!((missing.status.code(), lab.path("other.ingcap").exists()), (Some(127), false));
}

#[test]
#[ignore = "needs root"]
fn signals_reach_the_job_and_its_death_is_the_recorders() {
    let lab = Lab::new();
    let job = "import signal; signal.signal(signal.SIGUSR1, lambda *_: print(2, flush=True)); \
               print(1, flush=True); input()";
    let mut recorder = Running::start(lab.recorder(&[]).args(["--", PYTHON, "-c", job]));
    assert_eq!(recorder.told(), 1);
    signal("USR1", recorder.child.id());
    assert_eq!(recorder.told(), 2);
    signal("TERM", recorder.child.id());
    recorder.says("next: ingero-analyze explain run.ingcap");
    assert_eq!(recorder.finish().0.signal(), Some(15));
    let capture = lab.capture();
    assert_eq!((capture.is_closed, notes!(capture, Exit)[0].signal), (true, Some(15)));
}

#[test]
#[ignore = "needs root"]
fn ctrl_c_at_a_terminal_reaches_the_job_once() {
    let lab = Lab::new();
    let said = output_of(lab.command(PYTHON).args([&script("terminal"), "interrupt"]));
    assert_eq!(said, "interrupted 1 times and gave 7");
}

#[test]
#[ignore = "needs root and sudo"]
fn under_sudo_at_a_terminal_the_job_outlives_the_recorder() {
    for how in ["interrupt", "kill"] {
        let inside = format!(
            "mount -t tmpfs -o mode=750 none /etc/sudoers.d
             echo 'Defaults use_pty' > /etc/sudoers.d/test; chmod 440 /etc/sudoers.d/test
             {PYTHON} $JOBS/terminal.py {how} sudo"
        );
        let said = output_of(Lab::new().command("unshare").args(["--mount", "sh", "-ec", &inside]));
        assert_eq!(said, "interrupted 1 times and gave 7", "{how}");
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn children_are_recorded_from_their_first_event_however_they_start() {
    let lab = Lab::new();
    let (capture, told) = lab.run(lab.recorder(&[]).args(["--", PYTHON, &script("children")]));
    let allocations = capture.of(Op::Alloc);
    assert_eq!(
        Vec::from_iter(allocations.iter().map(|event| json!([event.pid, event.size]))),
        told
    );
    assert!(
        told.len() == 6 && allocations.iter().all(|event| capture.frames(event)[1][2] == "work")
    );
}

#[test]
#[ignore = "needs root"]
fn the_signals_of_schedulers_and_real_time_ones_reach_the_job_too() {
    let lab = Lab::new();
    // SIGABRT, SIGXCPU, SIGWINCH, SIGPWR and two real-time signals.
    let numbers = [6, 24, 28, 30, 34, 64];
    let job = format!(
        "import signal; signal.alarm(60)\n\
         signal.pthread_sigmask(signal.SIG_BLOCK, {numbers:?}); print(0, flush=True)\n\
         while True: print(int(signal.sigwait({numbers:?})), flush=True)"
    );
    let mut recorder = Running::start(lab.recorder(&[]).args(["--", PYTHON, "-c", &job]));
    recorder.told();
    for number in numbers {
        signal(&number.to_string(), recorder.child.id());
        eventually("the recorder had taken the signal", || {
            let status = format!("/proc/{}/status", recorder.child.id());
            std::fs::read_to_string(status).unwrap().contains("ShdPnd:\t0000000000000000")
        });
        assert_eq!(recorder.child.try_wait().unwrap(), None, "it died of signal {number}");
        assert_eq!(recorder.told(), number);
    }
    signal("40", recorder.child.id());
    assert_eq!(recorder.finish().0.signal(), Some(40));
    assert!(lab.capture().is_closed);
}

#[test]
#[ignore = "needs root"]
fn the_job_ignores_sigpipe_only_if_the_recorders_caller_did() {
    let lab = Lab::new();
    // `yes` dies of signal 13, or else fails to write.
    let job = "$RECORD -fo run.ingcap -- bash -c 'yes | true; echo ${PIPESTATUS[0]}'";
    for (before, status) in [("", "141"), ("trap '' PIPE;", "1")] {
        assert_eq!(output_of(lab.command("sh").args(["-c", &format!("{before} {job}")])), status);
    }
}
