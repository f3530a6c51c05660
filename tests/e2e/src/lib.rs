//! End-to-end tests of `ingero-record`. They need root, so `.ci/steps/40-end-to-end` runs them.
#![cfg(all(test, target_os = "linux"))]

mod allocator;
mod calls;
mod capture;
mod deployments;
mod faults;
mod harness;
mod job;
mod modes;
mod nodes;
mod outside;
mod pauses;
mod preload;
mod stacks;
mod verdicts;
