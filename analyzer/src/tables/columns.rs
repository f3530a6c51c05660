//! The tables and their columns. The descriptions here are the reference that users read.

use super::context::Context;
use super::cursor::{Column, Definition};
use super::lives::{Allocations, End, Life, Segments};
use super::outline::kind_name;
use super::sources::{Events, FrameRow, Frames, ProcessRow, Processes, StepRow, Steps};
use super::{Cell, Heading, Table, Type};
use crate::input::facts::{address_of, second_figure};
use crate::program::Program;
use crate::state::{Tensor, is_allocator};
use crate::timeline::sites::is_library;
use ingcap::{Effect, Event, Flags, Op};

/// Those that are usually small come last.
pub(crate) static TABLES: [&dyn Table; 6] = [
    &Definition::<Events> {
        name: "events",
        about: "One row for each event of PyTorch's allocator and each CUDA call.",
        columns: events,
    },
    &Definition::<Allocations> {
        name: "allocations",
        about: "One row for each tensor, and for memory taken straight from CUDA.",
        columns: allocations,
    },
    &Definition::<Segments> {
        name: "segments",
        about: "One row for each segment of PyTorch's cache, or mapped range of an expandable one.",
        columns: segments,
    },
    &Definition::<Steps> {
        name: "steps",
        about: "One row for each turn of the job's loop, in each process and on each device.",
        columns: steps,
    },
    &Definition::<Frames> {
        name: "frames",
        about: "One row for each frame of each Python stack.",
        columns: frames,
    },
    &Definition::<Processes> {
        name: "processes",
        about: "One row for each recorded process.",
        columns: processes,
    },
];

macro_rules! columns {
    (|$row:pat_param, $context:pat_param| $($name:literal $kind:ident $about:literal => $value:expr;)*) => {
        vec![$(Column {
            heading: Heading { name: $name, kind: Type::$kind, about: $about, costly: false },
            #[allow(unused_variables)]
            get: |$row, $context| Cell::from($value),
        }),*]
    };
}

macro_rules! integer_cells {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Cell<'_> {
            fn from(value: $integer) -> Self {
                Cell::Integer(i64::try_from(i128::from(value)).unwrap_or(i64::MAX))
            }
        }
    )*};
}
integer_cells!(bool, u8, u32, i32, u64);

/// In a capture, an empty string means unknown.
impl<'a> From<&'a str> for Cell<'a> {
    fn from(text: &'a str) -> Self {
        if text.is_empty() { Cell::Null } else { Cell::Text(text) }
    }
}

impl<'a, T: Into<Cell<'a>>> From<Option<T>> for Cell<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Cell::Null, Into::into)
    }
}

trait HasEvent {
    fn event(&self) -> &Event;
}

impl HasEvent for Event {
    fn event(&self) -> &Event {
        self
    }
}

impl HasEvent for Life {
    fn event(&self) -> &Event {
        &self.event
    }
}

fn events() -> Vec<Column<Event>> {
    let own: Vec<Column<Event>> = columns! { |event, context|
        "timestamp" Integer "Nanoseconds since the capture began; for a call, when it returned" => event.time_ns;
        "op" Text "alloc, free_requested, free_completed, segment_alloc, segment_free, segment_map, segment_unmap, oom, empty_cache, totals, pool_release, or a call such as cudaMalloc or cuMemCreate" => event.op.name();
        "size" Integer "Bytes requested; total bytes for MemGetInfo, reserved bytes for totals" => Some(event.size).filter(|&size| size > 0);
        "address" Integer "Device address, or the handle for cuMemCreate and cuMemRelease" => address_of(event);
        "arg0" Integer "The address for a call that frees, else the size" => if event.op.effect() == Effect::Frees { event.address } else { event.size };
        "arg1" Integer "Free bytes for oom and MemGetInfo, allocated bytes for totals, the handle for cuMemMap, or a pitch" => second_figure(event);
        "duration_ns" Integer "How long a call took" => Some(event.duration_ns).filter(|&ns| ns > 0);
        "result" Integer "A call's error code: 0 is success and 2 is out of memory" => event.op.is_call().then_some(event.result);
        "nested" Integer "1 for a driver call inside a runtime call that has a row too" => event.flags.has(Flags::NESTED);
        "library" Text "The native library that made a call" => context.symbols.string(event.library);
        "unix_ns" Integer "timestamp by the node's wall clock" => wall_clock(event.time_ns, context);
    };
    with_place(with_origin(own))
}

