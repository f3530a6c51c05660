//! What is asked of NVML.

use crate::kernel::monotonic_ns;
use ingcap::{Gpu, GpuSample, GpuUser};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use std::collections::BTreeMap;
use std::path::Path;

/// Places of the driver that the loader often does not search. The job's own library path is never
/// used, since the recorder would run that code with its privileges.
const PLACES: [&str; 5] = [
    "libnvidia-ml.so.1",
    "/usr/local/nvidia/lib64/libnvidia-ml.so.1",
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1",
    "/run/opengl-driver/lib/libnvidia-ml.so.1",
    "/usr/lib/wsl/lib/libnvidia-ml.so.1",
];
/// The host's available memory never stands still. Rounded to this, an idle machine writes no samples.
const HOST_STEP_BYTES: u64 = 32 << 20;
/// Free bytes and users are two queries. If memory moves between them, they disagree by that much,
/// and the difference lands on the wrong process. So they are read until the free bytes stand still,
/// but only a few times, since each reading delays the CUDA calls that keep it from settling.
const MOST_READINGS: u32 = 3;

#[derive(Debug, Clone)]
pub struct Identity {
    pub gpu: Gpu,
    /// The N of /dev/nvidiaN.
    pub minor: Option<u32>,
}

/// A GPU that can be read.
pub struct Readable<'a> {
    device: Device<'a>,
    pub identity: Identity,
    /// NVML has no figures for a GPU without memory of its own, such as DGX Spark's.
    pub shares_host_memory: bool,
}

pub fn open(library: Option<&Path>) -> Result<Nvml, String> {
    let places = library.map_or_else(|| PLACES.map(Path::new).to_vec(), |library| vec![library]);
    for place in places {
        match Nvml::builder().lib_path(place.as_os_str()).init() {
            Err(NvmlError::LibloadingError(_)) => {}
            outcome => return outcome.map_err(|error| format!("NVML did not start: {error}")),
        }
    }
    Err(format!("NVML ({}) could not be loaded", library.unwrap_or(Path::new(PLACES[0])).display()))
}

/// A line of /proc/meminfo, in bytes.
fn host_memory(field: &str) -> Result<u64, NvmlError> {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    let kib = value.and_then(|it| it.trim_matches([':', ' ']).parse::<u64>().ok());
    kib.map(|kib| kib << 10).ok_or(NvmlError::NotSupported)
}

pub fn identify(nvml: &Nvml) -> Result<Vec<Readable<'_>>, String> {
    let driver = nvml.sys_driver_version().unwrap_or_default();
    let identify = |index| {
        let device = nvml.device_by_index(index)?;
        let (total_bytes, shares_host_memory) = match device.memory_info() {
            Err(NvmlError::NotSupported) => (host_memory("MemTotal")?, true),
            memory => (memory.map(|it| it.total.saturating_sub(it.reserved))?, false),
        };
        let (uuid, name) = (device.uuid()?, device.name().unwrap_or_default());
        let gpu = Gpu { uuid, index, name, total_bytes, driver: driver.clone() };
        let identity = Identity { gpu, minor: device.minor_number().ok() };
        Ok::<_, NvmlError>(Readable { device, identity, shares_host_memory })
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

impl Readable<'_> {
    fn free_bytes(&self) -> Result<u64, NvmlError> {
        match self.shares_host_memory {
            true => Ok(host_memory("MemAvailable")? / HOST_STEP_BYTES * HOST_STEP_BYTES),
            false => Ok(self.device.memory_info()?.free),
        }
    }

    fn users(&self) -> Vec<GpuUser> {
        let device = &self.device;
        let compute =
            device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
        let processes = compute.into_iter().chain(device.running_graphics_processes()).flatten();
        // A process that both computes and draws is in both lists, with its whole use in each.
        let by_pid =
            BTreeMap::from_iter(processes.filter_map(|process| match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
                UsedGpuMemory::Unavailable => None,
            }));
        by_pid
            .into_iter()
            .map(|(pid, bytes)| GpuUser { pid, bytes, ..GpuUser::default() })
            .collect()
    }

    pub fn sample(&self) -> Result<GpuSample, NvmlError> {
        let (gpu, began_ns) = (&self.identity.gpu, monotonic_ns());
        let (mut free_bytes, mut users) = (self.free_bytes()?, Vec::new());
        for _ in 0..MOST_READINGS {
            users = self.users();
            if std::mem::replace(&mut free_bytes, self.free_bytes()?) == free_bytes {
                break;
            }
        }
        let used_bytes = gpu.total_bytes.saturating_sub(free_bytes);
        Ok(GpuSample { uuid: gpu.uuid.clone(), began_ns, used_bytes, free_bytes, users })
    }
}
