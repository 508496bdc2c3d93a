//! The options that several commands share.

use std::path::PathBuf;

use clap::Args;
use enginery_artifact::ArtifactStore;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_build::BuildConfig;
use enginery_spec::Selector;
use enginery_targets::tools::VendorTools;

use super::devices;

#[derive(Args)]
pub struct StateOption {
    /// The folder for engines and the database [default: `enginery` in the user's data folder]
    #[arg(long, value_name = "DIR", env = "ENGINERY_STATE")]
    state: Option<PathBuf>,
}

impl StateOption {
    pub fn open(&self) -> Result<StateFolder> {
        StateFolder::new(self.state.as_deref())
    }
}

/// What the commands that build have in common.
#[derive(Args)]
pub struct BuildOptions {
    #[command(flatten)]
    state: StateOption,
    /// The artifact store that daemons share: a folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "STORE", env = "ENGINERY_STORE")]
    store: Option<String>,
    /// Only the specs whose labels match: name=value, name!=value, name or !name
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    pub select: Vec<Selector>,
    /// A YAML file whose key `tools` says how the other runtimes' programs are run
    #[arg(long, value_name = "FILE", env = "ENGINERY_TOOLS_FILE")]
    pub tools: Option<PathBuf>,
    #[command(flatten)]
    devices: devices::DevicesCommand,
}

impl BuildOptions {
    pub fn build_config(&self) -> Result<BuildConfig> {
        let store = self.store.as_deref().filter(|store| !store.is_empty());
        let state = self.state.open()?;
        let artifacts = store.map(ArtifactStore::new).transpose()?;
        let mut config = BuildConfig::open(state, artifacts, self.devices.catalog()?)?;
        config.tools = match &self.tools {
            Some(file) => VendorTools::load(file)?,
            None => VendorTools::default(),
        };
        Ok(config)
    }
}
