//! The forms that a capture arrives in, and the things that arrive in its place.

use crate::{Desk, TENSORS_PER_STEP, gzip, job, totals};
use std::io::{Cursor, Write};

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        writer.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn tar(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, name, *bytes).unwrap();
    }
    builder.into_inner().unwrap()
}

fn replace(bytes: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let (mut out, mut start) = (Vec::new(), 0);
    for found in memchr::memmem::find_iter(bytes, from) {
        out.extend([&bytes[start..found], to].concat());
        start = found + from.len();
    }
    [&out, &bytes[start..]].concat()
}

#[test]
fn every_wrapping_gives_the_same_totals_from_a_file_or_a_pipe() {
    let (desk, files) = (Desk::new(), job(2, "step"));
    let whole = files.concat();
    let members: [(&str, &[u8]); 4] = [
        ("run/b.ingcap", &files[1]),
        ("run/a.ingcap", &files[0]),
        ("run/notes.txt", b"it died"),
        ("__MACOSX/run/._a.ingcap", b"\0\x05\x16\x07"),
    ];
    let forms = [
        whole.clone(),
        [&files[1][..], &files[0], &files[1]].concat(),
        gzip(&whole),
        [gzip(&files[0]), gzip(&files[1])].concat(),
        zip(&members),
        zip(&[("a.gz", &gzip(&whole))]),
        gzip(&tar(&members)),
    ];
    for (index, bytes) in forms.iter().enumerate() {
        desk.put("mes données/é 1.txt", bytes);
        let from_file = desk.run(&["explain", "--json", "mes données/é 1.txt"]);
        for run in [from_file, desk.pipe(bytes, &["explain", "--json", "-"])] {
            assert_eq!(totals(&run.json()), (2 * TENSORS_PER_STEP, 40), "form {index}");
            assert_eq!(run.err, "", "form {index}");
        }
    }
}

#[test]
fn a_cut_archive_of_any_kind_gives_what_precedes_the_cut() {
    let (desk, files) = (Desk::new(), job(8, "step"));
    let names: Vec<_> = (0..files.len()).map(|index| format!("{index}.ingcap")).collect();
    let members: Vec<_> = names.iter().zip(&files).map(|(n, f)| (n.as_str(), &f[..])).collect();
    for archive in [tar(&members), gzip(&tar(&members)), zip(&members), gzip(&zip(&members))] {
        let run = desk.explain(&archive[..archive.len() * 5 / 8]);
        let steps = totals(&run.json()).0 / TENSORS_PER_STEP;
        assert!((3..8).contains(&steps) && run.err.contains("cut short"), "{steps} {}", run.err);
    }
}

#[cfg(unix)]
#[test]
fn an_interrupted_command_leaves_no_file() {
    use std::os::unix::process::ExitStatusExt;
    let desk = Desk::new();
    // Its tables take seconds to write.
    let long = concat!(env!("CARGO_MANIFEST_DIR"), "/../corpus/h100/generation.ingcap");
    let names =
        || std::fs::read_dir(desk.0.path()).unwrap().map(|entry| entry.unwrap().file_name());
    let is_writing = || names().any(|name| name.to_string_lossy().starts_with(".ingero-"));
    let mut child = desk.command(&["export", long, "--to", "parquet", "-o", "."]).spawn().unwrap();
    while !is_writing() {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    // SAFETY: the child has not been waited for, so the pid is still its own.
    unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
    assert_eq!((child.wait().unwrap().signal(), is_writing()), (Some(libc::SIGTERM), false));
}

#[test]
fn what_cannot_be_used_is_named() {
    let (desk, capture) = (Desk::new(), job(2, "step").concat());
    let mut newer = capture.clone();
    ingcap::scan(&capture).chunks.iter().for_each(|chunk| newer[chunk.offset + 18] = 9);
    let utf16: Vec<u8> =
        [0xff, 0xfe].into_iter().chain(capture.iter().flat_map(|&b| [b, 0])).collect();
    let tensors = b"\x80\x02ccollections\nOrderedDict\nq\0)Rctorch._utils\n_rebuild_tensor_v2\n";
    let cases: [(&[u8], &str); 18] = [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html><title>404</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
        (b"{\"traceEvents\": []}", "JSON"),
        (&[0; 4096], "only zeros"),
        (b"\xfd7zXZ\0\0\x04", "unpack it first"),
        (&newer, "version 9 is newer"),
        (&replace(&capture, b"\r\n", b"\n"), "line endings"),
        (&replace(&capture, b"\n", b"\r\n"), "line endings"),
        (&String::from_utf8_lossy(&capture).into_owned().into_bytes(), "as if it were text"),
        (&utf16, "as if it were text"),
        (tensors, "model checkpoint"),
        (&zip(&[("model/data.pkl", tensors), ("model/data/0", &[0; 64])]), "model checkpoint"),
        (
            b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.",
            "model checkpoint",
        ),
        (b"\x48\0\0\0\0\0\0\0{\"weight\":{\"dtype\":\"F32\"", "model checkpoint"),
        (b"\x80\x04}\x8c\x01aK\x01s.", "not a PyTorch memory snapshot"),
        (b"\x80\x04}\x8c\x08segments](", "cut short"),
        (&zip(&[("a.ingcap", &capture)])[..200], "cut short"),
    ];
    for (bytes, cause) in cases {
        desk.explain(bytes).refused(cause);
    }
    desk.run(&["explain", "input", "absent"]).refused("absent: no such file");
    desk.put("logs/job.log", b"text");
    desk.run(&["explain", "logs"]).refused("holds no capture");
}

#[test]
fn a_pickle_is_never_run() {
    let desk = Desk::new();
    desk.explain(b"\x80\x02cos\nmkdir\nX\x03\0\0\0ran\x85R.").refused("os.mkdir");
    assert!(!desk.0.path().join("ran").exists());
}

#[test]
fn expansion_and_nesting_are_limited() {
    let (desk, capture) = (Desk::new(), job(1, "step").concat());
    desk.explain(&gzip(&gzip(&gzip(&gzip(&capture))))).refused("nested");
    let bomb = [gzip(&capture), gzip(&vec![0; 1 << 20]).repeat(100)].concat();
    desk.explain(&gzip(&bomb)).refused("expands past the limit");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let desk = Desk::new();
    desk.put("job", &job(2, "step").concat());
    let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n";
    for arguments in [
        &["sql", "job", endless][..],
        &["sql", "job", endless, "--csv"],
        &["sql", "job", endless, "--json"],
        &["export", "job", "--to", "perfetto", "-o", "-"],
    ] {
        let mut child = desk.command(arguments).spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()), "{arguments:?}");
    }
}
