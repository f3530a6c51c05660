//! The seeded generator of synthetic captures, for the demos and the corpus.

pub(crate) mod finetune;
mod incident;
pub mod job;
mod stories;
pub(crate) mod training;

use job::Job;
use training::Story;

pub(crate) struct Demo {
    pub name: &'static str,
    pub summary: &'static str,
    processes: u32,
    story: fn(&mut Story) -> Option<()>,
}

const fn demo(
    name: &'static str,
    story: fn(&mut Story) -> Option<()>,
    summary: &'static str,
) -> Demo {
    Demo { name, summary, processes: 1, story }
}

#[rustfmt::skip]
pub(crate) const DEMOS: &[Demo] = &[
    demo("incident", incident::incident, "The tour: five minutes that end in an OOM at 60% use"),
    demo("finetune", |job| finetune::finetune(job, finetune::BATCH), "A fine-tune under a Trainer that dies in its second step"),
    demo("healthy", stories::healthy, "Nothing wrong"),
    demo("fragmentation", stories::fragmentation, "Small results pin large segments"),
    demo("stream_pools", stories::stream_pools, "Every request has a stream, and so a cache, of its own"),
    demo("pending_frees", stories::pending_frees, "Freed blocks wait for another stream"),
    demo("private_pools", stories::private_pools, "Each CUDA graph keeps its own pool"),
    demo("leak", stories::leak, "Each step keeps a tensor"),
    demo("sawtooth", stories::sawtooth, "Reference cycles wait for Python's collector"),
    demo("capacity", stories::capacity, "A batch that does not fit"),
    demo("fraction_cap", stories::fraction_cap, "The job's own memory fraction refuses"),
    demo("outside_allocator", stories::outside_allocator, "A decoder allocates past PyTorch"),
    demo("cache_starves_driver", stories::cache_starves_driver, "NCCL fails beside an idle cache"),
    demo("other_processes", stories::other_processes, "A neighbour takes most of the GPU"),
    demo("churn", stories::churn, "empty_cache() in every step"),
    demo("host_contention", stories::host_contention, "DataLoader workers take the CPU"),
    Demo { processes: 8, ..demo("ranks", stories::ranks, "One rank of eight leaks") },
];

impl Demo {
    /// The capture's bytes, which are the same on every run.
    pub fn generate(&self) -> std::io::Result<Vec<u8>> {
        let seed = self
            .name
            .bytes()
            .fold(0_u64, |seed, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
        tell(seed, self.processes, self.story)
    }
}

/// Records a story. A job that dies exits with an error.
pub(crate) fn tell(
    seed: u64,
    processes: u32,
    story: impl FnOnce(&mut Story) -> Option<()>,
) -> std::io::Result<Vec<u8>> {
    let mut job = Job::new(Vec::new(), seed, processes)?;
    let died = story(&mut job).is_none();
    job.exit(died.into());
    job.finish()
}
