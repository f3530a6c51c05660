//! The HTML report: one file that holds the page's value, its style and the scripts that draw it.
//!
//! Text from a capture travels only as JSON, and the scripts put it only in text nodes.

use super::plain::plain;
use crate::report::explain::Report;
use crate::report::page::Page;
use serde_json::Value;

const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
/// They share one scope, in this order.
const SCRIPTS: [&str; 9] = [
    include_str!("scripts/dom.js"),
    include_str!("scripts/stacks.js"),
    include_str!("scripts/summary.js"),
    include_str!("scripts/ledger.js"),
    include_str!("scripts/map.js"),
    include_str!("scripts/flame.js"),
    include_str!("scripts/latency.js"),
    include_str!("scripts/trials.js"),
    include_str!("scripts/main.js"),
];

/// The most that one string takes of the page. No sentence of ours is near it.
const TEXT_BYTES: usize = 1_500;
const FALLBACK_BYTES: usize = 32 << 10;

pub(crate) fn html(page: &Page, report: &Report) -> serde_json::Result<String> {
    let mut data = serde_json::to_value(page)?;
    tame(&mut data);
    // Without `<`, nothing in the JSON can end its element or begin a comment.
    let data = data.to_string().replace('<', "\\u003c");
    let mut title = report.verdict.headline();
    tame_text(&mut title);
    let fallback = super::explain::explain(report, false).to_markdown();
    let fallback = &fallback[..fallback.floor_char_boundary(FALLBACK_BYTES)];

    // The template is cut before it is filled, so what goes in is never read as a slot.
    let filled = TEMPLATE.split("@@").enumerate().map(|(index, piece)| match (index % 2, piece) {
        (1, "title") => escape(&title),
        (1, "style") => STYLE.to_owned(),
        (1, "fallback") => escape(fallback),
        (1, "data") => data.clone(),
        (1, "scripts") => SCRIPTS.join("\n"),
        _ => piece.to_owned(),
    });
    Ok(filled.collect())
}

fn tame(value: &mut Value) {
    match value {
        Value::String(text) => tame_text(text),
        Value::Array(items) => items.iter_mut().for_each(tame),
        Value::Object(fields) => fields.values_mut().for_each(tame),
        _ => {}
    }
}

/// Spells out characters that would hide or reorder text, and cuts what is absurdly long.
fn tame_text(text: &mut String) {
    *text = plain(text).into_owned();
    let mut bytes = 0;
    let too_long = text.char_indices().find(|&(_, c)| {
        bytes += match c {
            '<' => 6,
            '"' | '\\' => 2,
            _ => c.len_utf8(),
        };
        bytes > TEXT_BYTES
    });
    if let Some((end, _)) = too_long {
        text.replace_range(end.., "…");
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
