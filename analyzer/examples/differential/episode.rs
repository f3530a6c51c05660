//! One life of an allocator: random operations on the real one and the model, compared after each.

use crate::confs::pick;
use crate::real::Real;
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ingero_analyze::Version;
use ingero_analyze::simulator::{Key, Request, Simulator, Stats};
use std::collections::VecDeque;

const MIB: u64 = 1 << 20;
const STREAMS: [u64; 4] = [0, 16, 32, 48];

struct Tensor {
    key: Key,
    address: u64,
    stream: u64,
    /// Indices of the other streams that it was recorded on.
    used_on: Vec<usize>,
}

/// The events of one stream, which complete in order.
#[derive(Default)]
struct Events {
    waiting: VecDeque<Key>,
    complete: Vec<Key>,
}

pub struct Episode<'a> {
    real: &'a Real,
    model: Simulator,
    version: Version,
    conf: &'a str,
    rng: Rng,
    total: u64,
    streams: usize,
    largest: u64,
    /// The share of the device that live tensors tend towards.
    load: f64,
    uses_graphs: bool,
    next_key: Key,
    live: Vec<Tensor>,
    events: [Events; STREAMS.len()],
    freed_in_capture: Vec<Tensor>,
    capturing: Option<u64>,
    /// One entry for each graph.
    pools: Vec<u64>,
    pool_count: u64,
}

impl<'a> Episode<'a> {
    pub fn new(real: &'a Real, version: Version, conf: &'a str, mut rng: Rng) -> Result<Self> {
        let total = pick(&mut rng, &[1000, 4096, 16_000]) * MIB;
        real.fake_set_capacity(0, total);
        real.check(real.torch_init())?;
        STREAMS.iter().for_each(|&stream| real.fake_stream_set_busy(stream, 1));
        Ok(Self {
            real,
            model: Simulator::new(ingero_analyze::Settings::parse(conf, version)?, version, total),
            version,
            conf,
            total,
            streams: rng.usize(1..=STREAMS.len()),
            largest: total / pick(&mut rng, &[3, 10, 50]),
            load: pick(&mut rng, &[0.3, 0.6, 0.9]),
            uses_graphs: rng.bool(),
            rng,
            next_key: 0,
            live: Vec::new(),
            events: Default::default(),
            freed_in_capture: Vec::new(),
            capturing: None,
            pools: Vec::new(),
            pool_count: 0,
        })
    }

    pub fn run(mut self, operations: u64) -> Result<Stats> {
        for index in 0..operations {
            self.step().with_context(|| format!("at operation {index}"))?;
            let (theirs, ours) = (self.real.stats()?, self.model.stats());
            ensure!(
                theirs == ours,
                "after operation {index}:\nPyTorch {theirs:?}\n  model {ours:?}"
            );
        }
        Ok(self.model.stats())
    }

    fn step(&mut self) -> Result<()> {
        let (real, idle) = (self.real, self.capturing.is_none());
        match self.rng.u32(..2000) {
            0..4 if idle => {
                real.check(real.torch_empty_cache())?;
                let needed = (self.model.stats().active == self.model.stats().allocated)
                    .then(|| self.model.needed());
                self.model.empty_cache();
                ensure!(
                    needed.is_none_or(|bytes| bytes == self.model.stats().reserved),
                    "needed() was wrong"
                );
                self.synchronised();
            }
            4 => {
                let fraction = pick(&mut self.rng, &[0.5, 0.75, 0.95, 1.0]);
                real.check(real.torch_set_memory_fraction(fraction))?;
                self.model.set_memory_fraction(fraction);
            }
            5..8 => {
                let foreign = self.rng.u64(..self.total / 4);
                real.fake_set_foreign(0, foreign);
                self.model.set_capacity(self.total - foreign);
            }
            8 if self.rng.u8(..4) == 0 => self.change_settings()?,
            9..12 if idle && self.uses_graphs => self.begin_graph()?,
            12..16 if idle && !self.pools.is_empty() => self.destroy_graph()?,
            16..150 if !idle => {
                real.check(real.torch_graph_end(self.capturing.take().unwrap_or(0)))?
            }
            150..250 if idle && !self.live.is_empty() => self.record_stream()?,
            250..350 => self.advance_stream(),
            _ => {
                let light = (self.model.stats().allocated as f64) < self.load * self.total as f64;
                let allocates =
                    self.live.is_empty() || self.rng.u8(..100) < if light { 54 } else { 40 };
                if allocates { self.alloc()? } else { self.free()? }
            }
        }
        Ok(())
    }

    /// Sizes of every magnitude, with many that tie or that sit on a boundary between rules.
    fn size(&mut self) -> u64 {
        let rng = &mut self.rng;
        match rng.u8(..10) {
            0 => {
                pick(rng, &[1, 2, 10, 20, 41, 64, 128]) * MIB + pick(rng, &[0, 511, 512, 513, 1024])
                    - 512
            }
            1..4 => rng.u64(1..=16) * pick(rng, &[512, MIB / 8, MIB, 4 * MIB]),
            4..6 => rng.u64(1..self.largest),
            _ => (self.largest as f64).powf(rng.f64()) as u64,
        }
    }

