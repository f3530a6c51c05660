//! The allocator settings behind a snapshot, as a settings string.

use super::Device;
use crate::input::pickle::{Pickle, Value};
use ingcap::Op;

const EXPANDABLE: &str = "expandable_segments:True";
const MAX_TEXT_BYTES: usize = 2048;

/// `allocator_settings` holds the string that was applied last, and the values in force. The
/// values decide: an earlier string may have set them, or the platform may have refused one.
pub(super) fn recorded(pickle: &Pickle, snapshot: Value) -> Option<String> {
    let root = pickle.record(snapshot)?;
    let settings = pickle.record(root.get(pickle.key("allocator_settings")))?;
    let field = |name: &str| settings.get(pickle.key(name));
    let last = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"]
        .into_iter()
        .find_map(|name| pickle.text(field(name)).filter(|text| !text.is_empty()))
        .filter(|text| text.len() <= MAX_TEXT_BYTES)
        .unwrap_or_default();
    let expandable = pickle.integer(field("expandable_segments"));

    let last: String = last.split_whitespace().collect();
    let mut options: Vec<String> = (last.split(','))
        .filter(|&option| !(option.is_empty() || option == EXPANDABLE && expandable == Some(0)))
        .map(String::from)
        .collect();
    let mut add = |name: &str, value: Option<String>| {
        if !last.contains(name) {
            options.extend(value.map(|value| format!("{name}:{value}")));
        }
    };
    add("expandable_segments", (expandable == Some(1)).then(|| "True".into()));
    let max_split = pickle.integer(field("max_split_size")).filter(|&bytes| bytes as i64 > 0);
    add("max_split_size_mb", max_split.map(|bytes| (bytes >> 20).to_string()));
    let threshold = pickle.float(field("garbage_collection_threshold")).filter(|&t| t > 0.0);
    add("garbage_collection_threshold", threshold.map(|threshold| threshold.to_string()));
    let divisions = pickle.record(field("roundup_power2_divisions")).and_then(|table| {
        let at = |power: u32| pickle.integer(table.get(pickle.key(&(1 << power).to_string())));
        divisions(&(0..16).map(at).collect::<Option<Vec<_>>>()?)
    });
    add("roundup_power2_divisions", divisions);
    Some(options.join(","))
}

/// Takes the divisions for 1, 2, 4... MiB.
fn divisions(table: &[u64]) -> Option<String> {
    if table.iter().all(|&count| count == table[0]) {
        return (table[0] > 1).then(|| table[0].to_string());
    }
    let steps = table.iter().enumerate().map(|(power, count)| format!("{}:{count}", 1 << power));
    Some(format!("[{}]", steps.collect::<Vec<_>>().join(",")))
}

/// The one setting that shows in the memory itself.
pub(super) fn inferred(devices: &[Device]) -> Option<String> {
    let maps = |device: &Device| {
        (device.segments.iter().map(|segment| segment.op))
            .chain(device.trace.iter().map(|entry| entry.op))
            .any(|op| matches!(op, Op::SegmentMap | Op::SegmentUnmap))
    };
    devices.iter().any(maps).then(|| EXPANDABLE.into())
}
