//! The Hugging Face Hub, and the cache that all its clients share.

mod cache;
mod client;
mod download;
mod listing;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use cache::Cache;
use client::Client;
use enginery_model::files::{GENERATION_CONFIG, TOKENIZER_CONFIG};
use serde::{Deserialize, Serialize};

use crate::build::{Digests, Journal};
use crate::error::{Class, Error, Result};
use crate::secrets::{self, Secret, variable};

/// A revision of a repository, pinned to the digests of the files that a build may read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub repo: String,
    pub revision: String,
    pub commit: String,
    pub files: BTreeMap<String, Entry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub size: u64,
    /// SHA-256 for a large file, git's blob id for a small one.
    pub digest: String,
}

pub struct Hub {
    client: Client,
    pub cache: Cache,
    digests: Digests,
    pub offline: bool,
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_environment(digests: Digests) -> Result<Self> {
        let path = |name| {
            let path = variable(name)?;
            Some(
                path.strip_prefix("~/")
                    .zip(dirs::home_dir())
                    .map_or(path.clone().into(), |(rest, home)| home.join(rest)),
            )
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home: PathBuf = path("HF_HOME")
            .or_else(|| Some(caches?.join("huggingface")))
            .ok_or_else(|| Error::usage("this user has no home folder", "set HF_HOME"))?;
        let root = path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let login = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token =
            Secret::from_environment(secrets::HUB_TOKEN)?.or_else(|| Secret::from_file("token", &login).ok());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            client: Client::new(token)?,
            cache: Cache::new(std::path::absolute(&root).map_err(Error::io(&root))?),
            digests,
            offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
        })
    }

    pub fn describe(&self) -> String {
        let token = if self.client.has_token() { "with a token" } else { "without a token" };
        if self.offline {
            "offline (HF_HUB_OFFLINE)".into()
        } else {
            format!("{}, {token}", self.client.endpoint())
        }
    }

    pub async fn resolve(&self, repo: &str, revision: &str, journal: &Journal) -> Result<Pin> {
        if !self.offline {
            return listing::resolve(&self.client, repo, revision, journal).await;
        }
        let pin = self.cache.pin(repo, revision, &self.digests).await?;
        let pin = pin.ok_or_else(|| not_cached(repo, "this revision"))?;
        // Another client may have fetched only a part. Nearly every model has these two.
        for name in
            [GENERATION_CONFIG, TOKENIZER_CONFIG].into_iter().filter(|name| !pin.files.contains_key(*name))
        {
            journal.log(format!(
                "warning: the cache has no {name}; if the model has one, run `enginery fetch {repo}` online"
            ));
        }
        Ok(pin)
    }
}

fn not_cached(repo: &str, what: &str) -> Error {
    Error::new(
        Class::Unreachable,
        format!("HF_HUB_OFFLINE is set, and the cache lacks {what} of `{repo}`"),
        format!("run `enginery fetch {repo}` where the Hub can be reached"),
    )
}

/// Commits and digests become file names, so they are held to their form.
fn is_hex(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
