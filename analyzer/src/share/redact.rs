//! Removes host names, user names, command arguments and folder names from a capture's text.

use crate::timeline::sites::is_library;
use ingcap::{Editor, Note, Process, Source};
use std::collections::{BTreeMap, BTreeSet};

const SEPARATORS: [char; 2] = ['/', '\\'];
/// These name nobody, and do occur in the code of libraries.
const COMMON_NAMES: [&str; 12] = [
    "root",
    "user",
    "admin",
    "app",
    "localhost",
    "lib",
    "site",
    "dist",
    "torch",
    "pytorch",
    "cuda",
    "python",
];
/// A shorter name is removed only where it stands as a word: `ward` must not spoil `forward`.
const ALWAYS_REMOVED_FROM: usize = 6;
const MAX_TAIL_PARTS: usize = 32;
const MAX_NAMES: usize = 256;

/// A capture goes through twice: the first time teaches the names that may occur anywhere.
#[derive(Default)]
pub(super) struct Redactor {
    /// Each host or user name, and what stands in for it.
    names: BTreeMap<String, String>,
    /// For each kind of identifier, the number given to each one.
    numbers: BTreeMap<String, BTreeMap<String, usize>>,
    /// When the recording that is being copied began, if it is a snapshot.
    snapshot_time: Option<u64>,
    /// The user's own files, as they are now called.
    pub files: BTreeSet<String>,
    pub packages: BTreeSet<String>,
    pub programs: BTreeSet<String>,
    pub variables: BTreeSet<String>,
}

impl Editor for Redactor {
    fn path(&mut self, path: &str) -> String {
        if path.starts_with('<') {
            return self.sentence(path);
        }
        self.learn_users(path);
        if let Some(tail) = library_tail(path) {
            let tail = self.scrub(&tail);
            let package =
                tail.split_once("-packages/").and_then(|(_, rest)| rest.split('/').next());
            self.packages.extend(package.map(String::from));
            return format!(".../{tail}");
        }
        // Files of one name in different folders must stay different call sites.
        let name =
            self.scrub(Some(file_name(path)).filter(|name| !name.is_empty()).unwrap_or("unnamed"));
        let name = match self.number(&format!("file {}", file_name(path)), path) {
            1 => name,
            number => format!("{number}/{name}"),
        };
        self.files.insert(name.clone());
        name
    }

    fn function(&mut self, name: &str) -> String {
        self.scrub(name)
    }

    fn note(&mut self, note: &Note) -> Note {
        let mut note = note.clone();
        match &mut note {
            Note::Capture(capture) => {
                let is_snapshot = capture.source == Source::Snapshot;
                self.snapshot_time = is_snapshot.then_some(capture.started_unix_ns);
                let host = self.alias("node", &capture.host);
                self.learn(&capture.host, &host);
                self.learn(capture.host.split('.').next().unwrap_or_default(), &host);
                (capture.host, capture.kernel) = (host, self.scrub(&capture.kernel));
            }
            Note::Process(process) => self.process(process),
            Note::Gpu(gpu) => gpu.uuid = self.alias("GPU", &gpu.uuid),
            Note::GpuSample(sample) => {
                sample.uuid = self.alias("GPU", &sample.uuid);
                sample.users.iter_mut().for_each(|user| user.name = self.process_name(&user.name));
            }
            Note::CpuWait(wait) => {
                wait.rivals
                    .iter_mut()
                    .for_each(|rival| rival.name = self.process_name(&rival.name));
            }
            Note::Coverage(coverage) => coverage.detail = self.sentence(&coverage.detail),
            Note::Lost(lost) => lost.cause = self.sentence(&lost.cause),
            _ => {}
        }
        note
    }
}

impl Redactor {
    /// Forgets what the first pass listed, since it may hold names learnt later.
    pub fn begin_second_pass(&mut self) {
        (self.files, self.packages, self.programs, self.variables) = Default::default();
    }

    fn process(&mut self, process: &mut Process) {
        std::mem::take(&mut process.command).iter().for_each(|word| self.learn_users(word));
        for (name, value) in &process.environment {
            if name.ends_with("USER") || name == "LOGNAME" {
                self.learn(value, "user");
            }
        }
        process.environment.retain(|(name, value)| {
            let numbers = value.chars().all(|c| c.is_ascii_digit() || c == ',');
            let placement = ["RANK", "PROCID", "LOCALID", "WORLD_SIZE", "VISIBLE_DEVICES"];
            name.ends_with("ALLOC_CONF")
                || numbers
                    && (name.starts_with("PYTORCH_") || placement.iter().any(|p| name.ends_with(p)))
        });
        self.variables.extend(process.environment.iter().map(|(name, _)| name.clone()));
        process.name = match self.snapshot_time {
            // A snapshot's process is named after its file, and must still differ from its peers.
            Some(time) => self.alias("snapshot", &format!("{time} {}", process.name)),
            None => self.process_name(&process.name),
        };
        process.container = self.alias("container", &process.container);
        process.torch = self.scrub(&process.torch);
        process.devices.iter_mut().for_each(|uuid| *uuid = self.alias("GPU", uuid));
    }

    /// A process may be named by its path, or by its whole command line.
    fn process_name(&mut self, name: &str) -> String {
        if name.is_empty() {
            return String::new();
        }
        self.learn_users(name);
        // The kernel's own threads have short names with a slash, such as `kworker/3:1`.
        let name = if name.starts_with('k') && name.len() < 16 {
            self.scrub(name)
        } else {
            self.sentence(name)
        };
        let first = name.split_whitespace().next().map(String::from);
        self.programs.extend(first.clone());
        first.unwrap_or_default()
    }

