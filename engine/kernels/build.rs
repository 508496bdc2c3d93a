//! Compiles the hook against the private headers of the very ggml that is linked.

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=src/ggml/hook.cpp");
    println!("cargo::rustc-check-cfg=cfg(has_kernels)");
    let target = |key| env::var(key).unwrap_or_default();
    if target("CARGO_CFG_TARGET_ARCH") != "x86_64" || target("CARGO_CFG_TARGET_OS") != "linux" {
        return;
    }
    println!("cargo::rustc-cfg=has_kernels");

    let ggml = ggml_source();
    let mut hook = cc::Build::new();
    hook.cpp(true).std("c++17").warnings(false).file("src/ggml/hook.cpp");
    hook.includes(["include", "src", "src/ggml-cpu"].map(|folder| ggml.join(folder)));
    if env::var_os("CARGO_FEATURE_PORTABLE").is_some() {
        hook.define("CPU_BACKEND_IS_LOADED_LATER", None);
    }
    hook.compile("enginery_hook");
}

/// The bindings' crate tells only where it has installed ggml. CMake's cache beside that knows the source.
fn ggml_source() -> PathBuf {
    let installed = env::var("DEP_LLAMA_GGML_CMAKE_DIR").expect("llama-cpp-sys-2 names its CMake folder");
    let mut caches = Path::new(&installed).ancestors().map(|folder| folder.join("build/CMakeCache.txt"));
    let cache =
        caches.find_map(|path| std::fs::read_to_string(path).ok()).expect("llama.cpp was built with CMake");
    let source = cache.lines().find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="));
    Path::new(source.expect("the cache names the source")).join("ggml")
}
