//! Explains GPU memory trouble from `.ingcap` captures and PyTorch snapshots.
//!
//! Data flows one way, and each module imports only from those before it: `input`, `allocator`,
//! `timeline`, `simulator`, `whatif`, `findings`, `diagnosis`, `report`, `render`, `cli`. The
//! supported interface is the command line and its JSON.

mod allocator;
mod cli;
mod demo;
mod diagnosis;
mod export;
mod findings;
#[cfg(any(fuzzing, test))]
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
mod whatif;

pub use allocator::settings::{Settings, SettingsError};
pub use allocator::version::Version;
pub use cli::run;
#[doc(hidden)]
pub use demo::job as synthetic;
#[cfg(fuzzing)]
pub use fuzzing::exercise;
