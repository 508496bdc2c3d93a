//! A delivery is the result that a build's pod leaves in the artifact store, beside the engines.
//!
//! `deliveries/DIGEST` holds one and never changes. `builds/KEY` holds the digest of the latest one for the build requests
//! with that key.

use std::collections::BTreeMap;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{ArtifactStore, PodConditions, PodReport, Report};
use enginery_base::engine_files::{self, MANIFEST};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::{StateFolder, write_atomically};
use enginery_gate::NextTokenProbes;
use enginery_model::digest;
use enginery_spec::{EnginePin, Job};
use serde::{Deserialize, Serialize};

pub const DELIVERIES_FOLDER: &str = "deliveries/";

#[derive(Serialize, Deserialize)]
pub struct Delivery {
    pub report: Report,
    /// The exact text of the manifest of each of the report's folders, by the folder's name.
    pub manifests: BTreeMap<String, String>,
    /// The size of all those folders.
    pub bytes: u64,
    pub conditions: PodConditions,
    /// What the gate has yet to ask of a server that spans nodes. No build can start that, so its leader's pod asks.
    pub choices: Option<NextTokenProbes>,
}

/// A delivery that was read from the store and checked.
pub struct StoredDelivery {
    pub digest: String,
    pub delivery: Delivery,
}

pub fn name_by_key(key: &str) -> String {
    format!("builds/{key}")
}

pub fn name_by_digest(digest: &str) -> String {
    format!("{DELIVERIES_FOLDER}{digest}")
}

impl Delivery {
    /// Stores the delivery, and makes it the latest for this key.
    pub async fn save(&self, store: &ArtifactStore, key: &str) -> Result<()> {
        let text = serde_json::json!(self).to_string();
        let digest = digest::of_bytes(text.as_bytes());
        store.write_note(&name_by_digest(&digest), text).await?;
        store.write_note(&name_by_key(key), digest).await
    }

    /// Whether the report is valid, each of its folders has a valid manifest, and the engine is the gated one.
    fn is_consistent(&self) -> bool {
        let has_manifest =
            |name: &String| engine_files::is_engine_folder_name(name) && self.manifest(name).is_some();
        self.report.find_invalid_value().is_none()
            && self.report.folders().all(has_manifest)
            && self
                .manifest(&self.report.engine)
                .is_some_and(|manifest| manifest.weights_sha256() == self.report.engine_sha256)
    }

    fn manifest(&self, folder_name: &str) -> Option<Manifest> {
        Manifest::parse(self.manifests.get(folder_name)?).ok()
    }

    /// Returns the pin by which one of the report's folders is found in the store.
    pub fn pin(&self, folder_name: &str) -> EnginePin {
        EnginePin {
            id: self.manifest(folder_name).expect("it was checked when it was loaded").engine,
            digest: digest::of_bytes(self.manifests[folder_name].as_bytes()),
        }
    }
}

impl StoredDelivery {
    /// Reads a delivery by either of its names. Returns `None` if the store has none.
    pub async fn load(store: &ArtifactStore, name: &str) -> Result<Option<Self>> {
        let digest = match name.strip_prefix(DELIVERIES_FOLDER) {
            Some(digest) => digest.to_owned(),
            None => store.read_note(name).await?.unwrap_or_default(),
        };
        if !digest::is_hex(&digest, &[64]) {
            return Ok(None);
        }
        let Some(text) = store.read_note(&name_by_digest(&digest)).await? else {
            return Ok(None);
        };
        if digest::of_bytes(text.as_bytes()) == digest
            && let Ok(delivery) = serde_json::from_str::<Delivery>(&text)
            && delivery.is_consistent()
        {
            return Ok(Some(Self { digest, delivery }));
        }
        let message = format!("{}/{} is damaged", store.location, name_by_digest(&digest));
        Err(Error::new(ErrorClass::Denied, message, "run `enginery rebuild`"))
    }

    /// Saves the manifests in the state folder, and returns the report as that of this job. The build may have been for
    /// another job, and was for one replica.
    pub fn adopt(self, job: &Job, state: &StateFolder) -> Result<Report> {
        let Self { digest, delivery } = self;
        let engine_name = engine::choose_folder_name(&delivery.pin(&delivery.report.engine), state);
        for name in delivery.report.folders() {
            let local_name = if *name == delivery.report.engine { &engine_name } else { name };
            let path = state.engine(local_name).join(MANIFEST);
            if !path.exists() {
                write_atomically(&path, delivery.manifests[name].as_bytes())?;
            }
        }
        let mut report = delivery.report;
        report.job = job.name.clone();
        report.engine = engine_name;
        report.serve_memory_bytes = report.serve_memory_bytes.saturating_mul(job.replicas() as u64);
        report.serving.replicas = job.replicas();
        report.pod = Some(PodReport {
            conditions: delivery.conditions,
            device: job.spec.target.device_key(),
            delivery: digest,
            bytes: delivery.bytes,
        });
        Ok(report)
    }
}
