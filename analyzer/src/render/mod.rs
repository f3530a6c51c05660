//! Turns finished values into text, Markdown, JSON and HTML. Nothing is analysed here.

pub(crate) mod diff;
pub(crate) mod document;
pub(crate) mod explain;
pub(crate) mod html;
pub(crate) mod info;
pub(crate) mod layout;
pub(crate) mod log;
pub(crate) mod plain;
pub(crate) mod plan;
pub(crate) mod processes;
pub(crate) mod simulate;
pub(crate) mod table;
pub(crate) mod watch;
pub(crate) mod wording;
