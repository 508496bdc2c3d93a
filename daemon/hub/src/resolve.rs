//! Turns a revision into a pin, which is its commit with the sizes and digests of its files. The pin comes from the
//! Hub's listing, or from the cache when offline.

use std::time::Instant;

use enginery_artifact::{HubPin, Journal};
use enginery_base::engine_files::published_folder;
use enginery_base::error::{ErrorClass, Result};
use enginery_model::files::{CONFIG, GENERATION_CONFIG, MODULES, TOKENIZER_CONFIG};

use crate::errors::not_cached;
use crate::hub::{Hub, RepoRevision, Resolution, SharedResolution};
use crate::listing;
use crate::selection::SELECTION_VERSION;

impl Hub {
    /// Pins a revision as it is now. Jobs that ask at the same time share one request, which spares the Hub's quota,
    /// but a caller never gets the result of a request that started before its call.
    pub async fn resolve(&self, repo: &str, revision: &str, journal: &Journal) -> Result<HubPin> {
        let called_at = Instant::now();
        let shared_resolution = self.shared_resolution(repo, revision);
        let mut latest = shared_resolution.lock().await;
        if let Some(resolution) = latest.as_ref()
            && resolution.started_at > called_at
        {
            return resolution.result.clone();
        }
        let started_at = Instant::now();
        let result = if self.offline {
            self.resolve_from_cache(repo, revision, journal).await
        } else {
            listing::pin_revision(&self.client, repo, revision, journal).await
        };
        *latest = Some(Resolution { started_at, result: result.clone() });
        result
    }

    /// Updates a pin that an older version made, by adding the files of its commit that builds did not read then. A pin
    /// that cannot be listed again is returned unchanged, since a release must not depend on the Hub.
    pub async fn complete_pin(&self, pin: &HubPin, journal: &Journal) -> HubPin {
        // A published engine's manifest names all its files, so none can be missing.
        let is_published_engine = pin.files.keys().any(|name| published_folder(name).is_some());
        if pin.selection >= SELECTION_VERSION || self.offline || is_published_engine {
            return pin.clone();
        }
        // A mirror may know a branch only by its name.
        for revision in [&pin.commit, &pin.revision] {
            match self.resolve(&pin.repo, revision, journal).await {
                Ok(listed) if pin.is_part_of(&listed) => {
                    return HubPin { files: listed.files, selection: SELECTION_VERSION, ..pin.clone() };
                }
                Err(error) if error.class == ErrorClass::Unreachable => break,
                _ => {}
            }
        }
        pin.clone()
    }

    fn shared_resolution(&self, repo: &str, revision: &str) -> SharedResolution {
        let mut resolutions = self.resolutions.lock().unwrap();
        resolutions.entry(RepoRevision { repo: repo.into(), revision: revision.into() }).or_default().clone()
    }

    async fn resolve_from_cache(&self, repo: &str, revision: &str, journal: &Journal) -> Result<HubPin> {
        let Some(pin) = self.cache.pin_revision(repo, revision, &self.digests).await? else {
            return Err(not_cached(repo, "this revision"));
        };
        warn_of_missing_configs(&pin, journal);
        Ok(pin)
    }
}

/// Another client may have cached only a part of the model. This warns of the files that nearly every model has.
fn warn_of_missing_configs(pin: &HubPin, journal: &Journal) {
    if !pin.files.contains_key(CONFIG) {
        return;
    }
    let mut expected_names = vec![TOKENIZER_CONFIG];
    let is_embedding_model = pin.files.contains_key(MODULES);
    if !is_embedding_model {
        expected_names.push(GENERATION_CONFIG);
    }
    for name in expected_names {
        if !pin.files.contains_key(name) {
            journal.log(format!(
                "warning: the cache has no {name}; if the model has one, run `enginery fetch {}` online",
                pin.repo
            ));
        }
    }
}
