//! Records from PyTorch's allocator.

use super::capture::{Capture, text};
use crate::discover::View;
use ingcap::{Event, MemoryCap, Missing, Note, Op};
use ingero_probes as abi;
use std::io;

/// PyTorch's `TraceEntry::Action`. Snapshots and annotations change no memory.
fn op_of(action: u32) -> Option<Op> {
    use Op::*;
    let ops =
        [Alloc, FreeRequested, FreeCompleted, SegmentAlloc, SegmentFree, SegmentMap, SegmentUnmap];
    ops.get(action as usize).copied().or((action == abi::ACTION_OOM).then_some(Oom))
}

impl Capture {
    pub(super) fn allocator_record(&mut self, record: &abi::AllocatorRecord) -> io::Result<()> {
        let abi::AllocatorRecord { header, address, size, stream, .. } = *record;
        let blank = self.blank_event(&header, record.stacks);
        let pool = record.pool[0] << 32 | record.pool[1] & 0xffff_ffff;
        match u32::from(header.probe) {
            abi::PROBE_TRACE => {
                let Some(op) = op_of(record.action) else { return Ok(()) };
                let event = Event { op, address, size, stream, pool, ..blank };
                self.event(&event)?;
                if matches!(op, Op::SegmentAlloc | Op::SegmentMap) {
                    self.device_used(&event);
                }
                Ok(())
            }
            abi::PROBE_EMPTY_CACHE => self.event(&Event { op: Op::EmptyCache, ..blank }),
            abi::PROBE_USAGE | abi::PROBE_USAGE_OOM => self.usage(record, blank),
            abi::PROBE_POOL_HOLD | abi::PROBE_POOL_RELEASE => {
                self.pool_call(&header, Event { pool, ..blank })
            }
            abi::PROBE_ASYNC_BACKEND => self.async_backend(header.pid),
            abi::PROBE_FRACTION => {
                let fraction = (record.action != 0).then(|| f64::from_bits(address));
                // PyTorch refuses any other value.
                if fraction.is_some_and(|fraction| !(0.0..=1.0).contains(&fraction)) {
                    return Ok(());
                }
                let cap =
                    MemoryCap { pid: header.pid, device: header.device, fraction, bytes: None };
                self.note(header.time, Note::MemoryCap(cap))
            }
            _ => Ok(()),
        }
    }

    /// The profiler's hooks give totals, and in a stripped build the tensors too.
    fn usage(&mut self, record: &abi::AllocatorRecord, blank: Event) -> io::Result<()> {
        let [allocated, reserved] = record.pool;
        let is_oom = u32::from(record.header.probe) == abi::PROBE_USAGE_OOM;
        if record.action != 0 {
            let size = record.size as i64;
            let op = match (is_oom, size > 0) {
                (true, _) => Op::Oom,
                (false, true) => Op::Alloc,
                (false, false) => Op::FreeCompleted,
            };
            let process = self.processes.get_mut(&blank.pid);
            let (address, unchanged) = match process {
                Some(process) if is_oom => (process.free_bytes, false),
                Some(process) => {
                    (record.address, process.reserved.replace(reserved) == Some(reserved))
                }
                None => (record.address, false),
            };
            self.event(&Event { op, address, size: size.unsigned_abs(), ..blank })?;
            if unchanged {
                return Ok(());
            }
        }
        let Event { time_ns, pid, tid, device, .. } = blank;
        let totals =
            Event { op: Op::Totals, address: allocated, size: reserved, ..Event::default() };
        self.event(&Event { time_ns, pid, tid, device, ..totals })
    }

    /// Graphs can share a pool, which is given up when the last of them releases it.
    fn pool_call(&mut self, header: &abi::Header, event: Event) -> io::Result<()> {
        let Some(process) = self.processes.get_mut(&event.pid) else { return Ok(()) };
        let key = event.pool ^ u64::from(header.device) << 56;
        if u32::from(header.probe) == abi::PROBE_POOL_HOLD {
            *process.pool_holders.entry(key).or_default() += 1;
            if process.view == View::WithoutPools && process.pool_holders.len() == 1 {
                let detail = "This process used private pools, and PyTorch before 2.8 does not say \
                              which segments belong to them.";
                self.coverage(event.pid, Missing::Pools, detail)?;
            }
            return Ok(());
        }
        match process.pool_holders.get_mut(&key) {
            Some(1) => {
                process.pool_holders.remove(&key);
                self.event(&Event { op: Op::PoolRelease, ..event })
            }
            Some(holders) => {
                *holders -= 1;
                Ok(())
            }
            // It is older than the recording, so it may have other holders.
            None => Ok(()),
        }
    }

    pub(super) fn bytes_record(&mut self, header: &abi::Header, bytes: &[u8]) -> io::Result<()> {
        if u32::from(header.probe) == abi::PROBE_SETTINGS {
            return self.settings(header.time, header.pid, text(bytes));
        }
        let Some(block) = self.live_block(header.pid, &super::capture::read(bytes)) else {
            return self.admit_unseen_pending_frees(header.pid);
        };
        let Event { device, stream, size, address, .. } = *block;
        let blank = self.blank_event(header, bytemuck::Zeroable::zeroed());
        self.event(&Event { op: Op::FreeRequested, device, stream, size, address, ..blank })
    }

    /// The live block that the first words of one of PyTorch's `Block` structures describe.
    ///
    /// The structure is private and has gained fields. It has always begun with the device, and held
    /// `requested_size, pool, ptr` together. That is only a guess, so a live block must bear it out.
    fn live_block(&self, pid: u32, words: &[u64; 16]) -> Option<&Event> {
        let device = Some(words[0] as u8);
        words.array_windows().find_map(|&[requested_size, _pool, address]| {
            self.writer.live().block(pid, device, address).filter(|it| it.size == requested_size)
        })
    }

    fn admit_unseen_pending_frees(&mut self, pid: u32) -> io::Result<()> {
        let Some(process) = self.processes.get_mut(&pid) else { return Ok(()) };
        if std::mem::replace(&mut process.has_unseen_pending_frees, true) {
            return Ok(());
        }
        let detail =
            "Some frees that waited for another stream are shown only when they completed.";
        self.coverage(pid, Missing::Other, detail)
    }
}
