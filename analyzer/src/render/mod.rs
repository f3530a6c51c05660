//! Turns finished values into text, Markdown, JSON and HTML. Nothing is analysed here.

pub(crate) mod plain;
pub(crate) mod simulate;
pub(crate) mod table;
