//! Chooses whether the reference and the calibration's solver run on a GPU.

use enginery_base::error::{Error, Result};

const VARIABLE: &str = "ENGINERY_BUILD_DEVICE";

/// Whether the environment lets builds use a GPU.
pub(crate) fn is_gpu_allowed() -> Result<bool> {
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    match value.to_string_lossy().to_lowercase().as_str() {
        "" | "auto" => Ok(true),
        "cpu" => Ok(false),
        _ => Err(Error::usage(format!("{VARIABLE} is {value:?}"), "set it to `auto` or `cpu`")),
    }
}

/// Makes this process use the GPU from now on, if it has one and may. Returns the GPU's kind.
pub fn open_gpu() -> Result<Option<&'static str>> {
    if !is_gpu_allowed()? {
        return Ok(None);
    }
    enginery_reference::device::open().map_err(|cause| {
        Error::stall(
            format!("builds run on the CPU: {cause}"),
            format!("check the driver, or set {VARIABLE}=cpu"),
        )
    })
}
