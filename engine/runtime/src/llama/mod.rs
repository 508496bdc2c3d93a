//! The embedded llama.cpp.

mod context;
mod devices;
mod embedder;
mod kernels;
mod log;
mod long_rope;
mod model;
mod overflow;
mod vocabulary;
mod waiting;

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Once;

pub use context::Context;
pub use devices::{Cut, Devices, Gpu, MAX_RANKS, gpus, has_ranks, serve_rank};
pub use embedder::Embedder;
use enginery_model::Problem;
pub use kernels::{kernels, require_kernels};
use llama_cpp_sys_2 as sys;
pub(crate) use log::failure;
pub use long_rope::backend;
pub use model::{Model, fit_into};
pub use overflow::first_overflow;

/// Which llama.cpp this is. A report holds for one.
pub fn version() -> String {
    // SAFETY: returns a static string.
    format!("llama-cpp-sys-2 0.1.161, ggml {}", unsafe { owned(sys::ggml_version()) })
}

pub(crate) fn init() {
    static INIT: Once = Once::new();
    // SAFETY: runs once, before any other use of the library.
    INIT.call_once(|| unsafe {
        sys::llama_log_set(Some(log::record), std::ptr::null_mut());
        sys::ggml_set_abort_callback(Some(log::last_words));
        // With none, llama.cpp would look for libraries in the current folder.
        if kernels::load() {
            sys::llama_backend_init();
        }
    });
}

pub(crate) fn c_path(path: &Path) -> Result<CString, Problem> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Problem::new(format!("{path:?} holds a NUL byte"), "check the path"))
}

/// # Safety
/// `text` points to a C string.
pub(crate) unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
