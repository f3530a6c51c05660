//! What the figures in one out-of-memory message support. A message shows one moment and no
//! history, so a cause here is only the likeliest, and nothing is replayed.

use super::Kind;
use crate::input::log::{Figures, Library};
use crate::units::{GIB, MIB, ratio};

/// CUDA's context and its libraries' kernels, which every job holds outside PyTorch.
const CONTEXT: u64 = GIB;
/// The driver refuses a request that would leave it less than about this much.
const DRIVER_SLACK: u64 = 64 * MIB;
/// Figures are printed to two decimals, and read one after another while others allocate.
const IMPRECISION: u64 = 64 * MIB;
/// A job whose tensors need this share of the GPU is short of memory, unless what is wasted
/// is more than the rest.
const NEARLY_ALL: f64 = 0.8;
/// Healthy jobs lose a few percent of the GPU to idle cache, so less than this explains nothing.
const SUBSTANTIAL: f64 = 0.1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The request alone is larger than the GPU.
    HugeRequest,
    Shortage,
    Cap,
    IdleCache,
    IdlePools,
    OutsidePytorch,
    OtherProcesses,
    /// Not PyTorch's, in a message that does not say whose.
    HeldElsewhere,
    HostMemory,
}

impl Cause {
    pub fn kind(self) -> Kind {
        match self {
            Self::HugeRequest | Self::Shortage => Kind::Capacity,
            Self::Cap => Kind::FractionCap,
            Self::IdleCache => Kind::Fragmentation,
            Self::IdlePools => Kind::PrivatePools,
            Self::OutsidePytorch => Kind::OutsideAllocator,
            Self::OtherProcesses | Self::HeldElsewhere => Kind::OtherProcesses,
            Self::HostMemory => Kind::HostContention,
        }
    }
}

/// Whether PyTorch's advice to set `expandable_segments:True` fits the figures.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hint {
    WorthTrying,
    /// The idle cache would cover this request, and little more.
    Unlikely,
    /// All of the idle cache would not cover the request, or memory was not short.
    CannotHelp,
}

/// The memory that PyTorch's allocator neither held nor could have, by owner.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Elsewhere {
    pub outside: Option<u64>,
    pub others: Option<u64>,
    pub unattributed: u64,
    /// The job was taken to be the only listed process that is large enough.
    pub self_inferred: bool,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Reading {
    /// The likeliest first, each with the bytes that it accounts for.
    pub causes: Vec<(Cause, u64)>,
    pub elsewhere: Elsewhere,
    /// How much more the request needed.
    pub shortfall: Option<u64>,
    pub hint: Option<Hint>,
    /// PyTorch counts more than the GPU holds, so its figures make no ledger.
    pub overcommitted: bool,
    /// The request failed although the GPU had room, and no cap explains it.
    pub had_room: bool,
}

pub(crate) fn read(library: Library, figures: &Figures) -> Reading {
    let mut reading = Reading::default();
    let request = figures.request.unwrap_or(0);
    let held = figures.reserved().or(figures.allocated);
    let over_cap = figures.allowed.filter(|&cap| figures.total.is_none_or(|total| cap < total));
    let over_cap = over_cap.zip(held).and_then(|(cap, held)| (held + request).checked_sub(cap));

    let (Some(total), Some(free), Some(held)) = (figures.total, figures.free, held) else {
        reading.causes.extend(match library {
            Library::Host => Some((Cause::HostMemory, request)),
            _ if request >= GIB << 10 => Some((Cause::HugeRequest, request)),
            _ => over_cap.map(|_| (Cause::Cap, request)),
        });
        return reading;
    };
    reading.overcommitted = held + free > total + IMPRECISION;
    if !reading.overcommitted {
        reading.elsewhere = elsewhere(figures, total.saturating_sub(held + free));
    }
    let had_room = request + DRIVER_SLACK <= free;
    let shortfall = request.saturating_sub(free).max(over_cap.unwrap_or(0));
    reading.had_room = had_room && over_cap.is_none();
    reading.shortfall = (!reading.had_room).then_some(shortfall);
    let usable = over_cap.and(figures.allowed).unwrap_or(total);
    reading.hint = figures.idle.map(|idle| match idle {
        _ if reading.had_room || idle < shortfall => Hint::CannotHelp,
        _ if ratio(idle, usable) < SUBSTANTIAL => Hint::Unlikely,
        _ => Hint::WorthTrying,
    });
    reading.causes = match over_cap {
        _ if request > total => vec![(Cause::HugeRequest, request)],
        Some(_) if request <= free => vec![(Cause::Cap, total - usable)],
        _ if had_room => Vec::new(),
        _ => causes(figures, &reading.elsewhere, total, shortfall),
    };
    reading
}

