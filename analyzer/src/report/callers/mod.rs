//! The call sites that allocate most.

mod groups;

pub(crate) use groups::{CategoryGroup, Group, LayerGroup};

use super::{Analysis, SCHEMA_VERSION};
use crate::findings::{Culprit, Role, Share};
use crate::timeline::{CallSite, Timeline, is_allocator, sites};
use ingcap::{Effect, Frame, Op, StackId, StringId};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, clap::ValueEnum, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    /// Number of allocations or calls
    Calls,
    /// Time inside CUDA calls
    Time,
    /// Bytes allocated over the whole window
    Bytes,
    /// Bytes live at the peak
    #[default]
    #[value(alias = "live")]
    Peak,
    /// What the live tensors are for, at the OOM or else the peak
    Category,
    /// The layer that made them
    Layer,
}

#[derive(Debug, Serialize)]
pub(crate) struct Callers {
    pub schema_version: u32,
    pub by: Order,
    pub tensors: Vec<Caller>,
    pub cuda_calls: Vec<Caller>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub categories: Option<Vec<CategoryGroup>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Vec<LayerGroup>>,
}

/// One line of the user's code, added up over all processes and devices.
#[derive(Debug, Serialize)]
pub(crate) struct Caller {
    pub op: &'static str,
    pub calls: u64,
    /// Unknown for tensors.
    pub time_ns: Option<u64>,
    pub live_at_peak_bytes: u64,
    /// A driver allocation made without the CUDA runtime.
    pub bypasses_runtime: bool,
    pub caused_by_empty_cache: bool,
    /// Its `bytes` are those allocated over the whole window.
    #[serde(flatten)]
    pub site: Culprit,
}

/// The call, the user's lines, the library, and whether `empty_cache()` caused it.
type Key<'a> = (Op, Vec<Frame<'a>>, &'a str, bool);

/// Each row with the weight of the stack that it shows.
struct Table<'a>(BTreeMap<Key<'a>, (Caller, Weight)>);

/// The bytes that one stack held at the peak, and then those that it allocated.
type Weight = (u64, u64);

impl<'a> Table<'a> {
    /// A row shows the heaviest of its stacks.
    fn row(
        &mut self,
        timeline: &'a Timeline,
        op: Op,
        site: CallSite,
        weight: Weight,
    ) -> &mut Caller {
        let CallSite { stack, library, in_empty_cache, .. } = site;
        let lines = sites::own_lines(timeline.frames(stack));
        let key = (op, lines, timeline.symbols.string(library), in_empty_cache);
        let culprit = |bytes, count| {
            Culprit::new(timeline, Role::Allocated, Share { stack, library, bytes, count })
        };
        let (row, heaviest) = self.0.entry(key).or_insert_with(|| {
            let row = Caller {
                op: op.name(),
                calls: 0,
                time_ns: op.is_call().then_some(0),
                live_at_peak_bytes: 0,
                bypasses_runtime: op.is_driver_call()
                    && op.effect() == Effect::Allocates
                    && op != Op::CuMemCreate,
                caused_by_empty_cache: in_empty_cache,
                site: culprit(0, 0),
            };
            (row, weight)
        });
        if weight > *heaviest {
            (row.site, *heaviest) = (culprit(row.site.bytes, row.site.count), weight);
        }
        row
    }
}

fn site(stack: StackId, library: StringId) -> CallSite {
    CallSite { stack, library, nested: false, in_empty_cache: false }
}

impl Caller {
    fn add(&mut self, calls: u64, bytes: u64, time_ns: u64) {
        self.calls += calls;
        self.site.count = self.calls;
        self.site.bytes = self.site.bytes.saturating_add(bytes);
        self.time_ns = self.time_ns.map(|total| total.saturating_add(time_ns));
    }
}

pub(crate) fn callers(analysis: &Analysis, by: Order, top: usize) -> Callers {
    let mut table = Table(BTreeMap::new());
    for (recording, timeline) in &analysis.parts {
        let peak = |a: &crate::timeline::History| {
            if a.has_tensors { a.peak_allocated.at } else { a.fatal_or_peak().at }
        };
        let peaks: Vec<_> =
            timeline.allocators.iter().map(|allocator| (allocator, peak(allocator))).collect();
        // A segment is the live result of one of the allocator's own calls.
        let libraries = timeline
            .processes
            .iter()
            .flat_map(|process| process.calls.values())
            .flat_map(|stats| stats.sites.keys());
        let allocator = libraries
            .map(|site| site.library)
            .filter(|&library| is_allocator(&timeline.symbols, library))
            .min();
        let live = timeline.map_moments(recording, &peaks, |moment| {
            let mut live: BTreeMap<_, u64> = BTreeMap::new();
            let tensors = moment
                .live()
                .map(|block| ((Op::Alloc, block.tensor.stack, StringId::NONE), block.size));
            let segments = moment.segments.iter().filter_map(|view| {
                let op = if view.kind.is_expandable() { Op::CuMemCreate } else { Op::CudaMalloc };
                Some(((op, view.segment.stack, allocator?), view.segment.size))
            });
            for (key, size) in tensors.chain(segments).chain(
                moment.direct.iter().map(|call| ((call.op, call.stack, call.library), call.size)),
            ) {
                let total = live.entry(key).or_default();
                *total = total.saturating_add(size);
            }
            live
        });
        for ((op, stack, library), bytes) in live.into_iter().flatten() {
            let row = table.row(timeline, op, site(stack, library), (bytes, 0));
            row.live_at_peak_bytes = row.live_at_peak_bytes.saturating_add(bytes);
        }
        let tensors: BTreeMap<_, _> = (timeline.allocators.iter().enumerate())
            .flat_map(|(index, allocator)| {
                allocator.sites.iter().map(move |(stack, site)| ((*stack, index), site))
            })
            .collect();
        for ((stack, _), made) in tensors.into_iter().filter(|(_, made)| made.calls > 0) {
            table
                .row(timeline, Op::Alloc, site(stack, StringId::NONE), (0, made.bytes))
                .add(made.calls, made.bytes, 0);
        }
        for ((_, op), stats) in timeline.processes.iter().flat_map(|process| &process.calls) {
            for (site, load) in
                stats.sites.iter().filter(|(site, _)| !site.nested).collect::<BTreeMap<_, _>>()
            {
                table.row(timeline, *op, *site, (0, load.bytes)).add(
                    load.calls,
                    load.bytes,
                    load.total_ns,
                );
            }
        }
    }
    let mut rows: Vec<Caller> = table.0.into_values().map(|(row, _)| row).collect();
    rows.sort_by_key(|row| {
        let measure = match by {
            Order::Calls => row.calls,
            Order::Time => row.time_ns.unwrap_or(0),
            Order::Bytes => row.site.bytes,
            Order::Peak | Order::Category | Order::Layer => row.live_at_peak_bytes,
        };
        std::cmp::Reverse((measure, row.site.bytes, row.calls))
    });
    let (mut cuda_calls, mut tensors): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|row| row.time_ns.is_some());
    tensors.truncate(top);
    cuda_calls.truncate(top);
    Callers {
        schema_version: SCHEMA_VERSION,
        by,
        tensors,
        cuda_calls,
        categories: (by == Order::Category).then(|| groups::categories(analysis, top)),
        layers: (by == Order::Layer).then(|| groups::layers(analysis, top)),
    }
}
