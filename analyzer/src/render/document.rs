//! A report's structure, written once and given as terminal text or as Markdown.

use super::plain::plain;
use super::table::{Table, wrap};
use anstyle::{AnsiColor, Style};

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 13;
/// In a narrower terminal, a label beside its text would leave that only a few words a line.
const LABELS_BESIDE_FROM: usize = 56;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Tone {
    Bad,
    Warning,
    Good,
    Plain,
}

enum Part {
    Heading(Tone, String),
    Text(String),
    /// A label, which may be empty to continue the field before, and its text.
    Field(&'static str, String),
    /// A labelled line to copy, which is never wrapped.
    Command(&'static str, String),
    Bullet(String),
    Table(Table),
    /// Lines in a fixed-width font.
    Lines(Vec<String>),
    /// A summary, and lines that Markdown folds away and a terminal leaves out.
    Folded(String, Vec<String>),
}

/// All text given to it is shown as it is: nothing in it can act as markup or a control code.
#[derive(Default)]
pub(crate) struct Document(Vec<Part>);

impl Document {
    pub fn heading(&mut self, tone: Tone, text: impl Into<String>) {
        self.0.push(Part::Heading(tone, text.into()));
    }

    pub fn text(&mut self, text: impl Into<String>) {
        self.0.push(Part::Text(text.into()));
    }

    pub fn field(&mut self, label: &'static str, text: impl Into<String>) {
        self.0.push(Part::Field(label, text.into()));
    }

    pub fn command(&mut self, label: &'static str, line: impl Into<String>) {
        self.0.push(Part::Command(label, line.into()));
    }

    pub fn bullets(&mut self, texts: &[String]) {
        self.0.extend(texts.iter().cloned().map(Part::Bullet));
    }

    pub fn table(&mut self, table: Table) {
        self.0.push(Part::Table(table));
    }

    pub fn lines(&mut self, lines: Vec<String>) {
        self.0.push(Part::Lines(lines));
    }

    pub fn folded(&mut self, summary: impl Into<String>, lines: Vec<String>) {
        self.0.push(Part::Folded(summary.into(), lines));
    }

    /// For a file or a pipe, where a table may be as wide as it needs.
    #[cfg(any(feature = "fuzzing", test))]
    pub fn to_text(&self) -> String {
        self.to_terminal(None)
    }

    /// Fits `columns`, but for lines to copy. With colour codes, which the output stream strips
    /// where they are not wanted.
    pub fn to_terminal(&self, columns: Option<usize>) -> String {
        let width = columns.map_or(WIDTH, |columns| columns.min(WIDTH));
        let wrap = |text: &str, first: &str, rest: &str| {
            wrap(&plain(text), width, first, rest, columns.is_some())
        };
        let (bold, hanging) = (Style::new().bold(), " ".repeat(2 + LABEL_WIDTH));
        // Where there is no room beside a label, its text goes below it.
        let labelled = |label: &str| match label {
            _ if width >= LABELS_BESIDE_FROM => (String::new(), format!("  {label:LABEL_WIDTH$}")),
            "" => (String::new(), "    ".into()),
            _ => (format!("  {label}\n"), "    ".into()),
        };
        let hanging = if width >= LABELS_BESIDE_FROM { &hanging } else { "    " };
        let mut out = String::new();
        for (index, part) in self.0.iter().enumerate() {
            let previous = index.checked_sub(1).map(|index| &self.0[index]);
            let spaced = match (previous, part) {
                (None, _) | (_, Part::Folded(..)) => false,
                (_, Part::Heading(..)) => true,
                (Some(Part::Heading(..)), _) => false,
                (Some(Part::Text(_) | Part::Table(_) | Part::Lines(_)), _) => true,
                (_, part) => matches!(part, Part::Table(_) | Part::Lines(_)),
            };
            out += if spaced { "\n" } else { "" };
            out += &match part {
                Part::Heading(tone, text) => {
                    let style = tone.style();
                    format!("{style}{}{style:#}\n", wrap(text, "", ""))
                }
                Part::Text(text) => wrap(text, "", "") + "\n",
                Part::Field(label, text) => {
                    let (above, beside) = labelled(label);
                    above + &wrap(text, &beside, hanging) + "\n"
                }
                Part::Command(label, line) => {
                    let (above, beside) = labelled(label);
                    format!("{above}{beside}{bold}{}{bold:#}\n", plain(line))
                }
                Part::Bullet(text) => wrap(text, "  - ", "    ") + "\n",
                Part::Table(table) => table.to_terminal("  ", columns),
                Part::Lines(lines) => {
                    lines.iter().map(|line| format!("  {}\n", plain(line))).collect()
                }
                Part::Folded(..) => String::new(),
            };
        }
        out
    }

    pub fn to_markdown(&self) -> String {
        let label =
            |label: &str| if label.is_empty() { String::new() } else { format!("**{label}:** ") };
        let mut blocks = Vec::new();
        for (index, part) in self.0.iter().enumerate() {
            blocks.push(match part {
                Part::Heading(_, text) => {
                    format!("{} {}", if index == 0 { "##" } else { "###" }, escape(text))
                }
                Part::Text(text) => escape(text),
                Part::Field(name, text) => label(name) + &escape(text),
                Part::Command(name, line) => {
                    format!("{}\n{}", label(name).trim_end(), fenced(std::slice::from_ref(line)))
                        .trim_start()
                        .into()
                }
                Part::Bullet(text) => format!("- {}", escape(text)),
                Part::Table(table) => markdown_table(table),
                Part::Lines(lines) => fenced(lines),
                Part::Folded(summary, lines) => format!(
                    "<details><summary>{}</summary>\n\n{}\n\n</details>",
                    entities(summary),
                    fenced(lines)
                ),
            });
        }
        blocks.join("\n\n") + "\n"
    }
}

impl Tone {
    fn style(self) -> Style {
        let colour = match self {
            Self::Bad => Some(AnsiColor::Red),
            Self::Warning => Some(AnsiColor::Yellow),
            Self::Good => Some(AnsiColor::Green),
            Self::Plain => None,
        };
        Style::new().bold().fg_color(colour.map(Into::into))
    }
}

fn entities(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn escape(text: &str) -> String {
    let text: Vec<char> = entities(text.trim_start()).chars().collect();
    let mut out = String::new();
    for (index, &c) in text.iter().enumerate() {
        let (before, after) = (&text[..index], &text[index + 1..]);
        let in_word = before
            .last()
            .zip(after.first())
            .is_some_and(|(a, b)| a.is_alphanumeric() && b.is_alphanumeric());
        let marks_list = before.iter().all(char::is_ascii_digit) && after.first() == Some(&' ');
        match c {
            '_' if in_word => {}
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => out.push('\\'),
            '-' | '+' | '=' if index == 0 => out.push('\\'),
            '.' | ')' if index > 0 && marks_list => out.push('\\'),
            _ => {}
        }
        out.push(c);
        // GitHub turns mentions, references and addresses into links even when they are escaped.
        if matches!(c, '@' | '#')
            || (c == ':' && after.first() == Some(&'/'))
            || (c == '.' && before.ends_with(&['w'; 3]))
        {
            out += "&#8203;";
        }
    }
    out
}

/// The fence is longer than any run of backticks inside.
fn fenced(lines: &[String]) -> String {
    let body: Vec<_> = lines.iter().map(|line| plain(line)).collect();
    let longest =
        body.iter().flat_map(|line| line.split(|c| c != '`')).map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}text\n{}\n{fence}", body.join("\n"))
}

fn markdown_table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let titles = table.titles.iter().map(|title| escape(title.trim_start_matches('>'))).collect();
    let rules = table
        .titles
        .iter()
        .map(|title| if title.starts_with('>') { "---:" } else { "---" }.to_owned())
        .collect();
    let rows = table.rows.iter().map(|row| line(row.iter().map(|cell| escape(cell)).collect()));
    [line(titles), line(rules)].into_iter().chain(rows).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_stays_text_in_markdown() {
        assert_eq!(escape("</script><b>"), "&lt;/script&gt;&lt;b&gt;");
        assert_eq!(
            escape("[a](b) *c* __init__ my_name|"),
            r"\[a\](b) \*c\* \_\_init\_\_ my_name\|"
        );
        assert_eq!(escape("@all\nhttp://x"), r"@&#8203;all\\nhttp:&#8203;//x");
        assert_eq!(escape("1. one"), r"1\. one");
        assert_eq!(fenced(&["```".into()]), "````text\n```\n````");
    }

    #[test]
    fn control_codes_stay_text_in_a_terminal() {
        let mut document = Document::default();
        document.field("Line", "\u{1b}[2J\u{9b}x");
        assert_eq!(document.to_text(), "  Line         \\u{1b}[2J\\u{9b}x\n");
    }
}
