//! CUDA calls, GPUs and the host.

use crate::capture::notes;
use crate::harness::{Lab, Running, eventually};
use ingcap::{Event, Flags, Missing, Op};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

pub fn build_program(lab: &Lab) {
    lab.compile("cuda.c", "libcuda.so.1", &["-O2", "-shared", "-fPIC", "-fcf-protection"]);
    for name in ["program", "others"] {
        lab.compile(&format!("{name}.c"), name, &["-L.", "-l:libcuda.so.1", "-Wl,-rpath,$ORIGIN"]);
    }
}

/// The events of one sequence of `others.c`, each of which names that program as its library.
fn other_calls(sequence: &str) -> Vec<Event> {
    let lab = Lab::new();
    build_program(&lab);
    let (capture, _) = lab.run(lab.recorder(&[]).args(["--", "./others", sequence]));
    assert!(capture.events.iter().all(|event| capture.library(event) == "others"));
    capture.events
}

#[test]
#[ignore = "needs root"]
fn each_refusal_is_recorded_once_whichever_call_met_it() {
    let seen = other_calls("refusals").into_iter();
    let seen = seen.map(|it| (it.op, it.is_refusal(), it.flags.has(Flags::NESTED)));
    let expected = [
        (Op::CuMemAlloc, false, false),
        (Op::CudaGetErrorString, true, false),
        (Op::CuStreamCreate, true, true),
        (Op::CudaStreamCreate, true, false),
        (Op::CuModuleLoad, true, false),
        (Op::CuCtxSetLimit, true, false),
        (Op::CudaGraphInstantiate, true, false),
        (Op::CuMemPoolCreate, true, false),
    ];
    assert_eq!(Vec::from_iter(seen), expected);
}

#[test]
#[ignore = "needs root"]
fn host_memory_is_told_from_a_devices() {
    let events = other_calls("host");
    let expected = [
        (Op::CudaHostAlloc, 0x1000, 1, false),
        (Op::CuMemHostRegister, 0x7000, 2, false),
        (Op::CudaFreeHost, 0x1000, 0, false),
        (Op::CuMemHostAlloc, 0, 1 << 41, true),
        (Op::CuMemCreateOnHost, 0, 1 << 41, true),
        (Op::CuMemCreate, 0x3000, 3, false),
    ];
    let seen = events.iter().map(|it| (it.op, it.address, it.size, it.is_host_refusal()));
    assert_eq!(Vec::from_iter(seen), expected);
    assert!(events[5].device == Some(4) && !events.iter().any(Event::is_refusal));
}

#[test]
#[ignore = "needs root"]
fn allocations_and_the_calls_that_end_them_name_their_context() {
    let expected = [
        (Op::CuMemAlloc, 0, 0),
        (Op::CuCtxCreate, 1, 0),
        (Op::CuMemAlloc, 1, 0xd001),
        (Op::CuCtxDestroy, 1, 0xd001),
        (Op::CudaDeviceReset, 0, 0),
        (Op::CuDevicePrimaryCtxReset, 3, 0),
    ];
    let seen = other_calls("contexts").into_iter().map(|it| (it.op, it.device.unwrap(), it.pool));
    assert_eq!(Vec::from_iter(seen), expected);
}

