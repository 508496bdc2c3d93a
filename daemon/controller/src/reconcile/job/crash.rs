//! The moments at which tests can end the daemon as `kill -9` would.

use std::sync::LazyLock;

static CRASH_AT: LazyLock<Option<String>> =
    LazyLock::new(|| enginery_base::secrets::env_var("ENGINERY_CRASH_AT"));

/// Ends the process if `ENGINERY_CRASH_AT` is `"{moment} {step}"`. If the variable has any value, the point is
/// logged, so that a run without a crash lists all points.
pub fn point(moment: &str, step: &str) {
    let Some(crash_at) = &*CRASH_AT else { return };
    tracing::info!("crash point: {moment} {step}");
    if crash_at.split_once(' ') == Some((moment, step)) {
        enginery_base::child::kill_self();
    }
}
