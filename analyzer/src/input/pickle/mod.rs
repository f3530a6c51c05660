//! Reads Python pickles, protocols 2 to 5, as plain data. Nothing is imported or called: a pickle
//! that names a class or function is refused.

mod arena;
mod machine;
mod source;
#[cfg(test)]
mod tests;

pub(crate) use arena::{Pickle, Record, Value};
pub(crate) use machine::Pickles;

/// Real snapshots take about 80 bytes an event.
const MAX_MEMORY_BYTES: usize = 2 << 30;
/// Real snapshots nest seven deep.
const MAX_NESTING: usize = 256;
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// PyTorch's C++ pickler puts a whole trace on the stack at once.
const MAX_STACK_VALUES: usize = 1 << 25;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the pickle is cut short at byte {0}; it was probably copied or killed while being written"
    )]
    Truncated(u64),
    #[error("the pickle is damaged near byte {offset}: {what}")]
    Malformed { offset: u64, what: &'static str },
    #[error("the pickle uses protocol {0}, and only protocols 2 to 5 are read")]
    Protocol(u8),
    #[error(
        "the pickle holds a Python object ({0}), and a memory snapshot is plain data; nothing in it was run"
    )]
    Object(String),
    #[error("the pickle is over the limit of {limit} {what}")]
    OverLimit { what: &'static str, limit: u64 },
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
