use super::*;
use crate::units::{GIB, MIB};
use serde_json::json;

const MODERN: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has \
    a total capacity of 80.00 GiB of which 512.00 MiB is free. Process 1968 has 9.00 GiB memory in \
    use. Including non-PyTorch memory, this process has 70.50 GiB memory in use. 72.00 GiB allowed; \
    Of the allocated memory 68.00 GiB is allocated by PyTorch, with 4.00 GiB allocated in private \
    pools (e.g., CUDA Graphs), and 0 bytes is reserved by PyTorch but unallocated. If reserved but \
    unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to \
    avoid fragmentation.";
const TRACEBACK: &str = r#"Traceback (most recent call last):
  File "/home/me/données/train.py", line 42, in step
    loss = model(batch)
           ^^^^^^^^^^^^
  File "/env/site-packages/torch/nn/modules/linear.py", line 125, in forward
    return F.linear(input, self.weight, self.bias)
"#;

fn found(bytes: impl AsRef<[u8]>) -> Vec<Message> {
    let mut log = Log::default();
    read(&mut bytes.as_ref(), &mut log).unwrap();
    log.messages
}

#[track_caller]
fn only(bytes: impl AsRef<[u8]>) -> Message {
    let [message] = found(bytes).try_into().unwrap();
    message
}

fn modern() -> Figures {
    Figures {
        device: Some(1),
        request: Some(1536 * MIB),
        total: Some(80 * GIB),
        free: Some(512 * MIB),
        allowed: Some(72 * GIB),
        allocated: Some(64 * GIB),
        idle: Some(0),
        idle_in_pools: 4 * GIB,
        this_process: Some(70 * GIB + 512 * MIB),
        processes: vec![9 * GIB],
        before_expandable: false,
    }
}

fn lines_of(message: &Message) -> Vec<u32> {
    message.stack.iter().map(|frame| frame.line).collect()
}

fn prefixed(prefix: &str, text: &str) -> String {
    text.lines().map(|line| format!("{prefix}{line}\n")).collect()
}

#[test]
fn each_wording_of_pytorch_gives_its_figures() {
    let figures = |rest: &str| {
        only(format!("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB{rest}")).figures
    };
    let bare = Figures { request: Some(2 * GIB), ..Figures::default() };
    let usual = Figures {
        device: Some(3),
        total: Some(16 * GIB),
        free: Some(GIB),
        allocated: Some(10 * GIB),
        idle: Some(4 * GIB),
        ..bare.clone()
    };
    let old = Figures { before_expandable: true, ..usual.clone() };
    let opening =
        " (GPU 3; 16.00 GiB total capacity; 10.00 GiB already allocated; 1024.00 MiB free;";
    assert_eq!(figures(&format!("{opening} 4.00 GiB cached)")), old);
    assert_eq!(figures(&format!("{opening} 14.00 GiB reserved in total by PyTorch)")), old);
    assert_eq!(
        figures(&format!("{opening} 15.00 GiB allowed; 14.00 GiB reserved in total by PyTorch)")),
        Figures { allowed: Some(15 * GIB), ..old }
    );
    let misspelt = ". GPU 3 has a total capacty of 16.00 GiB of which 1.00 GiB is free. Including \
        non-PyTorch memory, this process has 17179869184.00 GiB memory in use. Of the allocated \
        memory 10.00 GiB is allocated by PyTorch, and 4.00 GiB is reserved by PyTorch but unallocated.";
    assert_eq!(figures(misspelt), usual);
    assert_eq!(figures(". GPU \0"), bare);
    assert_eq!(only(MODERN).figures, modern());
    let huge = only("CUDA out of memory. Tried to allocate more than 1EB memory.");
    assert_eq!(huge.figures.request, Some(EXBIBYTE));

    let asynchronous = "torch.OutOfMemoryError: Allocation on device 3 would exceed allowed memory. \
        (out of memory)\nCurrently allocated     : 10.00 GiB\nRequested               : 2.00 GiB\n\
        Device limit            : 16.00 GiB\nFree (according to CUDA): 1.00 GiB\nPyTorch limit (set \
        by user-supplied memory fraction)\n                        : 17179869184.00 GiB";
    for text in [asynchronous.into(), prefixed("[rank0]: ", asynchronous)] {
        assert_eq!(only(text).figures, Figures { idle: None, ..usual.clone() });
    }
}

#[test]
fn other_libraries_are_named() {
    use Library::*;
    for (text, library, request) in [
        (
            "RuntimeError: CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation' in",
            Cuda,
            None,
        ),
        ("CUDARuntimeError: cudaErrorMemoryAllocation: out of memory", Cuda, None),
        ("NCCL WARN Cuda failure 2 'out of memory'", Nccl, None),
        (
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            Cublas,
            None,
        ),
        (
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8.00GiB with",
            Xla,
            Some(8 * GIB),
        ),
        ("RESOURCE_EXHAUSTED: Out of memory trying to allocate 4096 bytes.", Xla, Some(4096)),
        (
            "OutOfMemoryError: Out of memory allocating 1,600,000 bytes (allocated so far: 0 bytes).",
            Cupy,
            Some(1_600_000),
        ),
        (
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes.",
            Host,
            Some(64),
        ),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", Host, None),
    ] {
        let message = only(text);
        assert_eq!((message.library, message.figures.request), (library, request), "{text}");
    }
}

#[test]
fn talk_of_memory_is_no_message() {
    let talk = "If you see CUDA out of memory, lower the batch.\n    except torch.OutOfMemoryError:\n\
        java.lang.OutOfMemoryError: Java heap space\nAllocation on device 0 took 3 ms\n";
    assert_eq!(found(talk), []);
}

