//! All the settings with which a server starts.

use crate::{Load, Serving, Tuning};

#[derive(Clone)]
pub struct ServerSetup {
    pub load: Load,
    pub serving: Serving,
    pub tuning: Tuning,
}

impl ServerSetup {
    /// A setup without speculation and without a prefix cache.
    pub fn plain(load: Load) -> Self {
        Self { load, serving: Serving::default(), tuning: Tuning::unmeasured(1) }
    }
}
