//! The thread that asks NVML for each GPU's identity and use.

use crate::drain::{Mailbox, Message};
use crate::kernel::monotonic_ns;
use ingcap::{Coverage, Gpu, GpuSample, GpuUser, Missing, Note};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(250);
/// However often allocations fail, NVML gets this long between readings.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// Places of the driver that the loader often does not search. The job's own library path is never
/// used, since the recorder would run that code with its privileges.
const PLACES: [&str; 5] = [
    "libnvidia-ml.so.1",
    "/usr/local/nvidia/lib64/libnvidia-ml.so.1",
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1",
    "/run/opengl-driver/lib/libnvidia-ml.so.1",
    "/usr/lib/wsl/lib/libnvidia-ml.so.1",
];

#[derive(Debug, Clone)]
pub struct Identity {
    pub gpu: Gpu,
    /// The N of /dev/nvidiaN.
    pub minor: Option<u32>,
}

fn open(library: Option<&Path>) -> Result<Nvml, String> {
    let places = library.map_or_else(|| PLACES.map(Path::new).to_vec(), |library| vec![library]);
    for place in places {
        match Nvml::builder().lib_path(place.as_os_str()).init() {
            Err(NvmlError::LibloadingError(_)) => {}
            outcome => return outcome.map_err(|error| format!("NVML did not start: {error}")),
        }
    }
    Err(format!("NVML ({}) could not be loaded", library.unwrap_or(Path::new(PLACES[0])).display()))
}

fn identify(nvml: &Nvml) -> Result<Vec<(Device<'_>, Identity)>, String> {
    let driver = nvml.sys_driver_version().unwrap_or_default();
    let identify = |index| {
        let device = nvml.device_by_index(index)?;
        let memory = device.memory_info()?;
        let gpu = Gpu {
            uuid: device.uuid()?,
            index,
            name: device.name().unwrap_or_default(),
            total_bytes: memory.total.saturating_sub(memory.reserved),
            driver: driver.clone(),
        };
        let minor = device.minor_number().ok();
        Ok::<_, NvmlError>((device, Identity { gpu, minor }))
    };
    // A GPU that cannot be read is left out, as CUDA leaves out one that it cannot open.
    let (found, failed): (Vec<_>, Vec<_>) =
        (0..nvml.device_count().unwrap_or(0)).map(identify).partition(Result::is_ok);
    match failed.into_iter().find_map(Result::err) {
        Some(error) if found.is_empty() => Err(format!("NVML cannot read any GPU: {error}")),
        None if found.is_empty() => Err("NVML lists no GPU".into()),
        _ => Ok(found.into_iter().flatten().collect()),
    }
}

pub fn list(library: Option<&Path>) -> Result<Vec<Gpu>, String> {
    Ok(identify(&open(library)?)?.into_iter().map(|(_, identity)| identity.gpu).collect())
}

fn sample(device: &Device, gpu: &Gpu) -> Result<GpuSample, NvmlError> {
    let began_ns = monotonic_ns();
    let free_bytes = device.memory_info()?.free;
    let compute =
        device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
    let processes = compute.into_iter().chain(device.running_graphics_processes()).flatten();
    // A process that both computes and draws is in both lists, with its whole use in each.
    let by_pid =
        BTreeMap::from_iter(processes.filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
            UsedGpuMemory::Unavailable => None,
        }));
    let users = by_pid
        .into_iter()
        .map(|(pid, bytes)| GpuUser { pid, bytes, ..GpuUser::default() })
        .collect();
    let used_bytes = gpu.total_bytes.saturating_sub(free_bytes);
    Ok(GpuSample { uuid: gpu.uuid.clone(), began_ns, used_bytes, free_bytes, users })
}

/// Dropping it ends the thread, which is never waited for: NVML can hang on a broken GPU.
pub struct Sampler {
    requests: mpsc::SyncSender<()>,
    started: mpsc::Receiver<()>,
}

impl Sampler {
    pub fn start(library: Option<PathBuf>, mailbox: Mailbox) -> Self {
        let (requests, requested) = mpsc::sync_channel(1);
        let (starting, started) = mpsc::channel();
        std::thread::spawn(move || {
            let outcome = open(library.as_deref())
                .and_then(|nvml| run(&nvml, &mailbox, &requested, &starting));
            if let Err(reason) = outcome {
                let detail =
                    format!("{reason}, so the GPU's identity and its other users are unknown.");
                let gap = Coverage { pid: 0, missing: Missing::GpuSamples, detail };
                mailbox.send(Message::Note(Note::Coverage(gap)));
            }
            drop(starting);
        });
        Self { requests, started }
    }

    /// Waits a little for the first reading, so that it shows the GPU before the job.
    pub fn wait_until_started(&self) {
        let _ = self.started.recv_timeout(LONGEST_WAIT);
    }

    pub fn sample_now(&self) {
        let _ = self.requests.try_send(());
    }
}

fn run(
    nvml: &Nvml,
    mailbox: &Mailbox,
    requests: &mpsc::Receiver<()>,
    starting: &mpsc::Sender<()>,
) -> Result<(), String> {
    let devices = identify(nvml)?;
    mailbox.send(Message::Gpus(devices.iter().map(|(_, identity)| identity.clone()).collect()));
    let mut last: Vec<Option<GpuSample>> = vec![None; devices.len()];
    let (mut was_requested, mut starting) = (false, Some(starting));
    loop {
        for ((device, identity), last) in devices.iter().zip(&mut last) {
            let Ok(sample) = sample(device, &identity.gpu) else { continue };
            let is_same =
                |it: &GpuSample| (it.free_bytes, &it.users) == (sample.free_bytes, &sample.users);
            if was_requested || !last.as_ref().is_some_and(is_same) {
                mailbox.send(Message::Sample(last.insert(sample).clone()));
            }
        }
        if let Some(starting) = starting.take() {
            let _ = starting.send(());
        }
        if was_requested {
            std::thread::sleep(LEAST_INTERVAL);
        }
        was_requested = match requests.recv_timeout(INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            outcome => outcome.is_ok(),
        };
    }
}
