//! Tells the user's own code from the libraries that it calls.

use ingcap::Frame;

/// Whether a file belongs to an installed package, to Python itself or to generated code.
pub(crate) fn is_library(file: &str) -> bool {
    let folders: Vec<&str> = file.split(['/', '\\']).collect();
    let is_python = |name: &str| {
        name.strip_prefix("python").is_some_and(|version| version.starts_with(['2', '3']))
    };
    let in_torch = |pair: &[&str]| {
        let packages = ["nn", "cuda", "autograd", "optim", "utils", "distributed", "amp"];
        pair[0] == "torch" && (packages.contains(&pair[1]) || pair[1].starts_with('_'))
    };
    file.is_empty()
        || ["<frozen", "<eval_with_key", "<built-in"].iter().any(|mark| file.starts_with(mark))
        || folders.iter().any(|name| {
            ["site-packages", "dist-packages", "transformers_modules"].contains(name)
                || name.starts_with("torchinductor")
        })
        || folders
            .windows(2)
            .any(|pair| in_torch(pair) || (pair[0].starts_with("lib") && is_python(pair[1])))
}

/// The index of the frame to blame in a stack given innermost first: the innermost of the user's
/// own, or else the innermost outside PyTorch.
pub(crate) fn blamed(frames: &[Frame]) -> Option<usize> {
    (frames.iter().position(|frame| !is_library(frame.file)))
        .or_else(|| {
            frames
                .iter()
                .position(|frame| !frame.file.contains("/torch/") && !frame.file.starts_with('<'))
        })
        .or((!frames.is_empty()).then_some(0))
}

/// The blamed frame and its callers in the user's code: what identifies a call site to its author.
pub(crate) fn own_lines(frames: Vec<Frame>) -> Vec<Frame> {
    let from_blamed = frames[blamed(&frames).unwrap_or(0)..].iter().enumerate();
    from_blamed
        .filter(|(i, frame)| *i == 0 || !is_library(frame.file))
        .map(|(_, frame)| *frame)
        .collect()
}

/// Python's foreign function interfaces call through libffi, whose name tells a user nothing.
pub(crate) fn library_name(file_name: &str) -> &str {
    if file_name.starts_with("libffi") || file_name.starts_with("_ctypes.") {
        "ctypes"
    } else {
        file_name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installed_standard_and_generated_code_is_not_the_users() {
        for file in [
            "/venv/lib/python3.12/site-packages/torch/nn/functional.py",
            "/usr/lib/python3.10/contextlib.py",
            r"C:\Python\Lib\site-packages\peft\lora.py",
            "/src/pytorch/torch/_tensor.py",
            "/tmp/torchinductor_me/ab/cab.py",
            "<frozen runpy>",
        ] {
            assert!(is_library(file), "{file}");
        }
        for file in ["train.py", "/home/me/torch/train.py", "/srv/python3-jobs/run.py", "<string>"]
        {
            assert!(!is_library(file), "{file}");
        }
    }
}
