//! The largest batch that fits, and what any batch needs.

use super::complete::complete;
use super::prospect::{Judge, steps_vary};
use super::scaling::{self, Law};
use super::workload::{Growth, MOST_LIVES, Workload, scale};
use super::{Basis, CodeChange, Conditions, Prospect, Purpose, Shrink, growth};
use crate::program::{Category, Program, Split};
use crate::whatif::Outcome;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

/// No batch or length is larger.
const LARGEST_SIZE: u64 = 1 << 24;
/// Sizes within one part in this many of the first limit that is found are tried one by one,
const NEAR: u64 = 12;
/// or if there are many, in strides of one part in this many.
const STRIDES: u64 = 200;
/// A size that fits between two that do not is luck, so this many in a row must fit.
const IN_A_ROW: usize = 3;
/// Two captures are of one program if their weights differ by less than this share,
const WEIGHT_TOLERANCE: f64 = 0.01;
/// and lines that only one of them runs allocate less than this share of a step's bytes.
const FOREIGN_SHARE: f64 = 0.1;
/// Growth is called quadratic when that part is this share of what the batch needs.
const QUADRATIC_SHARE: f64 = 0.02;

/// The changes that `plan` can assume.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub(crate) enum Assumed {
    /// Gradient accumulation, under which gradients wait beside the activations
    SmallerBatch,
    /// Recompute each layer's activations in the backward pass
    Checkpointing,
    /// Keep nothing for a backward pass that never comes
    NoGrad,
    /// Do the one huge operation in eight pieces
    Chunk,
    /// Let go of tensors that outlive their use
    Release,
    /// Adafactor if the job trains, and otherwise weights in half the bytes
    ShrinkState,
}

/// Why captures cannot be planned from. An index is that of a sample.
#[derive(Debug, Clone)]
pub(crate) enum Refusal {
    NoSteps(usize),
    TooManyTensors(usize),
    SameSize(u64),
    Weights {
        samples: [usize; 2],
        bytes: [u64; 2],
    },
    /// The first runs this stack, and the second does not.
    Lines {
        samples: [usize; 2],
        stack: ingcap::StackId,
    },
    NoGrowth {
        samples: [usize; 2],
    },
    NothingToChange(Assumed),
}

#[derive(Clone)]
pub(crate) struct Planner<'a> {
    judge: Judge<'a>,
    conditions: Conditions,
    /// The sample that is scaled, and its size.
    pub sample: usize,
    size: u64,
    workload: Workload,
    /// For each life, if several captures measured it.
    laws: Option<Vec<Law>>,
    changes: Vec<Assumed>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Largest {
    pub size: u64,
    /// The first and the last of the smaller sizes that were found not to fit.
    pub gap: Option<[u64; 2]>,
}

/// How to take tensors that one capture cannot tell from weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lean {
    Cautious,
    Hopeful,
}

