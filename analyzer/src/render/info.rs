//! What is inside a capture.

use super::document::{Document, Tone};
use crate::report::info::{CaptureInfo, Info, ProcessInfo};
use crate::units::{bytes, counted, duration, ratio};

/// The processes listed for one capture.
const LISTED: usize = 32;

pub(crate) fn info(info: &Info) -> Document {
    let mut doc = Document::default();
    info.captures.iter().for_each(|each| capture(&mut doc, each));
    if info.whole {
        doc.heading(Tone::Good, "Whole: every checksum matches, and no event was lost.");
    } else {
        doc.heading(Tone::Warning, "Not whole");
        doc.bullets(&info.losses);
    }
    doc
}

/// Joins the values that are known, each after its prefix.
fn known(parts: &[(&str, &str)]) -> String {
    let known = parts.iter().filter(|(_, value)| !value.is_empty());
    known.map(|(prefix, value)| format!("{prefix}{value}")).collect::<Vec<_>>().join(", ")
}

fn capture(doc: &mut Document, capture: &CaptureInfo) {
    doc.heading(Tone::Plain, &capture.name);
    let source = match capture.source {
        "recorder" => "a recording",
        "snapshot" => "a PyTorch snapshot",
        other => other,
    };
    doc.field(
        "Source",
        known(&[
            ("", source),
            ("written by ", &capture.writer),
            ("on ", &capture.host),
            ("Linux ", &capture.kernel),
        ]),
    );
    let length = duration(capture.end_ns - capture.start_ns);
    let offset = if capture.start_ns >= crate::units::SECOND {
        duration(capture.start_ns)
    } else {
        String::new()
    };
    let ending = if capture.closed { "" } else { "not closed: still being written, or cut short" };
    doc.field(
        "Time",
        known(&[
            ("", &length),
            ("beginning at ", &offset),
            ("recording began ", capture.started.as_deref().unwrap_or("")),
            ("", ending),
        ]),
    );
    let each = if capture.events > 0 {
        format!(" ({:.1} bytes an event)", ratio(capture.bytes, capture.events))
    } else {
        String::new()
    };
    doc.field(
        "Contents",
        format!(
            "{} in {}{each}; {} with {}",
            counted(capture.events, "event"),
            bytes(capture.bytes),
            counted(capture.chunks as u64, "chunk"),
            counted(capture.checkpoints as u64, "checkpoint")
        ),
    );
    for gpu in &capture.gpus {
        doc.field(
            "GPU",
            known(&[
                ("", &format!("{}: {}", gpu.index, gpu.name)),
                ("", &bytes(gpu.total_bytes)),
                ("driver ", &gpu.driver),
            ]),
        );
    }
    capture.processes.iter().take(LISTED).for_each(|each| process(doc, each));
    if capture.processes.len() > LISTED {
        doc.field("", format!("and {} more; --json has all", capture.processes.len() - LISTED));
    }
    capture.missing.iter().for_each(|missing| doc.field("Missing", missing));
}

fn process(doc: &mut Document, process: &ProcessInfo) {
    let number = |value: Option<i64>| value.map_or(String::new(), |value| value.to_string());
    let devices: Vec<String> = process.devices.iter().map(u8::to_string).collect();
    doc.field(
        "Process",
        known(&[
            ("", &process.name),
            ("pid ", &number(Some(process.pid.into()).filter(|&pid| pid != 0))),
            ("rank ", &number(process.rank.map(Into::into))),
            ("container ", &process.container),
            ("device ", &devices.join(" and ")),
            ("Python ", &process.python),
            ("torch ", &process.torch),
            ("exit code ", &number(process.exit_code.map(Into::into))),
            ("killed by signal ", &number(process.exit_signal.map(Into::into))),
        ]),
    );
    let counts = [
        counted(process.allocations, "tensor"),
        counted(process.cuda_calls, "CUDA call"),
        counted(process.ooms, "OOM"),
    ];
    for line in [
        process.command.join(" "),
        counts.join(", "),
        known(&[("settings: ", &process.settings.join(", then "))]),
    ] {
        if !line.is_empty() {
            doc.field("", line);
        }
    }
}
