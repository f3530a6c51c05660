//! The timeline's bands, from the bottom up: the ledger, with its live tensors split by category.

use super::table::{Column, optional};
use super::trace::{Holder, Point};
use crate::program::Category;
use crate::report::allocator::rows;
use crate::timeline::{History, Ledger};
use serde::Serialize;

/// What lasts longest lies lowest, so that the bands above it have a level floor.
pub(super) const CATEGORIES: [Category; Category::ALL.len()] = [
    Category::Parameters,
    Category::Optimizer,
    Category::Workspace,
    Category::Communication,
    Category::Other,
    Category::Retained,
    Category::KvCache,
    Category::Gradients,
    Category::Activations,
    Category::Temporaries,
];

#[derive(Serialize)]
pub(super) struct Band {
    name: &'static str,
    label: String,
    is_category: bool,
    bytes: Column,
}

pub(super) fn bands(history: &History, points: &[Point]) -> Vec<Band> {
    // Two rows of a ledger appear only where they hold something.
    let focus = history.ledger(history.fatal_or_peak());
    let every_row = rows(&Ledger { unknown: 1, unattributed: 1, asleep: 0, ..focus }, true);
    let categories = CATEGORIES.iter().map(|category| (category.name(), category.label(), true));
    let others = every_row[1..].iter().map(|row| (row.name, row.label.to_owned(), false));
    let mut bands: Vec<Band> = (categories.chain(others))
        .map(|(name, label, is_category)| Band {
            name,
            label,
            is_category,
            bytes: Column::default(),
        })
        .collect();
    for Point { mark, split } in points {
        let rows = rows(&history.ledger(mark), history.has_tensors || history.own_calls == 0);
        let (categories, others) = bands.split_at_mut(CATEGORIES.len());
        for (band, category) in categories.iter_mut().zip(CATEGORIES) {
            let seen = split.of(category);
            let with_unseen = rows[0].bytes.map(|live| seen + live.saturating_sub(split.total()));
            band.bytes.push(optional(if category == Category::Other {
                with_unseen
            } else {
                Some(seen)
            }));
        }
        for band in others {
            let row = rows.iter().find(|row| row.name == band.name);
            band.bytes.push(optional(row.map_or(Some(0), |row| row.bytes)));
        }
    }
    bands
}

pub(super) fn band_of(bands: &[Band], holder: Holder) -> Option<usize> {
    let name = match holder {
        Holder::Tensor(category) => category.name(),
        Holder::Outside => "outside",
    };
    bands.iter().position(|band| band.name == name)
}
