//! All the checkpoints that a build reads: the model, its adapters and its reference.

use std::collections::BTreeMap;

use enginery_model::files::Wanted;
use enginery_model::{Changes, Files};

use super::{Checkpoint, Journal};
use crate::error::{Error, Result};
use crate::hub::{Hub, Pin};
use crate::spec::{Job, Origin};

pub struct Sources {
    pub model: Checkpoint,
    pub changes: Changes<Checkpoint>,
    pub reference: Option<Checkpoint>,
}

impl Sources {
    /// `pins` are those of earlier builds, by origin.
    pub async fn locate(
        job: &Job,
        pins: &BTreeMap<String, Pin>,
        hub: &Hub,
        journal: &Journal,
    ) -> Result<Self> {
        let model =
            locate(&job.origin, Wanted::model(job.origin.file()), "model", pins, hub, journal).await?;
        let (mut adapters, mut reference) = (Vec::new(), None);
        let keys: Vec<String> = job.spec.model.adapters().map(|(key, _)| key).collect();
        let origins: Vec<&Origin> = job.changes.adapters().collect();
        for (key, origin) in keys.iter().zip(origins) {
            adapters
                .push(locate(origin, Wanted::Adapter, key, pins, hub, journal).await.map_err(within(key))?);
        }
        if let Some(origin) = &job.reference {
            let key = "validate.reference";
            reference =
                Some(locate(origin, Wanted::Checkpoint, key, pins, hub, journal).await.map_err(within(key))?);
        }
        Ok(Self { model, changes: job.changes.with(adapters), reference })
    }

    pub fn all(&self) -> Vec<&Checkpoint> {
        [&self.model].into_iter().chain(self.changes.adapters()).chain(&self.reference).collect()
    }

    pub fn all_mut(&mut self) -> Vec<&mut Checkpoint> {
        [&mut self.model].into_iter().chain(self.changes.adapters_mut()).chain(&mut self.reference).collect()
    }

    pub fn adapter_files(&self) -> Changes<Files> {
        self.changes.with(self.changes.adapters().map(|adapter| adapter.parts.files.clone()))
    }
}

async fn locate(
    origin: &Origin,
    wanted: Wanted<'_>,
    key: &str,
    pins: &BTreeMap<String, Pin>,
    hub: &Hub,
    journal: &Journal,
) -> Result<Checkpoint> {
    match origin {
        Origin::Hub { repo, revision, file } => {
            let pin = match pins.get(&origin.to_string()) {
                Some(pin) => pin.clone(),
                None => Pin { file: file.clone(), ..hub.resolve(repo, revision, journal).await? },
            };
            Checkpoint::on_hub(pin, wanted, hub, journal).await
        }
        Origin::Folder { path, .. } => Checkpoint::local(path.clone(), wanted, key).await,
        Origin::Engine(_) => unreachable!("an engine is no source"),
    }
}

/// Says which key an error is about.
pub fn within(key: &str) -> impl Fn(Error) -> Error {
    move |mut error| {
        for problem in error.problems.iter_mut().filter(|problem| !problem.message.contains(key)) {
            problem.message = format!("`{key}`: {}", problem.message);
        }
        error
    }
}
