//! Tidies up when Ctrl-C or a signal ends the process, since no destructor runs then.

use signal_hook::consts::{SIGINT, SIGTERM};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

#[cfg(unix)]
const SIGNALS: [i32; 3] = [SIGINT, SIGTERM, signal_hook::consts::SIGHUP];
#[cfg(not(unix))]
const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];
/// Windows has no way to wait for a signal, so a thread looks this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);

type Chore = Option<Box<dyn FnOnce() + Send>>;
static CHORE: Mutex<Chore> = Mutex::new(None);

/// While it lives, a signal first runs the chore. There is one at a time.
pub(super) struct Tidy(());

/// `begin` makes the mess and gives the chore that clears it. No signal can fall between the two.
pub(super) fn guard<T, C: FnOnce() + Send + 'static>(
    begin: impl FnOnce() -> std::io::Result<(T, C)>,
) -> std::io::Result<(Tidy, T)> {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(listen);
    let mut slot = chore();
    let (value, chore) = begin()?;
    *slot = Some(Box::new(chore));
    Ok((Tidy(()), value))
}

impl Drop for Tidy {
    fn drop(&mut self) {
        *chore() = None;
    }
}

fn chore() -> MutexGuard<'static, Chore> {
    CHORE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn listen() {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in SIGNALS {
        // SAFETY: ignoring a signal installs no code. `nohup` and shells ignore some on purpose,
        // and those stay ignored.
        if unsafe { libc::signal(signal, libc::SIG_IGN) } != libc::SIG_IGN {
            let _ = signal_hook::flag::register_usize(signal, caught.clone(), signal as usize);
        }
    }
    std::thread::spawn(move || {
        while caught.load(Ordering::SeqCst) == 0 {
            std::thread::sleep(LOOK_EVERY);
        }
        // The lock is held to the end, so that nothing new is begun.
        let mut slot = chore();
        slot.take().into_iter().for_each(|chore| chore());
        let _ =
            signal_hook::low_level::emulate_default_handler(caught.load(Ordering::SeqCst) as i32);
    });
}