#[test]
fn whatever_carried_the_text_it_reads_the_same() {
    let plain = format!("step 1\n{TRACEBACK}{MODERN}\nexit 1\n");
    let each = |line: &dyn Fn(&str) -> String| plain.lines().map(|l| line(l) + "\n").collect();
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let texts: [(String, Option<u32>); 13] = [
        (json!({ "log": plain }).to_string().replace("exit 1\\n\"}", "ex"), None),
        (plain.replace('\n', "\r\n"), None),
        (plain.replace("step 1\n", " 10%|█\r 20%|██"), None),
        (prefixed("[rank3]: ", &plain), Some(3)),
        (prefixed(" 0: [default1]:[rank3]: ", &plain), Some(3)),
        (prefixed("[1,3]<stderr>:", &plain), Some(3)),
        (prefixed("(Worker pid=7) ERROR 03-03 19:38:29 [core.py:708] ", &plain), None),
        (prefixed("2026-01-02T03:04:05.678Z stderr F ", &plain), None),
        (
            each(&|line| {
                line.replace(" Gi", "\x1b[0m \x1b[1;31mGi").replace("42", "\x1b[32m42\x1b[0m")
            }),
            None,
        ),
        (each(&|line| json!({ "log": format!("{line}\n"), "stream": "stderr" }).to_string()), None),
        (json!({ "rank": 3, "error": plain }).to_string(), Some(3)),
        (
            serde_json::to_string_pretty(&json!({ "traceback": Vec::from_iter(plain.lines()) }))
                .unwrap(),
            None,
        ),
        (format!("failed: RuntimeError({plain:?})"), None),
    ];
    let forms = texts.map(|(text, rank)| (text.into_bytes(), rank));
    for (bytes, rank) in forms.into_iter().chain([(utf16(&format!("\u{feff}{plain}")), None)]) {
        let (message, text) = (only(&bytes), String::from_utf8_lossy(&bytes));
        assert_eq!((&message.figures, message.speaker.rank), (&modern(), rank), "{text}");
        assert_eq!(lines_of(&message), [125, 42], "{text}");
        assert_eq!(message.stack[1].file, "/home/me/données/train.py", "{text}");
    }
}

#[test]
fn lines_may_be_wrapped_at_any_width() {
    let text = prefixed("[rank2]: ", &format!("{TRACEBACK}{MODERN}"));
    for width in 30..200 {
        let cut = |line: &str| {
            let letters: Vec<char> = line.chars().collect();
            letters.chunks(width).map(|part| String::from_iter(part) + "\n").collect::<String>()
        };
        for wrapped in [text.lines().map(cut).collect(), textwrap::fill(&text, width)] {
            let message = only(&wrapped);
            assert_eq!((&message.figures, message.speaker.rank), (&modern(), Some(2)), "{wrapped}");
            assert_eq!(lines_of(&message), [125, 42], "{wrapped}");
        }
    }
}

#[test]
fn interleaved_ranks_keep_their_own_tracebacks() {
    let rank = |rank: u32| {
        let text = format!("{}{MODERN}", TRACEBACK.replace("42", &rank.to_string()));
        prefixed(&format!("[rank{rank}]: "), &text)
    };
    let (one, two) = (rank(1), rank(2));
    let mixed: String = one.lines().zip(two.lines()).map(|(a, b)| format!("{b}\n{a}\n")).collect();
    let told: Vec<_> = found(mixed).iter().map(|m| (m.speaker.rank, m.line, lines_of(m))).collect();
    assert_eq!(told, [(Some(2), 13, vec![125, 2]), (Some(1), 14, vec![125, 1])]);
    assert_eq!(found(MODERN.repeat(2)).len(), 2);
}

#[test]
fn a_message_takes_only_its_own_traceback() {
    assert_eq!(only(format!("{TRACEBACK}ValueError: no\n{MODERN}")).stack, []);
    let nccl = "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, unhandled cuda error\n\
        ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'";
    assert_eq!(lines_of(&only(format!("{TRACEBACK}{nccl}"))), [125, 42]);
    let quoting = TRACEBACK.replace("loss = model(batch)", "retry(torch.OutOfMemoryError)");
    assert_eq!(lines_of(&only(format!("{quoting}{MODERN}"))), [125, 42]);
    for frames in [
        "Cell In[3], line 42\n----> 42 f()\nFile ~/env/a.py:125, in Linear.forward(self, x)\n",
        "<ipython-input-3-ab> in <cell line: 1>()\n---> 42 f()\n/env/a.py in f(x)\n--> 125 g()\n",
        "│ /me/train.py:42 in step │\n│ ❱ 42 │ f() │\n│ /env/a.py:125 in f │\n╰──╯\n",
        "test_a.py:42: in test\n    f()\n../a.py:125: in f\n    g()\n",
    ] {
        assert_eq!(lines_of(&only(format!("{frames}{MODERN}"))), [125, 42], "{frames}");
    }
}

#[test]
fn a_long_series_keeps_both_ends() {
    let mut log = Log::default();
    let text = "ok\n".repeat(2 * LINES_BEFORE) + &"CUDA error: out of memory\n".repeat(2100);
    read(&mut text.as_bytes(), &mut log).unwrap();
    assert_eq!(log.messages.len() as u64 + log.skipped, 2100);
    let first = 2 * LINES_BEFORE as u64 + 1;
    assert_eq!([&log.messages[0], &log.messages[2047]].map(|m| m.line), [first, first + 2099]);
}
