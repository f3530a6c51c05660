//! A damaged capture gives all that survives, and says what was lost.

use crate::{Desk, TENSORS_PER_STEP, gzip, job, totals};
use ingcap::ChunkKind;

#[test]
fn a_cut_at_any_byte_keeps_the_chunks_before_it() {
    let (desk, bytes) = (Desk::new(), job(2, "step").concat());
    let chunks = ingcap::scan(&bytes).chunks;
    let at_edge = |length: usize| chunks.iter().any(|chunk| length.abs_diff(chunk.body.end) <= 1);
    // The format's own tests try every byte; a process for each would take too long here.
    for length in (1..bytes.len()).filter(|&length| length % 17 == 1 || at_edge(length)) {
        let run = desk.explain(&bytes[..length]);
        let whole: Vec<_> = chunks.iter().filter(|chunk| chunk.body.end <= length).collect();
        let steps =
            whole.iter().filter(|chunk| chunk.header.kind == ChunkKind::Events).count() as u64;
        if whole.is_empty() {
            run.refused("cut short");
        } else {
            assert!(run.err.contains("still being written"), "{length}: {}", run.err);
            if steps > 0 {
                assert_eq!(totals(&run.json()), (steps * TENSORS_PER_STEP, steps * 20), "{length}");
            }
        }
    }
}

#[test]
fn reading_resumes_after_any_corrupted_chunk() {
    let (desk, bytes) = (Desk::new(), job(4, "step").concat());
    let chunks = ingcap::scan(&bytes).chunks;
    for (index, chunk) in chunks.iter().enumerate() {
        for offset in [chunk.offset, chunk.offset + 9, chunk.offset + 70, chunk.body.start + 20] {
            let mut damaged = bytes.clone();
            damaged[offset] ^= 0x10;
            let run = desk.explain(&damaged);
            assert!(run.err.starts_with("warning"), "chunk {index}: {}", run.err);
            let lost_steps = u64::from(chunk.header.kind == ChunkKind::Events);
            let (allocations, allocated) = totals(&run.json());
            assert_eq!(allocations, (4 - lost_steps) * TENSORS_PER_STEP, "chunk {index}");
            if index + 2 < chunks.len() {
                assert_eq!(allocated, 4 * 20, "chunk {index}");
            }
        }
    }
}

#[test]
fn a_missing_rotated_file_is_counted() {
    let desk = Desk::new();
    for (index, file) in job(4, "step").iter().enumerate().filter(|(index, _)| *index != 1) {
        desk.put(&format!("node/{index}.ingcap"), file);
    }
    desk.put("node/4.ingcap", b"");
    desk.put("node/job.log", b"step 1\n");
    let run = desk.run(&["explain", "--json", "node"]);
    assert_eq!(totals(&run.json()), (3 * TENSORS_PER_STEP, 4 * 20));
    assert_eq!(run.json()["lost_events"], 8);
    assert!(
        run.err.contains("missing") && run.err.contains("4.ingcap: the file is empty"),
        "{}",
        run.err
    );
    assert!(!run.err.contains("job.log"));
}

#[test]
fn a_cut_file_joined_to_the_next_loses_only_its_tail() {
    let files = job(3, "step");
    let run =
        Desk::new().explain(&[&files[0], &files[1][..files[1].len() - 30], &files[2]].concat());
    assert_eq!(totals(&run.json()), (2 * TENSORS_PER_STEP, 3 * 20));
}

#[test]
fn a_cut_archive_gives_what_it_holds() {
    let archive = gzip(&job(20, "step").concat());
    let run = Desk::new().explain(&archive[..archive.len() * 3 / 4]);
    assert!((TENSORS_PER_STEP..20 * TENSORS_PER_STEP).contains(&totals(&run.json()).0));
    assert!(run.err.contains("archive is cut short"), "{}", run.err);
}
