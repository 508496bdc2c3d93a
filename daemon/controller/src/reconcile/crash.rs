//! The moments at which the tests stop the daemon, as `kill -9` would.

use std::sync::LazyLock;

static AT: LazyLock<Option<String>> = LazyLock::new(|| enginery_base::secrets::variable("ENGINERY_CRASH_AT"));

/// With any value in that variable, each is logged, so that a clean run gives the list.
pub fn point(moment: &str, step: &str) {
    let Some(at) = &*AT else { return };
    tracing::info!("crash point: {moment} {step}");
    if at.split_once(' ') == Some((moment, step)) {
        enginery_base::child::end();
    }
}
