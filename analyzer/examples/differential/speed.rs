//! Times the model and the real allocator on one list of requests.

use crate::real::Real;
use anyhow::{Result, ensure};
use fastrand::Rng;
use ingero_analyze::simulator::{Key, Request, Simulator};
use ingero_analyze::{Settings, Version};
use std::time::Instant;

const LIVE: Key = 2000;
const TOTAL: u64 = 80 << 30;

/// Each request replaces one of 2,000 live tensors, of 512 bytes to 64 MiB.
pub fn measure(real: &Real, version: Version, conf: &str, operations: u64) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    let requests: Vec<_> = (0..operations / 2)
        .map(|_| (rng.u32(..LIVE), (9.0 + 17.0 * rng.f64()).exp2() as u64))
        .collect();

    real.fake_set_capacity(0, TOTAL);
    real.check(real.torch_init())?;
    let mut addresses = [0; LIVE as usize];
    let start = Instant::now();
    for &(key, size) in &requests {
        real.torch_free(addresses[key as usize]);
        addresses[key as usize] = real.torch_alloc(size, 0);
    }
    let theirs = start.elapsed();

    let mut model = Simulator::new(Settings::parse(conf, version)?, version, TOTAL);
    let start = Instant::now();
    for &(key, size) in &requests {
        model.free(key);
        model.alloc(key, &Request { size, ..Request::default() }).ok();
    }
    let ours = start.elapsed();

    ensure!(real.stats()? == model.stats(), "the two did not do the same work");
    let each = |time: std::time::Duration| time.as_nanos() as f64 / operations as f64;
    println!(
        "torch {version} {conf:?}: PyTorch {:.0} ns, model {:.0} ns an operation",
        each(theirs),
        each(ours)
    );
    Ok(())
}
