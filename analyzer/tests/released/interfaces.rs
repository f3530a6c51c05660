//! Commands, flags, JSON fields, SQL columns and MCP tools.

use super::{Promises, analyzer, assert_kept, output};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

/// Between them these reach every field. They are small, and never rewritten.
const REPORTS: &[&str] = &[
    "explain h100/pinned_segments.ingcap h100/cache_starves_driver.ingcap --per-process",
    "explain h100/pinned_segments.ingcap --per-process",
    "explain h100/driver_bypass.ingcap --per-process",
    "explain h100/neighbour.ingcap",
    "explain h100/reference_cycle.ingcap",
    "explain synthetic/ranks.ingcap",
    "layout h100/streams.ingcap",
    "layout h100/pinned_segments.ingcap",
    "callers h100/pinned_segments.ingcap",
    "diff h100/pinned_segments.ingcap h100/streams.ingcap",
    "info h100/healthy.async.ingcap h100/streams.ingcap",
    "simulate h100/pinned_segments.ingcap",
    "simulate h100/streams.ingcap --quick --capacity 200GiB",
];

/// The lines of one section of a help text, each without its description.
fn section<'a>(help: &'a str, title: &str) -> impl Iterator<Item = &'a str> {
    let lines = help.lines().skip_while(move |line| *line != title).skip(1);
    lines.take_while(|line| !line.is_empty()).filter_map(|line| line.split_whitespace().next())
}

#[test]
fn commands_and_flags() {
    let (mut offered, help) = (Promises::new(), output(&["-h"]));
    for command in section(&help, "Commands:")
        .filter(|word| analyzer().args([word, "-h"]).output().unwrap().status.success())
    {
        offered.insert(command.into());
        let mut argument = "";
        let help = output(&[command, "-h"]);
        let mut words = help.split("\nExample").next().unwrap().split_whitespace();
        while let Some(word) = words.next() {
            if word.starts_with('-') && word.len() > 1 {
                argument = word.trim_end_matches(',');
                if help
                    .lines()
                    .any(|line| line.split_whitespace().take(2).any(|first| first == word))
                {
                    offered.insert(format!("{command} {argument}"));
                }
            } else if word == "values:" {
                for value in words.by_ref() {
                    offered.insert(
                        format!("{command} {argument} {}", value.trim_end_matches([',', ']']))
                            .replace("  ", " "),
                    );
                    if value.ends_with(']') {
                        break;
                    }
                }
            }
        }
    }
    assert_kept("commands", offered);
}

/// Every path to a value, with its type. A field that was only ever null promises its name.
fn paths(value: &Value, path: String, found: &mut Promises) {
    let kind = match value {
        Value::Null => "",
        Value::Bool(_) => " boolean",
        Value::Number(_) => " number",
        Value::String(_) => " string",
        Value::Array(items) => {
            items.iter().for_each(|item| paths(item, format!("{path}[]"), found));
            " array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| paths(field, format!("{path}.{name}"), found));
            " object"
        }
    };
    found.insert(format!("{path}{kind}"));
    found.insert(path);
}

#[test]
fn json_fields() {
    let mut offered = Promises::new();
    for line in REPORTS {
        let args: Vec<_> = line.split(' ').chain(["--json"]).collect();
        paths(&serde_json::from_str(&output(&args)).unwrap(), args[0].into(), &mut offered);
    }
    assert_kept("json", offered);
}

#[test]
fn sql_columns() {
    let (mut offered, help) = (Promises::new(), output(&["sql", "--help"]));
    for table in help.split("CREATE TABLE ").skip(1).filter_map(|text| text.split(' ').next()) {
        let query = format!("SELECT * FROM {table} LIMIT 0");
        let header = output(&["sql", "h100/streams.ingcap", &query, "--csv"]);
        // `SELECT *` makes a column's place a promise too.
        let columns = header.trim().split(',').enumerate();
        offered.extend(columns.map(|(place, column)| format!("{table} {place:02} {column}")));
    }
    assert_kept("sql", offered);
}

#[test]
fn mcp_tools() {
    let mut server = analyzer();
    server.args(["mcp", "h100/streams.ingcap"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let (mut requests, replies) = (server.stdin.take().unwrap(), server.stdout.take().unwrap());
    let client = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    for request in [
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}),
        json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        json!({"jsonrpc": "2.0", "id": 2, "method": "tools/list"}),
    ] {
        writeln!(requests, "{request}").unwrap();
    }
    let reply = BufReader::new(replies).lines().nth(1).unwrap().unwrap();
    drop(requests);
    server.wait().unwrap();

    let (reply, mut offered): (Value, _) = (serde_json::from_str(&reply).unwrap(), Promises::new());
    for tool in reply["result"]["tools"].as_array().unwrap() {
        let (name, schema) = (tool["name"].as_str().unwrap(), &tool["inputSchema"]);
        let arguments = schema["properties"].as_object().into_iter().flatten();
        offered.extend(arguments.map(|(argument, _)| format!("{name} {argument}")));
        offered.insert(format!("{name} needs {}", schema.get("required").unwrap_or(&json!([]))));
    }
    assert_kept("mcp", offered);
}
