//! The options that several commands share.

use std::path::PathBuf;

use clap::Args;
use enginery_artifact::Artifacts;
use enginery_base::error::Result;
use enginery_base::state::State;
use enginery_build::BuildConfig;
use enginery_spec::Selector;
use enginery_targets::tools::Tools;

use super::devices;

#[derive(Args)]
pub struct StateFolder {
    /// The folder for engines and the database [default: `enginery` in the user's data folder]
    #[arg(long, value_name = "DIR", env = "ENGINERY_STATE")]
    state: Option<PathBuf>,
}

impl StateFolder {
    pub fn open(&self) -> Result<State> {
        State::new(self.state.as_deref())
    }
}

/// What the commands that build have in common.
#[derive(Args)]
// RENAME: BuildOptions
pub struct Workshop {
    #[command(flatten)]
    state: StateFolder,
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
    devices: devices::Devices,
}

impl Workshop {
    pub fn build_config(&self) -> Result<BuildConfig> {
        let store = self.store.as_deref().filter(|store| !store.is_empty());
        let state = self.state.open()?;
        let artifacts = store.map(Artifacts::new).transpose()?;
        let mut config = BuildConfig::open(state, artifacts, self.devices.catalog()?)?;
        config.tools = match &self.tools {
            Some(file) => Tools::load(file)?,
            None => Tools::default(),
        };
        Ok(config)
    }
}
