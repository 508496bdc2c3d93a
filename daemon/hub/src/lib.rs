//! The Hugging Face Hub, and the cache that all its clients share.

mod cache;
mod client;
mod download;
mod header;
mod ledger;
mod listing;
mod upload;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use enginery_artifact::{Journal, Pin};
use enginery_base::digests::Digests;
use enginery_base::engine_files::{is_file_name, published_folder};
use enginery_base::error::{Class, Error, Result};
use enginery_base::secrets::{self, Secret, variable};
use enginery_model::files::{self, CONFIG, GENERATION_CONFIG, MODULES, TOKENIZER_CONFIG};
use enginery_spec::DATASETS;
use enginery_spec::quantization::samples;

pub use self::cache::Cache;
use self::client::Client;
pub use self::ledger::Ledger;
pub use self::upload::{Local, Upload};

/// Raise it when builds come to read files of other names.
const SELECTION: u32 = 2;

/// Tells whether some build may read a file of the repository that has these.
fn is_used(repo: &str, names: &mut dyn Iterator<Item = &str>) -> impl Fn(&str) -> bool + use<> {
    let (is_dataset, engines) = (
        repo.starts_with(DATASETS),
        names
            .filter(|name| is_file_name(name))
            .filter_map(published_folder)
            .map(String::from)
            .collect::<Vec<_>>(),
    );
    move |name| match is_dataset {
        true => samples::is_in_dataset(name),
        false => {
            let is_engines = |folder: &String| name.strip_prefix(folder).is_some_and(is_file_name);
            files::is_used(name) || files::is_nested_companion(name) || engines.iter().any(is_engines)
        }
    }
}

pub struct Hub {
    client: Client,
    pub cache: Cache,
    digests: Digests,
    pub offline: bool,
    pub ledger: Ledger,
    /// By repository and revision.
    answers: Mutex<HashMap<(String, String), Arc<Answer>>>,
}

/// The latest, with the time at which its question was put.
type Answer = tokio::sync::Mutex<Option<(Instant, Result<Pin>)>>;

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_environment(digests: Digests, ledger: Ledger) -> Result<Self> {
        let path = |name| variable(name).map(|path| enginery_base::host::expand(&path));
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home: PathBuf = path("HF_HOME")
            .or_else(|| Some(caches?.join("huggingface")))
            .ok_or_else(|| Error::usage("this user has no home folder", "set HF_HOME"))?;
        let root = path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let login = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            client: Client::new(Secret::from_environment(secrets::HUB_TOKEN)?, login)?,
            cache: Cache::new(std::path::absolute(&root).map_err(Error::io(&root))?),
            digests,
            ledger,
            answers: Mutex::default(),
            offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
        })
    }

    pub fn token(&self) -> Option<Secret> {
        self.client.token()
    }

    pub fn describe(&self) -> String {
        let token = if self.client.token().is_some() { "with a token" } else { "without a token" };
        if self.offline {
            "offline (HF_HUB_OFFLINE)".into()
        } else {
            format!("{}, {token}", self.client.endpoint())
        }
    }

    /// Jobs that ask at the same time share an answer, which spares the Hub's quota. None is older than this call.
    pub async fn resolve(&self, repo: &str, revision: &str, journal: &Journal) -> Result<Pin> {
        let asked = Instant::now();
        let answer = self.answers.lock().unwrap().entry((repo.into(), revision.into())).or_default().clone();
        let mut answer = answer.lock().await;
        if let Some((_, pin)) = answer.as_ref().filter(|(at, _)| *at > asked) {
            return pin.clone();
        }
        answer.insert((Instant::now(), self.ask(repo, revision, journal).await)).1.clone()
    }

    /// Adds the files that the commit has, and that were not read when it was pinned. A pin that cannot be listed
    /// again stays as it is, since a release must not need the Hub.
    pub async fn complete(&self, pin: &Pin, journal: &Journal) -> Pin {
        // A published engine's manifest names all its files.
        let is_engine = pin.files.keys().any(|name| published_folder(name).is_some());
        if pin.selection >= SELECTION || self.offline || is_engine {
            return pin.clone();
        }
        // A mirror may know a branch by its name only.
        for revision in [&pin.commit, &pin.revision] {
            match self.resolve(&pin.repo, revision, journal).await {
                Ok(listed) if pin.is_part_of(&listed) => {
                    return Pin { files: listed.files, selection: SELECTION, ..pin.clone() };
                }
                Err(error) if error.class == Class::Unreachable => break,
                _ => {}
            }
        }
        pin.clone()
    }

    async fn ask(&self, repo: &str, revision: &str, journal: &Journal) -> Result<Pin> {
        if !self.offline {
            return listing::resolve(&self.client, repo, revision, journal).await;
        }
        let pin = self.cache.pin(repo, revision, &self.digests).await?;
        let pin = pin.ok_or_else(|| not_cached(repo, "this revision"))?;
        // Another client may have fetched only a part. Nearly every model has these two.
        let has = |name: &str| pin.files.contains_key(name);
        let usual = [TOKENIZER_CONFIG].into_iter().chain((!has(MODULES)).then_some(GENERATION_CONFIG));
        for name in usual.filter(|name| has(CONFIG) && !has(name)) {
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
        match repo.starts_with(DATASETS) {
            true => "run `enginery fetch` on the spec where the Hub can be reached".into(),
            false => format!("run `enginery fetch {repo}` where the Hub can be reached"),
        },
    )
}
