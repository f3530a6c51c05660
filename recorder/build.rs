//! Compiles the library that the preload engine carries.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-changed=preload/records.h");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        return;
    }
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets it");
    let compiler = cc::Build::new().opt_level(2).debug(false).warnings(false).get_compiler();
    let status = compiler
        .to_command()
        .args(["-shared", "-fPIC", "-std=gnu11", "-Wall", "-fvisibility=hidden", "-fno-plt", "-s"])
        // PyTorch's exceptions unwind through the hooks.
        .arg("-fasynchronous-unwind-tables")
        // It reads the job's structures through types of its own.
        .arg("-fno-strict-aliasing")
        // Binding on first use would run the loader inside the allocator's lock.
        .args(["-Wl,-z,now", "-Wl,-z,nodelete", "-Wl,--as-needed"])
        .args(["preload/library.c", "-o"])
        .arg(Path::new(&folder).join("preload.so"))
        .status()
        .expect("a C compiler is needed");
    assert!(status.success(), "preload/library.c did not compile");
}
