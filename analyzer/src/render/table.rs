//! Aligned columns for a terminal.

use super::plain::plain;
use textwrap::core::display_width;

#[derive(Debug, Clone)]
pub(crate) struct Table {
    /// A title that begins with `>` marks a column that is aligned right.
    pub titles: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(titles: &[&str]) -> Self {
        Self { titles: titles.iter().map(|&title| title.to_owned()).collect(), rows: Vec::new() }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }

    /// Each line begins with `indent`. Cells are made plain, and empty titles are left out.
    pub fn to_text(&self, indent: &str) -> String {
        let titles: Vec<String> =
            self.titles.iter().map(|t| t.trim_start_matches('>').to_owned()).collect();
        let titled = titles.iter().any(|title| !title.is_empty());
        let rows = || titled.then_some(&titles).into_iter().chain(&self.rows);
        let mut widths = vec![0; titles.len()];
        for row in rows() {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = display_width(&plain(cell)).max(*width);
            }
        }
        let mut out = String::new();
        for row in rows() {
            let mut line = indent.to_owned();
            for ((cell, width), title) in row.iter().zip(&widths).zip(&self.titles) {
                let cell = plain(cell);
                let pad = " ".repeat(width - display_width(&cell));
                line += &if title.starts_with('>') {
                    format!("{pad}{cell}  ")
                } else {
                    format!("{cell}{pad}  ")
                };
            }
            out += line.trim_end();
            out.push('\n');
        }
        out
    }
}
