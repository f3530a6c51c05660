//! The drain, on what the real probes wrote for `job.py`. What is expected is read off that job.

mod tape;

use super::{Setup, SharedProgress, read};
use crate::cli::Level;
use crate::store::Store;
use ingcap::{ChunkKind, Event, Note, Op, Symbols};
use ingero_probes as abi;
use tape::{PID, Player, Tape, edit_header};

const MIB: u64 = 1 << 20;
/// The Python that the committed tape was recorded with.
const TAPES_PYTHON: u8 = 11;

#[derive(Default)]
struct Drained {
    events: Vec<Event>,
    /// Each with the number of events before it.
    notes: Vec<(usize, Note)>,
    symbols: Symbols,
    progress: SharedProgress,
}

impl Drained {
    fn from(tape: Tape, python_minor: u8) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("drained.ingcap");
        let store = Store::create(Some(&path), None, false, None).unwrap();
        let ((mailbox, inbox), mut drained) = (super::mailbox(), Self::default());
        let setup = Setup { store, level: Level::Tensor, stacks: true, zero: 0 };
        let player = Player { tape, python_minor, mailbox };
        super::run(Box::new(player), inbox, setup, &drained.progress).unwrap();

        let (bytes, mut decoder) = (std::fs::read(path).unwrap(), ingcap::Decoder::default());
        for at in
            ingcap::scan(&bytes).chunks.iter().filter(|it| it.header.kind == ChunkKind::Events)
        {
            let chunk = decoder.decode(&at.header, &bytes[at.body.clone()]).unwrap();
            let notes = chunk.notes.iter().cloned();
            drained.notes.extend(notes.map(|(at, _, note)| (drained.events.len() + at, note)));
            drained.events.extend(&chunk.events);
            drained.symbols.absorb(&chunk.symbols);
        }
        drained
    }

    fn of(&self, op: Op) -> Vec<&Event> {
        self.events.iter().filter(|event| event.op == op).collect()
    }

    fn has_note(&self, is_it: impl Fn(&Note) -> bool) -> bool {
        self.notes.iter().any(|(_, note)| is_it(note))
    }

    fn lines(&self, event: &Event) -> Vec<(&str, u32)> {
        self.symbols.frames(event.stack).map(|frame| (frame.function, frame.line)).collect()
    }
}

fn is_probe(record: &[u8], probe: u32) -> bool {
    u32::from(read::<abi::Header>(record).probe) == probe
}

fn assert_shows_the_job(drained: &Drained, forward: &str) {
    let expected = [
        (Op::SegmentAlloc, 2 * MIB, 0),
        (Op::Alloc, 1000, 0),
        (Op::SegmentAlloc, 30 * MIB, 32),
        (Op::Alloc, 30 * MIB, 32),
        (Op::FreeRequested, 30 * MIB, 32),
        (Op::FreeCompleted, 1000, 0),
        (Op::FreeCompleted, 30 * MIB, 32),
        (Op::SegmentFree, 30 * MIB, 32),
        (Op::SegmentFree, 2 * MIB, 0),
        (Op::Oom, 100_000 * MIB, 0),
    ];
    let of_allocator = drained.events.iter().filter(|it| !it.op.is_call() && it.op != Op::Totals);
    assert_eq!(Vec::from_iter(of_allocator.map(|it| (it.op, it.size, it.stream))), expected);
    assert_eq!(drained.lines(drained.of(Op::Alloc)[0]), [(forward, 17), ("<module>", 20)]);
    assert_eq!(drained.lines(drained.of(Op::Oom)[0]), [(forward, 17), ("<module>", 28)]);

    let totals = drained.of(Op::Totals)[1];
    assert_eq!((totals.address, totals.size), (30 * MIB + 1024, 32 * MIB));

    let refused = drained.of(Op::CudaMalloc)[2];
    assert!(refused.is_refusal() && drained.symbols.string(refused.library) == "libc10_cuda.so");
    assert!(drained.has_note(|it| matches!(it, Note::MemoryCap(cap) if cap.fraction == Some(1.0))));
    assert!(
        drained
            .has_note(|it| matches!(it, Note::Exit(end) if (end.pid, end.code) == (PID, Some(3))))
    );
    let progress = drained.progress.get();
    assert_eq!((progress.processes, progress.ooms, progress.lost), (1, 1, 0));
}

