//! The state of every process and device, moved forward by events and notes.

use super::Counters;
use super::layout::{Change, Layout, MAX_SIZE};
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use ingcap::{
    Coverage, Event, Exit, Gpu, GpuSample, Holdings, MemoryCap, Missing, Note, Op, StringId,
    Symbols,
};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Of the settings that a process applied, this many are kept.
pub(super) const MAX_SETTINGS: usize = 64;

#[derive(Default)]
pub(super) struct World {
    pub symbols: Symbols,
    pub gpus: BTreeMap<String, Gpu>,
    pub samples: FxHashMap<String, (u64, Arc<GpuSample>)>,
    /// In order of appearance. One that exited stays, as it was at its end.
    pub processes: Vec<ProcessState>,
    pub devices: Vec<DeviceState>,
    pub coverage: Vec<Coverage>,
    by_pid: FxHashMap<u32, usize>,
    recent: Option<(u32, u8, usize)>,
}

#[derive(Default)]
pub(super) struct ProcessState {
    pub info: ingcap::Process,
    described: bool,
    pub first_ns: u64,
    pub exit: Option<(u64, Exit)>,
    pub settings_texts: Vec<(u64, String)>,
    settings: Settings,
    /// Each replaced setting, with the time at which it ended.
    earlier_settings: Vec<(u64, Settings)>,
    pub coverage: Vec<Coverage>,
    pub holdings: Holdings,
    devices: Vec<(u8, usize)>,
}

#[derive(Default)]
pub(super) struct DeviceState {
    pub process: usize,
    pub device: u8,
    pub layout: Layout,
    pub cap: Option<MemoryCap>,
    /// Held through CUDA calls that PyTorch's allocator did not make.
    pub direct: u64,
    /// Held through calls that it did make, and not reported by it as a segment.
    unreported: u64,
    /// The allocator is seen through its CUDA calls alone.
    calls_only: bool,
    /// The address and size of the last segment or page that it let go of.
    released: (u64, u64),
}

impl DeviceState {
    /// Where tensors are not recorded, the allocator's own CUDA calls still show what it reserved.
    #[inline]
    pub fn counters(&self) -> Counters {
        let mut counters = self.layout.counters();
        if self.calls_only && self.unreported > 0 && counters.reserved == 0 {
            (counters.reserved, counters.partial) = (self.unreported, true);
        }
        counters
    }
}

/// Whether a call came from PyTorch's allocator, whose code lives in this one library.
pub(crate) fn is_allocator(symbols: &Symbols, library: StringId) -> bool {
    symbols.string(library).rsplit('/').next().is_some_and(|name| name.starts_with("libc10_cuda"))
}

/// The GPU memory that a call holds. Managed memory may lie on the host, so it counts as none.
pub(crate) fn resident(call: &Event) -> u64 {
    let managed = matches!(call.op, Op::CudaMallocManaged | Op::CuMemAllocManaged);
    if managed || call.size > MAX_SIZE { 0 } else { call.size }
}