#[test]
#[ignore = "needs root"]
fn records_each_form_of_call_from_a_programs_first_instruction() {
    let lab = Lab::new();
    build_program(&lab);
    let (capture, _) = lab.run(lab.recorder(&[]).args(["--", "./program"]));
    let (none, per_thread) = (Flags::NONE, Flags::PER_THREAD_STREAM);
    // The device, address, size, stream, aux and flags.
    let expected = [
        (Op::CuMemAlloc, 0, 0x1000, 1, 0, 0, Flags::NESTED),
        (Op::CudaMalloc, 0, 0x1000, 1, 0, 0, none),
        (Op::CuMemAlloc, 0, 0, 1 << 41, 0, 0, none),
        (Op::CuMemFree, 0, 0x1000, 0, 0, 0, none),
        (Op::CudaMallocManaged, 2, 0x2000, 2, 0, 0, none),
        (Op::CuMemAllocManaged, 2, 0x3000, 3, 0, 0, none),
        (Op::CudaMallocAsync, 2, 0x4000, 4, 0x10, 0, per_thread),
        (Op::CuMemAllocAsync, 2, 0x5000, 5, 0x20, 0, none),
        (Op::CuMemAllocAsync, 2, 0x6000, 6, 0x30, 0, per_thread),
        (Op::CuMemAllocFromPoolAsync, 2, 0x7000, 7, 0x40, 0, none),
        (Op::CudaFreeAsync, 2, 0x4000, 0, 0x10, 0, per_thread),
        (Op::CuMemFreeAsync, 2, 0x5000, 0, 0x20, 0, none),
        (Op::CuDevicePrimaryCtxRetain, 3, 0xc003, 0, 0, 0, none),
        (Op::CudaMallocPitch, 3, 0x9000, 1024, 0, 512, none),
        (Op::CuMemAllocPitch, 3, 0x9000, 2048, 0, 512, none),
        (Op::CuMemAddressReserve, 3, 0x8000, 8, 0, 0, none),
        (Op::CuMemCreate, 5, 0x9000, 9, 0, 0, none),
        (Op::CuMemMap, 3, 0x8000, 9, 0, 0x9000, none),
        (Op::CuMemUnmap, 3, 0x8000, 9, 0, 0, none),
        (Op::CuMemRelease, 3, 0x9000, 0, 0, 0, none),
        (Op::CuMemGetInfo, 3, 30, 80, 0, 0, none),
        (Op::CudaStreamSynchronize, 3, 0, 0, 0x10, 0, per_thread),
        (Op::CuCtxSynchronize, 3, 0, 0, 0, 0, none),
    ];
    let seen = capture.events.iter();
    let seen = seen
        .map(|it| (it.op, it.device.unwrap(), it.address, it.size, it.stream, it.aux, it.flags));
    assert_eq!(Vec::from_iter(seen), expected);
    assert!(capture.events[2].is_refusal() && capture.events[22].duration_ns >= 20_000_000);
    assert!(capture.events.iter().all(|event| capture.library(event) == "program"));
    assert!(capture.gaps(Missing::Tensors).contains("did not load PyTorch"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn devices_follow_the_variable_that_the_script_set_and_nvml_names_the_users() {
    let lab = Lab::new();
    lab.compile("nvml.c", "nvml.so", &["-shared", "-fPIC"]);
    let mut command = lab.recording(&["--nvml", "./nvml.so"], "second_device");
    let mut recorder = Running::start(command.env("FAKE_CUDA_DEVICES", "2"));
    let (pid, neighbour) = (recorder.told_pid(), std::process::id());
    std::fs::write(lab.path("next"), format!("0 {pid} 3000\n0 {neighbour} 500\n")).unwrap();
    std::fs::rename(lab.path("next"), lab.path("users")).unwrap();
    let has_both = |sample: &&ingcap::GpuSample| sample.used_bytes == 3500;
    eventually("a sample was written", || notes!(lab.capture(), GpuSample).iter().any(has_both));
    recorder.succeeds();

    let capture = lab.capture();
    assert_eq!(capture.process(pid).devices, ["GPU-2", "GPU-0"]);
    assert!(capture.events.iter().all(|event| event.device == Some(1)));
    assert_eq!(
        Vec::from_iter(notes!(capture, Gpu).iter().map(|gpu| gpu.total_bytes)),
        [80 << 30; 3]
    );
    let samples = notes!(capture, GpuSample);
    assert!(samples.len() <= 5, "only changes are written");
    let ours =
        samples.into_iter().find(has_both).unwrap().users.iter().find(|it| it.pid == pid).unwrap();
    assert_eq!((ours.bytes, ours.matched, ours.name.as_str()), (3000, true, "python3"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn names_the_worker_that_took_the_cpu() {
    let lab = Lab::new();
    lab.compile("cuda.c", "libcuda.so.1", &["-shared", "-fPIC"]);
    let (capture, told) = lab.run(&mut lab.recording(&[], "crowded"));
    let [pid, worker] = [0, 1].map(|index| told[0][index].as_u64().unwrap() as u32);
    let waits = notes!(capture, CpuWait);
    let mut rivals = waits.iter().flat_map(|wait| &wait.rivals);
    assert!(
        rivals.any(|it| (it.pid, it.parent, it.name.as_str()) == (worker, pid, "pt_data_worker")),
        "{waits:?}"
    );
    // It shared one CPU with the worker for a second.
    let waited: u64 = waits.iter().map(|wait| wait.in_calls_ns).sum();
    let in_calls: u64 = capture.events.iter().map(|event| event.duration_ns).sum();
    assert!((in_calls / 4..=in_calls).contains(&waited), "{waited} of {in_calls}");
    assert_eq!((capture.process(worker).parent, capture.exit(worker).signal), (pid, Some(9)));
    assert!(!notes!(capture, Pressure).is_empty() || !capture.gaps(Missing::Host).is_empty());
}

/// A new memory cgroup, and the file that sets its limit.
fn memory_cgroup(name: &str) -> (std::path::PathBuf, &'static str) {
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    match own.lines().find_map(|line| line.split_once(":memory:")) {
        Some((_, own)) => {
            (format!("/sys/fs/cgroup/memory{own}/{name}").into(), "memory.limit_in_bytes")
        }
        None => (Path::new("/sys/fs/cgroup").join(name), "memory.max"),
    }
}

#[test]
#[ignore = "needs root, a memory cgroup and PyTorch's wheel"]
fn a_kill_for_lack_of_host_memory_is_told_from_other_kills() {
    let lab = Lab::new();
    let mut recorder = Running::start(&mut lab.recording(&[], "host_memory_hog"));
    let pid = recorder.told_pid();
    let (group, limit) = memory_cgroup(&format!("ingero-test-{pid}"));
    std::fs::create_dir(&group).unwrap();
    std::fs::write(group.join(limit), "64M").unwrap();
    for (no_swap, value) in [("memory.swap.max", "0"), ("memory.swappiness", "0")] {
        let _ = std::fs::write(group.join(no_swap), value);
    }
    std::fs::write(group.join("cgroup.procs"), pid.to_string()).unwrap();
    let (status, _) = recorder.finish();
    std::fs::remove_dir(&group).unwrap();
    let exit = lab.capture().exit(pid);
    assert_eq!((status.signal(), exit.signal, exit.host_oom_kill), (Some(9), Some(9), true));
}
