//! Everyday jobs, recorded on a real GPU. Their causes and lines are model-labelled, from each job's
//! source and from reruns with a fix.

use super::*;

/// A kind, and the line of the job's own source that it is at.
type TrueCause = Option<(&'static str, u64)>;

/// Each job's status and cause.
const JOBS: &[(&str, &str, TrueCause)] = &[
    // 7B in fp32 with AdamW under a Trainer, whose state needs 100 GiB.
    ("full_finetune", "oom", Some(("capacity", 65))),
    // LoRA on long inputs, with a few percent of stranded cache.
    ("lora_long", "oom", Some(("capacity", 72))),
    ("forgot_no_grad", "oom", Some(("capacity", 84))),
    // Evaluation concatenates all logits.
    ("trainer_eval", "oom", Some(("leak", 103))),
    // A small tensor lands in a freed giant segment.
    ("giant_segment", "oom", Some(("fragmentation", 109))),
    // Weights land in the segments of larger temporaries as they load.
    ("leftovers", "oom", Some(("fragmentation", 118))),
    ("mempool", "oom", Some(("private_pools", 136))),
    ("jax_beside", "oom", Some(("outside_allocator", 179))),
    // The call that failed in NCCL was not recorded.
    ("nccl_starved", "warning", Some(("cache_starves_driver", 172))),
    ("async_backend", "oom", Some(("leak", 224))),
    // A request failed inside JAX's own pool.
    ("jax_only", "warning", Some(("outside_allocator", 230))),
    // Rank 1 gets a long batch, on a GPU that it shares with rank 0.
    ("ddp_straggler", "oom", Some(("capacity", 53))),
    // `torch.cat` and `empty_cache()` in a loop, attached late.
    ("growing_cat", "warning", Some(("leak", 19))),
    // Lowers its batch on purpose until it fits.
    ("batch_finder", "healthy", None),
    ("llama_eager", "healthy", None),
    ("llama_checkpointed", "healthy", None),
    ("llama_compiled", "healthy", None),
    ("llama_graphed", "healthy", None),
    ("llama_fsdp2", "healthy", None),
];

fn path(name: &str) -> String {
    format!("field/{name}.ingcap")
}

fn category(allocator: &Value, name: &str) -> u64 {
    let mut rows = items(&allocator["categories"]).iter();
    rows.find(|row| row["category"] == name).map_or(0, |row| number(&row["bytes"]))
}

#[test]
fn each_job_has_its_true_cause_line_and_categories() {
    let truth: Value =
        serde_json::from_slice(&std::fs::read(corpus().join("field/truth.json")).unwrap()).unwrap();
    for &(name, status, expected) in JOBS {
        let report = json(&["explain", &path(name)]);
        assert_eq!(report["verdict"]["status"], status, "{name}");
        assert_eq!(cause(&report), expected.map(|(kind, _)| kind), "{name}");
        if let Some((_, line)) = expected {
            let culprit = &report["findings"][0]["culprits"][0];
            let own = &items(&culprit["stack"])[number(&culprit["blamed"]) as usize..];
            assert!(own.iter().take(2).any(|place| place["line"] == line), "{name}: {own:?}");
        }
        for allocator in
            items(&report["allocators"]).iter().filter(|it| !it["categories"].is_null())
        {
            let sum: u64 =
                items(&allocator["categories"]).iter().map(|row| number(&row["bytes"])).sum();
            assert_eq!(allocator["ledger"]["rows"][0]["bytes"], sum, "{name}");
            let counted = Some(&truth[name]).filter(|counted| counted["pid"] == allocator["pid"]);
            for state in
                ["parameters", "gradients", "optimizer"].iter().filter(|_| counted.is_some())
            {
                let (ours, real) = (category(allocator, state), number(&truth[name][state]));
                assert!(
                    ours.abs_diff(real) <= (real / 50).max(128 << 20),
                    "{name}: {state} {ours}"
                );
            }
        }
    }
}

#[test]
fn a_straggler_is_placed_in_its_step_and_compared_there() {
    let report = json(&["explain", &path("ddp_straggler")]);
    let rank = &report["allocators"][1];
    assert_eq!((number(&rank["steps"]), number(&rank["focus"]["step"])), (4, 4));
    assert_eq!(rank["focus"]["phase"], "forward");
    assert_eq!(rank["place"]["times_median"], 16_000.0 / 512.0);
    assert_eq!(number(&rank["place"]["layers"]), 8);
    assert_eq!(number(&report["ranks"]["peers_at_same_step"]), 1);
}

#[test]
fn libraries_are_named_beside_the_users_line() {
    let culprit = |name| json(&["explain", &path(name)])["findings"][0]["culprits"][0].take();
    assert_eq!(culprit("jax_beside")["package"], "JAX");
    assert_eq!(culprit("nccl_starved")["package"], "NCCL");
    let file = culprit("lora_long")["library_lines"][0]["file"].take();
    assert!(file.as_str().unwrap().ends_with("modeling_llama.py"), "{file}");
}

#[test]
fn hundreds_of_ranks_take_one_screen() {
    let folder = tempfile::tempdir().unwrap();
    let capture = folder.path().join("ranks.ingcap");
    let file = std::fs::File::create(&capture).unwrap();
    let mut job = ingero_analyze::synthetic::Job::new(file, 1, 512).unwrap();
    let line = job.stack(&["job.py:7:main"]);
    for rank in (0..512).rev() {
        job.switch_to(rank);
        job.alloc(line, if rank == 9 { 20 << 30 } else { 40 << 30 });
        if rank % 100 == 0 {
            job.alloc(line, 50 << 30);
        }
    }
    job.finish().unwrap();
    let screen = text(&["explain", capture.to_str().unwrap()]);
    assert!(screen.lines().count() < 50, "{screen}");
    for part in ["First to fail: rank 500,", "rank 9, device 0", "The other 510", "5 failed"] {
        assert!(screen.contains(part), "{part}: {screen}");
    }
}

#[test]
fn reports_read_as_reviewed() {
    insta::assert_snapshot!("nccl_starved", text(&["explain", &path("nccl_starved")]));
    insta::assert_snapshot!("llama_eager", text(&["explain", &path("llama_eager")]));
}
