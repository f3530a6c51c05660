//! What a job would need in runs that were never recorded: past its OOM, with a change to its code,
//! or at another batch size.
//!
//! A program becomes a `workload`, which `complete` carries past the OOM. `changes` and `scaling`
//! are functions from one workload to another, and each result is replayed by the simulator.

mod changes;
mod complete;
mod conditions;
mod first_forward;
mod first_update;
mod from_earlier;
mod growth;
mod pairing;
pub(crate) mod plan;
mod prospect;
mod remedies;
mod scaling;
mod workload;

pub(crate) use {
    complete::{Purpose, Unseen},
    conditions::Conditions,
    prospect::{Basis, Doubt, Prospect},
    remedies::{CodeChange, Need, Outlook, Remedy, Shrink},
};
