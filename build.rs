fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_PORTABLE").is_some() {
        // The older kind of search path also holds for what the libraries need.
        println!("cargo:rustc-link-arg-bins=-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib");
        // For kernels that are loaded later; see engine/runtime/src/llama/waiting.rs.
        println!("cargo:rustc-link-arg-bins=-Wl,--export-dynamic-symbol=GOMP_barrier");
    }
}
