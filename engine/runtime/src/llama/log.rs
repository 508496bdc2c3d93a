//! llama.cpp tells the cause of a failure only to its log.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

thread_local! {
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub unsafe extern "C" fn record(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a C string.
    let text = unsafe { super::owned(text) };
    tracing::debug!(target: "llama.cpp", "{}", text.trim_end());
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // Later errors only say that the callers gave up.
        FIRST_ERROR.with_borrow_mut(|first| _ = first.get_or_insert_with(|| text.trim().to_owned()));
    }
}

/// An error that was borne, as of a state that did not fit, must not be given as a later one's cause.
pub fn forget() {
    FIRST_ERROR.take();
}

/// What just failed on this thread, with llama.cpp's reason.
pub fn failure(what: &str, hint: &str) -> Problem {
    let cause = FIRST_ERROR.take().unwrap_or_else(|| "no cause was given".into());
    Problem::new(format!("llama.cpp could not {what}: {cause}"), hint)
}
