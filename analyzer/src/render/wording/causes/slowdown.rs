//! The job lost time, or lost to the host.

use super::{Chain, Phrases};
use crate::findings::churn::{Churn, Time};
use crate::findings::host_contention::{HostContention, Kin, Rivals};
use crate::units::{bytes, count, counted, duration, percent, ratio};

pub(super) fn churn(cause: &Churn, phrases: Phrases) -> Chain {
    let Phrases { line, since, .. } = phrases;
    match *cause {
        Churn::EmptyCache { calls, released, peak_reserved, driver_calls, time } => {
            let times = ratio(released, peak_reserved);
            let mut effect = format!("That is {times:.1} times the peak of reserved memory.");
            if driver_calls > 0 {
                let calls = counted(driver_calls, "CUDA call");
                effect += &format!(" The allocator's {calls} took {}.", spent(time));
            }
            Chain {
                title: format!(
                    "empty_cache() gave {} back to the driver in {}, only to ask for it again",
                    bytes(released),
                    counted(calls, "call")
                ),
                root: format!("{line} has emptied the cache again and again{since}."),
                effect,
            }
        }
        Churn::DirectCalls { allocations, time, slowest_ns } => Chain {
            title: format!(
                "{} CUDA allocations went to the driver, with no pool to reuse memory",
                count(allocations)
            ),
            root: format!("{line} goes to the driver for every buffer."),
            effect: format!(
                "Allocating and freeing took {}; the slowest call took {}.",
                spent(time),
                duration(slowest_ns)
            ),
        },
    }
}

pub(super) fn host_contention(cause: &HostContention, phrases: Phrases) -> Chain {
    match cause {
        HostContention::Cpu { waits, time, rivals, host_stalls } => {
            let behind = rivals.first().map_or(String::new(), |r| format!(", behind {}", name(r)));
            let ran = |pool| format!("{} for {}", name(pool), duration(pool.ran_ns));
            let ran = match rivals.is_empty() {
                true => "processes that the capture does not name".into(),
                false => rivals.iter().map(ran).collect::<Vec<_>>().join("; "),
            };
            let host = host_stalls.map_or(String::new(), |stalls| {
                let share = percent(stalls.ns, stalls.period_ns);
                format!(" Some task on the host lacked a CPU {share} of the time.")
            });
            Chain {
                title: format!(
                    "The threads that drive the GPU waited {} for a CPU{behind}",
                    duration(time.ns)
                ),
                root: format!(
                    "The job's GPU threads have been ready to run without a CPU{}. In their place ran {ran}.",
                    phrases.since
                ),
                effect: format!("{} took {}.{host}", counted(*waits, "wait"), spent(*time)),
            }
        }
        HostContention::PinnedMemory { call, size, refusals } => Chain {
            title: format!("{} could not pin {} of host memory", call.name(), bytes(*size)),
            root: format!(
                "{} asked for pinned memory, as pin_memory and offloading do. CUDA calls this \"out of memory\" too, but it is the host's RAM or its limit on locked memory, and not the GPU's.",
                phrases.line
            ),
            effect: format!("{} refused in all.", counted(*refusals, "call")),
        },
        HostContention::Killed { name, pid, time_ns } => Chain {
            title: format!("The kernel killed {name} (pid {pid}) for lack of host memory"),
            root: format!(
                "The host or the job's container ran out of RAM at {}. This is not GPU memory.",
                duration(*time_ns)
            ),
            effect: "The process died of SIGKILL, with no Python traceback.".into(),
        },
    }
}

fn name(Rivals { name, processes, kin, .. }: &Rivals) -> String {
    match kin {
        Kin::DataLoader => format!("{} of this job", counted(*processes, "DataLoader worker")),
        Kin::Worker => format!("{} of this job ({name})", counted(*processes, "worker")),
        Kin::Stranger if *processes == 1 => name.clone(),
        Kin::Stranger => format!("{processes} {name} processes"),
    }
}

fn spent(time: Time) -> String {
    format!("{}, {} of the run", duration(time.ns), percent(time.ns, time.run_ns))
}
