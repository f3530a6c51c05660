//! Drives the simulator and PyTorch's real `libc10_cuda.so` with the same random requests, and
//! fails at the first address, out-of-memory error or counter on which they differ.
//!
//! ```text
//! cargo run --example differential -- "$(tests/fake-cuda/build 2.11.0)"
//! ```

mod confs;
mod episode;
mod real;
mod speed;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fastrand::Rng;
use ingero_analyze::Version;
use real::Real;
use std::path::{Path, PathBuf};
use std::process::Command;

const CONF_VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";
const EPISODE_OPERATIONS: u64 = 5000;

#[derive(Parser)]
struct Args {
    /// The folder that tests/fake-cuda/build printed
    folder: PathBuf,
    #[arg(long, default_value_t = 500_000)]
    operations: u64,
    /// The first episode's seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Time both under PYTORCH_CUDA_ALLOC_CONF instead. Build with --release
    #[arg(long)]
    speed: bool,
    /// Run one episode in this process
    #[arg(long, hide = true)]
    episode: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let version = torch_version(&args.folder)?;
    let conf = std::env::var(CONF_VARIABLE).unwrap_or_default();
    let real = Real::load(&args.folder)?;
    if args.speed {
        return speed::measure(&real, version, &conf, args.operations);
    }
    if args.episode {
        let episode = episode::Episode::new(&real, version, &conf, Rng::with_seed(!args.seed))?;
        let stats = episode.run(EPISODE_OPERATIONS)?;
        print!("{} {}", stats.retries, stats.ooms);
        return Ok(());
    }

    let strings = confs::compare_parsers(&real, version)?;
    let episodes = args.operations.div_ceil(EPISODE_OPERATIONS);
    let (mut retries, mut ooms) = (0, 0);
    for seed in args.seed..args.seed + episodes {
        // PyTorch's allocator cannot be reset, and reads some settings only as it starts.
        let conf = confs::valid(&mut Rng::with_seed(seed), version);
        let mut child = Command::new(std::env::current_exe()?);
        child
            .arg(&args.folder)
            .args(["--episode", "--seed", &seed.to_string()])
            .env(CONF_VARIABLE, &conf);
        let output = child.env("TORCH_CPP_LOG_LEVEL", "ERROR").output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "torch {version}, --seed {seed}, {conf:?}: {}\n{errors}",
            output.status
        );
        let counts = String::from_utf8(output.stdout)?;
        let (retried, failed) = counts.split_once(' ').context("the episode printed no counts")?;
        retries += retried.parse::<u64>()?;
        ooms += failed.parse::<u64>()?;
    }
    let operations = episodes * EPISODE_OPERATIONS;
    println!(
        "torch {version}: agreed on {strings} settings strings and {operations} operations ({retries} retries, {ooms} OOMs)"
    );
    Ok(())
}

fn torch_version(folder: &Path) -> Result<Version> {
    let path = folder.join("../version.py");
    let text = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let quoted = text.lines().find_map(|line| line.strip_prefix("__version__ = '"));
    quoted.and_then(Version::parse).with_context(|| format!("{} names no version", path.display()))
}
