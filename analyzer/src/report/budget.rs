//! Limits on a job's peak, for CI. Both are on allocated bytes, which repeat from run to run where
//! reserved bytes depend on the card.

use super::explain::{Report, Status};
use crate::units::{MIB, parse_bytes};
use anyhow::{Context, Result};
use serde::Serialize;
use std::str::FromStr;

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct Budget {
    pub limit_bytes: u64,
    pub peak_allocated_bytes: u64,
    /// The run died before it showed its real peak, which breaks the budget.
    pub oom: bool,
    pub broken: bool,
}

/// The JSON of `explain`.
#[derive(Serialize)]
pub(crate) struct Budgeted<'a> {
    #[serde(flatten)]
    pub report: &'a Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
}

/// How much a peak may grow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Increase {
    Percent(f64),
    Bytes(u64),
}

impl Budget {
    pub fn of_peak(report: &Report, limit_bytes: u64) -> Result<Self> {
        Ok(Self::new(limit_bytes, peak(report, "the capture")?, is_oom(report)))
    }

    pub fn of_increase(before: &Report, after: &Report, allowed: Increase) -> Result<Self> {
        let base = peak(before, "the first capture")?;
        let limit_bytes = base.saturating_add(match allowed {
            Increase::Percent(percent) => (base as f64 * percent / 100.0) as u64,
            Increase::Bytes(bytes) => bytes,
        });
        Ok(Self::new(
            limit_bytes,
            peak(after, "the second capture")?,
            is_oom(after) && !is_oom(before),
        ))
    }

    fn new(limit_bytes: u64, peak: u64, oom: bool) -> Self {
        Self { limit_bytes, peak_allocated_bytes: peak, oom, broken: oom || peak > limit_bytes }
    }
}

fn is_oom(report: &Report) -> bool {
    report.verdict.status == Status::Oom
}

/// The highest of any one allocator. A check that sees nothing must not pass.
fn peak(report: &Report, name: &str) -> Result<u64> {
    let peaks = report.allocators.iter().filter_map(|allocator| allocator.peak_allocated_bytes);
    peaks.max().with_context(|| format!("{name} holds no tensors, so the budget cannot be checked"))
}

/// A small number without a unit is a slip, and as bytes it would fail every job.
pub(crate) fn parse_limit(text: &str) -> Result<u64, String> {
    match (parse_bytes(text)?, text.trim().parse::<f64>()) {
        (..MIB, Ok(number)) => Err(format!("give a unit, as in {number}GiB")),
        (bytes, _) => Ok(bytes),
    }
}

impl FromStr for Increase {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percent = text.trim().strip_suffix('%').or(Some(text).filter(|&text| text == "0"));
        let parsed = match percent.map(|number| number.trim().parse::<f64>()) {
            Some(number) => number.ok().filter(|n| (0.0..f64::MAX).contains(n)).map(Self::Percent),
            None => parse_limit(text).ok().map(Self::Bytes),
        };
        parsed.ok_or_else(|| "expected a share such as 5%, or a size such as 512MiB".into())
    }
}

#[test]
fn an_increase_is_a_share_or_a_size_and_never_a_guess() {
    assert_eq!("2.5%".parse(), Ok(Increase::Percent(2.5)));
    assert_eq!("0".parse(), Ok(Increase::Percent(0.0)));
    assert_eq!("1GiB".parse(), Ok(Increase::Bytes(1 << 30)));
    assert!(["5", "0.05", "-1%", "nan%", "%"].iter().all(|text| text.parse::<Increase>().is_err()));
}
