//! Starts the recorder and the jobs.

use crate::capture::Capture;
use ingcap::Op;
use serde_json::Value;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub const MIB: u64 = 1 << 20;
/// Debian's is a stripped executable with no libpython.
pub const PYTHON: &str = "/usr/bin/python3";
pub const HERE: &str = env!("CARGO_MANIFEST_DIR");

pub fn program(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "build it first: cargo build --workspace");
    path
}

pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// The folder with a release's allocator and the fake driver.
pub fn torch(version: &str) -> PathBuf {
    output_of(Command::new(format!("{HERE}/../fake-cuda/build")).arg(version)).into()
}

pub fn script(name: &str) -> String {
    format!("{HERE}/jobs/{name}.py")
}

pub fn signal(name: &str, pid: u32) {
    output_of(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]));
}

/// Stops or kills a process, and waits until none of its threads runs.
pub fn halt(how: &str, pid: u32) {
    signal(how, pid);
    eventually("it halted", || {
        std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(|thread| {
            let status = std::fs::read_to_string(thread.path().join("status")).unwrap_or_default();
            status.contains("(stopped)") || status.contains("(zombie)")
        })
    });
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "never saw that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until a capture that is being written holds that many.
pub fn wait_for_allocations(capture: &Path, count: usize) {
    eventually("the allocations were written", || {
        Capture::so_far(capture).of(Op::Alloc).len() >= count
    });
}

/// A test's folder, and the allocator that its jobs load.
pub struct Lab {
    pub folder: tempfile::TempDir,
    pub torch: PathBuf,
}

impl Lab {
    pub fn new() -> Self {
        Self::with_torch("2.11.0")
    }

    pub fn with_torch(version: &str) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), torch: torch(version) }
    }

    /// Switches to a copy of the libraries, to alter or to show to another user.
    pub fn copy_torch(&mut self) {
        output_of(self.command("cp").arg("-r").arg(self.torch.parent().unwrap()).arg("torch"));
        self.torch = self.path("torch/lib");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A command in the folder. `$RECORD` and `$JOBS` are set for shell scripts.
    pub fn command(&self, name: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(name);
        command.current_dir(self.folder.path()).env_remove("SUDO_UID");
        command.env("FAKE_TORCH", &self.torch).env("PYTHONDONTWRITEBYTECODE", "1");
        command.env("RECORD", program("ingero-record")).env("JOBS", format!("{HERE}/jobs"));
        command
    }

    pub fn recorder(&self, options: &[&str]) -> Command {
        let mut command = self.command(program("ingero-record"));
        command.args(options);
        // CI runs the tests of a command's recording once more, with this set to `preload`.
        if let Ok(engine) = std::env::var("INGERO_TEST_ENGINE")
            && !options.iter().any(|option| ["--engine", "--pid"].contains(option))
        {
            command.args(["--engine", &engine]);
        }
        if !options.contains(&"-o") {
            command.args(["-o", "run.ingcap"]);
        }
        command
    }

    /// The recorder on one case of `jobs/cases.py`.
    pub fn recording(&self, options: &[&str], case: &str) -> Command {
        let mut command = self.recorder(options);
        command.args(["--", PYTHON, &script("cases"), case]);
        command
    }

    /// Runs a recording that must succeed, and gives the capture and what the job told.
    pub fn run(&self, command: &mut Command) -> (Capture, Vec<Value>) {
        let told = output_of(command).lines().map(|it| serde_json::from_str(it).unwrap()).collect();
        (self.capture(), told)
    }

    pub fn capture(&self) -> Capture {
        Capture::read(&self.path("run.ingcap"))
    }

    pub fn wait_for_allocations(&self, count: usize) {
        wait_for_allocations(&self.path("run.ingcap"), count);
    }

    /// Builds one of `native/*.c`.
    pub fn compile(&self, source: &str, output: &str, flags: &[&str]) {
        let source = Path::new(HERE).join("native").join(source);
        output_of(self.command("cc").arg(source).args(["-O1", "-Wall", "-o", output]).args(flags));
    }

    pub fn explain(&self, input: &str) -> Value {
        let mut command = self.command(program("ingero-analyze"));
        serde_json::from_str(&output_of(command.args(["explain", "--json", input]))).unwrap()
    }
}

/// A process to talk to. It is killed if the test fails.
pub struct Running {
    pub child: Child,
    out: BufReader<ChildStdout>,
    err: BufReader<ChildStderr>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A killed recorder resumes its whole process group, which must not hold other tests' jobs.
        let mut child = command.process_group(0).spawn().unwrap();
        let (out, err) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        Self { child, out: BufReader::new(out), err: BufReader::new(err) }
    }

    /// The job's next line of JSON.
    pub fn told(&mut self) -> Value {
        let mut line = String::new();
        if self.out.read_line(&mut line).unwrap() == 0 {
            panic!("it ended early: {:?}", self.finish());
        }
        serde_json::from_str(&line).unwrap()
    }

    pub fn told_pid(&mut self) -> u32 {
        self.told().as_u64().unwrap() as u32
    }

    /// Reads standard error up to a line with `text`.
    pub fn says(&mut self, text: &str) {
        let mut said = String::new();
        while !said.contains(text) {
            assert!(self.err.read_line(&mut said).unwrap() > 0, "never said {text:?}: {said}");
        }
    }

    pub fn proceed(&mut self) {
        self.request("");
    }

    pub fn request(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Closes its input, and gives how it ended and the rest of standard error.
    pub fn finish(&mut self) -> (ExitStatus, String) {
        self.child.stdin = None;
        let mut said = String::new();
        self.err.read_to_string(&mut said).unwrap();
        (self.child.wait().unwrap(), said)
    }

    pub fn succeeds(&mut self) -> String {
        let (status, said) = self.finish();
        assert!(status.success(), "{status}: {said}");
        said
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
