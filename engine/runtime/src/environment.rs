//! Sets environment variables for libraries that can be configured in no other way.

/// Sets a variable, unless the user has set it. It must be called before the process starts a thread.
pub fn set_default_variable(name: &str, value: &str) {
    if std::env::var_os(name).is_none() {
        // SAFETY: The process has only this thread, so nothing reads the environment meanwhile.
        unsafe { std::env::set_var(name, value) };
    }
}
