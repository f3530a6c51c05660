//! A process is paused while probes are attached. That must lose no event, and never last.

use crate::calls::build_program;
use crate::capture::Capture;
use crate::harness::{Lab, PYTHON, Running, eventually, halt, output_of, signal};
use ingcap::{Missing, Op};

fn has_state(pid: u32, state: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|text| text.contains(state))
}

fn has_ended(pid: u32) -> bool {
    has_state(pid, "Z (zombie)") || !has_state(pid, "State")
}

/// Stops the recorder, and then lets its job, which has told its pid, load a GPU library.
fn stopped_with_job_paused(lab: &Lab, job: &str) -> (Running, u32) {
    build_program(lab);
    let mut recorder = Running::start(lab.recorder(&[]).args(["--", "sh", "-c", job]));
    let pid = recorder.told_pid();
    halt("STOP", recorder.child.id());
    recorder.proceed();
    eventually("the job paused", || has_state(pid, "T (stopped)") || has_ended(pid));
    (recorder, pid)
}

#[test]
#[ignore = "needs root"]
fn a_job_that_is_paused_when_the_recorder_is_killed_resumes() {
    let job = "sh -c 'echo $$; read go; exec ./program'; touch ended";
    // `timeout` makes a process group, and `setsid` a session.
    for launcher in ["", "exec timeout 100", "setsid -w"] {
        let lab = Lab::new();
        std::fs::write(lab.path("job"), job).unwrap();
        let (recorder, _) = stopped_with_job_paused(&lab, &format!("{launcher} sh job"));
        signal("KILL", recorder.child.id());
        eventually("the job ran to its end", || lab.path("ended").exists());
    }
}

#[test]
#[ignore = "needs root"]
fn a_stopped_recorder_does_not_freeze_its_job_and_admits_the_gap() {
    let lab = Lab::new();
    let (mut recorder, pid) = stopped_with_job_paused(&lab, "echo $$; read go; exec ./program");
    eventually("the job ran to its end", || has_ended(pid));
    signal("CONT", recorder.child.id());
    recorder.succeeds();
    assert!(lab.capture().gaps(Missing::Other).contains("ran on without probes"));
}

#[test]
#[ignore = "needs root"]
fn one_recorder_inside_another_loses_nothing() {
    let lab = Lab::new();
    build_program(&lab);
    // The inner recorder is late, so the outer one resumes the job first.
    let job = "read go; echo $$; read go; ./others burst; exec ./others burst";
    let inner = format!("echo $$; exec $RECORD -o inner.ingcap -- sh -c '{job}'");
    let mut outer = Running::start(lab.recorder(&[]).args(["--", "sh", "-c", &inner]));
    let inner = outer.told_pid();
    outer.proceed();
    outer.told_pid();
    signal("STOP", inner);
    outer.proceed();
    std::thread::sleep(std::time::Duration::from_millis(500));
    signal("CONT", inner);
    outer.succeeds();
    for name in ["run.ingcap", "inner.ingcap"] {
        let capture = Capture::read(&lab.path(name));
        let gaps = capture.gaps(Missing::Other);
        assert_eq!(capture.of(Op::CuMemAlloc).len(), 4000, "{name}: {gaps}");
    }
}

#[test]
#[ignore = "needs root"]
fn children_in_a_group_or_session_of_their_own_are_recorded_from_their_first_call() {
    let lab = Lab::new();
    build_program(&lab);
    let job = "import os, subprocess as s; burst = ['./others', 'burst']; \
               s.run(burst, preexec_fn=os.setpgrp); s.run(burst, start_new_session=True); \
               s.run(['timeout', '100', *burst])";
    let (capture, _) = lab.run(lab.recorder(&[]).args(["--", PYTHON, "-c", job]));
    assert_eq!(capture.of(Op::CuMemAlloc).len(), 6000);
}

#[test]
#[ignore = "needs root"]
fn a_paused_child_survives_the_end_of_its_launcher_and_leaves_no_zombie() {
    let lab = Lab::new();
    // The launcher ends once its child, in a group of its own, is stopped or done.
    let launcher = "import os, subprocess\n\
                    pid = subprocess.Popen(['./others', 'burst'], preexec_fn=os.setpgrp).pid\n\
                    print(pid, flush=True); os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)\n\
                    os._exit(0)";
    std::fs::write(lab.path("launcher.py"), launcher).unwrap();
    build_program(&lab);
    let job = format!("{PYTHON} launcher.py; read go; true");
    let mut recorder = Running::start(lab.recorder(&[]).args(["--", "sh", "-c", &job]));
    let child = recorder.told_pid();
    eventually("the child was reaped", || !has_state(child, "State"));
    recorder.succeeds();
    let capture = lab.capture();
    assert_eq!((capture.exit(child).code, capture.of(Op::CuMemAlloc).len()), (Some(0), 2000));
}

#[test]
#[ignore = "needs root"]
fn a_shell_with_job_control_never_sees_its_job_stop() {
    let lab = Lab::new();
    build_program(&lab);
    let script = "#!/bin/bash\nset -m; (sleep 0.2; exec ./program) & wait $!; echo $?";
    std::fs::write(lab.path("launch"), script).unwrap();
    output_of(lab.command("chmod").args(["+x", "launch"]));
    assert_eq!(output_of(lab.recorder(&[]).args(["--", "./launch"])), "0");
}
