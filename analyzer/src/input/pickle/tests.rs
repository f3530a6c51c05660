use super::*;
use proptest::prelude::*;

fn parse(mut bytes: &[u8]) -> Result<Pickle, Error> {
    Pickles::new(&mut bytes).next().unwrap()
}

/// CPython 3.11's output, in protocols 2 to 5, for `f = {'line': 3}` and
/// `{'a': [f, f], 'n': (-1, 70000, 2**47, 2**64 - 1, 2**80), 'x': 0.5, 't': True}`.
const SAMPLES: [&[u8]; 4] = [
        b"\x80\x02\x7dq\x00\x28X\x01\x00\x00\x00aq\x01]q\x02\x28\x7dq\x03X\x04\x00\x00\x00lineq\x04K\x03sh\x03eX\x01\x00\x00\x00nq\x05\x28J\xff\xff\xff\xffJp\x11\x01\x00\x8a\x07\x00\x00\x00\x00\x00\x80\x00\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00\x8a\x0b\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01tq\x06X\x01\x00\x00\x00xq\x07G?\xe0\x00\x00\x00\x00\x00\x00X\x01\x00\x00\x00tq\x08\x88u\x2e",
        b"\x80\x03\x7dq\x00\x28X\x01\x00\x00\x00aq\x01]q\x02\x28\x7dq\x03X\x04\x00\x00\x00lineq\x04K\x03sh\x03eX\x01\x00\x00\x00nq\x05\x28J\xff\xff\xff\xffJp\x11\x01\x00\x8a\x07\x00\x00\x00\x00\x00\x80\x00\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00\x8a\x0b\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01tq\x06X\x01\x00\x00\x00xq\x07G?\xe0\x00\x00\x00\x00\x00\x00X\x01\x00\x00\x00tq\x08\x88u\x2e",
        b"\x80\x04\x95_\x00\x00\x00\x00\x00\x00\x00\x7d\x94\x28\x8c\x01a\x94]\x94\x28\x7d\x94\x8c\x04line\x94K\x03sh\x03e\x8c\x01n\x94\x28J\xff\xff\xff\xffJp\x11\x01\x00\x8a\x07\x00\x00\x00\x00\x00\x80\x00\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00\x8a\x0b\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01t\x94\x8c\x01x\x94G?\xe0\x00\x00\x00\x00\x00\x00\x8c\x01t\x94\x88u\x2e",
        b"\x80\x05\x95_\x00\x00\x00\x00\x00\x00\x00\x7d\x94\x28\x8c\x01a\x94]\x94\x28\x7d\x94\x8c\x04line\x94K\x03sh\x03e\x8c\x01n\x94\x28J\xff\xff\xff\xffJp\x11\x01\x00\x8a\x07\x00\x00\x00\x00\x00\x80\x00\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00\x8a\x0b\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01t\x94\x8c\x01x\x94G?\xe0\x00\x00\x00\x00\x00\x00\x8c\x01t\x94\x88u\x2e",
];

#[test]
fn every_protocol_gives_the_same_data() {
    for sample in SAMPLES {
        let pickle = parse(sample).unwrap();
        let field = |name| pickle.record(pickle.root).unwrap().get(pickle.key(name));
        let shared = pickle.list(field("a")).unwrap();
        assert_eq!(shared[0], shared[1]);
        let line = pickle.record(shared[1]).unwrap().get(pickle.key("line"));
        assert_eq!(pickle.integer(line), Some(3));
        let numbers = pickle.list(field("n")).unwrap().iter().map(|&n| pickle.integer(n));
        let expected = [Some(u64::MAX), Some(70_000), Some(1 << 47), Some(u64::MAX), None];
        assert_eq!(numbers.collect::<Vec<_>>(), expected);
        assert_eq!(pickle.float(field("x")), Some(0.5));
        assert_eq!(pickle.integer(field("t")), Some(1));
        assert_eq!(field("absent"), Value::NONE);
    }
}

#[test]
fn a_cut_at_any_byte_is_called_a_cut() {
    for sample in SAMPLES {
        for length in 0..sample.len() {
            assert!(matches!(parse(&sample[..length]), Err(Error::Truncated(_))), "{length}");
        }
    }
}

#[test]
fn growing_one_of_two_equal_lists_leaves_the_other() {
    let pickle = parse(b"\x80\x04]K\x01a]K\x01aK\x02a\x86.").unwrap();
    let lists = pickle.list(pickle.root).unwrap();
    assert_eq!([0, 1].map(|index| pickle.list(lists[index]).unwrap().len()), [1, 2]);
}

#[test]
fn a_dictionary_filled_in_steps_keeps_the_last_value() {
    let pickle = parse(b"\x80\x04}\x8c\x01kK\x01s\x8c\x01kK\x02s.").unwrap();
    let value = pickle.record(pickle.root).unwrap().get(pickle.key("k"));
    assert_eq!(pickle.integer(value), Some(2));
}

#[test]
fn objects_are_refused_by_name() {
    for bytes in [&b"\x80\x02cos\nsystem\n)R."[..], b"\x80\x04\x8c\x02os\x8c\x06system\x93)R."] {
        assert!(matches!(parse(bytes), Err(Error::Object(name)) if name == "os.system"));
    }
}

#[test]
fn limits_hold() {
    assert!(matches!(parse(&[b'('; 300]), Err(Error::OverLimit { limit: 256, .. })));
    assert!(matches!(parse(b"\x8d\0\0\0\0\0\0\0\x01"), Err(Error::OverLimit { .. })));
    assert!(matches!(parse(b"Nr\xff\xff\xff\x7f."), Err(Error::Malformed { .. })));
    assert!(matches!(parse(b"\x80\x06N."), Err(Error::Protocol(6))));
    // A million tuples inside each other would overflow the stack of a recursive reader.
    assert!(parse(&[&b"N"[..], &[0x85; 1_000_000], b"."].concat()).is_ok());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn integers_of_any_width_read_back(number: i64, width in 1..=8_usize) {
        let number = number >> (64 - 8 * width);
        let bytes = [&[0x8a, width as u8], &number.to_le_bytes()[..width], b".padding."].concat();
        let pickle = parse(&bytes).unwrap();
        prop_assert_eq!(pickle.integer(pickle.root), Some(number as u64));
    }
}
