//! How each tensor's size depends on the batch, from captures of one program at several sizes.

use super::pairing;
use super::workload::{Growth, LARGEST_TENSOR, telling_steps};
use crate::program::{Category, Program, Step};
use std::ops::Range;

/// Sizes that differ by less than this share from a law are taken to follow it.
const TOLERANCE: f64 = 0.01;

/// A size as `fixed + linear * n + quadratic * n * n`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Law {
    fixed: f64,
    linear: f64,
    quadratic: f64,
}

impl Law {
    pub fn constant(size: u64) -> Self {
        Self { fixed: size as f64, ..Self::default() }
    }

    pub fn proportional(size: u64, n: f64) -> Self {
        Self { linear: size as f64 / n, ..Self::default() }
    }

    /// `points` are pairs of a batch size and a tensor's size, with the largest batch first.
    fn through(points: &[(f64, f64)]) -> Self {
        let [(n, size), (m, smaller), ..] = *points else { return Self::default() };
        let slope = (size - smaller) / (n - m);
        let bend = points.get(2).map(|&(k, least)| (slope - (smaller - least) / (m - k)) / (n - k));
        let fixed = size - slope * n;
        match bend {
            Some(bend) if bend * n * n > size * TOLERANCE => {
                let linear = slope - bend * (n + m);
                Self { fixed: size - (linear + bend * n) * n, linear, quadratic: bend }
            }
            // A line through two points that would go below zero is no line, as for attention scores.
            None if fixed < -size * TOLERANCE => {
                let quadratic = (size / n - smaller / m) / (n - m);
                Self { fixed: 0.0, linear: size / n - quadratic * n, quadratic }
            }
            _ if slope <= 0.0 => Self::constant(size.max(smaller) as u64),
            _ => Self { fixed, linear: slope, quadratic: 0.0 },
        }
    }

    pub fn at(&self, n: f64) -> u64 {
        (self.fixed + (self.linear + self.quadratic * n) * n).round().clamp(1.0, LARGEST_TENSOR)
            as u64
    }

    pub fn growth(&self) -> Growth {
        if self.linear == 0.0 && self.quadratic == 0.0 { Growth::Fixed } else { Growth::Scales }
    }

    /// The part of the size at `n` that grows with its square.
    pub fn quadratic_part(&self, n: f64) -> u64 {
        (self.quadratic * n * n) as u64
    }
}

/// A law for each of the first program's lives, whose batch is the largest. `guessed` is what that
/// capture alone suggests. If `steps_vary`, the others only tell what is fixed.
pub(super) fn laws(programs: &[(&Program, f64)], guessed: &[Growth], steps_vary: bool) -> Vec<Law> {
    let (program, n) = programs[0];
    let mut points: Vec<Vec<(f64, f64)>> = vec![Vec::new(); program.lives().len()];
    for &(other, m) in &programs[1..] {
        let likeness = |size: u64, smaller: u64| {
            let is = |factor: f64| {
                (smaller as f64 * factor / size.max(1) as f64 - 1.0).abs() < TOLERANCE
            };
            match () {
                _ if size == smaller || is(n / m) => 4,
                _ if is((n / m).powi(2)) => 2,
                _ => 0,
            }
        };
        for (these, those) in counterparts(program, other) {
            let items = (pairing::items(program, these.clone()), pairing::items(other, those));
            for (index, partner) in these.zip(pairing::pair(&items.0, &items.1, false, likeness)) {
                points[index].extend(partner.map(|partner| (m, items.1[partner].size as f64)));
            }
        }
    }
    let law = |(index, others): (usize, Vec<(f64, f64)>)| {
        let life = &program.lives()[index];
        let all = [vec![(n, life.size as f64)], others].concat();
        let is_brief = life.category == Category::Temporaries && life.freed() <= index + 1;
        let law = Law::through(&all);
        match guessed[index] {
            _ if life.category.is_state() || life.category == Category::Workspace => {
                Law::constant(life.size)
            }
            Growth::Fixed if all.len() == 1 => Law::constant(life.size),
            _ if all.len() > 1 && all.iter().all(|point| point.1 == all[0].1) => {
                Law::constant(life.size)
            }
            _ if all.len() == 1 || steps_vary => Law::proportional(life.size, n),
            // A library picks its algorithm, and so its workspace, anew for each size.
            _ if law.quadratic > 0.0 && !is_square(&all) && (is_brief || all.len() == 2) => {
                Law::proportional(life.size, n)
            }
            _ => law,
        }
    };
    points.into_iter().enumerate().map(law).collect()
}

fn is_square(points: &[(f64, f64)]) -> bool {
    let ((n, size), (m, smaller)) = (points[0], points[1]);
    (smaller * (n / m).powi(2) / size - 1.0).abs() < 10.0 * TOLERANCE
}

/// The setups, and each telling step with the other's of the same kind and number.
fn counterparts(program: &Program, other: &Program) -> Vec<(Range<usize>, Range<usize>)> {
    let setup = |program: &Program| 0..program.steps().first().map_or(0, |step| step.lives.start);
    let counterpart = |step: &Step| {
        let mut alike = other.steps().iter().filter(|that| that.kind == step.kind);
        let that = alike.clone().find(|that| that.number == step.number).or(alike.next_back())?;
        Some((step.lives.clone(), that.lives.clone()))
    };
    let steps = telling_steps(program).into_iter().filter_map(counterpart);
    [(setup(program), setup(other))].into_iter().chain(steps).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn laws_go_through_their_points() {
        let at_100 = |points: &[(f64, f64)]| Law::through(points).at(100.0);
        assert_eq!(at_100(&[(8.0, 8_040.0), (4.0, 4_040.0)]), 100_040);
        assert_eq!(at_100(&[(8.0, 640.0), (4.0, 160.0)]), 100_000);
        assert_eq!(at_100(&[(8.0, 1_445.0), (4.0, 565.0), (2.0, 245.0)]), 110_005);
        assert_eq!(at_100(&[(8.0, 500.0), (4.0, 700.0)]), 700);
    }
}
