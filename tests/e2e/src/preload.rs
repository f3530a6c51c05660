//! The preload engine: that it sees what eBPF sees, and that nothing it meets harms the job.

use crate::capture::{Capture, notes};
use crate::harness::{Lab, MIB, PYTHON, Running, eventually, halt, output_of, script, signal};
use crate::job::{AS_NOBODY, users_lab};
use ingcap::{Event, Flags, Missing, Op};
use serde_json::{Value, json};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

fn hazard(lab: &Lab, options: &[&str], case: &str) -> Command {
    let mut command = lab.recorder(&[&["--engine", "preload", "--force"], options].concat());
    command.args(["--", PYTHON, &script("hazards"), case]);
    command
}

fn with_autograd(lab: Lab) -> Lab {
    lab.compile("engine.c", "libengine.so", &["-shared", "-fPIC", "-pthread"]);
    lab
}

/// All of an event that two runs of a job have in common.
fn comparable(capture: &Capture, event: &Event) -> Value {
    let has_handle = matches!(event.op, Op::CuMemCreate | Op::CuMemRelease | Op::CuMemMap);
    let place = (!has_handle).then_some([event.address, event.aux]);
    let kind = format!("{:?} {:?} {:?} {}", event.op, event.flags, event.device, event.result);
    let source = json!([capture.library(event), capture.frames(event)]);
    json!([kind, place, event.size, event.stream, event.pool, source])
}

