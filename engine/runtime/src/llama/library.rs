//! Initializes llama.cpp, and describes its build. Its CPU kernels are linked in or, with the feature `portable`, chosen
//! at run time.

use std::sync::{LazyLock, Once};

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::ffi::{c_path, string_from_c};
use super::{log, own_kernels};

/// Identifies this llama.cpp and our kernels. A report is valid for one version.
pub fn version() -> String {
    // SAFETY: The call returns a static C string.
    let ggml_version = unsafe { string_from_c(sys::ggml_version()) };
    format!("llama-cpp-sys-2 0.1.161, ggml {ggml_version}, kernels {}", enginery_kernels::VERSION)
}

/// Must be called before any other use of llama.cpp. Later calls do nothing.
pub fn init() {
    static INIT: Once = Once::new();
    // SAFETY: This runs once, before any other use of the library.
    INIT.call_once(|| unsafe {
        sys::llama_log_set(Some(log::on_log), std::ptr::null_mut());
        sys::ggml_set_abort_callback(Some(log::on_abort));
        load_portable_kernels();
        // Without kernels, llama.cpp would look for libraries in the current folder.
        if has_cpu_kernels() {
            sys::llama_backend_init();
            own_kernels::install(GGML_KERNELS.contains("AMX_INT8"));
        }
    });
}

/// llama.cpp returns a shared buffer, so it is asked only once.
static GGML_KERNELS: LazyLock<String> = LazyLock::new(|| {
    // SAFETY: The call returns a C string that lasts until the next call.
    let info = unsafe { string_from_c(sys::llama_print_system_info()) };
    // The text looks like `CPU : SSE3 = 1 | AVX = 1 |`.
    let enabled =
        info.split('|').filter_map(|feature| feature.trim().strip_suffix(" = 1")?.rsplit(' ').next());
    enabled.collect::<Vec<_>>().join(" ")
});

/// The instruction sets and options that ggml's kernels were built with, separated by spaces.
pub fn kernels() -> &'static str {
    init();
    &GGML_KERNELS
}

/// Loads the best kernels for this processor from the `lib` folder beside the program's `bin`.
fn load_portable_kernels() {
    if cfg!(feature = "portable")
        && let Ok(program) = std::env::current_exe()
        && let Ok(folder) = c_path(&program.with_file_name("../lib"))
    {
        // SAFETY: The path outlives the call.
        unsafe { sys::ggml_backend_load_all_from_path(folder.as_ptr()) };
    }
}

/// Fails if the setting for the kernels is wrong, or if there are none, which happens only in a damaged installation.
pub fn require_kernels() -> Result<(), Problem> {
    own_kernels::wanted_instruction_set()?;
    init();
    if has_cpu_kernels() {
        return Ok(());
    }
    Err(Problem::new(
        "llama.cpp's CPU kernels cannot be loaded",
        "unpack the whole release archive again, and keep its `lib` beside its `bin`",
    ))
}

fn has_cpu_kernels() -> bool {
    // SAFETY: The call takes no pointers.
    !unsafe { sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU) }.is_null()
}

/// Whether [`kernels`] lists this one.
pub fn has_kernel(name: &str) -> bool {
    kernels().split(' ').any(|kernel| kernel == name)
}
