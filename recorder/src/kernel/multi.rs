//! Multi-uprobe links (Linux 6.6), which aya 0.14 lacks. One link holds all of a library's probes,
//! so it detaches in one grace period instead of sixty, and it needs no CAP_SYS_ADMIN.

use anyhow::{Context, Result, bail};
use aya::maps::Map;
use aya::{Btf, Ebpf};
use aya_obj::Object;
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

const ATTACH_TYPE: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;

/// Has the recorder attach as it does on kernels without these links, to test that way.
const DISABLE: &str = "INGERO_RECORD_PERF_UPROBES";

pub struct Programs {
    on_enter: OwnedFd,
    on_return: OwnedFd,
}

fn blank() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// `command` must return a new descriptor, and `attr`'s pointers must be valid for what it does.
unsafe fn bpf(command: bpf_cmd, attr: &bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: by the caller's promise.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command as u32, attr, size_of::<bpf_attr>()) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}

/// The probes' object, bound to the maps that aya made, and its type information in the kernel.
fn relocate(ebpf: &Ebpf, kernel: &Btf) -> Result<(Object, OwnedFd)> {
    let mut object = Object::parse(ingero_probes::object())?;
    let features = aya::features().btf().context("the kernel takes no BTF")?;
    let types = object.fixup_and_sanitize_btf(features)?.context("no BTF")?.to_bytes();
    let mut attr = blank();
    attr.__bindgen_anon_7.btf = types.as_ptr() as u64;
    attr.__bindgen_anon_7.btf_size = types.len() as u32;
    // SAFETY: the kernel only reads `types`.
    let types = unsafe { bpf(bpf_cmd::BPF_BTF_LOAD, &attr) }?;

    object.relocate_btf(kernel)?;
    let definitions = std::mem::take(&mut object.maps);
    let mut maps = Vec::new();
    for (name, definition) in &definitions {
        let Some(
            Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::RingBuf(data),
        ) = ebpf.map(name)
        else {
            bail!("the map {name} is of an unexpected kind");
        };
        maps.push((name.as_str(), data.fd().as_fd().as_raw_fd(), definition));
    }
    let text = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(maps.into_iter(), &text)?;
    object.relocate_calls(&text)?;
    Ok((object, types))
}

fn load_program(object: &Object, types: &OwnedFd, name: &str) -> io::Result<OwnedFd> {
    let function = &object.functions[&object.programs[name].function_key()];
    let functions = function.func_info.func_info_bytes();
    let mut attr = blank();
    // SAFETY: every member of the union is valid when zeroed.
    let load = unsafe { &mut attr.__bindgen_anon_3 };
    load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
    load.expected_attach_type = ATTACH_TYPE;
    load.prog_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    load.insns = function.instructions.as_ptr() as u64;
    load.insn_cnt = function.instructions.len() as u32;
    load.license = object.license.as_ptr() as u64;
    load.prog_btf_fd = types.as_raw_fd() as u32;
    load.func_info = functions.as_ptr() as u64;
    load.func_info_cnt = function.func_info.len() as u32;
    load.func_info_rec_size = function.func_info_rec_size as u32;
    // SAFETY: the kernel only reads the buffers, which outlive the call.
    unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &attr) }
}

impl Programs {
    /// None if the kernel cannot attach this way.
    pub fn load(ebpf: &Ebpf, kernel: &Btf) -> Result<Option<Self>> {
        if std::env::var_os(DISABLE).is_some() {
            return Ok(None);
        }
        let (object, types) = relocate(ebpf, kernel)?;
        // A program that is refused here is refused again by aya, which reports the verifier's log.
        let load = |name| load_program(&object, &types, name).ok();
        let programs = load("on_enter").zip(load("on_return"));
        let programs = programs.map(|(on_enter, on_return)| Self { on_enter, on_return });
        Ok(programs.filter(Self::kernel_is_fit))
    }

    /// A kernel with these links refuses a folder with EBADF. One that filters by process, and not
    /// by thread as the first versions did, refuses a negative pid before it looks at the path.
    fn kernel_is_fit(&self) -> bool {
        let error = |pid| self.attach(pid, "/", &[0], &[0], false).err()?.raw_os_error();
        error(0) == Some(libc::EBADF) && error(u32::MAX) == Some(libc::EINVAL)
    }

    pub fn attach(
        &self,
        pid: u32,
        path: &str,
        offsets: &[u64],
        cookies: &[u64],
        at_return: bool,
    ) -> io::Result<OwnedFd> {
        assert_eq!(offsets.len(), cookies.len());
        let path = CString::new(path)?;
        let program = if at_return { &self.on_return } else { &self.on_enter };
        let mut attr = blank();
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.attach_type = ATTACH_TYPE;
        // SAFETY: every member of the union is valid when zeroed.
        let link = unsafe { &mut attr.link_create.__bindgen_anon_3.uprobe_multi };
        link.path = path.as_ptr() as u64;
        link.offsets = offsets.as_ptr() as u64;
        link.cookies = cookies.as_ptr() as u64;
        link.cnt = offsets.len() as u32;
        link.flags = u32::from(at_return);
        link.pid = pid;
        // SAFETY: the kernel only reads the path and the two arrays, which are `cnt` long.
        unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &attr) }
    }
}
