//! A log's report in the shape of a capture's, with null for what a log cannot show.

use super::{capital, offers_setting, words};
use crate::findings::Severity;
use crate::findings::log::Cause;
use crate::input::log::Library;
use crate::report::SCHEMA_VERSION;
use crate::report::log::{Failure, LogReport};
use serde_json::{Value, json};

pub(crate) fn json(report: &LogReport) -> Value {
    let failure = &report.failures[0];
    let causes = failure.reading.causes.iter().enumerate();
    json!({
        "schema_version": SCHEMA_VERSION,
        "source": "log",
        "lost_events": 0,
        "synthetic": false,
        "verdict": {
            "status": if failure.library == Library::Host { "warning" } else { "oom" },
            "headline": words::headline(report),
            "reason": words::reason(failure),
        },
        "allocators": report.failures.iter().map(allocator).collect::<Value>(),
        "findings": causes.map(|(index, &cause)| finding(failure, cause, index == 0)).collect::<Value>(),
        "ranks": null,
        "caveats": words::caveats(report),
        "record_command": words::RECORD,
    })
}

fn allocator(failure: &Failure) -> Value {
    let (figures, reading) = (&failure.figures, &failure.reading);
    let mut request = json!(failure.site);
    (request["op"], request["bytes"]) = ("oom".into(), figures.request.into());
    let rows = words::rows(failure).into_iter();
    let rows =
        rows.map(|(name, label, bytes)| json!({ "name": name, "label": label, "bytes": bytes }));
    json!({
        "pid": failure.speaker.pid,
        "device": figures.device,
        "rank": failure.speaker.rank,
        "host": null,
        "label": words::label(failure),
        "log": { "file": failure.file, "line": failure.line, "library": failure.library },
        "peak_allocated_bytes": null,
        "peak_reserved_bytes": null,
        "ooms": failure.messages,
        "focus": {
            "at": "oom",
            "allocated_bytes": figures.allocated,
            "reserved_bytes": figures.reserved(),
        },
        "failed_request": request,
        "ledger": {
            "at": "oom",
            "total_bytes": figures.total.filter(|_| !reading.overcommitted),
            "rows": rows.collect::<Value>(),
        },
        "allowed_bytes": figures.allowed,
        "expandable_segments": reading.hint,
    })
}

fn finding(failure: &Failure, (cause, bytes): (Cause, u64), is_first: bool) -> Value {
    let fix = |text: &str, command: Option<&str>| {
        json!({
            "text": text, "conf": null, "outcome": null, "command": command, "replay": null,
            "side_effects": [], "change": null, "basis": null, "peak_allocated_bytes": null,
        })
    };
    let setting = (cause == Cause::IdleCache && offers_setting(failure))
        .then(|| fix("Try expandable segments.", Some(words::EXPANDABLE)));
    let fixes = setting.into_iter().chain([fix(words::advice(failure, Some(cause)), None)]);
    let title = capital(words::title(failure, cause, bytes));
    json!({
        "kind": cause.kind(),
        "severity": if is_first { Severity::High } else { Severity::Medium },
        "title": title,
        "bytes": bytes,
        "root": format!("{title}."),
        "since_ns": null,
        "effect": "A request for memory failed.",
        "compounding": [],
        "culprits": Vec::from_iter(Some(&failure.site).filter(|site| !site.stack.is_empty())),
        "related": [],
        "fixes": fixes.collect::<Value>(),
        "pid": failure.speaker.pid,
        "device": failure.figures.device,
        "label": words::label(failure),
        "also": [],
    })
}
