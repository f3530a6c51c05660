use super::*;
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::simulator::Simulator;
use crate::units::{GIB, MIB};
use crate::whatif::Request;
use crate::whatif::passage::Cutter;
use crate::whatif::replay::{Origin, Room};
use crate::whatif::requests::{Alloc, Answer};
use fastrand::Rng;

const CARD: u64 = 6 * GIB;
const KEYS: u32 = 40;

/// Some of its tensors outlive it. Each is freed when its key is next used.
fn step(rng: &mut Rng) -> Vec<Request> {
    let request = |rng: &mut Rng| match (rng.u32(..KEYS), rng.u8(..20)) {
        (key, 0) => Request::Defer(key),
        (key, 1..8) => Request::Free(key),
        (key, _) => Request::alloc_on(key, 512 << rng.u8(..19), rng.u64(..2), 0),
    };
    (0..rng.usize(300..900)).map(|_| request(rng)).collect()
}

/// Runs of a few kinds of step, now and then disturbed.
fn job(seed: u64) -> Vec<Request> {
    let mut rng = Rng::with_seed(seed);
    let room = |outside| Request::Room { capacity: CARD - outside, outside, neighbours: 0 };
    let mut steps = [(); 2].map(|()| step(&mut rng));
    if seed % 2 == 1 {
        // Segments at the very same address, as a recording under other settings can suggest.
        for request in steps.iter_mut().flatten() {
            if let Request::Alloc(alloc) = request {
                *alloc = Alloc { answer: Answer::At(GIB * rng.u64(..50)), obtained: 1, ..*alloc };
            }
        }
    }
    let mut requests = vec![room(0)];
    for _ in 0..4 {
        requests.extend(steps[rng.usize(..2)].repeat(rng.usize(1..25)));
        requests.extend(match rng.u8(..6) {
            0 => Some(Request::EmptyCache),
            1 => Some(room(rng.u64(..4 * GIB))),
            2 => Some(Request::alloc(KEYS, rng.u64(..2000) * MIB)),
            _ => None,
        });
    }
    requests
}

fn passages(requests: &[Request]) -> Vec<Arc<Passage>> {
    let mut cutter = Cutter::default();
    let mut passages: Vec<_> = requests.iter().filter_map(|&next| cutter.push(next)).collect();
    passages.push(cutter.finish());
    passages
}

fn player(conf: &str, version: Version, change: Option<Change>) -> Player {
    let allocator = Simulator::new(Settings::parse(conf, version).unwrap(), version, CARD);
    let origin = Origin { allocations: 20_000, ..Origin::default() };
    Player::new(Replay::new(allocator, Room::Card(CARD), origin), change)
}

#[test]
fn skipping_gives_the_answers_of_a_full_replay() {
    let confs = [
        "",
        "expandable_segments:True",
        "max_split_size_mb:32",
        "garbage_collection_threshold:0.2,per_process_memory_fraction:0.9",
    ];
    let mut skipping = 0;
    for seed in 0..24 {
        let passages = passages(&job(seed));
        let conf = confs[seed as usize / 2 % confs.len()];
        let version = Version::v2([11, 16, 12][seed as usize / 8]);
        let change = seed.is_multiple_of(5).then_some(Change::OneStream);
        let (mut quick, mut full) = (player(conf, version, change), player(conf, version, change));
        for passage in passages.chunks(1) {
            quick.play(passage);
            skipping += u64::from(!quick.skipped.is_empty());
            full.known.clear();
            full.play(passage);
        }
        assert_eq!(quick.finish(), full.finish(), "seed {seed}");
    }
    assert!(skipping > 100, "{skipping}");
}

#[test]
fn equal_steps_are_simulated_only_at_first() {
    let mut step = step(&mut Rng::with_seed(1));
    step.extend((0..KEYS).map(Request::Free));
    let passages = passages(&step.repeat(400));
    let mut player = player("", Version::NEWEST, None);
    let is_known = |passage: &[Arc<Passage>]| {
        let known = player.known.contains_key(&(passage[0].id, player.state));
        player.play(passage);
        known
    };
    let skipped = passages.chunks(1).map(is_known).filter(|&known| known).count();
    assert!(skipped > passages.len() * 9 / 10, "{skipped} of {}", passages.len());
}
