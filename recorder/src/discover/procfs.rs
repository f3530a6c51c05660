//! What /proc says of a process. It may exit at any moment, so little here is an error.

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};

// A job decides what /proc holds, so each reading has a limit, far above what real jobs need.
const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_MAPPINGS: usize = 8192;
/// Of a folder, and of the environment.
const MAX_ENTRIES: usize = 4096;
const MAX_VARIABLE_BYTES: usize = 1024;
/// As many as the format keeps.
pub const MAX_ARGUMENTS: usize = 256;

/// The only variables that reach a capture, since captures get posted in public.
pub const ALLOWED_VARIABLES: [&str; 21] = [
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "NODE_RANK",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "PMI_RANK",
    "PBS_JOBID",
    "LSB_JOBID",
];

/// A stretch of a file that is mapped as code.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// The device and the inode.
    pub file: (String, u64),
    pub path: String,
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.next()?.split_once('-')?;
        if !fields.next()?.contains('x') {
            return None;
        }
        let (offset, device, inode) = (fields.next()?, fields.next()?, fields.next()?);
        let path = fields.next()?.trim_start();
        path.starts_with('/').then_some(Self {
            start: hex(start)?,
            end: hex(end)?,
            offset: hex(offset)?,
            file: (device.into(), inode.parse().ok()?),
            path: path.trim_end_matches(" (deleted)").into(),
        })
    }

    pub fn name(&self) -> &str {
        file_name(&self.path)
    }

    /// The first way finds even a deleted file, but needs more privilege than the second.
    pub fn open(&self, pid: u32) -> io::Result<File> {
        locate(&format!("/proc/{pid}/map_files/{:x}-{:x}", self.start, self.end))
            .and_then(open_plain)
            .or_else(|_| {
                let file = open_inside(pid, &self.path)?;
                if file.metadata()?.ino() != self.file.1 {
                    return Err(io::Error::other(
                        "the file was replaced after the process loaded it",
                    ));
                }
                Ok(file)
            })
    }
}

/// Finds a file without opening it.
fn locate(path: &str) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)
}

/// Opens a regular file only: a job's paths could lead to a pipe or a device.
fn open_plain(handle: File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

/// Opens a path as the process sees it, through its mount namespace. Its links cannot lead out.
pub fn open_inside(pid: u32, path: &str) -> io::Result<File> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    let root = locate(&format!("/proc/{pid}/root"))?;
    open_plain(match openat2(&root, path, how.resolve(ResolveFlag::RESOLVE_IN_ROOT)) {
        // Seccomp filters refuse this call, among them the one for systemd's DynamicUser.
        Err(Errno::ENOSYS | Errno::EPERM) => locate_without_links(root, path)?,
        found => found?.into(),
    })
}

/// The paths of mapped files hold no links, so refusing all of them loses no library.
fn locate_without_links(root: File, path: &str) -> io::Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW;
    path.split('/').filter(|name| !name.is_empty()).try_fold(root, |folder, name| {
        if name == ".." {
            return Err(io::Error::other("its path leads upwards"));
        }
        Ok(openat(folder, name, flags, Mode::empty())?.into())
    })
}

pub fn read_text(file: io::Result<File>, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file?.take(limit).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn text(pid: u32, name: &str) -> String {
    read_text(File::open(format!("/proc/{pid}/{name}")), MAX_TEXT_BYTES).unwrap_or_default()
}

pub fn mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    use std::io::BufRead;
    let lines = io::BufReader::new(File::open(format!("/proc/{pid}/maps"))?).split(b'\n');
    let lines = lines.map_while(Result::ok);
    Ok(lines
        .filter_map(|line| Mapping::parse(&String::from_utf8_lossy(&line)))
        .take(MAX_MAPPINGS)
        .collect())
}

pub fn pids() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = text(pid, "status");
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().into())
}

/// Whether a process or thread is no more. A leader that ends first is a zombie while the rest run.
pub fn has_ended(pid: u32) -> bool {
    let is_alone = || status_field(pid, "Threads").is_none_or(|count| count == "1");
    status_field(pid, "State").is_none_or(|state| state.starts_with(['Z', 'X']) && is_alone())
}

pub fn parent(pid: u32) -> Option<u32> {
    status_field(pid, "PPid")?.parse().ok()
}

pub fn name(pid: u32) -> String {
    text(pid, "comm").trim_end().into()
}

pub fn command(pid: u32) -> Vec<String> {
    let text = text(pid, "cmdline");
    text.trim_end_matches('\0')
        .split_terminator('\0')
        .take(MAX_ARGUMENTS)
        .map(String::from)
        .collect()
}

pub fn in_host_pid_namespace() -> bool {
    const PROC_PID_INIT_INO: u64 = 0xEFFF_FFFC;
    fs::metadata("/proc/self/ns/pid").is_ok_and(|link| link.ino() == PROC_PID_INIT_INO)
}