    /// Cuts each path in running text down to its last part.
    fn sentence(&mut self, text: &str) -> String {
        self.learn_users(text);
        let words: Vec<&str> = text.split(' ').collect();
        let (mut kept, mut index) = (Vec::new(), 0);
        while let Some(&word) = words.get(index) {
            index += 1;
            if !word.contains(SEPARATORS) {
                kept.push(word.to_owned());
                continue;
            }
            // A folder's name may hold spaces, and then the path goes on in a later word.
            let continues =
                |word: &&str| word.contains(SEPARATORS) && !word.starts_with(SEPARATORS);
            while let Some(ahead) = words[index..].iter().take(3).position(continues) {
                index += ahead + 1;
            }
            let opening: String = word.chars().take_while(|c| "(<[`'\"".contains(*c)).collect();
            kept.push(opening + file_name(words[index - 1]));
        }
        self.scrub(&kept.join(" "))
    }

    fn learn_users(&mut self, text: &str) {
        let parts: Vec<&str> = text.split(SEPARATORS).collect();
        for pair in parts.windows(2) {
            if matches!(pair[0], "home" | "Users" | "users") {
                self.learn(pair[1], "user");
            }
            self.learn(pair[0].strip_prefix("torchinductor_").unwrap_or_default(), "user");
        }
    }

    fn learn(&mut self, name: &str, replacement: &str) {
        if name.len() > 1 && !COMMON_NAMES.contains(&name) && self.names.len() < MAX_NAMES {
            self.names.entry(name.into()).or_insert_with(|| replacement.into());
        }
    }

    fn scrub(&self, text: &str) -> String {
        let (mut out, mut rest) = (String::new(), text);
        while let Some(first) = rest.chars().next() {
            let stands_here = |name: &str| {
                rest.strip_prefix(name).is_some_and(|after| {
                    name.len() >= ALWAYS_REMOVED_FROM
                        || !(out.ends_with(char::is_alphanumeric)
                            || after.starts_with(char::is_alphanumeric))
                })
            };
            // In reverse order, a whole host name comes before its first label.
            let (taken, put) = match self.names.iter().rev().find(|(name, _)| stands_here(name)) {
                Some((name, replacement)) => (name.len(), replacement.as_str()),
                None => (first.len_utf8(), &rest[..first.len_utf8()]),
            };
            out += put;
            rest = &rest[taken..];
        }
        out
    }

    fn alias(&mut self, kind: &str, id: &str) -> String {
        if id.is_empty() { String::new() } else { format!("{kind}-{}", self.number(kind, id)) }
    }

    /// Counts from 1.
    fn number(&mut self, kind: &str, id: &str) -> usize {
        let numbers = self.numbers.entry(kind.into()).or_default();
        let next = numbers.len() + 1;
        *numbers.entry(id.into()).or_insert(next)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit(SEPARATORS).next().unwrap_or(path)
}

/// The end of a library's path, with enough left for it to be known as a library's.
fn library_tail(path: &str) -> Option<String> {
    let parts: Vec<&str> = path.split(SEPARATORS).collect();
    let installed =
        parts.iter().rposition(|part| matches!(*part, "site-packages" | "dist-packages"));
    let start = installed.or_else(|| {
        is_library(path).then(|| {
            (0..parts.len())
                .rev()
                .take(MAX_TAIL_PARTS)
                .find(|&start| is_library(&parts[start..].join("/")))
        })?
    })?;
    // The folders of generated and downloaded code are named after users and their models.
    let generated =
        ["torchinductor", "transformers_modules"].into_iter().find(|g| parts[start].starts_with(g));
    Some(generated.map_or_else(|| parts[start..].join("/"), |g| format!("{g}/{}", file_name(path))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_lose_their_folders_and_keep_their_kind() {
        let mut redactor = Redactor::default();
        for (path, expected) in [
            ("/home/user7/secret/train.py", "train.py"),
            ("/home/user7/other/train.py", "2/train.py"),
            (r"C:\Users\user7\work\user7_eval.py", "user_eval.py"),
            (
                "/home/user7/env/lib/python3.12/site-packages/torch/nn/a.py",
                ".../site-packages/torch/nn/a.py",
            ),
            ("/opt/secret/lib/python3.10/json/decoder.py", ".../lib/python3.10/json/decoder.py"),
            ("/src/secret/torch/_tensor.py", ".../torch/_tensor.py"),
            ("/tmp/torchinductor_user7/ab/cab.py", ".../torchinductor/cab.py"),
            ("/c/transformers_modules/secret/1f/m.py", ".../transformers_modules/m.py"),
            ("<frozen runpy>", "<frozen runpy>"),
            ("<eval_with_key>.2 from /secret/m.py:9 in f", "<eval_with_key>.2 from m.py:9 in f"),
        ] {
            assert_eq!(redactor.path(path), expected);
            assert_eq!(is_library(path), is_library(expected), "{path}");
        }
    }

    #[test]
    fn sentences_lose_paths_that_hold_spaces() {
        let text =
            "No symbols in /home/ward/my secret work/libc10.so, so ward's forward is unseen.";
        let expected = "No symbols in libc10.so, so user's forward is unseen.";
        assert_eq!(Redactor::default().sentence(text), expected);
    }
}
