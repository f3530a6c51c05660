//! The screen of `watch`, and its plain lines.

use super::plain::plain;
use super::table::Table;
use super::wording::watch as words;
use crate::units::{SECOND, bytes, percent, ratio};
use crate::watch::view::{Status, View, Watched};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Padding, Paragraph, Sparkline};

const BAR_WIDTH: f64 = 24.0;
/// A narrower screen shows its panels one below the other.
const SIDE_BY_SIDE_FROM: u16 = 76;
/// What the ledger needs, without its bars.
const LEDGER_WIDTH: u16 = 43;
/// A panel's borders and padding.
const FRAME_WIDTH: u16 = 4;
/// With less time left than this, a job is shown as in trouble.
const URGENT_NS: u64 = 600 * SECOND;
/// The list takes at most one part in this many of the screen, and scrolls.
const LIST_SHARE: u16 = 4;

pub(crate) fn lines(view: &View) -> String {
    let all = view.allocators.iter().map(words::line).chain(words::remark(view));
    all.map(|line| plain(&line).into_owned() + "\n").collect()
}

/// `chosen` indexes the allocator that is shown in full.
pub(crate) fn draw(frame: &mut Frame, name: &str, view: &View, chosen: usize) {
    let area = frame.area();
    let listed = (view.allocators.len() as u16).min(area.height / LIST_SHARE).max(1);
    let [top, list, detail, bottom] =
        Layout::vertical([Length(1), Length(listed + 1), Fill(1), Length(1)]).areas(area);
    let keys = if view.allocators.len() > 1 { "↑↓ choose   q quit" } else { "q quit" };
    let [title, help] = Layout::horizontal([Fill(1), Length(19)]).areas(top);
    frame.render_widget(Line::from(format!("Watching {}", plain(name))).bold(), title);
    frame.render_widget(Line::from(keys).dim().right_aligned(), help);
    frame.render_widget(Line::from(words::remark(view).unwrap_or_default()).yellow(), bottom);
    let Some(watched) = view.allocators.get(chosen) else { return };
    overview(frame, list, &view.allocators, chosen);

    let oom = words::last_oom(watched).map(|oom| Line::from(plain(&oom).into_owned()).red());
    let [detail, incident] =
        Layout::vertical([Fill(1), Length(oom.is_some().into())]).areas(detail);
    frame.render_widget(oom, incident);

    let is_wide = area.width >= SIDE_BY_SIDE_FROM;
    let first = if is_wide { (area.width / 2).max(LEDGER_WIDTH) } else { area.width };
    let second = if is_wide { area.width - first } else { area.width };
    let fit = |table: Table, width: u16| {
        table.to_terminal("", Some(width.saturating_sub(FRAME_WIDTH).into()))
    };
    let texts = [
        fit(ledger(watched), first),
        fit(categories(watched), second),
        match growing(watched) {
            table if table.rows.is_empty() => words::no_growth(watched).into(),
            table => fit(table, area.width),
        },
    ];
    let [a, b, c] = texts.each_ref().map(|text| text.lines().count() as u16 + 2);
    let [left, right, steps, growth] = if is_wide {
        let [both, steps, growth] =
            Layout::vertical([Length(a.max(b)), Fill(1), Length(c)]).areas(detail);
        let [left, right] = Layout::horizontal([Length(first), Length(second)]).areas(both);
        [left, right, steps, growth]
    } else {
        Layout::vertical([Length(a), Max(b), Fill(1), Length(c)]).areas(detail)
    };
    let gpu = plain(watched.gpu.as_deref().unwrap_or("GPU"));
    let titles =
        [&format!("{gpu} {}", words::moment(watched)), "Live tensors", "Lines that are growing"];
    for ((title, text), area) in titles.into_iter().zip(texts).zip([left, right, growth]) {
        frame.render_widget(Paragraph::new(text).block(panel(title)), area);
    }
    step_peaks(frame, steps, &watched.step_peaks_bytes);
}

