//! Finds the checkpoints that a spec names, and reads their small files and headers.

use std::collections::BTreeMap;

use enginery_artifact::{HubPin, Journal};
use enginery_base::error::{Error, Result};
use enginery_hub::Hub;
use enginery_model::Problem;
use enginery_model::files::FolderKind;
use enginery_plan::{CalibrationDataset, CheckpointMetadata, Sources, prefix_with_key};
use enginery_spec::quantization::samples;
use enginery_spec::{Job, Origin};

use crate::checkpoint;

const MAX_DATASET_BYTES: u64 = 1 << 30;
const MAX_FILES_IN_HINT: usize = 10;

pub struct SourceLocator<'a> {
    pub hub: &'a Hub,
    /// The commits that are resolved already, by origin.
    pub pins: &'a BTreeMap<String, HubPin>,
    pub journal: &'a Journal,
}

impl SourceLocator<'_> {
    pub async fn locate_all(&self, job: &Job) -> Result<Sources> {
        let model = self.locate(&job.origin, wanted_model(job, &job.origin), "model").await?;

        let keys: Vec<String> = job.spec.model.adapters().map(|(key, _)| key).collect();
        let origins: Vec<&Origin> = job.changes.adapters().collect();
        let mut merged_adapters = Vec::new();
        for (key, origin) in keys.iter().zip(origins) {
            merged_adapters.push(self.locate_adapter(origin, key).await?);
        }

        let mut reference = None;
        if let Some(origin) = &job.reference {
            let key = "validate.reference";
            let located = self.locate(origin, wanted_model(job, origin), key).await;
            reference = Some(located.map_err(prefix_with_key(key))?);
        }

        let mut adapters = BTreeMap::new();
        for (name, origin) in &job.adapters {
            adapters
                .insert(name.clone(), self.locate_adapter(origin, &format!("serve.adapters.{name}")).await?);
        }

        let mut dataset = None;
        if let Some(origin) = job.calibration_dataset() {
            dataset =
                Some(self.fetch_dataset(&origin).await.map_err(prefix_with_key("quantization.calibration"))?);
        }
        Ok(Sources {
            model,
            changes: job.changes.with_adapters(merged_adapters),
            reference,
            adapters,
            dataset,
        })
    }

    /// Returns the pin of an origin on the Hub. Its revision is resolved only if no earlier build has done so.
    pub async fn pin(&self, origin: &Origin) -> Result<HubPin> {
        let Origin::Hub { repo, revision, file } = origin else { unreachable!("only the Hub has revisions") };
        match self.pins.get(&origin.to_string()) {
            Some(pin) => Ok(self.hub.complete_pin(pin, self.journal).await),
            None => {
                Ok(HubPin { file: file.clone(), ..self.hub.resolve(repo, revision, self.journal).await? })
            }
        }
    }

    /// `key` is the spec key that names the origin.
    async fn locate(&self, origin: &Origin, wanted: FolderKind<'_>, key: &str) -> Result<CheckpointMetadata> {
        match origin {
            Origin::Hub { .. } => {
                checkpoint::locate_on_hub(self.pin(origin).await?, wanted, self.hub, self.journal).await
            }
            Origin::Folder { path, .. } => checkpoint::locate_in_folder(path.clone(), wanted, key).await,
            Origin::Engine(_) => unreachable!("an engine is not a source"),
        }
    }

    async fn locate_adapter(&self, origin: &Origin, key: &str) -> Result<CheckpointMetadata> {
        self.locate(origin, FolderKind::Adapter, key).await.map_err(prefix_with_key(key))
    }

    /// Downloads and reads the calibration file that the origin names.
    async fn fetch_dataset(&self, origin: &Origin) -> Result<CalibrationDataset> {
        let mut pin = self.pin(origin).await?;
        let name = origin.file().unwrap_or_default().to_owned();
        let Some(size) = pin.files.get(&name).map(|entry| entry.size) else {
            let names: Vec<&str> = pin.files.keys().take(MAX_FILES_IN_HINT).map(String::as_str).collect();
            let hint = format!("those that can be read are: {}", names.join(", "));
            return Err(Error::stall(format!("the dataset has no file `{name}`"), hint));
        };
        if size > MAX_DATASET_BYTES {
            return Err(Error::stall(
                format!("{name} is larger than the limit of 1 GiB"),
                "name a smaller file",
            ));
        }
        pin.files.retain(|file, _| *file == name);
        let journal = self.journal;
        let path =
            self.hub.fetch_file(&pin, &name, journal, &move |bytes| journal.progress(bytes, size)).await?;
        // Only offline builds need the cache's record of the revision's commit, so a failure to write it is ignored.
        let _ = self.hub.cache.write_ref(&pin);
        let read_samples = move || {
            samples::read(&path, &name)
                .map_err(|Problem { message, hint }| Problem::new(format!("{name}: {message}"), hint))
        };
        Ok(CalibrationDataset { pin, samples: tokio::task::spawn_blocking(read_samples).await?? })
    }
}

/// A folder that holds both a model and an adapter is read only if the spec says what to do with the adapter.
fn wanted_model<'a>(job: &Job, origin: &'a Origin) -> FolderKind<'a> {
    let is_adapter_too = job.changes.adapters().chain(job.adapters.values()).any(|adapter| adapter == origin);
    match origin.file() {
        None if is_adapter_too => FolderKind::Base,
        file => FolderKind::model(file),
    }
}
