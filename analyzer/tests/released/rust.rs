//! The public Rust items, used as another crate would use them.

use ingero_analyze::simulator::{
    Action, Key, Memory, OutOfMemory, Request, Simulator, Stats, UNLIMITED,
};
use ingero_analyze::{Settings, SettingsError, Version};

/// Each of these compiles only while the function has the signature that was released.
const _: () = {
    let _: fn() -> std::process::ExitCode = ingero_analyze::run;
    let _: fn(&str) -> Option<Version> = Version::parse;
    let _: [Version; 2] = [Version::OLDEST, Version::NEWEST];
    let _: fn(&mut Settings, &str, Version) -> Result<(), SettingsError> = Settings::apply;
    let _: fn(&str, Version) -> bool = Settings::knows;
    let _: fn(&mut Simulator) -> &mut Settings = Simulator::settings_mut;
    let _: fn(&mut Simulator, f64) = Simulator::set_memory_fraction;
    let _: fn(&mut Simulator, Option<u64>) = Simulator::set_cap;
    let _: [fn(&mut Simulator, u64); 2] = [Simulator::set_capacity, Simulator::release_pool];
    let _: [fn(&mut Simulator, Key); 2] = [Simulator::free, Simulator::defer];
    let _: [fn(&Simulator) -> u64; 2] = [Simulator::limit, Simulator::needed];
    let _: fn(&mut Simulator) = Simulator::empty_cache;
};

const _: () = {
    use ingcap::*;
    type Out = Writer<Vec<u8>>;
    let _ = (Out::new, Out::string, Out::frame, Out::stack, Out::symbols, Out::forget_symbols);
    let _ = (Out::event, Out::note, Out::restate, Out::flush, Out::bytes_written, Out::rotate);
    let _ = (Out::finish, scan, Decoder::decode, Chunk::items, Chunk::rewrite, Header::to_bytes);
    let _ = (Live::event, Live::restate, Live::note, Live::items, Live::count, Process::rank);
    let _ = (Symbols::absorb, Symbols::count, Symbols::string, Symbols::frames, Flags::has);
    let _ = (Op::from_code, Op::name, Op::effect, Op::is_call, Op::is_driver_call, Op::ALL);
    let _ = (Event::is_refusal, Holdings::iter, Holdings::count);
    let _: fn(&mut Holdings, &Event, fn(&Event)) -> bool = Holdings::apply;
    let _ =
        (FORMAT_VERSION, SIGNATURE, MAX_CHUNKS, MAX_CHUNK_BYTES, MAX_CHUNK_EVENTS, MAX_STACK_DEPTH);
};

#[test]
fn the_simulator_serves_a_request_and_refuses_one() {
    const MIB: u64 = 1 << 20;
    let settings = Settings::parse("max_split_size_mb:64", Version::v2(11)).unwrap();
    assert_eq!((settings.max_split_size, settings.expandable_segments), (64 * MIB, false));
    let mut simulator = Simulator::new(settings, Version { major: 2, minor: 11 }, UNLIMITED);
    simulator.set_capacity(30 * MIB);
    simulator.take_journal();

    let request =
        Request { size: 20 * MIB, stream: 0, pool: 0, capturing: false, segment_address: None };
    let address = simulator.alloc(0, &request).unwrap();
    let memory = Memory { address, size: 20 * MIB, stream: 0, pool: 0, expandable: false };
    assert_eq!(simulator.take_journal(), [Action::Obtained(memory)]);
    assert_eq!(simulator.alloc(1, &request), Err(OutOfMemory { short_by: 10 * MIB }));
    let Stats { allocated, reserved, peak_reserved, ooms, .. } = simulator.stats();
    assert_eq!((allocated, reserved, peak_reserved, ooms), (20 * MIB, 20 * MIB, 20 * MIB, 1));
}
