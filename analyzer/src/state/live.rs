//! The state of every process and device, moved forward by events and notes.

use super::calls::OwnCalls;
use super::layout::Layout;
use super::process::{ProcessState, remember};
use super::{Allocation, Counters, Fact};
use crate::input::facts::{MAX_SIZE, MemoryInfo, RestatedBlock};
use crate::units::count;
use anyhow::{Result, ensure};
use ingcap::{Coverage, Event, Gpu, GpuSample, MemoryCap, Note, Op, Symbols};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct LiveState {
    pub symbols: Symbols,
    pub gpus: BTreeMap<String, Gpu>,
    /// NVML's latest reading of each GPU.
    pub samples: FxHashMap<String, Arc<GpuSample>>,
    /// In order of appearance. One that exited stays, as it was at its end until the span ends.
    pub processes: Vec<ProcessState>,
    pub devices: Vec<DeviceState>,
    pub coverage: Vec<Coverage>,
    /// The holdings that the last event ended.
    pub(super) ended: Vec<Event>,
    by_pid: FxHashMap<u32, usize>,
    recent: Option<(u32, u8, usize)>,
    /// How many of the devices, and of the processes, were emptied because their process ended.
    retired: (usize, usize),
}

/// One process's memory on one device.
#[derive(Default)]
pub(crate) struct DeviceState {
    pub process: usize,
    pub device: u8,
    pub layout: Layout,
    pub cap: Option<MemoryCap>,
    /// Held through CUDA calls that PyTorch's allocator did not make.
    pub direct: u64,
    /// CUDA's latest answer.
    pub memory_info: Option<MemoryInfo>,
    /// PyTorch leaves pooling to the driver, so each of its calls is a tensor.
    pub driver_pool: bool,
    /// The next totals were applied ahead of their OOM.
    pub(super) totals_told: bool,
    pub(super) own_calls: OwnCalls,
}

impl DeviceState {
    /// Where tensors are not recorded, the allocator's own CUDA calls still show what it reserved.
    #[inline]
    pub fn counters(&self) -> Counters {
        let mut counters = self.layout.counters();
        if self.own_calls.only && self.own_calls.unreported > 0 && counters.reserved == 0 {
            (counters.reserved, counters.partial) = (self.own_calls.unreported, true);
        }
        counters
    }

    fn empty(&mut self) {
        let Self { process, device, .. } = *self;
        *self = Self { process, device, ..Self::default() };
    }
}

impl LiveState {
    /// The index of the process that has, or last had, a pid.
    pub fn holder_of(&self, pid: u32) -> Option<usize> {
        self.by_pid.get(&pid).copied()
    }

    /// The UUID of a device's GPU, or an empty string.
    pub fn uuid(&self, index: usize) -> &str {
        let device = &self.devices[index];
        let uuids = &self.processes[device.process].info.devices;
        uuids.get(usize::from(device.device)).map_or("", |uuid| uuid)
    }

    /// The index of the device that an event concerns. Device 0 is CUDA's default.
    #[inline]
    pub(super) fn locate(&mut self, event: &Event) -> usize {
        let device = event.device.unwrap_or(0);
        match self.recent {
            Some((pid, number, index)) if (pid, number) == (event.pid, device) => index,
            _ => {
                let process = self.process(event.pid, event.time_ns);
                let index = self.device(process, device);
                self.recent = Some((event.pid, device, index));
                index
            }
        }
    }

    fn process(&mut self, pid: u32, time_ns: u64) -> usize {
        *self.by_pid.entry(pid).or_insert_with(|| {
            self.processes.push(ProcessState::new(pid, time_ns));
            self.processes.len() - 1
        })
    }

    fn device(&mut self, process: usize, device: u8) -> usize {
        self.processes[process].device_index(device).unwrap_or_else(|| {
            self.processes[process].devices.push((device, self.devices.len()));
            self.devices.push(DeviceState { process, device, ..Default::default() });
            self.devices.len() - 1
        })
    }

