//! What real nodes differ in: their drivers, cgroups and kernels.

use crate::calls::build_program;
use crate::capture::{Capture, notes};
use crate::harness::{Lab, PYTHON, Running, eventually, output_of, script};
use crate::modes::CONTAINER;
use ingcap::{Missing, Op};

fn lab_with_nvml() -> Lab {
    let lab = Lab::new();
    lab.compile("nvml.c", "nvml.so", &["-shared", "-fPIC"]);
    lab
}

/// The tracepoints that a process has programs attached to.
fn tracepoints(pid: u32) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let texts = entries.filter_map(|entry| std::fs::read_to_string(entry.path()).ok());
    let name =
        |text: String| Some(text.split_once("tp_name:")?.1.split_whitespace().next()?.into());
    texts.filter_map(name).collect()
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn an_idle_node_is_left_alone_and_a_driver_that_comes_late_is_found() {
    let lab = lab_with_nvml();
    std::fs::write(lab.path("no-driver"), "").unwrap();
    let node = format!(
        "$RECORD --nvml ./nvml.so -o run.ingcap & echo $!; read go
         {PYTHON} $JOBS/cases.py on_request; read go || true; kill $!; wait $!"
    );
    let mut node =
        Running::start(lab.command("unshare").args(CONTAINER).args(["sh", "-ec", &node]));
    node.told_pid();
    node.says("whole node");
    let child = |pid| output_of(lab.command("cat").arg(format!("/proc/{pid}/task/{pid}/children")));
    let recorder = child(child(node.child.id().to_string())).parse().unwrap();
    let is_hooked = |name: &str| tracepoints(recorder).contains(&name.into());
    let is_idle = || !is_hooked("sys_exit") && !is_hooked("sched_switch");
    eventually("the hooks came off", is_idle);
    assert!(is_hooked("sched_process_exit"));

    std::fs::remove_file(lab.path("no-driver")).unwrap();
    node.proceed();
    node.told_pid();
    eventually("the hooks were back", || is_hooked("sys_exit") && is_hooked("sched_switch"));
    // The job may have been quicker than its probes.
    eventually("NVML was started", || {
        node.request("1");
        node.told();
        lab.path("open").exists()
    });
    node.request("end");
    eventually("the node was left alone again", || is_idle() && !lab.path("open").exists());
    node.succeeds();
    let capture = lab.capture();
    assert!(capture.gaps(Missing::GpuSamples).contains("did not start"));
    assert!(notes!(capture, Gpu).len() == 3 && !capture.of(Op::Alloc).is_empty());
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn devices_are_the_ones_that_a_job_could_open_and_not_all_that_it_sees() {
    let lab = lab_with_nvml();
    // As under Slurm, the job numbers its two GPUs from 0.
    let inside = format!(
        "mount -t tmpfs none /dev; touch /dev/null /dev/nvidia0 /dev/nvidia1 /dev/nvidia2
         CUDA_VISIBLE_DEVICES=0,1 $RECORD --nvml ./nvml.so -o run.ingcap -- sh -c \
             'exec {PYTHON} $JOBS/cases.py on_request 7</dev/nvidia1 8</dev/nvidia2'"
    );
    let mut job = Running::start(lab.command("unshare").args(["--mount", "sh", "-ec", &inside]));
    let pid = job.told_pid();
    lab.wait_for_allocations(1);
    job.succeeds();
    assert_eq!(lab.capture().process(pid).devices, ["GPU-1", "GPU-2"]);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_gpu_without_memory_of_its_own_keeps_its_name_and_its_users() {
    let lab = lab_with_nvml();
    std::fs::write(lab.path("unified"), "").unwrap();
    std::fs::write(lab.path("users"), "0 77 5000\n").unwrap();
    let (capture, _) = lab.run(&mut lab.recording(&["--nvml", "./nvml.so"], "catch_oom"));
    let host = output_of(lab.command("awk").args(["/MemTotal/ { print $2 }", "/proc/meminfo"]));
    let (gpu, sample) = (notes!(capture, Gpu)[0], notes!(capture, GpuSample)[0]);
    assert_eq!(
        (gpu.name.as_str(), gpu.total_bytes),
        ("Fake GPU", host.parse::<u64>().unwrap() << 10)
    );
    assert_eq!((sample.users[0].pid, sample.users[0].bytes), (77, 5000));
    assert!(capture.gaps(Missing::Other).contains("are the host's"));
}

#[test]
#[ignore = "needs root"]
fn a_neighbour_that_grows_during_a_reading_does_not_tear_it() {
    let lab = lab_with_nvml();
    let mut recorder = Running::start(lab.recorder(&["--nvml", "./nvml.so"]).args(["--", "cat"]));
    let grown_to = |bytes| {
        let samples = Capture::so_far(&lab.path("run.ingcap"));
        notes!(samples, GpuSample).iter().any(|it| it.used_bytes == bytes)
    };
    eventually("the first reading was written", || grown_to(0));
    std::fs::write(lab.path("next"), "0 77 5000\n1 78 5000\n2 79 5000\n").unwrap();
    std::fs::rename(lab.path("next"), lab.path("growing")).unwrap();
    eventually("the growth was written", || grown_to(5000));
    recorder.succeeds();
    for sample in notes!(lab.capture(), GpuSample) {
        assert_eq!(sample.users.iter().map(|user| user.bytes).sum::<u64>(), sample.used_bytes);
    }
}

#[test]
#[ignore = "needs root, and a kernel whose return probes pass seccomp"]
fn a_patched_kernel_with_an_old_number_records_calls_under_seccomp() {
    let lab = Lab::new();
    build_program(&lab);
    lab.compile("uname.c", "uname.so", &["-shared", "-fPIC"]);
    lab.compile("sandbox.c", "sandbox", &[]);
    let mut command = lab.recorder(&[]);
    command.env("LD_PRELOAD", lab.path("uname.so")).args(["--", "./sandbox", "./others", "burst"]);
    let (capture, _) = lab.run(&mut command);
    assert!(notes!(capture, Capture)[0].kernel.starts_with("6.12.0"));
    assert_eq!(capture.of(Op::CuMemAlloc).len(), 2000);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_capture_streams_to_standard_output_unless_that_is_the_jobs() {
    let lab = Lab::new();
    let mut job = Running::start(lab.command(PYTHON).args([&script("cases"), "on_request"]));
    let line = format!("$RECORD -o - --pid {} | cat > piped", job.told_pid());
    let mut recorder = Running::start(lab.command("sh").args(["-c", &line]));
    recorder.says("recording process");
    job.proceed();
    job.told();
    job.succeeds();
    assert!(recorder.succeeds().contains("streamed "));
    let capture = Capture::read(&lab.path("piped"));
    assert!(capture.is_closed && capture.of(Op::Alloc).len() == 100);

    for name in ["-", "/dev/stdout"] {
        let refused = lab.recorder(&["-o", name]).args(["--", "touch", "ran"]).output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains("standard output is the job's"));
        assert!(!refused.status.success() && refused.stdout.is_empty());
    }
    assert!(!lab.path("ran").exists() && !lab.path("-").exists());
}
