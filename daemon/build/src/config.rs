//! What a process opens once at its start, and gives to each part that builds or serves.

use std::sync::Arc;

use enginery_artifact::Artifacts;
use enginery_base::digests::Digests;
use enginery_base::error::Result;
use enginery_base::state::State;
use enginery_hub::{Hub, Ledger};
use enginery_targets::devices::Catalog;
use enginery_targets::tools::Tools;

use crate::device;
use crate::setting::Setting;

#[derive(Clone)]
pub struct BuildConfig {
    pub state: State,
    pub hub: Arc<Hub>,
    pub tools: Tools,
    pub catalog: Arc<Catalog>,
    pub artifacts: Option<Artifacts>,
    pub digests: Digests,
    pub setting: Setting,
    /// Whether pods run the builds and replicas that are planned here, so that this host's network does not matter.
    pub uses_pods: bool,
}

impl BuildConfig {
    /// Prepares the state folder and the Hub's client, for a command on this machine that has no vendor's tools.
    pub fn open(state: State, artifacts: Option<Artifacts>, catalog: Catalog) -> Result<Self> {
        // A bad value of the variable fails here, and not in each build.
        device::is_gpu_allowed()?;
        state.make_private()?;
        let digests = Digests::new(state.cache("digests"));
        Ok(Self {
            hub: Arc::new(Hub::from_environment(digests.clone(), Ledger::new(&state))?),
            tools: Tools::default(),
            catalog: catalog.into(),
            state,
            artifacts,
            digests,
            setting: Setting::Command,
            uses_pods: false,
        })
    }
}
