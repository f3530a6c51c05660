//! `sql`: one query, answered as a table, CSV or JSON.

use super::{Status, open, warn};
use crate::render::plain::{self, plain};
use crate::render::table::Table;
use crate::sql::{Query, schema};
use anyhow::Result;
use serde_json::Value;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

/// A long table is aligned and printed this many rows at a time.
const PAGE_ROWS: usize = 10_000;

const EXAMPLE: &str = "Example:
  ingero-analyze sql job.ingcap \"SELECT call_site, SUM(size) >> 20 AS mib
      FROM allocations WHERE state != 'freed' GROUP BY 1 ORDER BY 2 DESC LIMIT 10\"";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE, after_long_help = format!("{EXAMPLE}\n\n{}", schema()))]
pub(super) struct Args {
    /// Captures, snapshots or folders; - reads standard input
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// One SELECT over events, allocations, segments, steps, frames and processes
    query: String,
    /// Print an array of row objects
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV with a header row
    #[arg(long)]
    csv: bool,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let input = open(&args.inputs)?;
    let query = Query::prepare(&input.recordings, &args.query, None)?;
    let mut out = BufWriter::new(io::stdout().lock());
    match (args.json, args.csv) {
        (true, _) => json(&query, &mut out)?,
        (_, true) => csv(&query, &mut out)?,
        _ => table(&query, &mut out)?,
    }
    out.flush()?;
    query.warnings().iter().for_each(|warning| warn(warning));
    Ok(Status::Reported)
}

fn json(query: &Query, out: &mut dyn Write) -> Result<()> {
    let mut any = false;
    query.run(|row| {
        let object = Value::from_iter(query.columns.iter().cloned().zip(row));
        let before = if std::mem::replace(&mut any, true) { "," } else { "[" };
        write!(out, "{before}\n  {}", plain::escape_json(&object.to_string()))?;
        Ok(true)
    })?;
    Ok(out.write_all(if any { b"\n]\n" } else { b"[]\n" })?)
}

fn csv(query: &Query, out: &mut dyn Write) -> Result<()> {
    // A spreadsheet would run text that begins like a formula.
    let inert = |text: &str| match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{}", plain(text)),
        false => plain(text).into_owned(),
    };
    let mut writer = csv::Writer::from_writer(out);
    let mut write = |cells: Vec<String>| {
        writer.write_record(cells).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    };
    write(query.columns.iter().map(|name| inert(name)).collect())?;
    query.run(|row| {
        let cell = |value: &Value| match value {
            Value::Null => String::new(),
            Value::String(text) => inert(text),
            number => number.to_string(),
        };
        write(row.iter().map(cell).collect())?;
        Ok(true)
    })?;
    Ok(writer.flush()?)
}

fn table(query: &Query, out: &mut dyn Write) -> Result<()> {
    let mut print = |rows: &mut Vec<Vec<Value>>| {
        let title = |(column, name): (usize, &String)| {
            let numeric = rows.iter().any(|row| row[column].is_number());
            format!("{}{name}", if numeric { ">" } else { "" })
        };
        let titles = query.columns.iter().enumerate().map(title).collect();
        let rows = rows.drain(..).map(|row| row.iter().map(shown).collect()).collect();
        out.write_all(Table { titles, rows }.to_text("").as_bytes())
    };
    let (mut page, mut bytes) = (Vec::new(), 0);
    query.run(|row| {
        if page.len() == PAGE_ROWS || bytes > 16 << 20 {
            print(&mut page)?;
            bytes = 0;
        }
        bytes += row.iter().filter_map(Value::as_str).map(str::len).sum::<usize>();
        page.push(row);
        Ok(true)
    })?;
    Ok(print(&mut page)?)
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "NULL".into(),
        Value::String(text) => text.clone(),
        _ => match value.as_f64() {
            Some(real) if value.is_f64() && real.abs() >= 1.0 => format!("{real:.3}"),
            _ => value.to_string(),
        },
    }
}