#[test]
fn recorded_probe_output_becomes_the_jobs_events_lines_and_exit() {
    assert_shows_the_job(&Drained::from(tape::load(), TAPES_PYTHON), "Layer.forward");
}

/// With `INGERO_RECORD_TAPE` set, this replaces the tape.
#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn todays_probes_write_what_the_tape_holds() {
    let version = ["-c", "import sys; sys.exit(sys.version_info.minor)"];
    let minor = std::process::Command::new("/usr/bin/python3").args(version).status().unwrap();
    let (minor, fresh) = (minor.code().unwrap() as u8, tape::record());
    let forward = if minor >= 11 { "Layer.forward" } else { "forward" };
    assert_shows_the_job(&Drained::from(fresh.clone(), minor), forward);
    if std::env::var_os("INGERO_RECORD_TAPE").is_some() {
        assert_eq!(minor, TAPES_PYTHON);
        tape::save(&fresh);
    }
}

#[test]
fn a_loss_is_placed_where_the_probes_counted_it() {
    let mut tape = tape::load();
    let after = tape.iter().position(|it| is_probe(it, abi::PROBE_DEFERRED)).unwrap();
    tape.range_mut(after..).for_each(|record| edit_header(record, |header| header.lost = 7));
    let drained = Drained::from(tape, TAPES_PYTHON);
    let losses = drained.notes.iter().filter_map(|(before, note)| match note {
        Note::Lost(lost) => Some((lost.events, drained.events[*before].op)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(losses), [(7, Op::FreeRequested)]);
}

#[test]
fn a_stack_whose_code_was_dropped_says_so() {
    let mut tape = tape::load();
    tape.retain(|record| u32::from(read::<abi::Header>(record).kind) != abi::RECORD_CODE);
    let drained = Drained::from(tape, TAPES_PYTHON);
    assert_eq!(drained.lines(drained.of(Op::Alloc)[0]), [("<unknown>", 0); 2]);
}

/// The sizes of the pending frees, after a change to the words of PyTorch's block.
fn pending_frees(change: impl Fn(&mut [u64; 16])) -> (Vec<u64>, bool) {
    let mut tape = tape::load();
    let record = tape.iter_mut().find(|it| is_probe(it, abi::PROBE_DEFERRED)).unwrap();
    let block = &mut record[size_of::<abi::Header>()..];
    let mut words = read(block);
    change(&mut words);
    block.copy_from_slice(bytemuck::bytes_of(&words));
    let drained = Drained::from(tape, TAPES_PYTHON);
    assert_eq!(drained.of(Op::FreeCompleted).len(), 2);
    let admits =
        |it: &Note| matches!(it, Note::Coverage(gap) if gap.detail.contains("another stream"));
    (drained.of(Op::FreeRequested).iter().map(|it| it.size).collect(), drained.has_note(admits))
}

#[test]
fn a_guess_at_pytorchs_block_is_used_only_if_that_block_is_live() {
    // Fields that look like a block's, as a later release might put before the real ones.
    let decoy = [4096, 4000, 0x5555_0000, 0x7000_0000];
    let with_decoy = |words: &mut [u64; 16]| {
        let real = words.windows(2).position(|it| it == [30 * MIB; 2]).unwrap();
        words.copy_within(real..real + 4, 12);
        words[8..12].copy_from_slice(&decoy);
    };
    assert_eq!(pending_frees(with_decoy), (vec![30 * MIB], false));
    let only_decoy = |words: &mut [u64; 16]| {
        words[2..].fill(0);
        words[8..12].copy_from_slice(&decoy);
    };
    assert_eq!(pending_frees(only_decoy), (vec![], true));
}