    /// Applies an allocation or a free as it happens. Nearly all events come this way.
    #[inline]
    pub(super) fn apply_to_block(&mut self, index: usize, event: &Event) -> Fact<'static> {
        let device = &mut self.devices[index];
        let settings = &self.processes[device.process].settings;
        device.layout.apply_to_block(event, settings, RestatedBlock::default())
    }

    /// Applies any other event of PyTorch's allocator.
    pub(super) fn apply(&mut self, index: usize, event: &Event, restated: bool) -> Fact<'static> {
        match event.op {
            Op::SegmentFree => self.devices[index].own_calls.released = (event.address, event.size),
            Op::SegmentAlloc | Op::SegmentMap => self.hold(index, event),
            _ => {}
        }
        let device = &mut self.devices[index];
        let time_ns = if restated { event.time_ns } else { u64::MAX };
        device.layout.apply(event, self.processes[device.process].settings_at(time_ns))
    }

    pub(super) fn note(&mut self, time_ns: u64, note: &Note) {
        match note {
            Note::Gpu(gpu) => {
                let total_bytes = gpu.total_bytes.min(MAX_SIZE);
                self.gpus.insert(gpu.uuid.clone(), Gpu { total_bytes, ..gpu.clone() });
            }
            Note::GpuSample(sample) => {
                self.samples.insert(sample.uuid.clone(), Arc::new(sample.clone()));
            }
            Note::Process(info) => self.describe(time_ns, info),
            Note::Exit(exit) => {
                let index = self.process(exit.pid, time_ns);
                self.processes[index].exit = Some((time_ns, *exit));
            }
            Note::Settings(settings) => {
                let index = self.process(settings.pid, time_ns);
                self.processes[index].configure(time_ns, &settings.text);
            }
            Note::MemoryCap(cap) => {
                let process = self.process(cap.pid, time_ns);
                let index = self.device(process, cap.device);
                self.devices[index].cap = Some(*cap).filter(|cap| cap.fraction != Some(1.0));
            }
            Note::Coverage(coverage) if coverage.pid == 0 => remember(&mut self.coverage, coverage),
            Note::Coverage(coverage) => {
                let index = self.process(coverage.pid, time_ns);
                remember(&mut self.processes[index].coverage, coverage);
            }
            Note::CpuWait(wait) => _ = self.process(wait.pid, time_ns),
            _ => {}
        }
    }

    fn describe(&mut self, time_ns: u64, info: &ingcap::Process) {
        let mut index = self.process(info.pid, time_ns);
        let old = &self.processes[index];
        if old.described && old.info.identity != info.identity {
            self.by_pid.remove(&info.pid);
            self.recent = None;
            index = self.process(info.pid, time_ns);
        }
        self.processes[index].describe(info);
    }

    /// Lets go of what ended processes held, so that weeks of a node's jobs do not add up.
    pub(super) fn retire_ended(&mut self) {
        self.retired = (0, 0);
        for (index, process) in self.processes.iter_mut().enumerate() {
            if process.exit.is_some() || self.by_pid.get(&process.info.pid) != Some(&index) {
                process.holdings = Default::default();
                process.devices.iter().for_each(|&(_, index)| self.devices[index].empty());
                self.retired = (self.retired.0 + process.devices.len(), self.retired.1 + 1);
            }
        }
    }

    /// Forgets all that a checkpoint restates. Gives the tensors, each with its device's index.
    pub(super) fn forget_all(&mut self) -> Vec<(usize, Allocation)> {
        let mut tensors = Vec::new();
        for (index, device) in self.devices.iter_mut().enumerate() {
            tensors.extend(device.layout.in_use().map(|allocation| (index, allocation)));
            device.empty();
        }
        for process in &mut self.processes {
            process.holdings = Default::default();
            process.take_settings();
        }
        tensors
    }

    pub(super) fn check_limits(&self) -> Result<()> {
        let blocks = self.devices.iter().map(|device| device.layout.count()).sum::<usize>()
            + self.processes.iter().map(|process| process.holdings.count()).sum::<usize>();
        let (devices, processes) =
            (self.devices.len() - self.retired.0, self.processes.len() - self.retired.1);
        within_limits(blocks, devices, processes, self.symbols.count())
    }
}

/// Bounds the memory that any input can make us use.
pub(crate) fn within_limits(
    blocks: usize,
    allocators: usize,
    processes: usize,
    symbols: usize,
) -> Result<()> {
    /// About half a GiB of state.
    const MAX_BLOCKS: usize = 1 << 22;
    /// Each has a history of up to a thousand samples.
    const MAX_ALLOCATORS: usize = 1 << 13;
    /// A whole node over weeks, where most processes never touch a GPU.
    const MAX_PROCESSES: usize = 1 << 19;
    /// Only code that is generated without end comes near it.
    const MAX_SYMBOLS: usize = 1 << 22;
    for (what, found, limit) in [
        ("blocks at once", blocks, MAX_BLOCKS),
        ("pairs of a process and a device", allocators, MAX_ALLOCATORS),
        ("processes", processes, MAX_PROCESSES),
        ("distinct frames and strings", symbols, MAX_SYMBOLS),
    ] {
        ensure!(
            found <= limit,
            "the capture holds more than {} {what}, which is the limit; try --since",
            count(limit as u64)
        );
    }
    Ok(())
}
