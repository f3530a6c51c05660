//! Every sentence is made here, from values that hold none.
//!
//! Where the JSON carries a sentence, the value's `Serialize` is here too, beside its wording.

mod calls;
mod causes;
mod caveats;
pub(super) mod diff;
mod edits;
pub(crate) mod fixes;
pub(super) mod log;
mod places;
pub(super) mod steps;
mod trials;
mod verdict;
pub(super) mod watch;
