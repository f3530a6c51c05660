//! Probe output kept in a file, and a feed that plays it back.
//!
//! A tape is the ring's records in order, each after its length as four bytes.

use crate::cli::Level;
use crate::discover::python::Layout;
use crate::discover::{Options, View};
use crate::drain::{self, Details, Environ, Mailbox, Message, read};
use crate::engine::{self, Feed, Scope};
use ingero_probes as abi;
use std::collections::VecDeque;
use std::io::Write;
use std::process::{Command, Stdio};

pub const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/drain/tests/job.tape");
/// Above any real pid, so that the drain learns nothing from this machine's /proc.
pub const PID: u32 = 5_000_000;

pub type Tape = VecDeque<Vec<u8>>;

pub fn load() -> Tape {
    let bytes = std::fs::read(PATH).unwrap();
    let mut rest = &bytes[..];
    let next = || {
        let length = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
        rest.split_off(..length as usize).map(<[u8]>::to_vec)
    };
    std::iter::from_fn(next).collect()
}

pub fn save(tape: &Tape) {
    let framed = tape.iter().flat_map(|it| [&(it.len() as u32).to_le_bytes(), &it[..]].concat());
    std::fs::write(PATH, Vec::from_iter(framed)).unwrap();
}

pub fn edit_header(record: &mut [u8], change: impl FnOnce(&mut abi::Header)) {
    let mut header = read(record);
    change(&mut header);
    record[..size_of_val(&header)].copy_from_slice(bytemuck::bytes_of(&header));
}

/// Runs `job.py` under the real probes, on PyTorch's allocator over the fake driver.
pub fn record() -> Tape {
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fake-cuda/build");
    let torch = String::from_utf8(Command::new(build).output().unwrap().stdout).unwrap();
    let options = Options { level: Level::Tensor, stacks: true, may_pause: false };
    let (mailbox, _inbox) = drain::mailbox();
    let (mut engine, mut feed) =
        engine::ebpf::start(Scope::Job, options, 1 << 20, mailbox).unwrap();
    let mut command = Command::new("/usr/bin/python3");
    command.args(["-c", include_str!("job.py"), torch.trim()]);
    let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    engine.begin(Some(job.id()));
    // It closes its output when it has loaded the libraries.
    std::io::read_to_string(job.stdout.take().unwrap()).unwrap();
    engine.handle_wakeups();
    writeln!(job.stdin.as_ref().unwrap()).unwrap();
    job.wait().unwrap();

    let (mut tape, mut record) = (Tape::new(), Vec::new());
    while feed.next(&mut record) {
        // Other tests' children are followed too, and so is the job before its exec.
        let header: abi::Header = read(&record);
        let is_start = u32::from(header.kind) == abi::RECORD_START;
        if header.pid == job.id() {
            edit_header(&mut record, |header| (header.pid, header.tid) = (PID, PID));
            tape.retain(|_| !is_start);
            tape.push_back(record.clone());
        }
    }
    engine.stop();
    tape
}

/// Stops the drain when its records run out.
pub struct Player {
    pub tape: Tape,
    pub python_minor: u8,
    pub mailbox: Mailbox,
}

impl Feed for Player {
    fn next(&mut self, record: &mut Vec<u8>) -> bool {
        let Some(next) = self.tape.pop_front() else { return !self.mailbox.send(Message::Stop) };
        *record = next;
        true
    }

    /// Stands in for the look at the process that follows its start.
    fn messages_in(&mut self, header: &abi::Header, record: &[u8]) -> Vec<Message> {
        if u32::from(header.kind) != abi::RECORD_START {
            return Vec::new();
        }
        let process = ingcap::Process {
            pid: header.pid,
            identity: read::<abi::ProcessRecord>(record).identity,
            command: vec!["python3".into()],
            python: format!("3.{}", self.python_minor),
            backend: "native".into(),
            ..Default::default()
        };
        vec![Message::Details(Box::new(Details {
            process,
            host_pid: 0,
            gpu_minors: Vec::new(),
            environ: Environ::Unknown,
            layout: Layout::of(self.python_minor),
            view: View::Complete,
            mappings: Vec::new(),
        }))]
    }

    fn counters(&mut self) -> Option<abi::Counters> {
        None
    }

    fn take_waits(&mut self) -> Vec<(abi::WaitKey, abi::Wait)> {
        Vec::new()
    }

    fn begin_generation(&mut self, _: u32) -> bool {
        true
    }
}
