//! PyTorch's real allocator, through the shim in `tests/fake-cuda`.

use anyhow::{Context, Result, ensure};
use ingero_analyze::simulator::Stats;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;

macro_rules! shim {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Real {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        impl Real {
            /// Loads the libraries for good. They read `PYTORCH_CUDA_ALLOC_CONF` as they start.
            pub fn load(folder: &Path) -> Result<Self> {
                let path = folder.join("libtorch_shim.so");
                // SAFETY: the folder holds our shim, whose initialisers are PyTorch's own.
                let library = unsafe { libloading::Library::new(&path) };
                let library = Box::leak(Box::new(library.with_context(|| path.display().to_string())?));
                // SAFETY: the types are those of shim.cpp and fake.h, and the library stays loaded.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name))?,)* } })
            }

            $(pub fn $name(&self, $($argument: $type),*) $(-> $result)? {
                // SAFETY: device addresses and streams are only numbers to the fake driver, and
                // the two arguments that are true pointers come from the methods below.
                unsafe { (self.$name)($($argument),*) }
            })*
        }
    };
}

shim! {
    fn torch_init() -> c_int;
    fn torch_last_error() -> *const c_char;
    fn torch_alloc(size: u64, stream: u64) -> u64;
    fn torch_free(address: u64) -> c_int;
    fn torch_record_stream(address: u64, stream: u64) -> c_int;
    fn torch_empty_cache() -> c_int;
    fn torch_set_memory_fraction(fraction: f64) -> c_int;
    fn torch_set_settings(text: *const c_char) -> c_int;
    fn torch_graph_begin(pool: u64) -> c_int;
    fn torch_graph_end(pool: u64) -> c_int;
    fn torch_pool_release(pool: u64) -> c_int;
    fn torch_get_stats(out: &mut [u64; 10]) -> c_int;
    fn fake_set_capacity(device: c_int, bytes: u64);
    fn fake_set_foreign(device: c_int, bytes: u64);
    fn fake_last_address() -> u64;
    fn fake_stream_set_busy(stream: u64, busy: c_int);
    fn fake_stream_advance(stream: u64, events: u64);
}

impl Real {
    pub fn error(&self) -> String {
        // SAFETY: the shim returns a C string that lives until its next failure.
        unsafe { CStr::from_ptr(self.torch_last_error()) }.to_string_lossy().into_owned()
    }

    pub fn check(&self, status: c_int) -> Result<()> {
        ensure!(status == 0, "PyTorch threw: {}", self.error());
        Ok(())
    }

    pub fn set_settings(&self, text: &str) -> Result<()> {
        self.check(self.torch_set_settings(CString::new(text)?.as_ptr()))
    }

    pub fn stats(&self) -> Result<Stats> {
        let mut values = [0; 10];
        self.check(self.torch_get_stats(&mut values))?;
        let [
            allocated,
            reserved,
            active,
            inactive_split,
            peak_allocated,
            peak_reserved,
            counts @ ..,
        ] = values;
        let [retries, ooms, device_allocs, device_frees] = counts;
        Ok(Stats {
            allocated,
            reserved,
            active,
            inactive_split,
            peak_allocated,
            peak_reserved,
            retries,
            ooms,
            device_allocs,
            device_frees,
        })
    }
}
