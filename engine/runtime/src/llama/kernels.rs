//! llama.cpp's CPU kernels. They are linked in, or with the feature `portable` chosen at run time.

use std::sync::LazyLock;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{c_path, init, owned};

/// The instruction sets and options that the kernels in use were built with.
pub fn kernels() -> &'static str {
    // llama.cpp returns a shared buffer, so it is asked only once.
    static KERNELS: LazyLock<String> = LazyLock::new(|| {
        init();
        // SAFETY: returns a C string that lasts until the next call.
        let info = unsafe { owned(sys::llama_print_system_info()) };
        let on =
            info.split('|').filter_map(|feature| feature.trim().strip_suffix(" = 1")?.rsplit(' ').next());
        on.collect::<Vec<_>>().join(" ")
    });
    &KERNELS
}

/// Loads the best for this processor from the `lib` beside the program's `bin`. Tells whether there are any.
pub(super) fn load() -> bool {
    if cfg!(feature = "portable")
        && let Ok(program) = std::env::current_exe()
        && let Ok(folder) = c_path(&program.with_file_name("../lib"))
    {
        // SAFETY: the path outlives the call.
        unsafe { sys::ggml_backend_load_all_from_path(folder.as_ptr()) };
    }
    are_loaded()
}

/// Only a damaged installation has none.
pub fn require_kernels() -> Result<(), Problem> {
    init();
    are_loaded().then_some(()).ok_or_else(|| {
        Problem::new(
            "llama.cpp's CPU kernels cannot be loaded",
            "unpack the whole release archive again, and keep its `lib` beside its `bin`",
        )
    })
}

fn are_loaded() -> bool {
    // SAFETY: takes no pointers.
    !unsafe { sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU) }.is_null()
}
