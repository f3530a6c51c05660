//! One allocator's run as the tables that the scripts read. They hold no text from the capture.

use super::Chosen;
use super::bands::{Band, band_of, bands};
use super::stacks::{Interned, Stack, Stacks};
use super::stills::Still;
use super::table::{Column, Table, cell, optional};
use super::tiles::Cell;
use super::trace::{Holder, Life, SegmentLife, Trace};
use crate::allocator::rules::is_small;
use crate::program::{Phase, Step};
use crate::state::{Segment, State, Tensor};
use serde::Serialize;

pub(super) const PHASES: [Phase; 5] =
    [Phase::Setup, Phase::Forward, Phase::Backward, Phase::Optimizer, Phase::Inference];

#[derive(Serialize)]
pub(crate) struct Run {
    /// One value for each point.
    events: Column,
    times: Column,
    steps: Column,
    phases: Column,
    bands: Vec<Band>,
    exact: Vec<(u64, u64)>,
    tensors: Table,
    segments: Table,
    stills: Vec<StillTables>,
    lanes: Interned<Lane>,
}

#[derive(Serialize)]
struct StillTables {
    event: u64,
    segments: Table,
    blocks: Table,
    shares: Table,
}

/// The stream, pool and size class whose requests a segment serves.
#[derive(PartialEq, Eq, Hash, Serialize)]
struct Lane {
    /// As text, because JavaScript's numbers would round it.
    stream: String,
    in_pool: bool,
    serves_request: bool,
}

struct Packer<'a> {
    chosen: &'a Chosen<'a>,
    bands: Vec<Band>,
    stacks: &'a mut Stacks,
    lanes: Interned<Lane>,
}

pub(super) fn run(
    chosen: &Chosen,
    steps: &[Step],
    trace: Trace,
    stills: &[Still],
    stacks: &mut Stacks,
) -> Run {
    let bands = bands(chosen.history, &trace.points);
    let mut packer = Packer { chosen, bands, stacks, lanes: Interned::default() };
    let positions = || trace.points.iter().map(|point| point.mark.at);
    let worked_until = chosen.history.fatal().map(|failure| failure.mark.at);
    let worked_until = worked_until.or(steps.last().map(|step| step.end)).unwrap_or_default();
    let (numbers, phases): (Vec<i64>, Vec<i64>) = positions()
        .map(|at| match at.events <= worked_until.events {
            true => step_and_phase(steps, at.events),
            false => (None, None),
        })
        .map(|(step, phase)| {
            (optional(step), optional(PHASES.iter().position(|&p| Some(p) == phase)))
        })
        .unzip();
    Run {
        events: positions().map(|at| cell(at.events)).collect(),
        // Threads race to their clocks, and the axis must not run backwards.
        times: (positions().scan(0, |latest, at| {
            *latest = at.time_ns.max(*latest);
            Some(cell(*latest))
        }))
        .collect(),
        steps: numbers.into_iter().collect(),
        phases: phases.into_iter().collect(),
        stills: stills.iter().map(|still| packer.still(still)).collect(),
        tensors: packer.tensors(&trace.lives),
        segments: packer.segments(&trace.segments),
        exact: trace.exact,
        bands: packer.bands,
        lanes: packer.lanes,
    }
}

fn step_and_phase(steps: &[Step], event: u64) -> (Option<u64>, Option<Phase>) {
    match steps[..steps.partition_point(|step| step.start.events <= event)].last() {
        Some(step) => {
            let begun = step.passes.partition_point(|pass| pass.start.events <= event);
            (step.number, step.passes[..begun].last().map(|pass| pass.phase))
        }
        None => (None, (!steps.is_empty()).then_some(Phase::Setup)),
    }
}

