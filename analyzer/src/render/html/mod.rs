//! The HTML report: one file that holds the page's value, its style and the scripts that draw it.
//!
//! Text from a capture travels only as packed JSON, and the scripts put it only in text nodes.

use super::plain::plain;
use crate::report::explain::Report;
use crate::report::page::Page;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;
use serde_json::Value;
use std::io::{self, Write};

const TEMPLATE: &str = include_str!("page.html");
const STYLES: &[&str] = &[
    include_str!("styles/colours.css"),
    include_str!("styles/page.css"),
    include_str!("styles/charts.css"),
    include_str!("styles/screens.css"),
];
/// They become one module, so each comes after those that it needs as it loads.
const SCRIPTS: &[&str] = &[
    include_str!("scripts/dom.js"),
    include_str!("scripts/numbers.js"),
    include_str!("scripts/axes.js"),
    include_str!("scripts/canvas.js"),
    include_str!("scripts/data.js"),
    include_str!("scripts/state.js"),
    include_str!("scripts/run.js"),
    include_str!("scripts/stacks.js"),
    include_str!("scripts/scene.js"),
    include_str!("scripts/timeline/layout.js"),
    include_str!("scripts/timeline/paint.js"),
    include_str!("scripts/timeline/marks.js"),
    include_str!("scripts/timeline/viewport.js"),
    include_str!("scripts/timeline/gestures.js"),
    include_str!("scripts/timeline/keys.js"),
    include_str!("scripts/timeline/overview.js"),
    include_str!("scripts/timeline/timeline.js"),
    include_str!("scripts/inspector.js"),
    include_str!("scripts/map.js"),
    include_str!("scripts/flame.js"),
    include_str!("scripts/latency.js"),
    include_str!("scripts/summary.js"),
    include_str!("scripts/curves.js"),
    include_str!("scripts/trials.js"),
    include_str!("scripts/changes.js"),
    include_str!("scripts/sizes.js"),
    include_str!("scripts/difference.js"),
    include_str!("scripts/main.js"),
];

/// No sentence of ours is near this long.
const TEXT_BYTES: usize = 1_500;
const FALLBACK_BYTES: usize = 32 << 10;
/// Higher levels take several times as long on columns of digits, and save a few percent.
const GZIP_LEVEL: u32 = 3;

pub(crate) fn html(page: &Page, report: &Report) -> io::Result<String> {
    let mut data = serde_json::to_value(page)?;
    tame(&mut data);
    let (data, runs) = (packed(&data)?, packed(&page.runs)?);
    let mut title = report.verdict.headline();
    tame_text(&mut title);
    let fallback = super::explain::explain(report, false).to_markdown();
    let fallback = &fallback[..fallback.floor_char_boundary(FALLBACK_BYTES)];

    // The template is cut before it is filled, so what goes in is never read as a slot.
    let filled = TEMPLATE.split("@@").enumerate().map(|(index, piece)| match (index % 2, piece) {
        (1, "title") => escape(&title),
        (1, "style") => STYLES.concat(),
        (1, "fallback") => escape(fallback),
        (1, "page") => data.clone(),
        (1, "runs") => runs.clone(),
        (1, "scripts") => SCRIPTS.iter().map(|script| without_imports(script)).collect(),
        _ => piece.to_owned(),
    });
    Ok(filled.collect())
}

fn packed(value: &impl Serialize) -> io::Result<String> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(GZIP_LEVEL));
    gzip.write_all(&serde_json::to_vec(value)?)?;
    Ok(BASE64_STANDARD.encode(gzip.finish()?))
}

/// The imports are for the type checker and the reader. In the page all names share one scope.
fn without_imports(script: &str) -> &str {
    let imports = script.rfind("\nimport ");
    imports.and_then(|last| script[last..].split_once(';')).map_or(script, |(_, rest)| rest)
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
    if text.len() > TEXT_BYTES {
        text.replace_range(text.floor_char_boundary(TEXT_BYTES).., "…");
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
