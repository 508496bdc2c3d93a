//! Where the reference and the solver multiply.

use enginery_base::error::{Error, Result};

const SETTING: &str = "ENGINERY_BUILD_DEVICE";

/// Whether the setting lets builds use a GPU.
pub fn is_allowed() -> Result<bool> {
    let value = std::env::var_os(SETTING).unwrap_or_default();
    match value.to_string_lossy().to_lowercase().as_str() {
        "" | "auto" => Ok(true),
        "cpu" => Ok(false),
        _ => Err(Error::usage(format!("{SETTING} is {value:?}"), "set it to `auto` or `cpu`")),
    }
}

/// From now on this process uses the GPU, if it has one and may. Gives its kind.
pub fn open() -> Result<Option<&'static str>> {
    if !is_allowed()? {
        return Ok(None);
    }
    enginery_reference::device::open().map_err(|cause| {
        Error::stall(
            format!("builds run on the CPU: {cause}"),
            format!("check the driver, or set {SETTING}=cpu"),
        )
    })
}
