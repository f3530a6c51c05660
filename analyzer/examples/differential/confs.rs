//! Random settings strings.

use crate::real::Real;
use anyhow::{Result, ensure};
use fastrand::Rng;
use ingero_analyze::{Settings, Version};

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A valid mix of the settings that `version` has.
pub fn valid(rng: &mut Rng, version: Version) -> String {
    let divisions =
        ["1", "2", "4", "16", "[4:2,32:4,>:8]", "[1:8,16:1,64:2]", "[>:4]", "[8:4,>:2]"];
    let settings: [(&str, u8, &[&str]); 9] = [
        ("expandable_segments", 40, &["True"]),
        ("max_split_size_mb", 40, &["41", "64", "128", "300"]),
        ("max_non_split_rounding_mb", 40, &["41", "64", "512"]),
        ("roundup_power2_divisions", 35, &divisions),
        ("garbage_collection_threshold", 40, &["0.3", "0.6", "0.9"]),
        ("large_segment_size_mb", 20, &["12", "32", "40"]),
        ("per_process_memory_fraction", 20, &["0.5", "0.8", "1.0"]),
        ("throw_on_cudamalloc_oom", 10, &["True"]),
        ("expandable_segments_reserve", 20, &["0.5", "1G", "0.02"]),
    ];
    let mut parts: Vec<String> = Vec::new();
    for (key, percent, values) in settings {
        // 2.4 fails an internal assertion when it releases an oversize expandable block.
        let clashes = key == "max_split_size_mb" && !parts.is_empty() && version < Version::v2(5);
        if rng.u8(..100) < percent && Settings::knows(key, version) && !clashes {
            parts.push(format!("{key}:{}", pick(rng, values)));
        }
    }
    rng.shuffle(&mut parts);
    parts.join(",")
}

/// Checks that both parsers accept the same strings.
pub fn compare_parsers(real: &Real, version: Version) -> Result<usize> {
    let keys = "backend expandable_segments expandable_segments_reserve garbage_collection_threshold
        graph_capture_record_stream_reuse large_segment_size_mb max_non_split_rounding_mb max_split_size_mb
        per_process_memory_fraction pinned_free_catch_all pinned_max_cached_size_mb
        pinned_max_round_threshold_mb pinned_num_register_threads pinned_reserve_segment_size_mb
        pinned_use_background_threads pinned_use_cuda_host_register release_lock_on_cudamalloc
        roundup_power2_divisions throw_on_cudamalloc_oom  nonsense";
    let endings = ": :True :true :False, :True,, ,True =True :0 :1 :4 :10 :11 :20 :21 :128MB :-1 :0.5 :1.0 :1e-1
        :4294967296 :x :native :[4:2] :[4:0,>:2] :[3:2] :[4:3] :[4:2,] :[] :64;backend:native :64,backend:native";
    let mut differences = Vec::new();
    let mut count = 0;
    for key in keys.split_whitespace() {
        for ending in endings.split_whitespace() {
            let text = format!(" {key} {ending}");
            let (theirs, ours) = (real.set_settings(&text), Settings::parse(&text, version));
            if theirs.is_ok() != ours.is_ok() {
                differences
                    .push(format!("{text:?}: PyTorch {theirs:?}, ours {:?}", ours.map(drop)));
            }
            // This one outlives the string that set it, and moves the limits of others.
            if key == "large_segment_size_mb" && Settings::knows(key, version) {
                real.set_settings("large_segment_size_mb:20")?;
            }
            count += 1;
        }
    }
    ensure!(differences.is_empty(), "the parsers differ:\n{}", differences.join("\n"));
    Ok(count)
}
