//! A private network for the programs that listen without a key.
//!
//! ggml's ranks check no key, and the vendors' servers check one on some routes at most. On the host's loopback
//! interface, every local user could reach them. So the build or the replica that starts them first moves into a
//! network namespace of its own. A pod has one already.

use std::process::Stdio;

use enginery_base::child;
use enginery_base::error::{Error, ErrorClass, Result};
use tokio::sync::OnceCell;

/// The hidden command that tries [`enter_private`].
const PROBE_COMMAND: &str = "probe-network";

/// Moves this process into a network namespace of its own. It must be called before the process starts a thread.
pub fn enter_private() -> Result<()> {
    enginery_runtime::enter_network_namespace().map_err(|cause| unavailable(&cause.to_string()))
}

/// Lets a plan fail early if [`enter_private`] would fail in a child of this process.
pub async fn require_private() -> Result<()> {
    // Only a success is kept, so a change to the host's settings counts without a restart.
    static WORKS: OnceCell<()> = OnceCell::const_new();
    WORKS.get_or_try_init(probe_in_child).await.copied()
}

async fn probe_in_child() -> Result<()> {
    let mut command = tokio::process::Command::from(child::self_command());
    command.arg(PROBE_COMMAND).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(Error::io(command.as_std().get_program().as_ref()))?;
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
        Err(Error::new(
            ErrorClass::Retry,
            format!("the check for network namespaces ended unexpectedly ({})", output.status),
            "if this repeats, report it with the output of `enginery doctor`",
        ))
    })
}

fn unavailable(cause: &str) -> Error {
    Error::new(
        ErrorClass::Denied,
        format!(
            "CPU ranks and the vendors' programs listen without a key, so they need a network namespace of their own, \
             but this host gives none: {cause}"
        ),
        "allow user namespaces, as docs/targets.md describes; or use the embedded runtime without a split over CPUs",
    )
}