impl Packer<'_> {
    fn tensors(&mut self, lives: &[Life]) -> Table {
        #[rustfmt::skip]
        let names = [
            "born", "lasted", "waited", "born_ns", "lasted_ns", "address", "size", "requested",
            "band", "layer", "stack", "stranded", "slept",
        ];
        let row = |life: &Life| {
            let Life { holder, tensor, address, born, freed, .. } = *life;
            let layer = self.chosen.program.layer(&tensor).filter(|_| holder != Holder::Outside);
            [
                cell(born),
                optional(freed.map(|at| at.events.saturating_sub(born))),
                optional(freed.zip(life.reusable).map(|(at, then)| then.saturating_sub(at.events))),
                cell(tensor.time_ns),
                optional(freed.map(|at| at.time_ns.saturating_sub(tensor.time_ns))),
                cell(address),
                cell(life.size),
                cell(tensor.requested),
                optional(band_of(&self.bands, holder)),
                optional(layer),
                self.stacks.of(self.chosen, tensor.stack).into(),
                cell(self.stranded(address, &tensor)),
                life.slept.into(),
            ]
        };
        Table::new(names, lives.iter().map(row))
    }

    fn segments(&mut self, lives: &[SegmentLife]) -> Table {
        #[rustfmt::skip]
        let names = [
            "born", "gone", "made_ns", "address", "size", "page", "phase", "in_private_pool",
            "stack", "lane",
        ];
        let row = |&SegmentLife { segment, kind, born, gone }: &SegmentLife| {
            [
                cell(born),
                optional(gone),
                cell(segment.time_ns),
                cell(segment.address),
                cell(segment.size),
                kind.page.into(),
                kind.phase.into(),
                kind.private.into(),
                self.stacks.of(self.chosen, segment.stack).into(),
                self.lane(&segment, kind.small),
            ]
        };
        Table::new(names, lives.iter().map(row))
    }

    fn still(&mut self, still: &Still) -> StillTables {
        let shares = still.shares.iter().map(|(origin, amount)| {
            let stack = origin.stack.map_or(Stack::LEFT_OUT, |id| self.stacks.of(self.chosen, id));
            let (band, layer) = (band_of(&self.bands, origin.holder), origin.layer);
            [optional(band), optional(layer), stack.into(), cell(amount.bytes), cell(amount.blocks)]
        });
        let shares = Table::new(["band", "layer", "stack", "bytes", "blocks"], shares);
        let segments = still.tiles.iter().map(|tile| {
            let stack = self.stacks.of(self.chosen, tile.first.stack).into();
            [cell(tile.segments), cell(tile.pinned), stack, self.lane(&tile.first, tile.small)]
        });
        let segments = Table::new(["segments", "pinned", "stack", "lane"], segments);
        let cells = (still.tiles.iter().enumerate())
            .flat_map(|(index, tile)| tile.cells.iter().map(move |each| (index, each)));
        #[rustfmt::skip]
        let names = [
            "tile", "size", "blocks", "idle", "largest_hole", "band", "layer", "stack", "stranded",
            "pending",
        ];
        let blocks = Table::new(names, cells.map(|(tile, each)| self.block(tile, each)));
        StillTables { event: still.event, segments, blocks, shares }
    }

    fn block(&mut self, tile: usize, each: &Cell) -> [i64; 10] {
        let (used, program) = (each.largest_used, self.chosen.program);
        let holder = used.map(|block| Holder::Tensor(program.category(&block.tensor)));
        [
            cell(tile),
            cell(each.bytes),
            cell(each.blocks),
            cell(each.idle),
            cell(each.largest_hole),
            optional(holder.and_then(|holder| band_of(&self.bands, holder))),
            optional(used.and_then(|block| program.layer(&block.tensor))),
            used.map_or(Stack::UNRECORDED, |block| self.stacks.of(self.chosen, block.tensor.stack))
                .into(),
            cell(used.map_or(0, |block| self.stranded(block.address, &block.tensor))),
            used.is_some_and(|block| block.state == State::Pending).into(),
        ]
    }

    fn stranded(&self, address: u64, tensor: &Tensor) -> u64 {
        self.chosen.pins.get(&(address, tensor.time_ns)).copied().unwrap_or(0)
    }

    fn lane(&mut self, segment: &Segment, small: bool) -> i64 {
        // No hole can serve a call that was made outside the allocator.
        let request = self.chosen.history.fatal().map(|failure| failure.request());
        let wanted =
            request.filter(|r| !r.op.is_call()).map(|r| (r.stream, r.pool, is_small(r.size)));
        cell(self.lanes.add(Lane {
            stream: format!("{:x}", segment.stream),
            in_pool: segment.pool != 0,
            serves_request: wanted == Some((segment.stream, segment.pool, small)),
        }))
    }
}