fn wall_clock(time_ns: u64, context: &Context) -> Option<u64> {
    (context.started_unix_ns > 0).then(|| context.started_unix_ns.saturating_add(time_ns))
}

fn allocations() -> Vec<Column<Life>> {
    let own: Vec<Column<Life>> = columns! { |life, context|
        "op" Text "alloc for a tensor, else the CUDA call" => life.event.op.name();
        "size" Integer "Bytes requested, before PyTorch rounds them" => life.event.size;
        "pending_ns" Integer "How long a freed tensor's block waited for other streams" => match life.end {
            End::Freed(done) => life.free_requested_ns.map(|asked| done.saturating_sub(asked)),
            _ => None,
        };
        "library" Text "The native library that made a call" => context.symbols.string(life.event.library);
    };
    let purpose: Vec<Column<Life>> = columns! { |life, context|
        "category" Text "What a tensor is for: parameters, gradients, optimizer, activations, temporaries, kv_cache, communication, workspace, retained or other" => tensor(life, context).map(|(program, tensor)| program.category(&tensor).name());
        "layer" Integer "The layer whose forward pass made it, from 1; in a long run, known only around the OOM or the peak" => tensor(life, context).and_then(|(program, tensor)| Some(program.layer(&tensor)? as u64));
    };
    with_costly(with_lifetime(own), purpose)
}

fn tensor<'a>(life: &Life, context: &'a Context) -> Option<(&'a Program, Tensor)> {
    let Event { op, size, stack, time_ns, library, .. } = life.event;
    let pooled = op == Op::CudaMallocAsync && is_allocator(&context.symbols, library);
    let outline = (op == Op::Alloc || pooled).then(|| context.outline(&life.event))??;
    Some((&outline.program, Tensor { requested: size, stack, time_ns }))
}

fn segments() -> Vec<Column<Life>> {
    with_lifetime(columns! { |life, _|
        "size" Integer "Bytes" => life.event.size;
        "expandable" Integer "1 for a mapped range" => life.event.op == Op::SegmentMap;
    })
}

fn with_lifetime(own: Vec<Column<Life>>) -> Vec<Column<Life>> {
    let mut all: Vec<Column<Life>> = columns! { |life, _|
        "timestamp" Integer "When it was allocated; NULL if before recording began" => life.began_ns;
        "freed_at" Integer "When it was freed; NULL if it was not" => life.freed_ns();
        "lifetime_ns" Integer "freed_at less timestamp" => life.freed_ns().zip(life.began_ns).map(|(to, from)| to.saturating_sub(from));
        "state" Text "freed, live, pending (freed, not yet reusable), exited (held until its process ended) or unknown (events were lost)" => life.state();
        "address" Integer "Device address, or the handle for cuMemCreate" => life.event.address;
    };
    all.extend(own);
    with_place(with_origin(all))
}

fn with_place<R: HasEvent>(own: Vec<Column<R>>) -> Vec<Column<R>> {
    fn step<'a>(event: &Event, context: &'a Context) -> Option<&'a crate::program::Step> {
        context.outline(event)?.step_at(event.time_ns)
    }
    let place: Vec<Column<R>> = columns! { |row, context|
        "step" Integer "The step at timestamp, counted from 1 among those of its kind" => step(row.event(), context).and_then(|step| step.number);
        "step_kind" Text "That step's kind, as in steps" => step(row.event(), context).map(|step| kind_name(step.kind));
        "phase" Text "setup, forward, backward, optimizer or inference" => context.outline(row.event()).and_then(|outline| Some(outline.phase_at(row.event().time_ns)?.name()));
    };
    with_costly(own, place)
}

fn with_costly<R>(mut own: Vec<Column<R>>, mut more: Vec<Column<R>>) -> Vec<Column<R>> {
    more.iter_mut().for_each(|column| column.heading.costly = true);
    own.extend(more);
    own
}

