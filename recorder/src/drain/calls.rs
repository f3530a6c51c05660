//! Records of runtime and driver calls.

use super::capture::Capture;
use crate::cli::Level;
use crate::discover::View;
use crate::discover::cuda::{CALLS, Shape};
use crate::discover::procfs::file_name;
use ingcap::{Effect, Event, Flags, Op};
use ingero_probes as abi;
use std::io;

const CU_MEM_LOCATION_TYPE_DEVICE: u32 = 1;

/// Fills in a call's own fields. None for a call that is not about GPU memory.
fn with_arguments(shape: Shape, record: &abi::CallRecord, event: Event) -> Option<Event> {
    let [first, second, third, fourth, _] = record.arguments;
    // A failed call leaves its outputs as they were.
    let [out, other_out] = if record.result == 0 { record.outputs } else { [0; 2] };
    Some(match shape {
        Shape::Nothing => event,
        Shape::Alloc => Event { address: out, size: second, ..event },
        Shape::AllocOnStream => Event { address: out, size: second, stream: third, ..event },
        Shape::AllocFromPool => Event { address: out, size: second, stream: fourth, ..event },
        Shape::AllocPitched => Event {
            address: out,
            size: other_out.max(third).saturating_mul(fourth),
            aux: other_out,
            ..event
        },
        Shape::Create => {
            let location = record.outputs[1];
            // NCCL also makes host memory this way.
            if location as u32 > CU_MEM_LOCATION_TYPE_DEVICE {
                return None;
            }
            let device = u8::try_from(location >> 32).ok().filter(|_| location != 0);
            Event { address: out, size: second, device: device.or(event.device), ..event }
        }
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
        event.duration_ns = record.header.time.saturating_sub(record.began) / 100 * 100;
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
        let has_own_event =
            by_allocator && self.level == Level::Tensor && event.op != Op::CudaMallocAsync;
        if event.is_refusal() && !has_own_event {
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
