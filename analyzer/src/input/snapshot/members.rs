//! Finds the snapshots in a pickle, which may gather several, and tells which rank each is from.

use crate::input::pickle::{Pickle, Value};

/// A dictionary by rank of lists by step, inside a wrapper.
const MAX_DEPTH: usize = 3;
/// Without a bound, a small file of shared lists could take forever to search.
const MAX_VISITS: usize = 1 << 16;

pub(super) struct Member {
    pub value: Value,
    /// How Python would index the pickle to get it, such as `[2]`.
    pub path: String,
    pub rank: Option<u32>,
}

pub(super) fn members(pickle: &Pickle) -> Vec<Member> {
    let (mut found, mut visits) = (Vec::new(), 0);
    let root = Member { value: pickle.root, path: String::new(), rank: None };
    search(pickle, root, 0, &mut visits, &mut found);
    found
}

fn search(pickle: &Pickle, at: Member, depth: usize, visits: &mut usize, found: &mut Vec<Member>) {
    if parts(pickle, at.value).is_some() {
        let stated =
            pickle.record(at.value).and_then(|all| pickle.integer(all.get(pickle.key("rank"))));
        let rank = stated.and_then(|rank| rank.try_into().ok()).or(at.rank);
        return found.push(Member { rank, ..at });
    }
    if depth == MAX_DEPTH {
        return;
    }
    let room = MAX_VISITS.saturating_sub(*visits);
    let mut children: Vec<(String, Option<u32>, Value)> = Vec::new();
    if let Some(items) = pickle.list(at.value) {
        // A list may be by rank or by time, so its order says nothing.
        let items = items.iter().take(room).enumerate();
        children.extend(items.map(|(index, &value)| (index.to_string(), None, value)));
    } else if let Some(record) = pickle.record(at.value) {
        let name = |key| match pickle.text(key) {
            Some(text) => text.chars().take(64).collect(),
            None => pickle.integer(key).map_or("?".into(), |number| number.to_string()),
        };
        let entries = record.entries().take(room);
        children.extend(entries.map(|(key, value)| (name(key), None, value)));
        // Keys that count from 0 are ranks. Other numbers are as likely to be steps.
        let number = |name: &str| name.parse::<u32>().ok();
        let all = children.len() as u32;
        let counts = children.iter().all(|(name, ..)| number(name).is_some_and(|n| n < all));
        for (name, rank, _) in &mut children {
            *rank = rank_in(name).or(number(name).filter(|_| counts));
        }
    }
    *visits += children.len();
    for (name, rank, value) in children {
        let member = Member { value, path: format!("{}[{name}]", at.path), rank: at.rank.or(rank) };
        search(pickle, member, depth + 1, visits, found);
    }
}

/// A snapshot's segments and its traces, if `value` is one.
pub(super) fn parts(pickle: &Pickle, value: Value) -> Option<(&[Value], &[Value])> {
    let Some(record) = pickle.record(value) else {
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        let segments = pickle.list(value)?;
        let size = pickle.record(*segments.first()?)?.get(pickle.key("total_size"));
        return (size != Value::NONE).then_some((segments, &[]));
    };
    let list = |name| pickle.list(record.get(pickle.key(name)));
    let (segments, traces) = (list("segments"), list("device_traces"));
    segments.or(traces).map(|_| (segments.unwrap_or_default(), traces.unwrap_or_default()))
}

/// The rank in a name such as `rank3_memory_snapshot.pickle` or `rank_3/oom.pickle`.
pub(super) fn rank_in(name: &str) -> Option<u32> {
    let name = name.to_ascii_lowercase();
    let separators = ['_', '-', '=', ' ', '.'];
    let is_process = |before: &str| {
        // An adapter's rank is something else, and `frank2` is a user.
        let word = before.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        matches!(word, "" | "local" | "global")
            && !before.trim_end_matches(separators).ends_with("lora")
    };
    name.rmatch_indices("rank").filter(|(at, _)| is_process(&name[..*at])).find_map(|(at, word)| {
        let rest = name[at + word.len()..].trim_start_matches(separators);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    })
}

#[test]
fn only_a_process_rank_is_taken_from_a_name() {
    for (name, rank) in [
        ("out/iteration_9/rank3_memory_snapshot.pickle", Some(3)),
        ("RANK-012/oom.pickle", Some(12)),
        ("lora_rank8/oom_rank_1.pickle", Some(1)),
        ("lora_rank8.pickle", None),
        ("/home/frank2/ranking.pickle", None),
    ] {
        assert_eq!(rank_in(name), rank, "{name}");
    }
}