impl World {
    /// The index of the device that an event concerns. Device 0 is CUDA's default.
    #[inline]
    pub fn locate(&mut self, event: &Event) -> usize {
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

    pub fn process(&mut self, pid: u32, time_ns: u64) -> usize {
        *self.by_pid.entry(pid).or_insert_with(|| {
            let info = ingcap::Process { pid, ..Default::default() };
            self.processes.push(ProcessState { info, first_ns: time_ns, ..Default::default() });
            self.processes.len() - 1
        })
    }

    fn device(&mut self, process: usize, device: u8) -> usize {
        let known = &mut self.processes[process].devices;
        if let Some(&(_, index)) = known.iter().find(|(number, _)| *number == device) {
            return index;
        }
        known.push((device, self.devices.len()));
        self.devices.push(DeviceState { process, device, ..Default::default() });
        self.devices.len() - 1
    }

    /// Applies an event to the device that [`World::locate`] gave.
    #[inline]
    pub fn event(&mut self, index: usize, event: &Event, restated: bool) -> Change {
        if event.op.is_call() {
            return self.call(index, event);
        }
        if event.op == Op::SegmentFree {
            self.devices[index].released = (event.address, event.size);
        }
        if matches!(event.op, Op::SegmentAlloc | Op::SegmentMap) {
            self.hold(index, event);
        }
        let device = &mut self.devices[index];
        let process = &self.processes[device.process];
        // A restated block was sized under the settings of its own time.
        let earlier = restated
            .then(|| process.earlier_settings.iter().find(|(until, _)| event.time_ns < *until));
        let settings = earlier.flatten().map_or(&process.settings, |(_, settings)| settings);
        device.layout.apply(event, settings, restated)
    }

    /// A free that ends no holding may be that of one of PyTorch's segments or pages, which it
    /// reports either just before the call or just after.
    fn call(&mut self, index: usize, event: &Event) -> Change {
        let change = self.hold(index, event);
        let device = &mut self.devices[index];
        let size = match (change, event.op) {
            (Change::Freed(..), _) => return change,
            _ if event.result != 0 || event.address == 0 => None,
            (_, Op::CuMemUnmap) => {
                device.released = (0, event.size);
                None
            }
            (_, Op::CuMemRelease) if is_allocator(&self.symbols, event.library) => {
                Some(device.released.1)
            }
            (_, Op::CudaFree) if device.released.0 == event.address => Some(device.released.1),
            (_, Op::CudaFree) => {
                device.layout.heap.segments.get(&event.address).map(|segment| segment.size)
            }
            _ => None,
        };
        size.map_or(Change::None, |size| Change::Freed(Default::default(), size))
    }

    fn hold(&mut self, index: usize, event: &Event) -> Change {
        let process = &mut self.processes[self.devices[index].process];
        // A probed allocator reports each segment before it asks for the next, but not each page.
        let silent = event.op == Op::CudaMalloc && self.devices[index].unreported > 0;
        let mut coverage = self.coverage.iter().chain(&process.coverage);
        self.devices[index].calls_only |=
            silent || coverage.any(|gap| gap.missing == Missing::Tensors);
        let (known, devices, symbols) = (&process.devices, &mut self.devices, &self.symbols);
        let mut adjust = |call: &Event, by: fn(u64, u64) -> u64| {
            if let Some(&(_, index)) = known.iter().find(|(n, _)| *n == call.device.unwrap_or(0)) {
                let device = &mut devices[index];
                let own = is_allocator(symbols, call.library);
                let total = if own { &mut device.unreported } else { &mut device.direct };
                *total = by(*total, resident(call)).min(MAX_SIZE << 8);
            }
        };
        let mut change = Change::None;
        let began = process.holdings.apply(event, |call| {
            adjust(call, u64::saturating_sub);
            let tensor =
                super::Tensor { requested: call.size, stack: call.stack, time_ns: call.time_ns };
            change = Change::Freed(tensor, call.size);
        });
        if began {
            adjust(event, u64::saturating_add);
        }
        change
    }

    pub fn note(&mut self, time_ns: u64, note: &Note) {
        match note {
            Note::Gpu(gpu) => {
                let total_bytes = gpu.total_bytes.min(MAX_SIZE);
                self.gpus.insert(gpu.uuid.clone(), Gpu { total_bytes, ..gpu.clone() });
            }
            Note::GpuSample(sample) => {
                self.samples.insert(sample.uuid.clone(), (time_ns, Arc::new(sample.clone())));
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
        let process = &mut self.processes[index];
        let version_changed = process.info.torch != info.torch;
        (process.info, process.described) = (info.clone(), true);
        if version_changed {
            (process.settings, process.earlier_settings) = Default::default();
            for (time_ns, text) in std::mem::take(&mut process.settings_texts) {
                process.configure(time_ns, &text);
            }
        }
    }

    /// The UUID of a device's GPU, or an empty string.
    pub fn uuid(&self, index: usize) -> &str {
        let device = &self.devices[index];
        self.processes[device.process]
            .info
            .devices
            .get(usize::from(device.device))
            .map_or("", |uuid| uuid)
    }

    /// The number of blocks and holdings in memory.
    pub fn count(&self) -> usize {
        self.devices.iter().map(|device| device.layout.count()).sum::<usize>()
            + self.processes.iter().map(|process| process.holdings.count()).sum::<usize>()
    }
}

impl ProcessState {
    fn configure(&mut self, time_ns: u64, text: &str) {
        let before = self.settings.clone();
        self.settings
            .apply_recorded(text, Version::parse(&self.info.torch).unwrap_or(Version::NEWEST));
        if self.settings_texts.len() == MAX_SETTINGS {
            self.settings_texts.remove(MAX_SETTINGS / 2);
            self.earlier_settings.pop();
        }
        if !self.settings_texts.is_empty() {
            self.earlier_settings.push((time_ns, before));
        }
        self.settings_texts.push((time_ns, text.to_owned()));
    }
}

/// Keeps the first few distinct items.
pub(super) fn remember<T: PartialEq + Clone>(items: &mut Vec<T>, item: &T) {
    if items.len() < 64 && !items.contains(item) {
        items.push(item.clone());
    }
}
