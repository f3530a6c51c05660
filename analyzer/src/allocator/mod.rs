//! What the timeline and the simulator share: the block structure, and PyTorch's sizing rules.

pub(crate) mod blocks;
pub(crate) mod conf;
pub(crate) mod rules;
pub(crate) mod settings;
pub(crate) mod tokens;
pub(crate) mod version;
