//! The command line of version 0.1.0, which every later one must accept.

use std::process::Command;

#[test]
fn released_flags_and_actions_are_accepted() {
    for line in [
        "-o x -p 1 -f -q",
        "--output x --pid 1 --force --quiet --level tensor --no-stack --duration 10m",
        "--level driver --max-size 1GiB --user nobody --no-pause --buffer 16MiB --nvml x --status",
        "check --nvml x",
        "completions bash",
    ] {
        // Arguments are read in order, so help is reached only if all before it are known.
        let args = line.split(' ').chain(["--help"]);
        let output = Command::new(env!("CARGO_BIN_EXE_ingero-record")).args(args).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    }
}
