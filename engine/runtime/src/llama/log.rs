//! Captures llama.cpp's log, which is the only place where it gives the cause of a failure.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::ffi::string_from_c;

thread_local! {
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// llama.cpp calls this for each message of its log.
pub unsafe extern "C" fn on_log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a C string.
    let text = unsafe { string_from_c(text) };
    tracing::debug!(target: "llama.cpp", "{}", text.trim_end());
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // Later errors only say that the callers gave up.
        FIRST_ERROR.with_borrow_mut(|first| _ = first.get_or_insert_with(|| text.trim().to_owned()));
    }
}

/// Prints one line when ggml aborts. It replaces ggml's backtrace, which would push the cause out of the process's last
/// lines. It includes the logged error, because the cause of a GPU's failure appears only there.
pub unsafe extern "C" fn on_abort(location: *const c_char) {
    // SAFETY: ggml passes a C string.
    let location = unsafe { string_from_c(location) };
    let cause = FIRST_ERROR.take().map(|cause| format!(", after: {cause}")).unwrap_or_default();
    eprintln!("llama.cpp gave up at {location}{cause}");
}

/// Discards a logged error that was handled, such as a saved state that did not fit, so that it is not given as the
/// cause of a later failure.
pub fn clear_error() {
    FIRST_ERROR.take();
}

/// The error for an `action` that has just failed on this thread, with the cause that llama.cpp logged.
pub fn last_failure(action: &str, hint: &str) -> Problem {
    let cause = FIRST_ERROR.take().unwrap_or_else(|| "no cause was given".into());
    Problem::new(format!("llama.cpp could not {action}: {cause}"), hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_ends_with_its_cause() {
        const ABORTS: &str = "ENGINERY_TEST_ABORTS";
        if std::env::var_os(ABORTS).is_some() {
            crate::llama::init();
            // SAFETY: All are C strings, and the format has no arguments.
            unsafe {
                on_log(sys::GGML_LOG_LEVEL_ERROR, c"out of memory\n".as_ptr(), std::ptr::null_mut());
                sys::ggml_abort(c"kernel.cu".as_ptr(), 7, c"CUDA error".as_ptr());
            }
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let stderr = child.args(["an_abort_ends", "--nocapture"]).env(ABORTS, "1").output().unwrap().stderr;
        assert_eq!(
            String::from_utf8_lossy(&stderr).lines().last(),
            Some("llama.cpp gave up at kernel.cu:7: CUDA error, after: out of memory")
        );
    }
}
