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

/// In place of ggml's backtrace, which would push the cause out of a process's last lines. A GPU's is only in the log.
pub unsafe extern "C" fn last_words(place: *const c_char) {
    // SAFETY: ggml passes a C string.
    let place = unsafe { super::owned(place) };
    let cause = FIRST_ERROR.take().map(|cause| format!(", after: {cause}")).unwrap_or_default();
    eprintln!("llama.cpp gave up at {place}{cause}");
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_ends_with_its_cause() {
        const ABORTS: &str = "ENGINERY_TEST_ABORTS";
        if std::env::var_os(ABORTS).is_some() {
            crate::llama::init();
            // SAFETY: all are C strings, and the format has no arguments.
            unsafe {
                record(sys::GGML_LOG_LEVEL_ERROR, c"out of memory\n".as_ptr(), std::ptr::null_mut());
                sys::ggml_abort(c"kernel.cu".as_ptr(), 7, c"CUDA error".as_ptr());
            }
        }
        let mut own = std::process::Command::new(std::env::current_exe().unwrap());
        let said = own.args(["an_abort_ends", "--nocapture"]).env(ABORTS, "1").output().unwrap().stderr;
        assert_eq!(
            String::from_utf8_lossy(&said).lines().last(),
            Some("llama.cpp gave up at kernel.cu:7: CUDA error, after: out of memory")
        );
    }
}