/// The short container id that Docker, containerd and CRI-O put in the cgroup's name, or else the
/// PID namespace if it is not the recorder's.
pub fn container(pid: u32) -> String {
    container_id(&text(pid, "cgroup")).unwrap_or_else(|| {
        let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/pid")).ok();
        let theirs =
            namespace(&pid.to_string()).filter(|it| Some(it) != namespace("self").as_ref());
        theirs.map(|name| name.to_string_lossy().into()).unwrap_or_default()
    })
}

fn container_id(cgroups: &str) -> Option<String> {
    /// A whole id is a SHA-256, and `docker ps` shows this much of it.
    const DIGITS: usize = 64;
    const DIGITS_SHOWN: usize = 12;
    let id = cgroups.split(|c: char| !c.is_ascii_hexdigit()).rfind(|word| word.len() == DIGITS)?;
    Some(id[..DIGITS_SHOWN].into())
}

/// The GPU device files that the process can see, by minor number.
pub fn gpu_minors(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/root/dev")).into_iter().flatten().flatten();
    entries.take(MAX_ENTRIES).filter_map(|entry| gpu_minor(entry.file_name().to_str()?)).collect()
}

/// Those that it has open. Under a device cgroup, as Slurm sets up, it sees more than it may open.
pub fn open_gpu_minors(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let minor = |entry: fs::DirEntry| {
        gpu_minor(fs::read_link(entry.path()).ok()?.to_str()?.strip_prefix("/dev/")?)
    };
    entries.take(MAX_ENTRIES).filter_map(minor).collect()
}

fn gpu_minor(name: &str) -> Option<u32> {
    name.strip_prefix("nvidia")?.parse().ok()
}

pub fn allowed(entry: &str) -> Option<(String, String)> {
    let (name, value) = entry.split_once('=')?;
    ALLOWED_VARIABLES.contains(&name).then(|| (name.into(), value.into()))
}

/// The allowed part of the environment that the process began with.
pub fn first_environment(pid: u32) -> Vec<(String, String)> {
    text(pid, "environ").split('\0').filter_map(allowed).collect()
}

/// A process's memory, to read.
pub struct Memory(File);

impl Memory {
    pub fn open(pid: u32) -> Option<Self> {
        File::open(format!("/proc/{pid}/mem")).ok().map(Self)
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_ne_bytes(self.bytes(address, 8)?.try_into().ok()?))
    }

    /// The allowed part of the environment as it is now, given the address of `environ`. Scripts
    /// often set CUDA_VISIBLE_DEVICES themselves, which /proc/PID/environ does not show.
    pub fn environment(&self, environ: u64) -> Option<Vec<(String, String)>> {
        let entries = self.word(environ).filter(|&entries| entries != 0)?;
        let mut found = Vec::new();
        for index in 0..MAX_ENTRIES as u64 {
            let entry = self.word(entries.checked_add(index * 8)?)?;
            if entry == 0 {
                break;
            }
            let mut bytes = [0; MAX_VARIABLE_BYTES];
            let length = self.0.read_at(&mut bytes, entry).ok().filter(|&length| length > 0)?;
            let text = bytes[..length].split(|&byte| byte == 0).next()?;
            found.extend(allowed(&String::from_utf8_lossy(text)));
        }
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_code_mappings_only() {
        let line = "7f00-7f80 r-xp 00001000 08:01 42     /a b/libcuda.so.1 (deleted)";
        let mapping = Mapping::parse(line).unwrap();
        assert_eq!((mapping.start, mapping.end, mapping.offset), (0x7f00, 0x7f80, 0x1000));
        assert_eq!((mapping.path.as_str(), mapping.name()), ("/a b/libcuda.so.1", "libcuda.so.1"));
        assert_eq!(Mapping::parse(&line.replace("r-xp", "r--p")), None);
        assert_eq!(Mapping::parse("7f00-7f80 r-xp 00000000 00:00 0      [vdso]"), None);
    }

    #[test]
    fn without_openat2_a_plain_path_opens_and_none_leads_out() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("root");
        fs::create_dir_all(root.join("lib")).unwrap();
        fs::write(root.join("lib/inside"), "inside").unwrap();
        fs::write(top.path().join("outside"), "outside").unwrap();
        std::os::unix::fs::symlink(top.path(), root.join("folder")).unwrap();
        std::os::unix::fs::symlink(top.path().join("outside"), root.join("file")).unwrap();
        let read = |path| {
            let found = locate_without_links(locate(root.to_str().unwrap()).unwrap(), path);
            read_text(found.and_then(open_plain), 100).ok()
        };
        assert_eq!(read("/lib/inside").as_deref(), Some("inside"));
        assert_eq!(["/folder/outside", "/file", "/../outside"].map(read), [None, None, None]);
    }

    #[test]
    fn finds_the_container_in_a_cgroup() {
        let id = "0123456789abcdef".repeat(4);
        for cgroup in [
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("0::/kubepods.slice/kubepods-pod1a2b_3c.slice/cri-containerd-{id}.scope\n"),
            format!("3:memory:/kubepods/burstable/pod1a2b-3c/{id}\n"),
        ] {
            assert_eq!(container_id(&cgroup).as_deref(), Some("0123456789ab"));
        }
        assert_eq!(container_id("0::/user.slice/session-3.scope\n"), None);
    }
}