#[test]
#[ignore = "needs root and PyTorch's wheels"]
fn both_engines_give_equal_events_and_stacks_on_the_oldest_and_newest_pytorch() {
    for version in ["2.4.1", "2.16.0"] {
        let lab = with_autograd(Lab::with_torch(version));
        for settings in ["", "expandable_segments:True"] {
            let [ebpf, preload] = ["ebpf", "preload"].map(|engine| {
                let mut command = lab.recorder(&["--engine", engine, "--force"]);
                command.args(["--", PYTHON, &script("hazards"), "busy_day"]);
                let (capture, told) = lab.run(command.env("PYTORCH_CUDA_ALLOC_CONF", settings));
                let borrowed = capture.of(Op::Alloc).into_iter().filter(|event| {
                    event.flags.has(Flags::BORROWED_STACK) && capture.frames(event).len() == 3
                });
                assert_eq!((capture.of(Op::Alloc).len(), borrowed.count()), (1530, 30));
                assert!(capture.of(Op::FreeRequested).len() > 100);
                let events = capture.events.iter().map(|event| comparable(&capture, event));
                Vec::from_iter(events.chain(told))
            });
            for (index, (ebpf, preload)) in ebpf.iter().zip(&preload).enumerate() {
                assert_eq!(ebpf, preload, "event {index} of {version} with {settings:?}");
            }
            assert_eq!(ebpf.len(), preload.len());
        }
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_user_without_privilege_gets_the_verdict_that_ebpf_gives() {
    let lab = users_lab();
    let verdicts = [("", "root.ingcap"), (AS_NOBODY, "user.ingcap")].map(|(launcher, name)| {
        let line =
            format!("{launcher} bin/ingero-record -o {name} -- {PYTHON} cases.py idle_then_oom");
        let (status, said) = Running::start(lab.command("sh").args(["-c", &line])).finish();
        assert_eq!(status.code(), Some(1));
        assert_eq!(said.contains("through a preloaded library"), !launcher.is_empty(), "{said}");
        let report = lab.explain(name);
        let first = &report["findings"][0];
        json!([first["kind"], first["bytes"], first["fixes"], report["verdict"]["status"]])
    });
    assert_eq!((&verdicts[0], &verdicts[0][0]), (&verdicts[1], &json!("fragmentation")));
    assert!(Capture::read(&lab.path("user.ingcap")).gaps(Missing::Host).contains("preload"));
}

#[test]
#[ignore = "needs root"]
fn attaching_needs_ebpf_and_the_refusal_names_the_way_out() {
    let lab = users_lab();
    for (launcher, options) in
        [(AS_NOBODY, "--pid $$"), (AS_NOBODY, ""), ("", "--engine preload --pid $$")]
    {
        let line = format!("{launcher} bin/ingero-record {options} 2>&1; echo $?");
        let said = output_of(lab.command("sh").args(["-c", &line]));
        assert!(said.contains("ingero-record -- COMMAND") && said.ends_with("\n1"), "{said}");
    }
    let check = format!("{AS_NOBODY} bin/ingero-record check");
    assert!(output_of(lab.command("sh").args(["-c", &check])).contains("can record a command"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_library_and_the_ring_are_the_jobs_users_alone() {
    let lab = users_lab();
    let job = format!(
        r#"stat -c '"%a %u"' "$LD_PRELOAD" "$(dirname "$LD_PRELOAD")"
           awk -v id="${{INGERO_RECORD_RING%:*}}" '$2 == id {{ print "\"" $3 " " $8 "\"" }}' /proc/sysvipc/shm
           {PYTHON} cases.py catch_oom >/dev/null"#
    );
    let mut command = lab.recorder(&["--engine", "preload", "--user", "65534"]);
    let (capture, told) = lab.run(command.args(["--", "sh", "-ec", &job]));
    // The ring's leading 1 means that it goes with its last user.
    assert_eq!(told, ["500 65534", "700 65534", "1600 65534"]);
    assert_eq!(capture.of(Op::Oom).len(), 3);
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn the_job_finds_its_surroundings_and_its_allocator_unchanged() {
    let lab = Lab::new();
    let plain = output_of(lab.command(PYTHON).args([&script("hazards"), "surroundings"]));
    let (capture, told) = lab.run(&mut hazard(&lab, &[], "surroundings"));
    assert_eq!(told, [serde_json::from_str::<Value>(&plain).unwrap()]);
    assert_eq!((&told[0]["exception"], capture.sizes(Op::Alloc)), (&json!(1), vec![MIB]));
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn closed_descriptors_and_a_held_gil_stop_nothing() {
    let lab = with_autograd(Lab::new());
    let (capture, _) = lab.run(&mut hazard(&lab, &[], "closes_everything"));
    assert_eq!(capture.sizes(Op::Alloc), [1001, 1002, 1003]);
    let (capture, _) = lab.run(&mut hazard(&lab, &[], "holds_the_gil"));
    assert_eq!(capture.sizes(Op::Alloc), [777]);
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn a_job_killed_before_any_of_it_was_read_loses_nothing() {
    let lab = Lab::new();
    let mut recorder = Running::start(&mut hazard(&lab, &[], "killed"));
    let pid = recorder.told_pid();
    halt("STOP", recorder.child.id());
    recorder.proceed();
    let status = format!("/proc/{pid}/status");
    eventually("the job died", || std::fs::read_to_string(&status).unwrap().contains("zombie"));
    signal("CONT", recorder.child.id());
    assert_eq!(recorder.finish().0.signal(), Some(9));

    let capture = lab.capture();
    assert_eq!(capture.sizes(Op::Alloc), Vec::from_iter(1..=2000));
    assert_eq!(capture.frames(capture.of(Op::Alloc)[1999])[1][2], "killed");
    assert_eq!(capture.library(capture.of(Op::CudaMalloc)[0]), "libc10_cuda.so");
    let process = capture.process(pid);
    assert!(process.torch.starts_with("2.11.0") && process.command.last().unwrap() == "killed");
    assert!(process.environment.contains(&("CUDA_VISIBLE_DEVICES".into(), "0".into())));
    assert_eq!(capture.exit(pid).signal, Some(9));
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn a_stopped_or_killed_recorder_holds_up_nothing() {
    for how in ["STOP", "KILL"] {
        let lab = Lab::new();
        let mut recorder = Running::start(&mut hazard(&lab, &["--buffer", "256KiB"], "unread"));
        recorder.told_pid();
        halt(how, recorder.child.id());
        recorder.proceed();
        assert_eq!(recorder.told(), "", "a later child starts without complaint");
        if how == "STOP" {
            signal("CONT", recorder.child.id());
            recorder.succeeds();
            let capture = lab.capture();
            let kept = (capture.of(Op::Alloc).len() + capture.of(Op::FreeCompleted).len()) as u64;
            let lost = capture.lost();
            assert!(kept < 4000 && kept + lost >= 40_000, "{kept} kept and {lost} lost");
            assert_eq!(capture.frames(capture.of(Op::Oom)[0])[1][2], "unread");
        }
    }
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn forks_and_an_exit_amid_allocating_threads_go_as_usual() {
    let lab = Lab::new();
    let (capture, told) = lab.run(&mut hazard(&lab, &[], "workers"));
    let parent = capture.of(Op::Alloc)[0].pid;
    assert_eq!((told.len(), capture.exit(parent).code), (8, Some(0)));
    for (number, worker) in told.iter().enumerate() {
        let pid = worker[0].as_u64().unwrap() as u32;
        assert_eq!((capture.process(pid).parent, &worker[1]), (parent, &json!(number)));
        assert_eq!(capture.exit(pid).code, None, "only its parent learns of an _exit");
    }
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn ranks_share_the_ring_and_keep_their_own_events() {
    let lab = Lab::new();
    let (capture, told) = lab.run(&mut hazard(&lab, &[], "ranks"));
    for rank in 0..2 {
        let pid = told[0][rank as usize][0].as_u64().unwrap() as u32;
        let own = capture.of(Op::Alloc).into_iter().filter(|event| event.pid == pid);
        assert_eq!(Vec::from_iter(own.map(|it| it.size)), [1000 + u64::from(rank); 5000]);
        assert_eq!(capture.process(pid).rank(), Some(rank));
        assert_eq!(capture.exit(pid).code, Some(3 * rank as i32));
    }
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn another_preloaded_library_and_the_profiler_get_every_call() {
    let lab = Lab::new();
    lab.compile("guest.c", "guest.so", &["-shared", "-fPIC", "-Wl,-z,now", "-ldl"]);
    let mut command = lab.recording(&["--engine", "preload"], "catch_oom");
    let (capture, told) = lab.run(command.env("LD_PRELOAD", lab.path("guest.so")));
    let outermost =
        capture.of(Op::CudaMalloc).into_iter().filter(|it| !it.flags.has(Flags::NESTED));
    // Each of three refusals is tried twice, and then one tensor is made.
    assert_eq!((told.last().unwrap(), outermost.count()), (&json!([7, 1, 1]), 7));
    assert_eq!(capture.sizes(Op::Alloc), [1 << 30]);
}

#[test]
#[ignore = "needs PyTorch's wheel and GCC's AddressSanitizer"]
fn a_program_built_with_a_sanitizer_still_starts() {
    let lab = Lab::new();
    lab.compile("cuda.c", "libcuda.so.1", &["-shared", "-fPIC"]);
    let flags = ["-fsanitize=address", "-L.", "-l:libcuda.so.1", "-Wl,-rpath,$ORIGIN"];
    lab.compile("program.c", "program", &flags);
    let (capture, _) = lab.run(lab.recorder(&["--engine", "preload"]).args(["--", "./program"]));
    assert_eq!(capture.sizes(Op::CuMemAllocAsync), [5, 6]);
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn calls_that_were_looked_up_in_the_driver_are_seen() {
    let lab = Lab::new();
    let (capture, told) = lab.run(&mut hazard(&lab, &[], "looks_up_the_driver"));
    let calls = capture.of(Op::CuMemAlloc);
    assert_eq!(
        (&told[0], capture.sizes(Op::CuMemAlloc)),
        (&json!([0, 2]), vec![1 << 30, 100 << 30])
    );
    assert!(calls[1].is_refusal() && capture.library(calls[1]).starts_with("libffi"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_noexec_folder_is_passed_over() {
    let lab = Lab::new();
    let inside = format!(
        "mkdir closed; mount -t tmpfs -o noexec,mode=700 none closed
         export HOME=$PWD/closed TMPDIR=$PWD/closed; unset XDG_CACHE_HOME
         $RECORD --engine preload -qo run.ingcap -- {PYTHON} $JOBS/cases.py catch_oom"
    );
    let mut command = lab.command("unshare");
    let said = Running::start(command.args(["--mount", "sh", "-ec", &inside])).succeeds();
    assert_eq!((said.as_str(), lab.capture().of(Op::Oom).len()), ("", 3));
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn an_allocator_that_is_not_known_is_seen_only_through_the_profilers_hooks() {
    let mut lab = Lab::new();
    lab.copy_torch();
    let rename = "name=$(nm $0 | grep -o '_ZN.*12record_traceE[^.]*$'); \
                  objcopy --redefine-sym $name=$(echo $name | sed s/ActionEmm/ActionEimm/) $0";
    output_of(lab.command("sh").args(["-ec", rename, "torch/lib/libc10_cuda.so"]));
    let (capture, _) = lab.run(&mut lab.recording(&["--engine", "preload"], "catch_oom"));
    assert!(capture.gaps(Missing::Pools).contains("not known"));
    assert_eq!((capture.sizes(Op::Alloc), capture.of(Op::Oom).len()), (vec![1 << 30], 3));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn what_the_library_cannot_reach_is_said() {
    let lab = Lab::new();
    let contained =
        ["unshare", "--pid", "--fork", "--mount-proc", PYTHON, &script("cases"), "catch_oom"];
    let (capture, told) = lab.run(lab.recorder(&["--engine", "preload"]).arg("--").args(contained));
    assert!(told.len() == 4 && capture.events.is_empty());
    assert!(capture.gaps(Missing::Calls).contains("PID namespace"));

    let mut command = lab.recorder(&["--engine", "preload", "--force"]);
    output_of(command.args(["--", "/sbin/ldconfig", "--version"]));
    assert!(lab.capture().gaps(Missing::Calls).contains("static"));
}

#[test]
#[ignore = "needs PyTorch's wheel"]
fn the_status_line_has_live_and_reserved_bytes() {
    let lab = Lab::new();
    let mut command = lab.recording(&["--engine", "preload", "--status"], "idle_then_oom");
    // The job leaves 16 segments of 4 GiB, each with 1 GiB in use.
    Running::start(&mut command).says("16.0 GiB live, 64.0 GiB reserved");
}

#[test]
#[ignore = "needs conda-forge's glibc 2.17"]
fn conda_glibc_2_17_loads_the_library() {
    let lab = Lab::new();
    let root = std::env::var("INGERO_OLD_GLIBC").expect("the sysroot that the CI step fetched");
    let old =
        [format!("-B{root}/usr/lib64"), format!("--sysroot={root}"), format!("-L{root}/lib64")];
    let old = old.each_ref().map(String::as_str);
    lab.compile("cuda.c", "libcuda.so.1", &[&old[..], &["-shared", "-fPIC"]].concat());
    lab.compile("program.c", "program", &[&old[..], &["-L.", "-l:libcuda.so.1"]].concat());
    let loader =
        [&format!("{root}/lib64/ld-2.17.so"), "--library-path", &format!("{root}/lib64:.")];
    let mut command = lab.recorder(&["--engine", "preload"]);
    let (capture, _) = lab.run(command.arg("--").args(loader).arg("./program"));
    assert_eq!(capture.sizes(Op::CuMemAllocAsync), [5, 6]);
    assert_eq!(notes!(capture, Exit)[0].code, Some(0));
}