fn overview(frame: &mut Frame, area: Rect, all: &[Watched], chosen: usize) {
    let show = |amount: Option<u64>| amount.map_or("unknown".into(), bytes);
    let is_wide = area.width >= SIDE_BY_SIDE_FROM;
    let mut table = match is_wide {
        true => Table::new(&["Process", ">Live", ">Reserved", ">GPU", "Outlook"]),
        false => Table::new(&["Process", "Outlook"]),
    };
    for each in all {
        let figures =
            [show(each.allocated_bytes), bytes(each.reserved_bytes), show(each.total_bytes)];
        let figures = figures.into_iter().filter(|_| is_wide);
        table
            .row([each.who.label.clone()].into_iter().chain(figures).chain([words::outlook(each)]));
    }
    let text = table.to_text(" ");
    let mut rows = text.lines().map(Line::from);
    let titles = rows.next().map(Stylize::dim);
    let styled = rows.zip(all).enumerate().map(|(index, (line, each))| {
        let line = line.style(tone(each));
        if index == chosen && all.len() > 1 { line.reversed() } else { line }
    });
    let hidden = (chosen + 2).saturating_sub(area.height.into());
    frame.render_widget(Text::from_iter(titles.into_iter().chain(styled.skip(hidden))), area);
}

fn tone(watched: &Watched) -> Style {
    Style::new().fg(match (watched.status, watched.time_left_ns) {
        (Status::Oom | Status::Failed, _) | (_, Some(..URGENT_NS)) => Color::Red,
        (_, Some(_)) => Color::Yellow,
        _ => Color::Reset,
    })
}

fn panel(title: &str) -> Block<'static> {
    Block::bordered().title(format!(" {title} ").bold()).padding(Padding::horizontal(1))
}

fn amount_row(label: &str, amount: u64, whole: u64) -> [String; 4] {
    let bar = "█".repeat((ratio(amount, whole).min(1.0) * BAR_WIDTH).round() as usize);
    [label.into(), bytes(amount), percent(amount, whole), bar]
}

fn ledger(watched: &Watched) -> Table {
    let known = watched.ledger.iter().filter_map(|row| row.bytes).fold(0, u64::saturating_add);
    let mut table = Table::new(&["", ">", ">", ""]);
    for row in &watched.ledger {
        table.row(match row.bytes {
            Some(amount) => amount_row(row.label, amount, known),
            None => [row.label.into(), "unknown".into(), String::new(), String::new()],
        });
    }
    table
}

fn categories(watched: &Watched) -> Table {
    let mut table = Table::new(&["", ">", ">", ""]);
    for (category, amount) in watched.categories.iter() {
        table.row(amount_row(&category.label(), amount, watched.categories.total()));
    }
    table
}

fn step_peaks(frame: &mut Frame, area: Rect, peaks: &[u64]) {
    let width = usize::from(area.width.saturating_sub(FRAME_WIDTH));
    let shown = &peaks[peaks.len().saturating_sub(width)..];
    let (Some(&last), Some(&most)) = (shown.last(), shown.iter().max()) else {
        let note = Paragraph::new("No whole step has been seen.");
        return frame.render_widget(note.block(panel("Peak of each step")), area);
    };
    let title = format!("Peak of each step: last {}, most {}", bytes(last), bytes(most));
    let columns = shown.iter().flat_map(|&peak| std::iter::repeat_n(peak, width / shown.len()));
    frame.render_widget(
        Sparkline::default().data(columns).max(most).cyan().block(panel(&title).reset()),
        area,
    );
}

fn growing(watched: &Watched) -> Table {
    let mut table = Table::new(&[">", ">", ""]);
    for line in watched.growing.iter().flatten() {
        table.row([
            words::rate(line),
            format!("{} held", bytes(line.site.bytes)),
            line.site.location(),
        ]);
    }
    table
}

#[test]
fn a_screen_of_any_size_is_drawn() {
    let job = concat!(env!("CARGO_MANIFEST_DIR"), "/../corpus/synthetic/stream_pools.ingcap");
    let view = crate::watch::Watcher::new(job.as_ref()).unwrap().look().unwrap();
    for (width, height) in [(1, 1), (5, 3), (20, 60), (50, 30), (80, 24), (200, 60)] {
        let backend = ratatui::backend::TestBackend::new(width, height);
        let mut terminal = ratatui::Terminal::new(backend).unwrap();
        terminal.draw(|frame| draw(frame, "job", &view, 0)).unwrap();
        let screen = terminal.backend().to_string();
        assert!(
            width < 50 || screen.contains("Free") && screen.contains("ran out of memory"),
            "{screen}"
        );
    }
}
