//! Whether a job's steps differ in size, so that a later one may be larger than any recorded.

use crate::program::Step;

/// Fewer whole steps than this do not show how they vary.
const FEWEST_STEPS: usize = 4;
/// Steps within one part in this many of each other are the same size but for rounding.
const SAME_SIZE: u64 = 20;

/// A step's size is what it allocates on top of the memory that stays between steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Variation {
    floor: u64,
}

impl Variation {
    /// Gives nothing for steps that are equal, or that only grow.
    pub fn of(steps: &[Step]) -> Option<Self> {
        let kind = steps.last()?.kind;
        let alike: Vec<_> = steps.iter().filter(|step| step.kind == kind).collect();
        // The first also sets things up, and the last may be cut short.
        let whole = alike.get(1..alike.len() - 1).filter(|whole| whole.len() >= FEWEST_STEPS)?;
        let sizes: Vec<_> = whole.iter().map(|step| step.peak.saturating_sub(step.floor)).collect();
        let noise = sizes.iter().max()? / SAME_SIZE;
        let rises = sizes.windows(2).any(|pair| pair[1] > pair[0] + noise);
        let falls = sizes.windows(2).any(|pair| pair[0] > pair[1] + noise);
        (rises && falls).then_some(Self { floor: whole.last()?.floor })
    }

    /// By how many percent the step that needed `peak`, gaps and all, could grow into `headroom`.
    pub fn room_to_grow(self, peak: u64, headroom: u64) -> Option<u64> {
        headroom.saturating_mul(100).checked_div(peak.saturating_sub(self.floor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::StepKind;

    fn variation(peaks: &[u64]) -> Option<Variation> {
        let step = |&peak| Step {
            kind: StepKind::Training,
            number: None,
            start: Default::default(),
            end: Default::default(),
            peak,
            floor: 1000,
            passes: Vec::new(),
            lives: 0..0,
        };
        Variation::of(&peaks.iter().map(step).collect::<Vec<_>>())
    }

    #[test]
    fn room_is_measured_against_the_step_and_not_the_model() {
        let varying = variation(&[2000, 2500, 1800, 3000, 2200, 1500]).unwrap();
        assert_eq!(varying.room_to_grow(3000, 500), Some(25));
    }

    #[test]
    fn warming_up_growing_and_being_cut_short_are_no_variation() {
        assert_eq!(variation(&[1500, 3000, 3010, 2990, 3000, 1200]), None);
        assert_eq!(variation(&[1500, 2000, 2500, 3000, 3500, 4000]), None);
        assert_eq!(variation(&[2000]), None);
    }
}
