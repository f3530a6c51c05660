//! Properties of the format: what is written reads back, and damage costs only what it touches.

use ingcap::{
    Capture, ChunkKind, Decoder, Editor, Event, Flags, Frame, Item, Note, Op, Settings, Writer,
    scan,
};
use proptest::prelude::*;

/// What a reader sees of one event or note, with stacks spelt out.
#[derive(Debug, Clone, PartialEq)]
enum Fact {
    Event(Event, Vec<(String, u32)>),
    Note(u64, String),
}

/// Facts, and after each whether the chunk ends, or the file.
fn facts() -> impl Strategy<Value = Vec<(Fact, u8)>> {
    let number = || prop_oneof![0..4_u64, any::<u64>(), (0..64_u32).prop_map(|bits| 1 << bits)];
    let stack = prop::collection::vec((".{1,8}", any::<u32>()), 0..3);
    let fields = [number(), number(), number(), number(), number(), number()];
    let small = any::<(u32, i32, u16, Option<u8>)>();
    let event = (prop::sample::select(Op::ALL), fields, small, stack).prop_map(
        |(
            op,
            [address, size, stream, pool, aux, duration_ns],
            (pid, result, flags, device),
            stack,
        )| {
            let event =
                Event { op, address, size, stream, pool, aux, duration_ns, ..Event::default() };
            Fact::Event(
                Event { pid, tid: !pid, result, flags: Flags(flags), device, ..event },
                stack,
            )
        },
    );
    let fact = prop_oneof![4 => event, 1 => ".{0,12}".prop_map(|text| Fact::Note(0, text))];
    prop::collection::vec((fact, 0..8_u8, 0..1_u64 << 40), 0..16).prop_map(|mut facts| {
        let mut now = 0;
        for (fact, _, wait) in &mut facts {
            now += *wait;
            let (Fact::Event(Event { time_ns, .. }, _) | Fact::Note(time_ns, _)) = fact;
            *time_ns = now;
        }
        facts.into_iter().map(|(fact, cut, _)| (fact, cut)).collect()
    })
}

fn write(facts: &[(Fact, u8)]) -> Vec<u8> {
    let (mut bytes, mut writer) =
        (Vec::new(), Writer::new(Vec::new(), 1, Capture::default()).unwrap());
    for (fact, cut) in facts {
        match fact {
            Fact::Event(event, stack) => {
                let frames =
                    stack.iter().map(|(file, line)| Frame { file, line: *line, function: "f" });
                let stack = writer.stack(&frames.collect::<Vec<_>>());
                writer.event(&Event { stack, ..*event })
            }
            Fact::Note(time_ns, text) => {
                writer.note(*time_ns, Note::Settings(Settings { pid: 1, text: text.clone() }))
            }
        }
        .unwrap();
        match cut {
            0 => writer.flush().unwrap(),
            1 => bytes.extend(writer.rotate(Vec::new()).unwrap()),
            _ => {}
        }
    }
    [bytes, writer.finish().unwrap()].concat()
}

fn read(bytes: &[u8]) -> Vec<Fact> {
    let (mut facts, mut decoder, mut symbols) =
        (Vec::new(), Decoder::default(), ingcap::Symbols::default());
    for found in scan(bytes).chunks {
        let chunk = decoder.decode(&found.header, &bytes[found.body]).unwrap();
        if found.header.kind == ChunkKind::Checkpoint {
            symbols = Default::default();
        }
        symbols.absorb(&chunk.symbols);
        for item in chunk.items().filter(|_| found.header.kind == ChunkKind::Events) {
            facts.push(match item {
                Item::Event(event) => {
                    let stack =
                        symbols.frames(event.stack).map(|f| (f.file.into(), f.line)).collect();
                    Fact::Event(Event { stack: Default::default(), ..*event }, stack)
                }
                Item::Note(time_ns, Note::Settings(settings)) => {
                    Fact::Note(time_ns, settings.text.clone())
                }
                Item::Note(_, other) => panic!("{other:?} was never written"),
            });
        }
    }
    facts
}

/// The numbers of the chunks that can be decoded.
fn survivors(bytes: &[u8], decoder: &mut Decoder) -> Vec<u64> {
    let chunks = scan(bytes).chunks.into_iter();
    let sound =
        chunks.filter(|found| decoder.decode(&found.header, &bytes[found.body.clone()]).is_ok());
    sound.map(|found| found.header.sequence).collect()
}

struct Unchanged;

impl Editor for Unchanged {
    fn path(&mut self, path: &str) -> String {
        path.into()
    }

    fn function(&mut self, name: &str) -> String {
        name.into()
    }

    fn note(&mut self, note: &Note) -> Note {
        note.clone()
    }
}

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config(128))]

    #[test]
    fn what_is_written_reads_back(facts in facts()) {
        let expected: Vec<Fact> = facts.iter().map(|(fact, _)| fact.clone()).collect();
        prop_assert_eq!(read(&write(&facts)), expected);
    }

    #[test]
    fn a_rewrite_that_edits_nothing_gives_the_same_bytes(facts in facts()) {
        let (bytes, mut decoder) = (write(&facts), Decoder::default());
        for found in scan(&bytes).chunks {
            let chunk = decoder.decode(&found.header, &bytes[found.body.clone()]).unwrap();
            prop_assert_eq!(chunk.rewrite(&found.header, &mut Unchanged)?, &bytes[found.offset..found.body.end]);
        }
    }
}

proptest! {
    #![proptest_config(config(4))]

    #[test]
    fn a_cut_at_any_byte_keeps_every_chunk_before_it(facts in facts()) {
        let (bytes, mut decoder) = (write(&facts), Decoder::default());
        let chunks = scan(&bytes).chunks;
        for length in 0..bytes.len() {
            let whole = chunks.iter().filter(|found| found.body.end <= length).count() as u64;
            prop_assert_eq!(survivors(&bytes[..length], &mut decoder), Vec::from_iter(0..whole));
        }
    }

    #[test]
    fn a_change_at_any_byte_costs_exactly_its_chunk(facts in facts(), change in 1..=255_u8) {
        let (mut bytes, mut decoder) = (write(&facts), Decoder::default());
        let chunks = scan(&bytes).chunks;
        for found in &chunks {
            let others = Vec::from_iter((0..chunks.len() as u64).filter(|&n| n != found.header.sequence));
            for offset in found.offset..found.body.end {
                bytes[offset] ^= change;
                prop_assert_eq!(&survivors(&bytes, &mut decoder), &others, "byte {}", offset);
                bytes[offset] ^= change;
            }
        }
    }
}
