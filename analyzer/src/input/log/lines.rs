//! Gets from a line of a log to what the program printed: without colour codes, JSON or prefixes.

use super::{Speaker, pattern};
use regex_lite::{Captures, Regex};
use serde_json::Value;
use std::sync::LazyLock;

/// A record inside a record is usual, as when a container's JSON holds the job's.
const MAX_NESTING: usize = 3;
/// Launchers, collectors and loggers each add a prefix or two.
const MAX_PREFIXES: usize = 12;

/// One prefix. The groups are ranks, except for `pid`.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"\[(?i:rank|default) ?[:=]? ?(\d+)(?:/\d+)?\]:?", // torch.distributed, torchrun --tee
        r"\[\d+,(\d+)\] ?<std(?:err|out)>:",               // mpirun --tag-output
        r"(\d{1,5}):(?: |$)",                              // srun --label
        r"\([^()]{0,80}?pid=(?P<pid>\d+)[^()]{0,80}\)",    // Ray, vLLM
        r"\[[^\[\]]{0,80}\]:?",
        r"(?:\d{4}-)?\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?",
        r"(?:ERROR|WARNING|INFO|CRITICAL|std(?:err|out) [FP]|[>#|E-])(?: |$)",
        r"[\w.-]{1,60} +\|(?: |$)", // docker compose
    ];
    pattern(&format!(r"^\s*(?:{})", forms.join("|")))
});
static STRING: LazyLock<Regex> = LazyLock::new(|| pattern(r#""((?:[^"\\]|\\.)*)"?"#));

/// Gives each printed line that `raw` holds.
pub(super) fn each(raw: &[u8], hear: &mut dyn FnMut(Speaker, &str)) {
    // UTF-16 that has no byte order mark, as in a file that was appended to, reads as ASCII so.
    let text = String::from_utf8_lossy(raw).replace('\0', "");
    unwrap(&text, Speaker::default(), 0, hear);
}

fn unwrap(text: &str, outer: Speaker, depth: usize, hear: &mut dyn FnMut(Speaker, &str)) {
    for line in text.split(['\n', '\r']).filter(|line| !line.trim().is_empty()) {
        let line = anstream::adapter::strip_str(line).to_string();
        let (speaker, rest) = without_prefixes(&line, outer);
        if depth == MAX_NESTING {
            hear(speaker, rest);
        } else if let Some(record) = json(rest) {
            strings(&record, speaker, depth + 1, hear);
        } else if rest.contains(r"\n  File ") || rest.contains(r"\nRequested") {
            // Python's `repr` of an error. Other backslashes may be those of a Windows path.
            unwrap(&rest.replace(r"\n", "\n").replace(r#"\""#, "\""), speaker, depth + 1, hear);
        } else {
            hear(speaker, rest);
        }
    }
}

fn without_prefixes(mut line: &str, mut speaker: Speaker) -> (Speaker, &str) {
    for _ in 0..MAX_PREFIXES {
        let is_json = line.trim_start().starts_with("[{") || line.trim_start().starts_with("[\"");
        let Some(found) = PREFIX.captures(line).filter(|_| !is_json) else { break };
        let number = found.iter().skip(1).flatten().find_map(|group| group.as_str().parse().ok());
        // The prefix nearest to the text comes from the process itself, and so knows best.
        match found.name("pid") {
            Some(_) => speaker.pid = number.or(speaker.pid),
            None => speaker.rank = number.or(speaker.rank),
        }
        line = &line[found[0].len()..];
    }
    (speaker, line)
}

/// A whole record, or one line of an indented document such as a notebook.
fn json(line: &str) -> Option<Value> {
    let line = line.trim().trim_end_matches(',');
    // One quoted word is a path that was wrapped out of its frame.
    (line.starts_with(['{', '[']) || line.starts_with('"') && line.contains(' ')).then_some(())?;
    let parsed =
        serde_json::from_str(line).or_else(|_| serde_json::from_str(&format!("{{{line}}}")));
    // A record that a collector cut short still holds its strings.
    parsed.ok().or_else(|| {
        let string =
            |found: Captures| serde_json::from_str::<Value>(&format!("\"{}\"", &found[1])).ok();
        line.starts_with("{\"").then(|| STRING.captures_iter(line).filter_map(string).collect())
    })
}

fn strings(value: &Value, speaker: Speaker, depth: usize, hear: &mut dyn FnMut(Speaker, &str)) {
    match value {
        // A single word is a level, a time or a name, and would come between a message's lines.
        Value::String(text) if text.contains(char::is_whitespace) => {
            unwrap(text, speaker, depth, hear)
        }
        Value::Array(items) => items.iter().for_each(|item| strings(item, speaker, depth, hear)),
        Value::Object(fields) => {
            let rank = ["rank", "global_rank"].iter().find_map(|name| fields.get(*name)?.as_u64());
            let rank = rank.and_then(|rank| rank.try_into().ok()).or(speaker.rank);
            let speaker = Speaker { rank, ..speaker };
            fields.values().for_each(|field| strings(field, speaker, depth, hear));
        }
        _ => {}
    }
}
