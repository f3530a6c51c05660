//! Aligned columns for a terminal.

use super::plain::plain;
use textwrap::core::display_width;

const GAP: usize = 2;
/// A column of text is wrapped to no less than this, since it would be a word a line.
const NARROWEST_TEXT: usize = 14;
const BAR: char = '█';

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
        self.to_terminal(indent, None)
    }

    /// To fit `columns`, bars shrink first, and then titles and text wrap. If even that is too
    /// wide, each row becomes a short paragraph.
    pub fn to_terminal(&self, indent: &str, columns: Option<usize>) -> String {
        let titles: Vec<String> =
            self.titles.iter().map(|t| plain(t.trim_start_matches('>')).into()).collect();
        let made_plain = |row: &Vec<String>| row.iter().map(|cell| plain(cell).into()).collect();
        let mut rows: Vec<Vec<String>> = self.rows.iter().map(made_plain).collect();
        let widest = |rows: &[Vec<String>], column: usize| {
            rows.iter()
                .filter_map(|row| row.get(column))
                .map(|c| display_width(c))
                .max()
                .unwrap_or(0)
        };
        let mut widths: Vec<usize> =
            (0..titles.len()).map(|i| widest(&rows, i).max(display_width(&titles[i]))).collect();
        let room = columns.unwrap_or(usize::MAX).saturating_sub(indent.len());
        let excess = |widths: &[usize]| {
            let used = widths.iter().rposition(|&width| width > 0).unwrap_or(0);
            (widths.iter().sum::<usize>() + GAP * used).saturating_sub(room)
        };

        for column in 0..titles.len() {
            let cells = || rows.iter().filter_map(|row| row.get(column));
            let (over, full) = (excess(&widths), widths[column]);
            if over > 0 && full > 0 && titles[column].is_empty() && cells().all(|c| is_bar(c)) {
                widths[column] = full.saturating_sub(over);
                for bar in rows.iter_mut().filter_map(|row| row.get_mut(column)) {
                    *bar = String::from(BAR).repeat(display_width(bar) * widths[column] / full);
                }
            }
        }
        let least: Vec<usize> = (0..titles.len())
            .map(|column| {
                let (cells, is_figure) =
                    (widest(&rows, column), self.titles[column].starts_with('>'));
                let word = titles[column].split(' ').map(display_width).max().unwrap_or(0);
                let drawn =
                    |cell: &String| cell.chars().all(|c| !c.is_ascii() && !c.is_alphanumeric());
                let is_picture = rows.iter().filter_map(|row| row.get(column)).all(drawn);
                word.max(if is_figure || is_picture { cells } else { cells.min(NARROWEST_TEXT) })
            })
            .collect();
        while excess(&widths) > 0 {
            match (0..widths.len()).filter(|&i| widths[i] > least[i]).max_by_key(|&i| widths[i]) {
                Some(column) => widths[column] -= 1,
                None => return paragraphs(&titles, &rows, indent, columns.unwrap_or(0)),
            }
        }
        let titled = titles.iter().any(|title| !title.is_empty());
        let all = titled.then_some(&titles).into_iter().chain(&rows);
        all.map(|row| self.lines(row, &widths, indent)).collect()
    }

    fn lines(&self, row: &[String], widths: &[usize], indent: &str) -> String {
        let fit = |(cell, &width): (&String, &usize)| match display_width(cell) <= width {
            true => cell.clone(),
            false => wrap(cell, width, "", "", true),
        };
        let cells: Vec<String> = row.iter().zip(widths).map(fit).collect();
        let mut out = String::new();
        for index in 0..cells.iter().map(|cell| cell.lines().count()).max().unwrap_or(0).max(1) {
            let mut line = indent.to_owned();
            for ((cell, width), title) in cells.iter().zip(widths).zip(&self.titles) {
                let cell = cell.lines().nth(index).unwrap_or("");
                let pad = " ".repeat(width.saturating_sub(display_width(cell)));
                let [left, right] =
                    if title.starts_with('>') { [&*pad, cell] } else { [cell, &*pad] };
                line += &format!("{left}{right}{:GAP$}", "");
            }
            out += line.trim_end();
            out.push('\n');
        }
        out
    }
}

fn is_bar(cell: &str) -> bool {
    cell.chars().all(|c| c == BAR)
}

fn paragraphs(titles: &[String], rows: &[Vec<String>], indent: &str, width: usize) -> String {
    let paragraph = |row: &Vec<String>| {
        let shown = titles.iter().zip(row).filter(|(_, cell)| !is_bar(cell));
        let parts: Vec<_> =
            shown.map(|(title, cell)| format!("{title} {cell}").trim().to_owned()).collect();
        wrap(&parts.join("; "), width, indent, &format!("{indent}  "), true) + "\n"
    };
    rows.iter().map(paragraph).collect()
}

/// Breaks at spaces, and with `strictly` inside a word that is longer than a line.
pub(super) fn wrap(text: &str, width: usize, first: &str, rest: &str, strictly: bool) -> String {
    let options = textwrap::Options::new(width)
        .initial_indent(first)
        .subsequent_indent(rest)
        .break_words(strictly)
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .wrap_algorithm(textwrap::WrapAlgorithm::FirstFit);
    textwrap::fill(text, options)
}

#[test]
fn a_table_fits_any_terminal_and_loses_no_figure() {
    let mut table = Table::new(&["Line", ">Peak allocated", ""]);
    table.row(["modeling_llama.py:123 (from train.py:9)".into(), "12.50".into(), "█".repeat(30)]);
    for columns in 12..120 {
        let text = table.to_terminal("  ", Some(columns));
        assert!(text.lines().all(|line| display_width(line) <= columns), "{text}");
        let squashed: String = text.split_whitespace().collect();
        assert!(text.contains("12.50") && squashed.contains("train.py:9"), "{text}");
    }
    assert_eq!(table.to_terminal("", Some(120)), table.to_text(""));
}
