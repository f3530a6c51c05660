//! The values that commands print. Their fields are the JSON contract: add to them, never rename.

pub(crate) mod allocator;
pub(crate) mod budget;
pub(crate) mod callers;
pub(crate) mod diff;
pub(crate) mod explain;
pub(crate) mod info;
pub(crate) mod layout;
pub(crate) mod log;
pub(crate) mod page;
pub(crate) mod plan;
pub(crate) mod processes;
pub(crate) mod ranks;
pub(crate) mod simulate;

pub(crate) use crate::diagnosis::{Analysis, Who};

pub(crate) const SCHEMA_VERSION: u32 = 1;
