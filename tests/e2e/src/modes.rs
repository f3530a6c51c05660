//! The ways to run, other than plainly around a command.

use crate::capture::{Capture, notes};
use crate::harness::{Lab, PYTHON, Running, output_of, script};
use crate::job::{AS_NOBODY, users_lab};
use ingcap::{Missing, Op};

/// A PID namespace of its own keeps a whole-node recorder away from the rest of the machine.
pub const CONTAINER: [&str; 4] = ["--pid", "--fork", "--mount-proc", "--kill-child"];

pub fn attach_to(lab: &Lab, job: &mut Running, options: &[&str]) -> Running {
    let pid = job.told_pid().to_string();
    let mut recorder = Running::start(&mut lab.recorder(&[options, &["--pid", &pid]].concat()));
    recorder.says("recording process");
    recorder
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn attaching_late_gives_the_right_totals_and_ends_with_the_job() {
    let lab = Lab::new();
    let mut job = Running::start(lab.command(PYTHON).args([&script("cases"), "on_request"]));
    let mut recorder = attach_to(&lab, &mut job, &[]);
    job.proceed();
    let own = job.told();
    job.succeeds();
    recorder.succeeds();

    let capture = lab.capture();
    assert_eq!(capture.of(Op::Alloc).len(), 100);
    assert_eq!(capture.frames(capture.of(Op::Alloc)[0])[2][2], "on_request");
    assert!(capture.gaps(Missing::Start).contains("older blocks"));
    let focus = &lab.explain("run.ingcap")["allocators"][0]["focus"];
    assert_eq!(
        (&focus["allocated_bytes"], &focus["reserved_bytes"]),
        (&own["allocated"], &own["reserved"])
    );
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_duration_ends_the_recording_and_not_the_job() {
    let lab = Lab::new();
    let mut recorder =
        Running::start(&mut lab.recording(&["--duration", "1500ms", "--status"], "on_request"));
    recorder.says("0:00:01");
    recorder.says("next: ingero-analyze");
    let capture = lab.capture();
    assert!(capture.is_closed && notes!(capture, Exit).is_empty());
    recorder.told_pid();
    recorder.proceed();
    assert!(recorder.told()["allocated"].is_u64());
    recorder.succeeds();
}

/// Records a node that has one job from before, and one that starts later in a container, from a
/// folder that only the container has. `recorder` is its command line.
pub fn record_node(lab: &Lab, recorder: &str) {
    let node = format!(
        r#"mkfifo old new said
           RANK=3 {AS_NOBODY} {PYTHON} cases.py on_request <old >old.out & exec 3>old
           until [ -s old.out ]; do sleep 0.02; done
           {recorder} 2>said 3>&- & recorder=$!
           exec 5<said; read -r line <&5; echo "$line" | grep -q 'whole node'
           mkdir inside
           RANK=4 FAKE_TORCH=$PWD/inside/torch/lib unshare --pid --fork --mount-proc sh -ec '
               mount -t tmpfs none inside; cp -r torch inside; exec {PYTHON} cases.py on_request
           ' <new >new.out 3>&- & exec 4>new
           until [ -s new.out ]; do sleep 0.02; done; sleep 1.5
           echo >&3; echo >&4; exec 3>&- 4>&-
           until [ "$(cat old.out new.out | wc -l)" = 4 ]; do sleep 0.02; done
           kill -TERM $recorder; wait $recorder"#
    );
    output_of(lab.command("unshare").args(CONTAINER).args(["sh", "-ec", &node]));
}

pub fn assert_node_was_recorded(capture: &Capture) {
    let process =
        |rank| notes!(capture, Process).into_iter().rfind(|it| it.rank() == Some(rank)).unwrap();
    let (old, new) = (process(3), process(4));
    assert!(old.container.is_empty() && new.container.starts_with("pid:[") && new.pid != 1);
    assert!(new.torch.starts_with("2.11.0"));
    for pid in [old.pid, new.pid] {
        let own =
            Vec::from_iter(capture.of(Op::Alloc).into_iter().filter(|event| event.pid == pid));
        assert!(own.len() >= 100 && capture.frames(own[own.len() - 1])[2][2] == "on_request");
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_whole_node_includes_old_jobs_and_new_containers() {
    let lab = users_lab();
    record_node(&lab, "bin/ingero-record -o run.ingcap");
    assert_node_was_recorded(&lab.capture());
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_command_and_a_pid_are_recorded_from_inside_a_container() {
    let lab = Lab::new();
    let inside = format!(
        "$RECORD -o command.ingcap -- {PYTHON} $JOBS/cases.py catch_oom
         mkfifo go said; {PYTHON} $JOBS/cases.py on_request <go >out & exec 3>go
         until [ -s out ]; do sleep 0.02; done
         $RECORD -o run.ingcap --pid $(cat out) 2>said 3>&- & exec 5<said; read -r line <&5
         echo >&3; exec 3>&-; wait"
    );
    output_of(lab.command("unshare").args(CONTAINER).args(["sh", "-ec", &inside]));
    assert_eq!(Capture::read(&lab.path("command.ingcap")).of(Op::Oom).len(), 3);
    let pid =
        std::fs::read_to_string(lab.path("out")).unwrap().lines().next().unwrap().parse::<u32>();
    assert_eq!(
        Vec::from_iter(lab.capture().of(Op::Alloc).iter().map(|it| it.pid)),
        [pid.unwrap(); 100]
    );
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_flight_recorder_keeps_its_size_and_the_oom() {
    let lab = Lab::new();
    output_of(&mut lab.recording(&["-o", "flight/", "--max-size", "400KiB"], "long_run"));
    let entries = std::fs::read_dir(lab.path("flight")).unwrap();
    let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    files.sort();
    assert!(files.iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 400 << 10);

    let captures = Vec::from_iter(files.iter().map(|file| Capture::read(file)));
    let with_oom = captures.iter().position(|capture| !capture.of(Op::Oom).is_empty()).unwrap();
    assert!(files[with_oom].to_str().unwrap().ends_with("-oom.ingcap"));
    let kept: usize = captures.iter().map(|capture| capture.of(Op::Alloc).len()).sum();
    assert!(kept < 60_000, "nothing was deleted");
    // Alone, a late file still knows the job's first block and the line that made it.
    let last = captures.iter().rfind(|capture| !capture.of(Op::Alloc).is_empty()).unwrap();
    let first_block = last.restated.iter().find(|event| event.size == 123_456).unwrap();
    assert_eq!(last.frames(first_block)[1][2], "long_run");
    assert!(lab.explain("flight")["allocators"][0]["allocations"].as_u64().unwrap() > 0);
}
