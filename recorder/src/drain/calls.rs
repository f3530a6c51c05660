//! Records of runtime and driver calls.

use super::capture::Capture;
use crate::cli::Level;
use crate::discover::View;
use crate::discover::cuda::{CALLS, Shape};
use crate::discover::procfs::file_name;
use ingcap::{Effect, Event, Flags, Op};
use ingero_probes as abi;
use std::io;

/// Finer digits are the probes' own noise, and would not compress.
const DURATION_STEP_NS: u64 = 100;

/// Where `cuMemCreate` was asked to put the memory.
#[derive(Debug, PartialEq, Eq)]
enum Location {
    Device(Option<u8>),
    Host,
}

impl Location {
    /// Reads a `CUmemLocation`, which is a type and an id.
    fn of(word: u64) -> Self {
        const DEVICE: u32 = 1;
        const HOST: u32 = 2;
        const HOST_NUMA_CURRENT: u32 = 4;
        /// A part of a device. The id's first byte is the device, and its second the part.
        const DEVICE_LOCALITY_DOMAIN: u32 = 6;
        let id = word >> 32;
        match word as u32 {
            DEVICE => Self::Device(id.try_into().ok()),
            DEVICE_LOCALITY_DOMAIN => Self::Device(Some(id as u8)),
            HOST..=HOST_NUMA_CURRENT => Self::Host,
            _ => Self::Device(None),
        }
    }
}

/// Fills in a call's own fields. None for a call that is not about GPU memory.
fn with_arguments(shape: Shape, record: &abi::CallRecord, event: Event) -> Option<Event> {
    let [first, second, third, fourth] = record.arguments;
    // A failed call leaves its outputs as they were.
    let [out, other_out] = if record.result == 0 { record.outputs } else { [0; 2] };
    Some(match shape {
        Shape::Alloc => Event { address: out, size: second, ..event },
        Shape::AllocOnStream => Event { address: out, size: second, stream: third, ..event },
        Shape::AllocFromPool => Event { address: out, size: second, stream: fourth, ..event },
        Shape::AllocPitched => Event {
            address: out,
            size: other_out.max(third).saturating_mul(fourth),
            aux: other_out,
            ..event
        },
        Shape::Create => match Location::of(record.outputs[1]) {
            Location::Device(device) => {
                Event { address: out, size: second, device: device.or(event.device), ..event }
            }
            // Its handle is released like any other, so a success would confuse readers.
            Location::Host if event.is_refusal() => {
                Event { op: Op::CuMemCreateOnHost, size: second, ..event }
            }
            Location::Host => return None,
        },
        Shape::RetainContext | Shape::CreateContext(_) => Event { address: out, ..event },
        Shape::DestroyContext if first == 0 => return None,
        Shape::DestroyContext => Event { pool: first, ..event },
        Shape::ResetDevice => Event { device: (first as u32).try_into().ok(), ..event },
        // In a context that the program created, it only clears the runtime's own state.
        Shape::ResetCurrentDevice if record.context != 0 => return None,
        Shape::ResetCurrentDevice | Shape::Nothing | Shape::Unsized | Shape::ErrorText => event,
        Shape::Free => Event { address: first, ..event },
        Shape::FreeOnStream => Event { address: first, stream: second, ..event },
        Shape::Range => Event { address: first, size: second, ..event },
        Shape::Map => Event { address: first, size: second, aux: fourth, ..event },
        Shape::Stream => Event { stream: first, ..event },
        Shape::Info => Event { address: out, size: other_out, ..event },
    })
}

impl Capture {
    pub(super) fn call_record(&mut self, record: &abi::CallRecord) -> io::Result<()> {
        let Some(call) = CALLS.get(usize::from(record.detail as u8)) else { return Ok(()) };
        let mut event = self.blank_event(&record.header, record.stacks);
        (event.op, event.result) = (call.op, record.result);
        event.duration_ns =
            record.header.time.saturating_sub(record.began) / DURATION_STEP_NS * DURATION_STEP_NS;
        if call.op.effect() == Effect::Allocates {
            event.pool = record.context;
        }
        if call.symbol.ends_with("_ptsz") {
            event.flags = event.flags | Flags::PER_THREAD_STREAM;
        }
        let mut by_allocator = false;
        let mut view = View::default();
        if let Some(process) = self.processes.get_mut(&event.pid) {
            let library = process.libraries.containing(event.pid, record.caller);
            event.library = self.writer.string(library);
            by_allocator = file_name(library).starts_with("libc10_cuda");
            view = process.view;
            if process.note.devices.len() == 1 {
                event.device = event.device.or(Some(0));
            }
        }
        let Some(event) = with_arguments(call.shape, record, event) else { return Ok(()) };
        self.event(&event)?;

        if event.flags.has(Flags::NESTED) {
            return Ok(());
        }
        // PyTorch is often refused, frees its cache and tries again. Its own OOM event tells.
        let has_own_event = by_allocator
            && self.level == Level::Tensor
            && event.op.effect() == Effect::Allocates
            && event.op != Op::CudaMallocAsync;
        if event.is_refusal() && !has_own_event || event.is_host_refusal() {
            self.incident();
        }
        if event.result == 0 && event.op.effect() == Effect::Allocates {
            self.device_used(&event);
        }
        if event.result == 0 && by_allocator && view == View::Stripped {
            self.segment_from_call(&event)?;
        }
        Ok(())
    }

    /// A stripped allocator's segments are the memory that it gets from CUDA.
    fn segment_from_call(&mut self, call: &Event) -> io::Result<()> {
        let Some(process) = self.processes.get_mut(&call.pid) else { return Ok(()) };
        let (op, size) = match call.op {
            Op::CudaMalloc | Op::CuMemAlloc => {
                process.segment_sizes.insert(call.address, call.size);
                (Op::SegmentAlloc, call.size)
            }
            Op::CudaFree | Op::CuMemFree => match process.segment_sizes.remove(&call.address) {
                Some(size) => (Op::SegmentFree, size),
                None => return Ok(()),
            },
            Op::CuMemMap => (Op::SegmentMap, call.size),
            Op::CuMemUnmap => (Op::SegmentUnmap, call.size),
            Op::CudaMemGetInfo | Op::CuMemGetInfo => {
                process.free_bytes = call.address;
                return Ok(());
            }
            _ => return Ok(()),
        };
        let Event { time_ns, pid, tid, device, address, stack, flags, .. } = *call;
        self.event(&Event {
            op,
            size,
            time_ns,
            pid,
            tid,
            device,
            address,
            stack,
            flags,
            ..Event::default()
        })
    }
}