fn causes(figures: &Figures, elsewhere: &Elsewhere, total: u64, short: u64) -> Vec<(Cause, u64)> {
    let needed = figures.allocated.unwrap_or(0) + figures.request.unwrap_or(0);
    let mut wastes = vec![
        (Cause::IdleCache, figures.idle.unwrap_or(0), 0),
        (Cause::IdlePools, figures.idle_in_pools, 0),
        (Cause::OutsidePytorch, elsewhere.outside.unwrap_or(0), CONTEXT),
        (Cause::OtherProcesses, elsewhere.others.unwrap_or(0), 0),
    ];
    // Without a figure for the idle cache, that too is in what nobody is known to hold.
    if figures.idle.is_some() {
        wastes.push((Cause::HeldElsewhere, elsewhere.unattributed, CONTEXT));
    }
    let spare = |&(_, bytes, needed): &(Cause, u64, u64)| bytes.saturating_sub(needed);
    wastes.retain(|waste| ratio(spare(waste), total) >= SUBSTANTIAL);
    wastes.sort_by_key(|waste| std::cmp::Reverse(spare(waste)));
    if wastes.iter().map(spare).sum::<u64>() < short {
        wastes.clear();
    }
    let is_short = match wastes.first() {
        Some(largest) => ratio(needed, total).min(1.0 - ratio(spare(largest), total)) >= NEARLY_ALL,
        None => ratio(needed, total) >= NEARLY_ALL || figures.idle.is_some(),
    };
    let wastes = wastes.into_iter().map(|(cause, bytes, _)| (cause, bytes));
    is_short.then_some((Cause::Shortage, needed)).into_iter().chain(wastes).collect()
}

/// Divides `rest`, which is neither PyTorch's nor free.
fn elsewhere(figures: &Figures, rest: u64) -> Elsewhere {
    let Some(reserved) = figures.reserved() else {
        return Elsewhere { unattributed: rest, ..Elsewhere::default() };
    };
    let named = figures.processes.iter().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes));
    let large: Vec<u64> = figures.processes.iter().copied().filter(|&b| b >= reserved).collect();
    let others = match (figures.this_process, large.as_slice()) {
        (Some(_), _) => named,
        (None, []) => return Elsewhere { unattributed: rest, ..Elsewhere::default() },
        // Whichever of them the job is, the others hold at least this much.
        (None, large) => named - large.iter().max().unwrap_or(&0),
    }
    .min(rest);
    let own = figures.this_process.or(large.first().copied().filter(|_| large.len() == 1));
    let outside = own.map(|own| own.saturating_sub(reserved).min(rest - others));
    let unattributed = rest - others - outside.unwrap_or(0);
    // A few MiB of each GPU belong to no process.
    let slack = if outside.is_some() && unattributed <= IMPRECISION { unattributed } else { 0 };
    Elsewhere {
        outside: outside.map(|outside| outside + slack),
        others: Some(others),
        unattributed: unattributed - slack,
        self_inferred: own.is_some() && figures.this_process.is_none(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In GiB, on a GPU of 80.
    fn figures(request: u64, allocated: u64, idle: u64, free: u64) -> Figures {
        let gib = |amount| Some(amount * GIB);
        Figures {
            request: gib(request),
            total: gib(80),
            free: gib(free),
            allocated: gib(allocated),
            idle: gib(idle),
            ..Figures::default()
        }
    }

    #[test]
    fn the_cause_and_the_hint_follow_from_the_figures() {
        use {Cause::*, Hint::*};
        let sparse = || figures(4, 20, 0, 1);
        for (figures, causes, hint) in [
            (figures(2, 76, 2, 1), vec![Shortage], Unlikely),
            (figures(4, 77, 1, 1), vec![Shortage], CannotHelp),
            (figures(6, 47, 30, 2), vec![IdleCache], WorthTrying),
            (figures(6, 62, 15, 2), vec![Shortage, IdleCache], WorthTrying),
            (figures(60, 40, 30, 9), vec![Shortage], CannotHelp),
            (figures(90, 1, 0, 78), vec![HugeRequest], CannotHelp),
            (figures(2, 5, 0, 74), vec![], CannotHelp),
            (Figures { allowed: Some(6 * GIB), ..figures(2, 5, 0, 74) }, vec![Cap], CannotHelp),
            (Figures { idle_in_pools: 58 * GIB, ..sparse() }, vec![IdlePools], CannotHelp),
            (
                Figures { this_process: Some(79 * GIB), ..sparse() },
                vec![OutsidePytorch],
                CannotHelp,
            ),
            (
                Figures { processes: vec![21 * GIB, 58 * GIB], ..sparse() },
                vec![HeldElsewhere, OtherProcesses],
                CannotHelp,
            ),
            (
                Figures { idle_in_pools: 60 * GIB, ..figures(70, 0, 0, 19) },
                vec![IdlePools],
                CannotHelp,
            ),
            (sparse(), vec![HeldElsewhere], CannotHelp),
        ] {
            let reading = read(Library::Pytorch, &figures);
            let found: Vec<_> = reading.causes.iter().map(|&(cause, _)| cause).collect();
            assert_eq!((found, reading.hint), (causes, Some(hint)), "{figures:?}");
        }
    }

    #[test]
    fn in_a_container_the_job_is_not_its_own_neighbour() {
        let figures = Figures { processes: vec![2 * GIB, 77 * GIB], ..figures(2, 75, 1, 1) };
        let Elsewhere { outside, others, .. } = read(Library::Pytorch, &figures).elsewhere;
        assert_eq!((outside, others), (Some(GIB), Some(2 * GIB)));
    }
}
