//! Small cases worked out by hand. The `differential` example is the thorough test.

use super::*;
use crate::units::MIB;

fn device(conf: &str, mib: u64) -> Simulator {
    Simulator::new(Settings::parse(conf, Version::NEWEST).unwrap(), Version::NEWEST, mib * MIB)
}

fn of(mib: u64) -> Request {
    Request { size: mib * MIB, ..Request::default() }
}

/// Leaves 30 MiB alive at the end of what was a 400 MiB block, then asks for 400 MiB.
fn pin_and_ask(conf: &str) -> Result<u64, OutOfMemory> {
    let mut allocator = device(conf, 600);
    allocator.alloc(0, &of(400)).unwrap();
    allocator.free(0);
    allocator.alloc(0, &of(370)).unwrap();
    allocator.alloc(1, &of(30)).unwrap();
    allocator.free(0);
    allocator.alloc(0, &of(400))
}

#[test]
fn a_small_block_pins_its_segment_unless_a_setting_prevents_it() {
    assert_eq!(pin_and_ask(""), Err(OutOfMemory { short_by: 200 * MIB }));
    assert!(pin_and_ask("expandable_segments:True").is_ok());
    assert!(pin_and_ask("max_split_size_mb:128").is_ok());
}

#[test]
fn a_retry_completes_deferred_frees_and_takes_a_new_segment() {
    let mut allocator = device("", 100);
    allocator.alloc(0, &of(60)).unwrap();
    allocator.defer(0);
    assert_eq!((allocator.stats().allocated, allocator.stats().active), (0, 60 * MIB));
    assert!(allocator.alloc(1, &Request { capturing: true, ..of(60) }).is_err());
    allocator.alloc(1, &of(60)).unwrap();
    let Stats { retries, device_allocs, device_frees, .. } = allocator.stats();
    assert_eq!((retries, device_allocs, device_frees), (1, 2, 1));
}

#[test]
fn a_private_pool_keeps_its_cache_until_it_is_released() {
    let mut allocator = device("", 100);
    allocator.alloc(0, &Request { pool: 1, ..of(60) }).unwrap();
    allocator.free(0);
    assert_eq!(allocator.needed(), 60 * MIB);
    assert!(allocator.alloc(0, &of(60)).is_err());
    allocator.release_pool(1);
    assert_eq!(allocator.needed(), 0);
    assert!(allocator.alloc(0, &of(60)).is_ok());
}

#[test]
fn only_whole_free_pages_are_unmapped() {
    let mut allocator = device("expandable_segments:True", 200);
    for (key, mib) in [(0, 10), (1, 60), (2, 10)] {
        allocator.alloc(key, &of(mib)).unwrap();
    }
    allocator.free(1);
    // 10..70 MiB is free, which covers the 20 MiB pages 20..60.
    assert_eq!(allocator.needed(), 40 * MIB);
    allocator.empty_cache();
    assert_eq!(allocator.stats().reserved, 40 * MIB);
}

#[test]
fn an_adopted_segment_serves_requests_from_its_gaps() {
    let mut allocator = device("", 100);
    let blocks = vec![AdoptedBlock { key: 0, address: 1010 * MIB, size: 20 * MIB }];
    allocator.adopt(&AdoptedSegment {
        address: 1000 * MIB,
        size: 60 * MIB,
        blocks,
        ..Default::default()
    });
    assert_eq!(allocator.alloc(1, &of(12)), Ok(1030 * MIB));
    assert_eq!(allocator.alloc(2, &of(8)), Ok(1000 * MIB));
}

#[test]
fn a_garbage_size_is_refused() {
    for conf in ["", "expandable_segments:True", "roundup_power2_divisions:2,max_split_size_mb:64"]
    {
        assert!(device(conf, 100).alloc(0, &Request { size: u64::MAX, ..of(0) }).is_err());
    }
}
