//! Writes a capture in the formats of other tools.

pub(crate) mod parquet;
pub(crate) mod perfetto;
mod pickler;
pub(crate) mod torch;
