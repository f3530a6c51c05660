//! The report of `plan`: the largest size that fits, and what one size needs.

use super::{Analysis, SCHEMA_VERSION};
use crate::findings::{Culprit, Role, Share};
use crate::forecast::plan::{Assumed, Lean, Planner, Refusal};
use crate::forecast::{Basis, Conditions, Prospect, Unseen};
use crate::program::{Program, Split};
use crate::timeline::{History, Timeline};
use crate::whatif::{Capacity, Card, check_conf};
use anyhow::{Result, bail, ensure};
use ingcap::Source;
use rayon::prelude::*;
use serde::Serialize;

/// Without a size, the answer is in hundredths of the recorded one.
const PERCENT: f64 = 0.01;
/// A setting is worth a mention if it lets the size grow by this factor.
const NOTABLY_MORE: f64 = 1.02;
const CURVE_POINTS: u64 = 12;

#[derive(Debug, Clone, Default)]
pub(crate) struct Question {
    /// The batch size or length of each input. One input needs none.
    pub sizes: Vec<u64>,
    pub at: Option<u64>,
    pub changes: Vec<Assumed>,
    pub conf: Option<String>,
    pub capacity: Option<Capacity>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Plan {
    pub schema_version: u32,
    pub synthetic: bool,
    /// The largest size that we would bet on. It is null if none fits, or if no size was given.
    pub largest: Option<u64>,
    /// Smaller sizes from the first of these to the second may strand so much that they do not fit.
    pub avoid: Option<[u64; 2]>,
    /// From one capture: the size that we would bet on, and the largest that may still run.
    pub range: Option<[Option<u64>; 2]>,
    /// The same without a size, in percent of the recorded one.
    pub range_percent: Option<[Option<u64>; 2]>,
    /// The size that the next four fields describe.
    pub at: Option<u64>,
    pub outcome: &'static str,
    pub peak_allocated_bytes: u64,
    pub categories: Split,
    pub headroom_bytes: Option<u64>,
    pub basis: Basis,
    /// The most that PyTorch's allocator may hold.
    pub capacity_bytes: u64,
    pub sizes: Vec<u64>,
    pub changes: Vec<Assumed>,
    pub conf: String,
    pub quadratic: bool,
    pub steps_vary: bool,
    pub unseen: Unseen,
    /// The peak at sizes from small to past the largest.
    pub curve: Vec<Point>,
    #[serde(skip)]
    pub prospect: Prospect,
    #[serde(skip)]
    pub card: Option<Card>,
    /// What expandable segments would raise `largest` to, if that is notably more.
    pub largest_with_expandable_segments: Option<u64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Point {
    pub size: u64,
    pub peak_allocated_bytes: u64,
    pub categories: Split,
}

/// A refusal, with what it takes to name things.
#[derive(Debug)]
pub(crate) struct Refused {
    pub why: Refusal,
    pub names: Vec<String>,
    pub line: Option<Culprit>,
}

impl std::error::Error for Refused {}

/// Each analysis is one input. Of its allocators, the one that failed or held most is planned for.
pub(crate) fn plan(inputs: &[Analysis], question: &Question) -> Result<Plan> {
    let Question { sizes, changes, .. } = question;
    ensure!(
        sizes.len() == inputs.len() || (sizes.is_empty() && inputs.len() == 1),
        "--sizes must give the batch size or length of each input, in order: {} given for {}",
        sizes.len(),
        crate::units::counted(inputs.len() as u64, "input"),
    );
    ensure!(
        !sizes.is_empty() || question.at.is_none(),
        "--at needs --sizes, to say what size the capture had"
    );
    ensure!(sizes.iter().chain(&question.at).all(|&size| size > 0), "a size cannot be 0");
    let read: Vec<(&Timeline, &History, Program)> =
        inputs.par_iter().map(fullest).collect::<Result<_>>()?;
    let samples: Vec<(&Program, u64)> = (read.iter().enumerate())
        .map(|(index, (.., program))| (program, sizes.get(index).copied().unwrap_or(1)))
        .collect();

    let card_of = |sample: usize| question.capacity.map(|capacity| capacity.card(read[sample].1));
    let conditions = |sample: usize| {
        let own = Conditions::recorded(read[sample].0, read[sample].1);
        let own = card_of(sample).map_or(own.clone(), |card| own.on_card(card.bytes));
        question.conf.as_ref().map_or(own.clone(), |conf| own.under(conf.clone()))
    };
    let planner = Planner::new(&samples, changes, conditions).map_err(|why| refused(why, &read))?;
    if let Some(conf) = &question.conf {
        check_conf(conf, planner.conditions().version())?;
    }
    ensure!(
        planner.conditions().knows_capacity,
        "{} does not show how much memory the GPU has; give --capacity",
        read[planner.sample].0.name
    );

    let unit = if sizes.is_empty() { PERCENT } else { 1.0 };
    let (bet, hope) = rayon::join(
        || planner.largest(Lean::Cautious, unit),
        || match planner.is_measured() {
            true => planner.with_expandable_segments()?.largest(Lean::Cautious, unit),
            false => planner.largest(Lean::Hopeful, unit),
        },
    );
    let avoid = bet.and_then(|largest| largest.gap).filter(|_| !sizes.is_empty());
    let (bet, hope) = (bet.map(|largest| largest.size), hope.map(|largest| largest.size));
    let range = (!planner.is_measured()).then_some([bet, hope.max(bet)]);
    let at = question.at.or(bet).or(hope).unwrap_or(1);
    let prospect = planner.prospect(at as f64 * unit);
    let reach = bet.max(hope).unwrap_or(0).max(at).max(sizes.iter().copied().max().unwrap_or(0));
    let mut steps: Vec<u64> =
        (1..=CURVE_POINTS).map(|i| (reach * i).div_ceil(CURVE_POINTS - 2)).collect();
    steps.dedup();
    let point = |size: u64| {
        let categories = planner.peak(size as f64);
        Point { size, peak_allocated_bytes: categories.total(), categories }
    };
    let sized = !sizes.is_empty();
    Ok(Plan {
        schema_version: SCHEMA_VERSION,
        synthetic: read.iter().any(|(timeline, ..)| timeline.source() == Source::Synthetic),
        largest: bet.filter(|_| sized),
        avoid,
        range: range.filter(|_| sized),
        range_percent: range.filter(|_| !sized),
        at: sized.then_some(at),
        outcome: prospect.outcome.name(),
        peak_allocated_bytes: prospect.peak_allocated,
        categories: prospect.at_peak,
        headroom_bytes: prospect.headroom,
        basis: Basis::Projected,
        capacity_bytes: planner.conditions().capacity(),
        sizes: sizes.clone(),
        changes: changes.clone(),
        conf: planner.conditions().conf.clone(),
        quadratic: planner.is_quadratic(at as f64 * unit),
        steps_vary: planner.steps_vary(),
        unseen: prospect.unseen,
        curve: steps.into_par_iter().filter(|_| sized).map(point).collect(),
        card: card_of(planner.sample),
        largest_with_expandable_segments: hope.filter(|&more| {
            planner.is_measured() && more as f64 > bet.unwrap_or(0) as f64 * NOTABLY_MORE
        }),
        prospect,
    })
}

fn fullest<'a>(analysis: &'a Analysis) -> Result<(&'a Timeline, &'a History, Program)> {
    let all = analysis.parts.iter().flat_map(|(recording, timeline)| {
        timeline.allocators.iter().map(move |history| (*recording, timeline, history))
    });
    let fullness = |h: &History| (h.fatal().is_some(), h.peak_allocated.counters.allocated);
    let Some((recording, timeline, history)) = all.max_by_key(|(.., history)| fullness(history))
    else {
        let name = analysis.timelines().next().map_or("an input", |timeline| &timeline.name);
        bail!("{name} holds no tensors to plan from");
    };
    Ok((timeline, history, Program::read(recording, timeline, history)))
}

fn refused(why: Refusal, read: &[(&Timeline, &History, Program)]) -> Refused {
    let line = match why {
        Refusal::Lines { samples: [sample, _], stack } => {
            Some(Culprit::new(read[sample].0, Role::Live, Share::one(stack, 0)))
        }
        _ => None,
    };
    Refused { why, names: read.iter().map(|(timeline, ..)| timeline.name.clone()).collect(), line }
}
