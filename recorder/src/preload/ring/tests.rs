//! The reader against the real library, which any program can load.

use super::*;
use crate::cli::Level;
use crate::discover::Options;
use crate::drain::read;
use crate::preload::{RING_VARIABLE, library, plan};
use ingero_probes as abi;
use std::collections::BTreeSet;
use std::process::Command;

const RING_BYTES: u32 = 8 << 10;

struct Rig {
    reader: Reader,
    folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let options = Options { level: Level::Tensor, stacks: true, may_pause: false };
        let segment = Segment::create(&plan::new(options, RING_BYTES).unwrap(), None).unwrap();
        Self { reader: Reader::new(Arc::new(segment)), folder: tempfile::tempdir().unwrap() }
    }

    fn shell(&self, script: &str) -> Command {
        let cache = [("XDG_CACHE_HOME".into(), self.folder.path().into())];
        let mut command = Command::new("sh");
        command.env("LD_PRELOAD", library::install(None, &cache.into()).unwrap());
        command.env(RING_VARIABLE, self.reader.segment.address()).args(["-ec", script]);
        command
    }

    /// The pids of the processes that have started, as far as the ring can be read.
    fn take_starts(&mut self) -> BTreeSet<u32> {
        let (mut record, mut pids) = (Vec::new(), BTreeSet::new());
        while self.reader.next(&mut record) == Next::Record {
            let header: abi::Header = read(&record);
            pids.extend((u32::from(header.kind) == abi::RECORD_START).then_some(header.pid));
        }
        pids
    }

    fn run(&self, script: &str) -> BTreeSet<u32> {
        let output = self.shell(script).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().lines().map(|it| it.parse().unwrap()).collect()
    }
}

const FIVE_PROCESSES: &str = "echo $$; for i in 1 2 3 4; do sh -c 'echo $$' & done; wait";

#[test]
fn writers_side_by_side_are_all_read_lap_after_lap() {
    let mut rig = Rig::new();
    while rig.reader.position < 3 * u64::from(RING_BYTES) {
        let pids = rig.run(FIVE_PROCESSES);
        assert_eq!(rig.take_starts(), pids);
    }
}

#[test]
fn a_full_ring_holds_up_nobody_and_keeps_what_it_had() {
    let mut rig = Rig::new();
    let first = rig.run("echo $$");
    let many = rig.run("i=0; while [ $i -lt 200 ]; do sh -c 'echo $$'; i=$((i + 1)); done");
    let kept = rig.take_starts();
    assert!(kept.is_superset(&first) && !kept.is_superset(&many));
    assert_eq!(rig.run(FIVE_PROCESSES), rig.take_starts());
}

#[test]
fn a_writer_that_died_with_cells_claimed_is_passed_by_the_others() {
    let mut rig = Rig::new();
    let label = 77 << shared::LABEL_THREAD_SHIFT | 3 << shared::LABEL_CELLS_SHIFT;
    rig.reader.segment.word(0).store(label | u64::from(shared::CELL_CLAIMED), Ordering::Release);
    let pids = rig.run(FIVE_PROCESSES);
    assert_eq!(rig.reader.next(&mut Vec::new()), Next::Claimed { tid: 77 });
    rig.reader.abandon_claim();
    assert_eq!(rig.take_starts(), pids);
    assert_eq!(rig.reader.segment.control().lost.load(Ordering::Acquire), 1);
}

#[test]
fn a_ring_full_of_junk_harms_neither_side() {
    let mut rig = Rig::new();
    rig.reader.segment.ring().iter().for_each(|word| word.store(u64::MAX, Ordering::Relaxed));
    assert_eq!(rig.run(FIVE_PROCESSES).len(), 5);
    assert_eq!(rig.reader.next(&mut Vec::new()), Next::Damaged);
}

#[test]
fn a_segment_with_another_token_is_left_alone() {
    let mut rig = Rig::new();
    let address = format!("{}:1", rig.reader.segment.id);
    assert!(rig.shell("true").env(RING_VARIABLE, address).status().unwrap().success());
    assert_eq!(rig.reader.next(&mut Vec::new()), Next::Empty);
}
