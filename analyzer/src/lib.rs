//! Explains GPU memory trouble from `.ingcap` captures and PyTorch snapshots.
//!
//! Data flows one way, and each module imports only from those before it: `input`, `allocator`,
//! `state`, `timeline`, `program`, `simulator`, `whatif`, `forecast`, `findings`, `diagnosis`,
//! `report`, `render`, `cli`.
//!
//! # What is public
//!
//! The main interface is the command line and its JSON. These Rust items are supported too, and
//! `tests/released` holds every later version to them:
//!
//! - [`run`], which is the whole command line;
//! - the [`simulator`] module, with the [`Settings`], [`SettingsError`] and [`Version`] that it takes;
//! - all that the `ingcap` crate documents, for reading and writing captures.
//!
//! An item that is hidden from the documentation, here or in `ingcap`, serves this project's own
//! programs and may change at any time. So may the libraries of the recorder and its probes.

mod allocator;
mod cli;
mod demo;
mod diagnosis;
mod export;
mod findings;
mod forecast;
#[cfg(any(feature = "fuzzing", test))]
mod fuzzing;
mod input;
mod mcp;
mod program;
mod render;
mod report;
mod share;
pub mod simulator;
mod sql;
mod state;
mod tables;
mod timeline;
mod units;
mod watch;
mod whatif;

pub use allocator::settings::{Settings, SettingsError};
pub use allocator::version::Version;
pub use cli::run;
#[doc(hidden)]
pub use demo::job as synthetic;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use fuzzing::exercise;