impl<'a> Planner<'a> {
    /// A sample is a program and its batch size. `conditions` gives those of a sample.
    pub fn new(
        samples: &[(&'a Program, u64)],
        changes: &[Assumed],
        conditions: impl FnOnce(usize) -> Conditions,
    ) -> Result<Self, Refusal> {
        let mut order: Vec<usize> = (0..samples.len()).collect();
        order.sort_by_key(|&index| (samples[index].0.died(), std::cmp::Reverse(samples[index].1)));
        for (rank, &index) in order.iter().enumerate() {
            let (program, size) = samples[index];
            match order[..rank].iter().find(|&&other| samples[other].1 == size) {
                _ if program.steps().is_empty() => return Err(Refusal::NoSteps(index)),
                _ if program.lives().len() > MOST_LIVES => {
                    return Err(Refusal::TooManyTensors(index));
                }
                Some(_) => return Err(Refusal::SameSize(size)),
                None if rank > 0 => same_program(samples, [order[0], index])?,
                None => {}
            }
        }
        let (sample, (program, size)) = (order[0], samples[order[0]]);
        // A run that died shows only part of a step.
        let whole =
            order.iter().map(|&index| samples[index]).filter(|(program, _)| !program.died());
        let measured: Vec<(&Program, f64)> =
            whole.map(|(program, size)| (program, size as f64)).collect();
        let (mut growth, steps_vary) = (growth::judge(program), steps_vary(program));
        let laws = (measured.len() > 1).then(|| scaling::laws(&measured, &growth, steps_vary));
        if let Some(laws) = &laws {
            growth = laws.iter().map(Law::growth).collect();
        }
        let (workload, unseen) = complete(program, &growth, purpose(changes));
        if laws.is_some() && !grows(&workload) {
            return Err(Refusal::NoGrowth { samples: [order[0], order[1]] });
        }
        let is_exact = laws.is_some() && changes.is_empty() && !steps_vary;
        let judge = Judge { program, unseen, steps_vary, is_exact };
        let (conditions, changes) = (conditions(sample), changes.to_vec());
        let planner = Self { judge, conditions, sample, size, workload, laws, changes };
        planner.workload_at(size as f64, Lean::Cautious).map_err(Refusal::NothingToChange)?;
        Ok(planner)
    }

    pub fn conditions(&self) -> &Conditions {
        &self.conditions
    }

    pub fn with_expandable_segments(&self) -> Option<Self> {
        Some(Self { conditions: self.conditions.expandable_for(&self.workload)?, ..self.clone() })
    }

    pub fn is_measured(&self) -> bool {
        self.laws.is_some()
    }

    pub fn steps_vary(&self) -> bool {
        self.judge.steps_vary
    }

    pub fn prospect(&self, size: f64) -> Prospect {
        self.judge.prospect(&self.at(size, Lean::Cautious), &self.conditions, Basis::Projected)
    }

    pub fn peak(&self, size: f64) -> Split {
        self.at(size, Lean::Cautious).peak().1
    }

    /// Whether a notable part of the memory grows with the square of the size.
    pub fn is_quadratic(&self, size: f64) -> bool {
        let (workload, Some(laws)) = (self.at(size, Lean::Cautious), &self.laws) else {
            return false;
        };
        let (tick, split) = workload.peak();
        let live = workload.uses.iter().filter(|tensor| tensor.is_live_at(tick));
        let part: u64 =
            live.filter_map(|t| Some(laws[t.life?].quadratic_part(size).min(t.size))).sum();
        part as f64 > split.sum(Category::comes_with_step) as f64 * QUADRATIC_SHARE
    }

    /// The largest size that we would bet on, or if `Hopeful` that may still run, as a count of `unit`.
    pub fn largest(&self, lean: Lean, unit: f64) -> Option<Largest> {
        let passes = |count: u64| {
            let workload = self.at(count as f64 * unit, lean);
            match (self.judge.outcome(&workload, &self.conditions).0, lean) {
                (outcome, Lean::Cautious) => outcome == Outcome::Fits,
                (outcome, Lean::Hopeful) => outcome != Outcome::Fails,
            }
        };
        let (mut fits, mut fails) = (0, ((self.size as f64 / unit) as u64).max(1));
        while fails < LARGEST_SIZE && passes(fails) {
            (fits, fails) = (fails, fails * 4);
        }
        while fails - fits > 1 {
            let middle = fits.midpoint(fails);
            *(if passes(middle) { &mut fits } else { &mut fails }) = middle;
        }

        if lean == Lean::Hopeful || self.conditions.machine.settings.expandable_segments {
            return (fits > 0).then_some(Largest { size: fits, gap: None });
        }
        // With segments of fixed sizes, the allocator may fail at one size and not at a larger one.
        let stride = (fits / STRIDES).max(1);
        let near =
            (fits - fits / NEAR..=fits + fits / NEAR).filter(|n| n.abs_diff(fits) % stride == 0);
        let near: Vec<u64> = near.filter(|&count| count > 0).collect();
        let passed: Vec<bool> = near.par_iter().map(|&count| passes(count)).collect();
        let is_steady = |&index: &usize| passed[..=index].iter().rev().take(IN_A_ROW).all(|&it| it);
        let last =
            (0..near.len()).rfind(is_steady).or(near.iter().position(|&count| count == fits))?;
        let failing = || (0..last).filter(|&index| !passed[index]).map(|index| near[index]);
        Some(Largest {
            size: near[last],
            gap: failing().min().zip(failing().max()).map(Into::into),
        })
    }

    fn at(&self, size: f64, lean: Lean) -> Workload {
        self.workload_at(size, lean).unwrap_or_else(|_| self.scaled(size, lean))
    }

    fn scaled(&self, size: f64, lean: Lean) -> Workload {
        let (mut workload, factor) = (self.workload.clone(), size / self.size as f64);
        let unsure_scales = (factor > 1.0) == (lean == Lean::Cautious);
        for tensor in &mut workload.uses {
            tensor.size = match (self.laws.as_ref().zip(tensor.life), tensor.growth) {
                (Some((laws, life)), _) => laws[life].at(size),
                (_, Growth::Fixed) => tensor.size,
                (_, Growth::Unsure) if !unsure_scales => tensor.size,
                _ => scale(tensor.size, factor),
            };
        }
        workload
    }

    fn workload_at(&self, size: f64, lean: Lean) -> Result<Workload, Assumed> {
        let mut workload = self.scaled(size, lean);
        for &assumed in &self.changes {
            let trains = workload.uses.iter().any(|tensor| tensor.category == Category::Gradients);
            let change = match assumed {
                Assumed::SmallerBatch => {
                    CodeChange::SmallerBatch { parts: 1, with_checkpointing: false }
                }
                Assumed::Checkpointing => CodeChange::Checkpointing,
                Assumed::NoGrad => CodeChange::NoGrad,
                Assumed::Release => CodeChange::Release,
                Assumed::Chunk => {
                    let (size, in_head) = workload.huge_operation(u64::MAX).ok_or(assumed)?;
                    CodeChange::Chunk { size, pieces: 8, in_head }
                }
                Assumed::ShrinkState if trains => CodeChange::ShrinkState(Shrink::FactorOptimizer),
                Assumed::ShrinkState => CodeChange::ShrinkState(Shrink::Quantise),
            };
            if !change.apply(&mut workload, self.judge.program) {
                return Err(assumed);
            }
        }
        Ok(workload)
    }
}

fn purpose(changes: &[Assumed]) -> Purpose {
    if changes.contains(&Assumed::NoGrad) { Purpose::Inference } else { Purpose::Training }
}

/// Whether most of what comes with a step is larger in the larger run.
fn grows(workload: &Workload) -> bool {
    let bytes = |growth| -> u64 {
        let uses =
            workload.uses.iter().filter(|t| t.category.comes_with_step() && t.growth == growth);
        uses.map(|tensor| tensor.size).sum()
    };
    bytes(Growth::Scales) > bytes(Growth::Fixed) / 100
}

fn same_program(samples: &[(&Program, u64)], pair: [usize; 2]) -> Result<(), Refusal> {
    let programs = pair.map(|index| samples[index].0);
    let bytes = programs.map(|program| program.parameter_sizes().bytes());
    if bytes[0].abs_diff(bytes[1]) as f64 > bytes[0] as f64 * WEIGHT_TOLERANCE {
        return Err(Refusal::Weights { samples: pair, bytes });
    }
    for (this, that) in [(0, 1), (1, 0)].into_iter().filter(|(_, that)| !programs[*that].died()) {
        let lines = |program: &Program| {
            let steps = program.steps()[0].lives.start..program.lives().len();
            steps.map(|i| (program.role(i).fingerprint, program.lives()[i])).collect::<Vec<_>>()
        };
        let known: FxHashSet<u64> =
            lines(programs[that]).into_iter().map(|(line, _)| line).collect();
        let own = lines(programs[this]);
        let foreign = || own.iter().filter(|(line, _)| !known.contains(line)).map(|(_, life)| life);
        let total: u64 = own.iter().map(|(_, life)| life.size).sum();
        if foreign().map(|life| life.size).sum::<u64>() as f64 > total as f64 * FOREIGN_SHARE
            && let Some(largest) = foreign().max_by_key(|life| life.size)
        {
            return Err(Refusal::Lines { samples: [pair[this], pair[that]], stack: largest.stack });
        }
    }
    Ok(())
}
