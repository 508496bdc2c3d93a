//! All the settings with which a server starts.

use crate::{Load, Serving, Tuning};

#[derive(Clone)]
// RENAME: ServerSetup
pub struct Setup {
    pub load: Load,
    pub serving: Serving,
    pub tuning: Tuning,
}

impl Setup {
    /// A setup without speculation and without a prefix cache.
    pub fn plain(load: Load) -> Self {
        Self { load, serving: Serving::default(), tuning: Tuning::usual(1) }
    }
}
