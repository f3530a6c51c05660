//! Times the model and the real allocator on the same requests.

use crate::confs::pick;
use crate::real::Real;
use anyhow::{Result, ensure};
use fastrand::Rng;
use ingero_analyze::simulator::{Key, Request, Simulator};
use ingero_analyze::{Settings, Version};
use std::time::{Duration, Instant};

const LIVE: Key = 2000;
const TOTAL: u64 = 80 << 30;

/// Each request frees the tensor that its key names, and allocates another in its place.
pub fn measure(real: &Real, version: Version, conf: &str, operations: u64) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    let count = operations as usize / 2;
    let any_size = |rng: &mut Rng| (9.0 + 17.0 * rng.f64()).exp2() as u64;
    let shapes: Vec<_> = (0..20).map(|_| any_size(&mut rng)).collect();
    let step: Vec<_> = (0..500).map(|_| (rng.u32(..100), pick(&mut rng, &shapes))).collect();
    let training: Vec<_> = step.into_iter().cycle().take(count).collect();
    let serving: Vec<_> = (0..count).map(|_| (rng.u32(..LIVE), any_size(&mut rng))).collect();

    real.fake_set_capacity(0, TOTAL);
    real.check(real.torch_init())?;
    let mut addresses = [0; LIVE as usize];
    let mut model = Simulator::new(Settings::parse(conf, version)?, version, TOTAL);
    for (name, requests) in [("one step repeated", training), ("random sizes", serving)] {
        let start = Instant::now();
        for &(key, size) in &requests {
            real.torch_free(addresses[key as usize]);
            addresses[key as usize] = real.torch_alloc(size, 0);
        }
        let theirs = start.elapsed();

        let start = Instant::now();
        for &(key, size) in &requests {
            model.free(key);
            model.alloc(key, &Request { size, ..Request::default() }).ok();
        }
        let ours = start.elapsed();

        ensure!(real.stats()? == model.stats(), "the two did not do the same work");
        let each = |time: Duration| time.as_nanos() as f64 / operations as f64;
        println!(
            "{name}: torch {version} {:.0} ns, model {:.0} ns an operation",
            each(theirs),
            each(ours)
        );
    }
    Ok(())
}
