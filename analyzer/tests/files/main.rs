//! The analyzer as a user runs it, on files that come in odd forms and files that it writes.

mod damage;
mod exports;
mod forms;
mod logs;
mod several;
mod share;
mod watch;

use ingcap::{Capture, Coverage, Event, Frame, Missing, Note, Op, Process, Source, Writer};
use serde_json::Value;
use std::io::Write;
use std::process::{Command, Stdio};

const MIB: u64 = 1 << 20;
const BASE: u64 = 1 << 40;
/// The last, of 20 MiB, is kept.
const TENSORS_PER_STEP: u64 = 3;

/// A synthetic job that leaks until it runs out of memory, as one file for each step.
fn job(steps: u64, function: &str) -> Vec<Vec<u8>> {
    let capture = Capture {
        source: Source::Synthetic,
        host: "gpu17.corp.example".into(),
        ..Capture::default()
    };
    let mut writer = Writer::new(Vec::new(), 7, capture).unwrap();
    let process = Process {
        pid: 40,
        name: "python".into(),
        command: ["python", "train.py", "--token=hunter2"].map(String::from).into(),
        environment: vec![("RANK".into(), "3".into()), ("SLURM_JOB_ID".into(), "moonshot".into())],
        container: "c0ffee1234".into(),
        ..Process::default()
    };
    writer.note(0, Note::Process(process)).unwrap();
    let detail = "Could not read /home/user7/apollo/libnvidia-ml.so on gpu17.".into();
    writer
        .note(0, Note::Coverage(Coverage { pid: 40, missing: Missing::GpuSamples, detail }))
        .unwrap();
    let stack = writer.stack(&[
        Frame {
            file: "/home/user7/apollo/env/site-packages/torch/nn/linear.py",
            line: 9,
            function: "forward",
        },
        Frame { file: "/home/user7/apollo/train.py", line: 42, function },
    ]);

    let mut files = Vec::new();
    for step in 0..steps {
        let mut add = |op, address, mib| {
            let (time_ns, size) = (step * 1_000_000_000, mib * MIB);
            let event = Event {
                op,
                time_ns,
                address,
                size,
                stack,
                pid: 40,
                device: Some(0),
                ..Event::default()
            };
            writer.event(&event).unwrap();
        };
        let segment = BASE + step * 20 * MIB;
        add(Op::SegmentAlloc, segment, 20);
        for _ in 1..TENSORS_PER_STEP {
            [Op::Alloc, Op::FreeRequested, Op::FreeCompleted]
                .into_iter()
                .for_each(|op| add(op, segment, 4));
        }
        add(Op::Alloc, segment, 20);
        if step + 1 == steps {
            add(Op::Oom, MIB, 20);
        } else {
            files.push(writer.rotate(Vec::new()).unwrap());
        }
    }
    files.push(writer.finish().unwrap());
    files
}

struct Run {
    code: i32,
    out: String,
    err: String,
}

impl Run {
    fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    fn refused(&self, cause: &str) {
        assert_eq!((self.code, self.out.as_str()), (2, ""), "{}", self.err);
        assert!(self.err.contains(cause), "expected {cause:?} in {:?}", self.err);
    }
}

/// A folder to run in.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn put(&self, name: &str, bytes: &[u8]) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    fn get(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ingero-analyze"));
        command.args(arguments).current_dir(self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn pipe(&self, input: &[u8], arguments: &[&str]) -> Run {
        let mut child = self.command(arguments).spawn().unwrap();
        // It may refuse the input before it has read all of it.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run {
            code: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    fn run(&self, arguments: &[&str]) -> Run {
        self.pipe(&[], arguments)
    }

    fn explain(&self, bytes: &[u8]) -> Run {
        self.put("input", bytes);
        self.run(&["explain", "--json", "input"])
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The first allocator's count of allocations, and its allocated MiB at the focus.
fn totals(report: &Value) -> (u64, u64) {
    let allocator = &report["allocators"][0];
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    (number(&allocator["allocations"]), number(&allocator["focus"]["allocated_bytes"]) / MIB)
}
