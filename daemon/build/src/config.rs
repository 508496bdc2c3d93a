//! What a process opens once at its start, and gives to each part that builds or serves.

use std::sync::Arc;

use enginery_artifact::ArtifactStore;
use enginery_base::digests::DigestCache;
use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use enginery_hub::{DownloadLedger, Hub};
use enginery_targets::devices::DeviceCatalog;
use enginery_targets::tools::VendorTools;

use crate::device;
use crate::setting::BuildSetting;

#[derive(Clone)]
pub struct BuildConfig {
    pub state: StateFolder,
    pub hub: Arc<Hub>,
    pub tools: VendorTools,
    pub catalog: Arc<DeviceCatalog>,
    pub artifacts: Option<ArtifactStore>,
    pub digests: DigestCache,
    pub setting: BuildSetting,
    /// Whether pods run the builds and replicas that are planned here, so that this host's network does not matter.
    pub uses_pods: bool,
}

impl BuildConfig {
    /// Prepares the state folder and the Hub's client, for a command on this machine that has no vendor's tools.
    pub fn open(
        state: StateFolder,
        artifacts: Option<ArtifactStore>,
        catalog: DeviceCatalog,
    ) -> Result<Self> {
        // The results are not needed yet. The calls make a bad environment variable fail here, and not in each build.
        device::is_gpu_allowed()?;
        enginery_runtime::llama::wanted_instruction_set()
            .map_err(|problem| Error::usage(problem.message, problem.hint))?;
        state.make_private()?;
        let digests = DigestCache::new(state.cache("digests"));
        Ok(Self {
            hub: Arc::new(Hub::from_environment(digests.clone(), DownloadLedger::new(&state))?),
            tools: VendorTools::default(),
            catalog: catalog.into(),
            state,
            artifacts,
            digests,
            setting: BuildSetting::Command,
            uses_pods: false,
        })
    }
}
