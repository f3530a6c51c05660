//! What version 0.1.0 offered, and every later one must too. Each `.txt` file here has one promise
//! a line. Additions pass, and a line that is no longer kept fails.
//!
//! After a release, add its promises: `RELEASED=path/to/its/ingero-analyze cargo test --test released`.

mod captures;
mod interfaces;
mod rust;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

type Promises = BTreeSet<String>;

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn analyzer() -> Command {
    let released = std::env::var_os("RELEASED");
    let mut command = Command::new(released.unwrap_or(env!("CARGO_BIN_EXE_ingero-analyze").into()));
    command.current_dir(in_crate("../corpus"));
    command
}

fn output(args: &[&str]) -> String {
    let output = analyzer().args(args).output().unwrap();
    assert!(output.status.success(), "{args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn promised(name: &str) -> (PathBuf, Promises) {
    let path = in_crate(&format!("tests/released/{name}.txt"));
    let lines = std::fs::read_to_string(&path).unwrap().lines().map(String::from).collect();
    (path, lines)
}

fn assert_kept(name: &str, offered: Promises) {
    let (path, promised) = promised(name);
    if std::env::var_os("RELEASED").is_some() {
        let lines = promised.union(&offered).map(|line| format!("{line}\n"));
        return std::fs::write(path, lines.collect::<String>()).unwrap();
    }
    let broken: Vec<_> = promised.difference(&offered).collect();
    assert!(!promised.is_empty() && broken.is_empty(), "released, and now gone: {broken:#?}");
}
