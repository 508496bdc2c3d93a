//! The handle to the Hub and its cache, and how the environment configures it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use enginery_artifact::HubPin;
use enginery_base::digests::DigestCache;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::host;
use enginery_base::secrets::{self, Secret, env_var};

use crate::cache::HubCache;
use crate::client::{Client, endpoint_from_environment};
use crate::ledger::DownloadLedger;

/// The Hub that `HF_ENDPOINT` names, with this machine's cache of its files.
pub struct Hub {
    pub cache: HubCache,
    /// Whether `HF_HUB_OFFLINE` is set, so that only the cache may be used.
    pub offline: bool,
    pub ledger: DownloadLedger,
    pub(crate) client: Client,
    pub(crate) digests: DigestCache,
    /// The latest resolution of each repository and revision.
    pub(crate) resolutions: Mutex<HashMap<RepoRevision, SharedResolution>>,
}

/// A repository with a branch, a tag or a commit.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct RepoRevision {
    pub repo: String,
    pub revision: String,
}

/// The lock is held while the Hub is asked, so that other callers wait for the result.
pub(crate) type SharedResolution = Arc<tokio::sync::Mutex<Option<Resolution>>>;

/// The result of resolving a revision.
pub(crate) struct Resolution {
    pub started_at: Instant,
    pub result: Result<HubPin>,
}

impl Hub {
    /// Reads the same variables as `huggingface_hub` does.
    pub fn from_environment(digests: DigestCache, ledger: DownloadLedger) -> Result<Self> {
        let hf_home = hf_home()?;
        let cache_root = path_variable("HF_HUB_CACHE").unwrap_or_else(|| hf_home.join("hub"));
        let login_token_file = path_variable("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
        let token = Secret::from_environment(secrets::HUB_TOKEN)?;
        let client = Client::new(endpoint_from_environment()?, token, login_token_file)?;
        let cache_root = std::path::absolute(&cache_root).map_err(Error::io(&cache_root))?;
        Ok(Self {
            cache: HubCache::new(cache_root),
            offline: is_offline(),
            ledger,
            client,
            digests,
            resolutions: Mutex::default(),
        })
    }

    /// The token that a request would carry now.
    pub fn token(&self) -> Option<Secret> {
        self.client.token()
    }

    /// Says which Hub is used and whether there is a token, for `enginery doctor`.
    pub fn describe(&self) -> String {
        if self.offline {
            return "offline (HF_HUB_OFFLINE)".into();
        }
        let token = if self.token().is_some() { "with a token" } else { "without a token" };
        format!("{}, {token}", self.client.endpoint())
    }

    /// Fails if an upload cannot succeed, so that a build can stop before it compiles anything.
    pub fn check_can_upload(&self) -> Result<()> {
        if self.offline {
            let message = "`publish` needs the Hub, but HF_HUB_OFFLINE is set";
            return Err(Error::new(ErrorClass::Denied, message, "unset it, or remove the key"));
        }
        if self.token().is_none() {
            let message = "`publish` needs a token of the Hub";
            return Err(Error::new(ErrorClass::Denied, message, "set HF_TOKEN to one that may write"));
        }
        Ok(())
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env_var(name).map(|path| host::expand_home(&path))
}

/// The folder in which the Hub's clients keep their cache and their token by default.
fn hf_home() -> Result<PathBuf> {
    if let Some(folder) = path_variable("HF_HOME") {
        return Ok(folder);
    }
    if let Some(user_cache) = path_variable("XDG_CACHE_HOME") {
        return Ok(user_cache.join("huggingface"));
    }
    match dirs::home_dir() {
        Some(user_home) => Ok(user_home.join(".cache").join("huggingface")),
        None => Err(Error::usage("this user has no home folder", "set HF_HOME")),
    }
}

fn is_offline() -> bool {
    let value = env_var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    matches!(value.as_str(), "1" | "true" | "yes" | "on")
}