    fn alloc(&mut self) -> Result<()> {
        let (size, stream) = (self.size(), pick(&mut self.rng, &STREAMS[..self.streams]));
        if self.capturing.is_none() {
            self.collect_events();
        }
        let address = self.real.torch_alloc(size, stream);
        ensure!(
            address != 0 || self.real.error().contains("out of memory"),
            "{}",
            self.real.error()
        );
        let request = Request {
            size,
            stream,
            pool: self.capturing.unwrap_or(0),
            capturing: self.capturing.is_some(),
            segment_address: Some(self.real.fake_last_address()),
        };
        let (key, retries) = (self.next_key, self.model.stats().retries);
        self.next_key += 1;
        let ours = self.model.alloc(key, &request).unwrap_or(0);
        ensure!(ours == address, "{request:?}: PyTorch gave {address:#x}, the model {ours:#x}");
        if self.model.stats().retries > retries {
            self.synchronised();
        }
        if address != 0 {
            self.live.push(Tensor { key, address, stream, used_on: Vec::new() });
        }
        Ok(())
    }

    fn free(&mut self) -> Result<()> {
        // Most tensors die young.
        let oldest = if self.rng.bool() { self.live.len().saturating_sub(4) } else { 0 };
        let tensor = self.live.swap_remove(self.rng.usize(oldest..self.live.len()));
        self.real.check(self.real.torch_free(tensor.address))?;
        if tensor.used_on.is_empty() {
            self.model.free(tensor.key);
            return Ok(());
        }
        self.model.defer(tensor.key);
        if self.capturing.is_some() {
            self.freed_in_capture.push(tensor)
        } else {
            self.record_events(&tensor)
        }
        Ok(())
    }

    fn record_stream(&mut self) -> Result<()> {
        // In 2.12, ties depend on the order in which frees complete. Across streams and after a
        // capture, that is the order of a hash table of pointers.
        let one_queue = self.version == Version::v2(12);
        if one_queue && self.uses_graphs {
            return Ok(());
        }
        let which = self.rng.usize(..self.live.len());
        let index = if one_queue { 1 } else { self.rng.usize(..STREAMS.len()) };
        let tensor = &mut self.live[which];
        if tensor.stream != STREAMS[index] && !tensor.used_on.contains(&index) {
            tensor.used_on.push(index);
        }
        self.real.check(self.real.torch_record_stream(tensor.address, STREAMS[index]))
    }

    fn record_events(&mut self, tensor: &Tensor) {
        tensor.used_on.iter().for_each(|&index| self.events[index].waiting.push_back(tensor.key));
    }

    /// Plays the GPU. PyTorch records the events of a free made during a capture later, and in an
    /// order of its own, so those complete all at once.
    fn advance_stream(&mut self) {
        let index = self.rng.usize(..STREAMS.len());
        let events = &mut self.events[index];
        let count = if self.uses_graphs {
            events.waiting.len()
        } else {
            self.rng.usize(..=events.waiting.len())
        };
        self.real.fake_stream_advance(STREAMS[index], count as u64);
        events.complete.extend(events.waiting.drain(..count));
    }

    /// PyTorch looks at its events at the start of each allocation.
    fn collect_events(&mut self) {
        std::mem::take(&mut self.freed_in_capture)
            .iter()
            .for_each(|tensor| self.record_events(tensor));
        let complete: Vec<_> =
            self.events.iter_mut().flat_map(|events| events.complete.drain(..)).collect();
        for key in complete {
            if !self.events.iter().any(|events| events.waiting.contains(&key)) {
                self.model.free(key);
            }
        }
    }

    fn synchronised(&mut self) {
        self.events = Default::default();
        self.freed_in_capture.clear();
    }

    fn begin_graph(&mut self) -> Result<()> {
        self.pool_count += 1;
        let shared = !self.pools.is_empty() && self.rng.bool();
        let pool = if shared { pick(&mut self.rng, &self.pools) } else { self.pool_count };
        self.pools.push(pool);
        self.capturing = Some(pool);
        self.real.check(self.real.torch_graph_begin(pool))
    }

    fn destroy_graph(&mut self) -> Result<()> {
        // PyTorch miscounts the mappings of an expandable private pool, and then either fails an
        // assertion or frees the pool under its blocks.
        if self.model.settings_mut().expandable_segments && self.version >= Version::v2(5) {
            return Ok(());
        }
        let pool = self.pools.swap_remove(self.rng.usize(..self.pools.len()));
        if !self.pools.contains(&pool) {
            self.model.release_pool(pool);
        }
        self.real.check(self.real.torch_pool_release(pool))
    }

    fn change_settings(&mut self) -> Result<()> {
        // Switching expandable segments while there is a split limit makes PyTorch pass part of a
        // segment to cudaFree.
        let fixed = self.uses_graphs || self.conf.contains("max_split");
        let choices = [
            "roundup_power2_divisions:8",
            "garbage_collection_threshold:0.5",
            "expandable_segments:True",
            "expandable_segments:False",
        ];
        let text = pick(&mut self.rng, &choices[..if fixed { 2 } else { 4 }]);
        self.model.settings_mut().apply(text, self.version)?;
        self.real.set_settings(text)
    }
}
