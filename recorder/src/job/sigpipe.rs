//! Passes an ignored SIGPIPE on to the job, as systemd sets it for a service.
//!
//! Rust ignores the signal before `main` and gives children the default, so what the recorder
//! inherited has to be read earlier than that.

use nix::sys::signal::{SigHandler, Signal, signal};
use std::sync::atomic::{AtomicBool, Ordering};

static WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// SAFETY: the section holds pointers to functions that the loader calls, and this is one.
#[unsafe(link_section = ".init_array")]
#[used]
static AT_LOAD: extern "C" fn() = remember;

extern "C" fn remember() {
    WAS_IGNORED.store(matches!(ignore(), Ok(SigHandler::SigIgn)), Ordering::Relaxed);
}

/// May be called between fork and exec.
pub fn restore() -> nix::Result<()> {
    if WAS_IGNORED.load(Ordering::Relaxed) { ignore().map(drop) } else { Ok(()) }
}

fn ignore() -> nix::Result<SigHandler> {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) }
}
