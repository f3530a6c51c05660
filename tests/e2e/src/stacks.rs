//! Python stacks, against what each interpreter says of itself.

use crate::harness::{HERE, Lab, PYTHON, Running, output_of, script};
use ingcap::{Flags, Missing, Op};
use std::path::PathBuf;

const VERSIONS: [&str; 5] = ["3.10", "3.11", "3.12", "3.13", "3.14"];

/// A conda-forge environment that the CI step made.
fn environment(version: &str) -> PathBuf {
    PathBuf::from(std::env::var("INGERO_PYTHONS").expect("a folder of environments")).join(version)
}

fn python(version: &str) -> String {
    format!("{}/bin/python3", environment(version).display())
}

fn assert_stacks_are_pythons_own(lab: &Lab, python: &str) {
    lab.compile("engine.c", "libengine.so", &["-shared", "-fPIC", "-pthread"]);
    let mut recorder = Running::start(lab.recorder(&[]).args(["--", python, &script("stacks")]));
    let told = Vec::from_iter((0..146).map(|_| recorder.told()));
    lab.wait_for_allocations(told.len());
    recorder.succeeds();
    let capture = lab.capture();
    let allocations = capture.of(Op::Alloc);
    assert_eq!(allocations.len(), told.len());
    for (event, told) in allocations.iter().zip(&told) {
        assert_eq!(
            (&event.size.into(), &capture.frames(event).into()),
            (&told[0], &told[1]),
            "{python}"
        );
    }
    let borrowed = allocations.iter().filter(|event| event.flags.has(Flags::BORROWED_STACK));
    assert_eq!(borrowed.count(), 2);
    let version = output_of(lab.command(python).arg("-V"));
    assert_eq!(format!("Python {}", capture.process(allocations[0].pid).python), version);
}

#[test]
#[ignore = "needs root, PyTorch's wheel and conda-forge's Pythons"]
fn conda_frames_equal_pythons_own_in_every_version() {
    for version in VERSIONS {
        assert_stacks_are_pythons_own(&Lab::new(), &python(version));
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn frames_are_read_from_a_stripped_executable() {
    let lab = Lab::new();
    assert!(!output_of(lab.command("readelf").args(["-S", PYTHON])).contains(".symtab"));
    assert_stacks_are_pythons_own(&lab, PYTHON);
}

#[test]
#[ignore = "needs root, PyTorch's wheel and Debian's libpython"]
fn frames_are_read_from_libpython() {
    let lab = Lab::new();
    let name = "import sysconfig; print(sysconfig.get_config_var('INSTSONAME'))";
    let library = format!("-l:{}", output_of(lab.command(PYTHON).args(["-c", name])));
    lab.compile("embedded.c", "embedded", &[&library]);
    assert_stacks_are_pythons_own(&lab, "./embedded");
}

#[test]
#[ignore = "needs conda-forge's Pythons"]
fn conda_headers_give_the_layouts_in_the_table() {
    let lab = Lab::new();
    let table =
        std::fs::read_to_string(format!("{HERE}/../../recorder/python/layouts.tsv")).unwrap();
    let rows = VERSIONS.map(|version| {
        let include = format!("-I{}/include/python{version}", environment(version).display());
        lab.compile("../../../recorder/python/layout.c", "layout", &[&include]);
        output_of(&mut lab.command(lab.path("layout")))
    });
    assert_eq!(Vec::from_iter(table.lines().skip(2)), rows);
}

#[test]
#[ignore = "needs root, PyTorch's wheel and conda-forge's Pythons"]
fn conda_python_of_an_unknown_version_records_without_stacks_and_says_so() {
    let lab = Lab::new();
    let job = "import ctypes, os; lib = ctypes.CDLL(os.environ['FAKE_TORCH'] + '/libtorch_shim.so'); \
               lib.torch_init(); lib.torch_alloc(777, None)";
    let (capture, _) = lab.run(lab.recorder(&[]).args(["--", &python("3.9"), "-c", job]));
    assert_eq!(capture.sizes(Op::Alloc), [777]);
    assert!(capture.frames(capture.of(Op::Alloc)[0]).is_empty());
    let gap = capture.gaps(Missing::Stacks);
    assert!(gap.starts_with("Python 3.9") && gap.contains("was recorded without stacks"), "{gap}");
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn lines_stay_right_when_the_tables_of_stacks_turn_over() {
    let lab = Lab::new();
    let (capture, _) = lab.run(&mut lab.recording(&["--buffer", "256MiB"], "endless_code"));
    let allocations = capture.of(Op::Alloc);
    assert_eq!(allocations.len(), 25_000);
    for event in allocations {
        assert_eq!(capture.frames(event)[1][0], format!("{}.py", event.size));
    }
}
