//! Puts the best trials first, and drops those that add nothing.

use super::{Outcome, Trial, WhatIf};

/// Margins that differ by less than one part in this many of the capacity rank as equal.
const NOISE: u64 = 50;

/// Trials that rank as equal stay in the order in which they were tried.
pub(super) fn arrange(result: &mut WhatIf) {
    let WhatIf { runs, changes, limit, recorded_conf, died, .. } = result;
    let scale = limit.or(runs.iter().map(|trial| trial.peak_reserved).min()).unwrap_or(0);
    let noise = (scale / NOISE).max(1);

    // A change is named together with a setting only where each of them is needed. For a job that ran,
    // the change has its own use, which is to save time.
    let setting_suffices = |both: &Trial| {
        let alone =
            runs.iter().find(|alone| alone.conf == both.conf && both.conf != *recorded_conf);
        alone.is_some_and(|alone| {
            standing(alone) <= standing(both)
                && room(both) <= room(alone).saturating_add_unsigned(noise)
        })
    };
    changes.dedup_by(|both, alone| {
        both.change == alone.change
            && (standing(alone) <= standing(both) || (*died && setting_suffices(both)))
    });
    for trials in [runs, changes] {
        let best = trials.iter().map(room).max().unwrap_or(0);
        trials.sort_by_key(|trial| {
            let caught = if trial.outcome == Outcome::Fails { 0 } else { trial.caught_ooms };
            (standing(trial), caught, best.abs_diff(room(trial)) / noise)
        });
    }
}

/// Lower is better.
fn standing(trial: &Trial) -> (bool, bool, Outcome) {
    (trial.outcome == Outcome::Fails, trial.backfires(), trial.outcome)
}

fn room(trial: &Trial) -> i64 {
    trial.headroom.unwrap_or(-(trial.peak_reserved as i64))
}