fn with_origin<R: HasEvent>(mut own: Vec<Column<R>>) -> Vec<Column<R>> {
    let origin: Vec<Column<R>> = columns! { |row, context|
        "pid" Integer "Process id; 0 for a snapshot" => row.event().pid;
        "tid" Integer "Thread id" => Some(row.event().tid).filter(|&tid| tid > 0);
        "device" Integer "The process's own device number" => row.event().device;
        "stream" Integer "CUDA stream; 0 is the default" => row.event().stream;
        "pool" Integer "PyTorch's pool id (a, b) as a << 32 | b; 0 is the default" => row.event().pool;
        "call_site" Text "file:line of the innermost frame that is not library code" => context.site(row.event().stack).map(|site| site.text.as_str());
        "file" Text "The call site's file" => context.site(row.event().stack).map(|site| site.file.as_str());
        "line" Integer "The call site's line" => context.site(row.event().stack).map(|site| site.line);
        "function" Text "The call site's function" => context.site(row.event().stack).map(|site| site.function.as_str());
        "stack_id" Integer "The whole stack, in frames" => context.stack_id(row.event().stack);
        "rank" Integer "The rank that a launcher gave the process" => context.ranks.get(&row.event().pid).copied();
    };
    own.extend(origin);
    with_capture(own)
}

fn with_capture<R>(mut own: Vec<Column<R>>) -> Vec<Column<R>> {
    let capture: Vec<Column<R>> = columns! { |_, context|
        "node" Text "Host name" => context.node.as_str();
        "capture" Text "Id of the recording; pid and stack_id are unique only within one" => context.capture.as_str();
    };
    own.extend(capture);
    own
}

fn steps() -> Vec<Column<StepRow>> {
    with_capture(columns! { |row, _|
        "step" Integer "Counted from 1 among the recorded steps of its kind" => row.number;
        "step_kind" Text "training, inference, decoding (one token), loop (it calls no model) or undecided (a first forward pass, cut short)" => kind_name(row.kind);
        "timestamp" Integer "When its first tensor was allocated" => row.time_ns.start;
        "duration_ns" Integer "Until the next step, or for the last one until its last tensor" => row.time_ns.end.saturating_sub(row.time_ns.start);
        "peak_bytes" Integer "The most that was allocated during it" => row.peak;
        "floor_bytes" Integer "The least; a leak makes it rise from step to step" => row.floor;
        "forward_passes" Integer "More than 1 with gradient accumulation or generation" => row.forward_passes;
        "pid" Integer "Process id; 0 for a snapshot" => row.pid;
        "device" Integer "The process's own device number" => row.device;
        "rank" Integer "The rank that a launcher gave the process" => row.rank;
    })
}

fn frames() -> Vec<Column<FrameRow>> {
    with_capture(columns! { |row, context|
        "stack_id" Integer "As in the other tables" => context.stack_id(row.stack);
        "depth" Integer "0 is the innermost frame" => row.depth;
        "file" Text "Path of the source file" => row.frame(context).map(|frame| frame.file);
        "line" Integer "The line that was executing" => row.frame(context).map(|frame| frame.line);
        "function" Text "Function name" => row.frame(context).map(|frame| frame.function);
        "is_library" Integer "1 for an installed package or the standard library" => row.frame(context).map(|frame| is_library(frame.file));
    })
}

fn processes() -> Vec<Column<ProcessRow>> {
    with_capture(columns! { |row, _|
        "pid" Integer "Process id; 0 for a snapshot" => row.process.pid;
        "parent" Integer "The parent's pid" => Some(row.process.parent).filter(|&pid| pid > 0);
        "name" Text "Process name" => row.process.name.as_str();
        "command" Text "Command line" => row.command.as_str();
        "seen_at" Integer "When the recorder first saw it" => row.seen_ns;
        "exited_at" Integer "When it ended" => row.exit.map(|(time_ns, _)| time_ns);
        "exit_code" Integer "Its exit status" => row.exit.and_then(|(_, exit)| exit.code);
        "exit_signal" Integer "The signal that ended it" => row.exit.and_then(|(_, exit)| exit.signal);
        "python" Text "Python's version" => row.process.python.as_str();
        "torch" Text "PyTorch's version" => row.process.torch.as_str();
        "settings" Text "The allocator settings string applied last" => row.settings.as_str();
        "environment" Text "The recorded variables, as a JSON object" => row.environment.as_str();
        "container" Text "Container id" => row.process.container.as_str();
        "rank" Integer "The rank that a launcher gave the process" => row.process.rank();
    })
}
