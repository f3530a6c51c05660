//! Replays requests that were made up, such as those of a larger batch.

use super::replay::{Origin, Replay, Room};
use super::verdict::{failure_point, margin, too_close};
use super::{Outcome, Reason, Request};
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::simulator::Simulator;

/// An empty allocator to replay on.
#[derive(Debug, Clone)]
pub(crate) struct Machine {
    pub settings: Settings,
    pub version: Version,
    /// The size of the card, of which a memory fraction in `settings` is a share.
    pub device_total: u64,
    /// The most that the allocator may hold: the card, less what lies outside the allocator.
    pub capacity: u64,
}

/// It takes the requests for the whole of the job. Whether they are is for the caller to judge.
#[derive(Debug, Clone)]
pub(crate) struct Projection {
    /// `Marginal` means that the headroom is within the error of a predicted peak.
    pub outcome: Outcome,
    /// Before the failure, if it fails.
    pub peak_allocated: u64,
    /// As [`super::Trial::headroom`].
    pub headroom: i64,
}

pub(crate) fn project(requests: &[Request], machine: &Machine) -> Projection {
    let &Machine { version, device_total, capacity, .. } = machine;
    let origin = Origin {
        allocations: requests.iter().filter(|r| matches!(r, Request::Alloc(_))).count() as u64,
        device_total: Some(device_total),
        ..Origin::default()
    };
    let allocator = Simulator::new(machine.settings.clone(), version, device_total);
    let mut replay = Replay::new(allocator, Room::Card(capacity), origin);
    for requests in [&[Request::Room { capacity, outside: 0, neighbours: 0 }], requests] {
        let effect = replay.simulate(requests);
        replay.count(&effect);
    }
    let figures = replay.finish();
    let limit = figures.limit.unwrap_or(capacity);
    let headroom = margin(&figures).unwrap_or(limit as i64);
    let failure = figures.stop.map(|stop| Reason::Fails(failure_point(stop)));
    let reason = failure.or(too_close(headroom, limit));
    Projection {
        outcome: reason.map_or(Outcome::Fits, Reason::outcome),
        peak_allocated: figures.gauge.peak_allocated,
        headroom,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::MIB;

    fn on(capacity_mib: u64) -> Projection {
        let machine = Machine {
            settings: Settings::default(),
            version: Version::NEWEST,
            device_total: 2000 * MIB,
            capacity: capacity_mib * MIB,
        };
        let requests = [
            Request::alloc(0, 600 * MIB),
            Request::alloc(1, 100 * MIB),
            Request::Free(1),
            Request::alloc(1, 400 * MIB),
        ];
        project(&requests, &machine)
    }

    #[test]
    fn made_up_requests_fit_with_the_room_that_arithmetic_leaves() {
        let roomy = on(1200);
        assert_eq!((roomy.outcome, roomy.headroom), (Outcome::Fits, 200 * MIB as i64));
        assert_eq!(roomy.peak_allocated, 1000 * MIB);
        assert_eq!(on(1004).outcome, Outcome::Marginal);
        assert_eq!((on(900).outcome, on(900).headroom), (Outcome::Fails, -100 * MIB as i64));
    }
}
