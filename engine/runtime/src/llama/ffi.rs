//! Conversions between Rust's strings and C's.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use enginery_model::Problem;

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
