//! Tells what a file is from its first bytes, whatever it is called.

use ingcap::SIGNATURE;
use memchr::memmem;

/// How much of a file [`kind`] should be given.
pub(super) const HEAD_BYTES: usize = 1 << 20;

pub(super) const CHECKPOINT: &str = "this is a model checkpoint, not a memory snapshot; \
    a snapshot comes from torch.cuda.memory._dump_snapshot()";
const LINE_ENDS: &str = "its line endings were converted, which destroys a binary file; \
    copy the original again in binary mode (for Git, mark it `binary` in .gitattributes)";
const RECODED: &str = "it was converted as if it were text, which destroys a binary file; \
    copy the original again with scp or cp, not through a terminal or PowerShell's `>`";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Capture,
    Pickle,
    Gzip,
    Zip,
    Tar,
    /// It may be a log. If it is not, this says what it is.
    Text(&'static str),
    /// Something that we know and cannot use, and why.
    Unusable(&'static str),
    Unknown,
}

pub(super) fn kind(head: &[u8]) -> Kind {
    let at = |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|h| h.starts_with(magic));
    let near_start = |text: &[u8]| memmem::find(&head[..head.len().min(64)], text).is_some();
    match head {
        [] => Kind::Unusable("the file is empty"),
        _ if at(8, SIGNATURE) => Kind::Capture,
        _ if at(257, b"ustar") => Kind::Tar,
        [0x1f, 0x8b, 8, ..] => Kind::Gzip,
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Kind::Zip,
        _ if is_checkpoint(head) => Kind::Unusable(CHECKPOINT),
        [0x80, 2..=9, ..] => Kind::Pickle,
        // The first header is damaged, or the file's beginning is gone.
        _ if memmem::find(head, SIGNATURE).is_some() => Kind::Capture,
        _ if has_converted_signature(head) => Kind::Unusable(LINE_ENDS),
        _ if near_start(b"I\0N\0G\0C\0A\0P\0") => Kind::Unusable(RECODED),
        [0xef, 0xbf, 0xbd, 2..=5, ..] | [0xc2, 0x80, 2..=5, ..] => Kind::Unusable(RECODED),
        // Cut, or damaged, inside the first header.
        _ if at(0, b"Z*M\x18") || b"Z*M".starts_with(head) => Kind::Capture,
        _ => foreign(head).map(Kind::Unusable).or_else(|| text(head)).unwrap_or(Kind::Unknown),
    }
}

/// A likelier cause than "damaged" for a file that began well and could not be read.
pub(super) fn mangling(head: &[u8]) -> Option<&'static str> {
    let count = |text: &[u8]| memmem::find_iter(head, text).count();
    if count(b"\n") >= 8 && count(b"\n") == count(b"\r\n") {
        return Some(LINE_ENDS);
    }
    (count("\u{fffd}".as_bytes()) > 4 + head.len() / 100).then_some(RECODED)
}

fn has_converted_signature(head: &[u8]) -> bool {
    let forms: [&[u8]; 5] = [b"\n\x1a\n", b"\r\n\x1a\r\n", b"\r\r\n\x1a", b"\r\x1a\r", b"\n\n\x1a"];
    head.get(8..).and_then(|rest| rest.strip_prefix(b"INGCAP")).is_some_and(|rest| {
        // One changed byte is damage; a conversion leaves no signature in the file whole.
        forms.iter().any(|form| rest.starts_with(form))
    })
}

fn is_checkpoint(head: &[u8]) -> bool {
    // `torch.save` began its files with this number until it moved to zip.
    const LEGACY: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    let safetensors = matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..]);
    let legacy =
        head.starts_with(&[0x80]) && memmem::find(&head[..head.len().min(32)], LEGACY).is_some();
    safetensors || legacy || head.starts_with(b"GGUF")
}

/// Whether a pickle that holds objects holds PyTorch's tensors or modules.
pub(super) fn mentions_tensors(head: &[u8]) -> bool {
    [&b"torch._utils"[..], b"torch.storage", b"torch.nn.", b"__torch__"]
        .iter()
        .any(|name| memmem::find(head, name).is_some())
}

fn foreign(head: &[u8]) -> Option<&'static str> {
    const ARCHIVES: [&[u8]; 5] =
        [b"\xfd7zXZ\0", b"BZh", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!\x1a"];
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
    let text = text[..text.len().min(1024)].to_ascii_lowercase();
    let has = |word: &[u8]| memmem::find(&text, word).is_some();
    Some(match text.as_slice() {
        _ if ARCHIVES.iter().any(|magic| head.starts_with(magic)) => {
            "this kind of archive is not read (gzip, zip and tar are); unpack it first"
        }
        _ if text.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
        }
        [b'<', ..] if has(b"<html") || has(b"<!doctype html") || has(b"<body") || has(b"<head") => {
            "this is an HTML page, not a capture; a download probably saved an error or sign-in page"
        }
        [b'<', ..] if has(b"<?xml") || has(b"<error") => {
            "this is an XML document, not a capture; a download probably saved the server's error"
        }
        _ if head.starts_with(b"(dp0")
            || head.starts_with(b"}q\0")
            || head.starts_with(b"(lp0") =>
        {
            "the pickle uses protocol 0 or 1, and only protocols 2 to 5 are read"
        }
        _ if head.starts_with(b"NVIDIA Tegra Profiler Report") => {
            "this is an Nsight Systems report, not a capture"
        }
        _ if head.starts_with(b"PAR1") => {
            "this is a Parquet file; give the capture that it came from"
        }
        _ => return None,
    })
}

/// Text in any encoding has few control bytes but for the zeros of UTF-16. Other data has 10%.
fn text(head: &[u8]) -> Option<Kind> {
    let is_odd = |byte: &&u8| matches!(byte, 1..=6 | 0x0e..=0x1a | 0x1c..=0x1f);
    let (odd, zeros) = (head.iter().filter(is_odd).count(), memchr::memchr_iter(0, head).count());
    let is_utf16 = matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    (is_utf16 || zeros < head.len() && odd * 50 <= head.len() - zeros).then_some(())?;
    let start = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
    Some(Kind::Text(match start {
        [b'{', ..] | [b'[', b'{' | b'"' | b'\n' | b']', ..] => {
            "this is JSON, not a capture or a pickled memory snapshot"
        }
        _ => "this is a text file, not a capture or a pickled memory snapshot",
    }))
}
