//! The eBPF probes of `ingero-record`, built from `c/` by `./build`, and the records that they write.

macro_rules! map_value {
    ($name:ident) => {
        // SAFETY: the type also derives bytemuck's Pod, which proves that any bytes are valid.
        #[cfg(target_os = "linux")]
        unsafe impl aya::Pod for $name {}
    };
}

#[rustfmt::skip]
mod records;
pub use records::*;

#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

#[cfg(target_arch = "aarch64")]
static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../objects/aarch64.o"));
#[cfg(not(target_arch = "aarch64"))]
static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../objects/x86_64.o"));

/// The ELF object for this architecture.
pub fn object() -> &'static [u8] {
    &ALIGNED.0
}

/// The cookie that tells a uprobe its process and its purpose.
pub fn cookie(pid: u32, probe: u32, detail: u32) -> u64 {
    u64::from(pid) << 32 | u64::from(detail << 8 | probe)
}
