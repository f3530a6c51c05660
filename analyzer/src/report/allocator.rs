//! One allocator's figures.

use super::Who;
use crate::findings::fragmentation::onset_ns;
pub(super) use crate::findings::live_sites;
use crate::findings::situation::Situation;
use crate::findings::{Culprit, Evidence, Role, Share};
use crate::forecast::Need;
use crate::program::{Phase, Split};
use crate::timeline::{History, Ledger, Moment};
use ingcap::Missing;
use serde::Serialize;

/// The points in `Fragmentation::over_time`.
const POINTS: usize = 48;
/// The JSON has this many of `live_sites`.
const LISTED_SITES: usize = 10;

/// Tensor figures are `None` where the allocator's own events were not recorded.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct AllocatorReport {
    #[serde(flatten)]
    pub who: Who,
    pub process: String,
    pub container: Option<String>,
    pub gpu: Option<String>,
    pub allocations: u64,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: u64,
    pub ooms: u64,
    pub retries: u64,
    /// Whether times are real, and not just an order.
    pub timed: bool,
    /// How many began.
    pub steps: Option<u64>,
    pub focus: Focus,
    /// The request that the job did not get past.
    pub failed_request: Option<Request>,
    pub ledger: LedgerReport,
    /// For a job that ended with an error on a full GPU, where no request was seen to fail.
    pub ledger_at_end: Option<LedgerReport>,
    /// What the ledger's live tensors were for.
    pub categories: Option<Split>,
    /// Where in the program the ledger was taken.
    #[serde(rename = "place")]
    pub situation: Situation,
    /// What the step that died would have needed in all.
    pub need: Option<Need>,
    /// For a job that did not die: what was free at its peak, or cache that could be given back.
    pub room_left_bytes: Option<u64>,
    pub fragmentation: Option<Fragmentation>,
    /// What was live when the ledger was taken.
    #[serde(serialize_with = "first_few")]
    pub live_sites: Vec<Culprit>,
    #[serde(skip)]
    pub failed_unix_ns: Option<u64>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Focus {
    pub at: &'static str,
    pub time_ns: u64,
    pub step: Option<u64>,
    pub phase: Option<Phase>,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: u64,
    pub inactive_split_bytes: Option<u64>,
    pub largest_free_block_bytes: Option<u64>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Request {
    /// `oom`, or the CUDA call that failed.
    pub op: &'static str,
    #[serde(flatten)]
    pub site: Culprit,
    /// The largest free block in the request's stream, pool and size class.
    pub largest_usable_block_bytes: Option<u64>,
    /// Where the request has no stack: the last line that allocated before it.
    pub nearest_line: Option<Culprit>,
    /// In a backward pass: a tensor of the same size from the forward pass.
    pub same_size_as: Option<Culprit>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct LedgerReport {
    /// `oom`, `peak` or `end`.
    pub at: &'static str,
    pub time_ns: u64,
    pub total_bytes: Option<u64>,
    pub largest_free_block_bytes: Option<u64>,
    /// Where the total is known, the known rows add up to it.
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Row {
    pub name: &'static str,
    pub label: &'static str,
    pub bytes: Option<u64>,
    /// What PyTorch counts and the GPU does not hold. It is no part of the total.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub off_gpu_bytes: Option<u64>,
}

impl Serialize for Situation {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json {
            step: Option<u64>,
            phase: Option<Phase>,
            layer: Option<usize>,
            layers: Option<usize>,
            bytes_per_layer: Option<u64>,
            /// The step's input against the median of the steps before it. Only at an OOM.
            times_median: Option<f64>,
        }
        let Self { step, phase, layer, layers, size, .. } = *self;
        let (layers, bytes_per_layer) =
            (layers.and_then(|it| it.total), layers.map(|it| it.kept_each));
        let times_median = size.map(|size| round(size.times_median));
        Json { step, phase, layer, layers, bytes_per_layer, times_median }.serialize(out)
    }
}

/// Idle but pinned cache as a share of reserved memory.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Fragmentation {
    /// When the ledger was taken.
    pub share: f64,
    pub onset_ns: Option<u64>,
    /// Times, and the share then, up to the focus.
    pub over_time: Vec<(u64, f64)>,
}

impl AllocatorReport {
    pub fn new(evidence: &Evidence, who: Who) -> Self {
        let Evidence { timeline, history: allocator, process, .. } = *evidence;
        let (fatal, fatal_or_peak, focus) =
            (evidence.fatal(), allocator.fatal_or_peak(), allocator.fatal_or_end());
        let tensors = |bytes: u64| allocator.has_tensors.then_some(bytes);
        let whole = !timeline.lacks_totals(allocator);
        let laid_out = |moment: &Moment, bytes: u64| {
            tensors(bytes).filter(|_| whole && !moment.counters.partial)
        };
        let largest = |moment: &Moment| laid_out(moment, moment.largest_hole(|_| true));
        let ledger = |at, ledger: &Ledger, moment: &Moment| LedgerReport {
            at,
            time_ns: moment.at.time_ns,
            total_bytes: ledger.total,
            largest_free_block_bytes: largest(moment),
            rows: rows(ledger, whole && (allocator.has_tensors || allocator.own_calls == 0)),
        };
        let program = &evidence.program;
        let at_focus = program
            .locate(allocator.last_allocation.filter(|_| fatal.is_none()).unwrap_or(*focus).at);
        Self {
            who,
            process: process.info.name.clone(),
            container: Some(process.info.container.clone()).filter(|name| !name.is_empty()),
            gpu: allocator.gpu.as_ref().map(|gpu| gpu.name.clone()),
            allocations: allocator.allocations,
            peak_allocated_bytes: tensors(allocator.peak_allocated.counters.allocated),
            peak_reserved_bytes: allocator.peak_reserved.counters.reserved,
            ooms: allocator.ooms.count,
            retries: allocator.retries.count,
            timed: !timeline.lacks(allocator, Missing::Times)
                && !timeline.lacks(allocator, Missing::Trace),
            steps: program.step_count(),
            focus: Focus {
                at: if fatal.is_some() { "oom" } else { "end" },
                time_ns: focus.at.time_ns,
                step: at_focus.step.and_then(|step| step.number),
                phase: fatal.map_or(at_focus.phase, |shortfall| shortfall.situation.phase),
                allocated_bytes: tensors(focus.counters.allocated),
                reserved_bytes: focus.counters.reserved,
                inactive_split_bytes: laid_out(
                    &evidence.at_fatal_or_end,
                    focus.counters.inactive_split,
                ),
                largest_free_block_bytes: largest(&evidence.at_fatal_or_end),
            },
            failed_request: fatal.map(|shortfall| Request {
                nearest_line: shortfall.nearest_line(evidence),
                same_size_as: shortfall.same_size_as(evidence),
                op: shortfall.request.op.name(),
                site: Culprit::new(timeline, Role::AskedFor, Share::from(shortfall.request)),
                largest_usable_block_bytes: laid_out(
                    &evidence.at_fatal_or_peak,
                    evidence.at_fatal_or_peak.largest_usable(&shortfall.request),
                )
                .filter(|_| !shortfall.request.op.is_call()),
            }),
            ledger: ledger(
                if fatal.is_some() { "oom" } else { "peak" },
                &allocator.ledger(fatal_or_peak),
                &evidence.at_fatal_or_peak,
            ),
            ledger_at_end: (evidence.ending.as_ref())
                .filter(|ending| ending.crashed && ending.scarce().is_some())
                .map(|ending| ledger("end", &ending.ledger, &ending.moment)),
            categories: allocator.has_tensors.then(|| program.split(&evidence.at_fatal_or_peak)),
            situation: fatal.map_or_else(
                || Situation {
                    began_late: timeline.lacks(allocator, Missing::Start),
                    ..Situation::at(program, fatal_or_peak.at)
                },
                |it| it.situation,
            ),
            need: fatal.and_then(|shortfall| shortfall.need),
            room_left_bytes: Some(allocator.ledger(fatal_or_peak))
                .filter(|_| fatal.is_none() && allocator.has_tensors && !evidence.searched)
                .and_then(|ledger| {
                    let capped =
                        allocator.cap_bytes().map(|cap| cap.saturating_sub(ledger.reserved()));
                    Some(ledger.free?.min(capped.unwrap_or(u64::MAX)) + ledger.releasable)
                }),
            fragmentation: laid_out(&evidence.at_fatal_or_peak, 0).map(|_| Fragmentation {
                share: round(fatal_or_peak.counters.fragmentation()),
                onset_ns: onset_ns(allocator, fatal_or_peak),
                over_time: over_time(allocator),
            }),
            live_sites: live_sites(timeline, &evidence.at_fatal_or_peak),
            failed_unix_ns: evidence.failed_unix_ns(),
        }
    }

    pub fn row(&self, name: &str) -> Option<u64> {
        self.ledger.rows.iter().find(|row| row.name == name)?.bytes
    }
}

fn first_few<S: serde::Serializer>(sites: &[Culprit], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(sites.iter().take(LISTED_SITES))
}

/// The ledger's rows in order. Two more appear only where the capture cannot split an amount,
/// and one where memory is asleep.
pub(crate) fn rows(ledger: &Ledger, tensors_known: bool) -> Vec<Row> {
    let row = |name, label, bytes| Row { name, label, bytes, off_gpu_bytes: None };
    let inside = |bytes: u64| tensors_known.then_some(bytes);
    let idle = |bytes: u64| inside(bytes).filter(|_| !ledger.driver_pool);
    let mut rows = vec![
        row("live", "Live tensors", inside(ledger.live)),
        row("rounding", "Rounding", inside(ledger.rounding)),
        row("pending", "Pending frees", inside(ledger.pending)),
        row("pinned", "Idle but pinned cache", idle(ledger.pinned)),
        row("releasable", "Releasable cache", idle(ledger.releasable)),
    ];
    if ledger.unknown > 0 {
        rows.push(row("unknown", "Reserved, layout unknown", Some(ledger.unknown)));
    }
    rows.push(row(
        "outside",
        if ledger.driver_pool { "Outside PyTorch, or idle in its pool" } else { "Outside PyTorch" },
        ledger.outside.or((ledger.direct > 0).then_some(ledger.direct)),
    ));
    rows.push(row("others", "Other processes", ledger.others));
    if ledger.unattributed > 0 {
        let label =
            if ledger.free.is_some() { "Outside, owner unknown" } else { "Free or held elsewhere" };
        rows.push(row("unattributed", label, Some(ledger.unattributed)));
    }
    rows.push(row("free", "Free", ledger.free));
    if ledger.asleep > 0 {
        let off_gpu_bytes = Some(ledger.asleep);
        rows.push(Row { off_gpu_bytes, ..row("asleep", "Asleep, and off the GPU", Some(0)) });
    }
    rows
}

fn over_time(allocator: &History) -> Vec<(u64, f64)> {
    let until = allocator
        .fatal()
        .map(|failure| failure.mark)
        .or(allocator.last_allocation)
        .unwrap_or(allocator.end);
    let samples =
        &allocator.series[..allocator.series.partition_point(|sample| sample.start <= until.at)];
    let stretches = samples.chunks(samples.len().div_ceil(POINTS).max(1));
    let mut points: Vec<_> = stretches
        .filter_map(|stretch| stretch.iter().max_by_key(|sample| sample.peak.active()))
        .map(|sample| (sample.start.time_ns, round(sample.peak.fragmentation())))
        .collect();
    points.push((until.at.time_ns, round(until.counters.fragmentation())));
    points
}

fn round(share: f64) -> f64 {
    (share * 1e4).round() / 1e4
}
