//! Whose code a native library or a Python file is.

/// A part of a native library's path, and the name that its users know it by. The first that matches
/// counts.
const PACKAGES: &[(&str, Package)] = &[
    ("xla_cuda", pooled("JAX")),
    ("/jaxlib/", pooled("JAX")),
    ("/jax_cuda", pooled("JAX")),
    ("tensorflow", pooled("TensorFlow")),
    ("/cupy", pooled("CuPy")),
    ("onnxruntime", pooled("ONNX Runtime")),
    ("librmm", pooled("RMM")),
    ("/rmm/", pooled("RMM")),
    ("libdali", pooled("DALI")),
    ("/paddle/", pooled("PaddlePaddle")),
    ("faiss", pooled("Faiss")),
    ("libnccl", plain("NCCL")),
    ("nvshmem", plain("NVSHMEM")),
    ("libcublas", plain("cuBLAS")),
    ("libcudnn", plain("cuDNN")),
    ("libcufft", plain("cuFFT")),
    ("libcusolver", plain("cuSOLVER")),
    ("libcusparse", plain("cuSPARSE")),
    ("libnvinfer", plain("TensorRT")),
    ("libnvcuvid", plain("NVDEC")),
    ("libnvjpeg", plain("nvJPEG")),
    ("bitsandbytes", plain("bitsandbytes")),
    ("/vllm/", plain("vLLM")),
    ("cumem_allocator", plain("vLLM")),
];
/// They only pass on what others ask of CUDA.
const GO_BETWEENS: [&str; 3] = ["torch", "nvidia", "cuda"];

/// Parts of paths whose frames lie between a model's code and its tensors, and tell a user nothing.
const PLUMBING: [&str; 7] = [
    "/torch/",
    "/torchinductor",
    "/transformers/activations.py",
    "/transformers/utils/",
    "/accelerate/utils/",
    "/accelerate/hooks.py",
    "/peft/tuners/tuners_utils.py",
];
/// The parts of PyTorch that hold memory on their own account.
const NO_PLUMBING: [&str; 4] =
    ["/torch/optim/", "/torch/distributed/", "/torch/nn/parallel/", "/torch/serialization.py"];

#[derive(Debug, Clone, Copy)]
pub(crate) struct Package<'a> {
    pub name: &'a str,
    /// It takes large blocks from CUDA and serves its own requests from them, unseen.
    pub has_pool: bool,
}

const fn pooled(name: &str) -> Package<'_> {
    Package { name, has_pool: true }
}

const fn plain(name: &str) -> Package<'_> {
    Package { name, has_pool: false }
}

/// A library that no row knows goes by the folder that it is installed in.
pub(crate) fn package(library_path: &str) -> Option<Package<'_>> {
    // What lies above the installation is the user's own naming.
    let installed =
        library_path.rfind("-packages/").map(|at| &library_path[at + "-packages".len()..]);
    let path = installed.unwrap_or(&library_path[library_path.rfind('/').unwrap_or(0)..]);
    let known = PACKAGES.iter().find(|(part, _)| path.contains(part));
    known.map(|&(_, package)| package).or_else(|| {
        let (folder, _) = installed?[1..].split_once('/')?;
        let name = folder.trim_end_matches(".libs");
        (!GO_BETWEENS.contains(&name)).then_some(plain(name))
    })
}

/// Whether a library's Python file only passes calls on, as Python's own and generated ones do.
pub(crate) fn is_plumbing(file: &str) -> bool {
    let file = file.replace('\\', "/");
    let installed = file.rfind("-packages/").map(|at| &file[at + "-packages".len()..]);
    let path = installed.unwrap_or(&file);
    let has = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
    let is_pythons = installed.is_none() && !file.contains("transformers_modules");
    !has(&NO_PLUMBING) && (has(&PLUMBING) || is_pythons)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_goes_by_its_package() {
        let name = |path: &str| package(path).map(|package| package.name.to_owned());
        for (path, expected) in [
            ("/v/site-packages/cupy_backends/cuda/api/runtime.cpython-312.so", Some("CuPy")),
            ("/v/site-packages/jax_plugins/xla_cuda12/xla_cuda_plugin.so", Some("JAX")),
            ("/usr/lib/libnccl.so.2", Some("NCCL")),
            ("/v/dist-packages/pointops/_C.cpython-311.so", Some("pointops")),
            ("/home/tensorflow-port/site-packages/torch/lib/libc10_cuda.so", None),
            ("libsolver.so", None),
        ] {
            assert_eq!(name(path).as_deref(), expected, "{path}");
        }
    }

    #[test]
    fn a_models_lines_and_the_optimizers_are_no_plumbing() {
        let packages = "/srv/torch/lib/python3.12/site-packages";
        let installed = |file| is_plumbing(&format!("{packages}/{file}"));
        assert!(installed("torch/nn/modules/linear.py") && is_plumbing("/usr/lib/python3.12/a.py"));
        assert!(!installed("torch/optim/adam.py") && !installed("timm/models/resnet.py"));
    }
}
