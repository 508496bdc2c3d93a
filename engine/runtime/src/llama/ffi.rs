//! Conversions between Rust's strings and C's, and the functions of llama.cpp that its bindings lack.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

// llama-ext.h declares these as C++, so they are linked by their mangled names. A name includes the parameters' types,
// so a llama.cpp that changes those no longer links.
unsafe extern "C" {
    #[link_name = "_Z26llama_set_embeddings_nextnP13llama_contextbb"]
    pub fn llama_set_embeddings_nextn(context: *mut sys::llama_context, is_on: bool, only_with_logits: bool);
    #[link_name = "_Z30llama_get_embeddings_nextn_ithP13llama_contexti"]
    pub fn llama_get_embeddings_nextn_ith(context: *mut sys::llama_context, index: i32) -> *mut f32;
}

pub fn c_path(path: &Path) -> Result<CString, Problem> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Problem::new(format!("{path:?} holds a NUL byte"), "check the path"))
}

/// Copies a C string, and replaces invalid UTF-8 in it.
///
/// # Safety
/// `text` must point to a C string.
pub unsafe fn string_from_c(text: *const c_char) -> String {
    // SAFETY: The caller guarantees that this is a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
