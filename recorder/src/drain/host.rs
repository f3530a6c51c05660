//! Waits for a CPU, which the probes add up, and the kernel's pressure figures.

use super::capture::text;
use ingcap::{Coverage, CpuWait, Missing, Note, Pressure, Rival};
use ingero_probes as abi;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Less than a thousandth of a period is not worth a note.
const LEAST_SHARE: u64 = 1000;
/// A job's usual number of data loaders. The rest ran least, and say little.
const MAX_RIVALS: usize = 16;

pub struct Host {
    sampled: u64,
    stalls: Option<[u64; 3]>,
    said_no_pressure: bool,
}

/// The `total=` of a line of a pressure file, in nanoseconds.
fn stall(text: &str, line: &str) -> Option<u64> {
    let (_, total) = text.lines().find(|it| it.starts_with(line))?.split_once("total=")?;
    total.trim().parse::<u64>().ok()?.checked_mul(1000)
}

fn stalls() -> Option<[u64; 3]> {
    let read = |name| std::fs::read_to_string(format!("/proc/pressure/{name}")).ok();
    let (cpu, memory) = (read("cpu")?, read("memory")?);
    Some([stall(&cpu, "some")?, stall(&memory, "some")?, stall(&memory, "full")?])
}

impl Host {
    pub fn new(now: u64) -> Self {
        Self { sampled: now, stalls: stalls(), said_no_pressure: false }
    }

    /// Notes for the period that ends `now`.
    pub fn sample(&mut self, now: u64, waits: &[(abi::WaitKey, abi::Wait)]) -> Vec<Note> {
        let period_ns = now.saturating_sub(std::mem::replace(&mut self.sampled, now));
        let mut notes = Vec::from_iter(by_thread(waits, period_ns).map(Note::CpuWait));

        let before = std::mem::replace(&mut self.stalls, stalls());
        if let Some((before, after)) = before.zip(self.stalls) {
            let stalled = std::array::from_fn(|index| after[index].saturating_sub(before[index]));
            let [cpu_some_ns, memory_some_ns, memory_full_ns] = stalled;
            if stalled.iter().any(|&stall| stall > period_ns / LEAST_SHARE) {
                notes.push(Note::Pressure(Pressure {
                    period_ns,
                    cpu_some_ns,
                    memory_some_ns,
                    memory_full_ns,
                }));
            }
        } else if !std::mem::replace(&mut self.said_no_pressure, true) {
            let detail =
                "The kernel does not report CPU and memory pressure (boot it with psi=1).".into();
            notes.push(Note::Coverage(Coverage { pid: 0, missing: Missing::Host, detail }));
        }
        notes
    }
}

fn by_thread(waits: &[(abi::WaitKey, abi::Wait)], period_ns: u64) -> impl Iterator<Item = CpuWait> {
    let mut threads = BTreeMap::new();
    for (key, wait) in waits {
        let blank = || CpuWait { pid: key.pid, tid: key.tid, period_ns, ..CpuWait::default() };
        let thread = threads.entry((key.pid, key.tid)).or_insert_with(blank);
        thread.waited_ns += wait.nanoseconds;
        thread.in_calls_ns += wait.nanoseconds * u64::from(key.in_call);
        thread.waits += wait.count;
        // Pid 0 is an idle CPU, or a process outside the recorder's namespace.
        if key.rival == 0 {
            continue;
        }
        match thread.rivals.iter_mut().find(|rival| rival.pid == key.rival) {
            Some(rival) => rival.ran_ns += wait.nanoseconds,
            None => thread.rivals.push(Rival {
                pid: key.rival,
                parent: wait.rival_parent,
                name: text(&wait.rival_name),
                ran_ns: wait.nanoseconds,
            }),
        }
    }
    threads.into_values().filter(move |it| it.waited_ns > period_ns / LEAST_SHARE).map(
        |mut thread| {
            thread.rivals.sort_by_key(|rival| Reverse(rival.ran_ns));
            thread.rivals.truncate(MAX_RIVALS);
            thread
        },
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_stall_totals_as_nanoseconds() {
        let text = "some avg10=0.00 avg60=0.10 avg300=0.00 total=1500\nfull avg10=0.00 total=7\n";
        assert_eq!(
            (super::stall(text, "some"), super::stall(text, "full")),
            (Some(1_500_000), Some(7000))
        );
    }
}
