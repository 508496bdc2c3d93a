//! What a build's pod leaves in the artifact store, beside the engines. `deliveries/DIGEST` never changes, and
//! `builds/KEY` names the latest for the orders with that key.

use std::collections::BTreeMap;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{Artifacts, Conditions, InPod, Report};
use enginery_base::engine_files::{self, MANIFEST};
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::{State, write_whole};
use enginery_gate::Choices;
use enginery_model::digest;
use enginery_spec::{EnginePin, Job};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Delivery {
    pub report: Report,
    /// Those of the report's folders, by their names, to the byte.
    pub manifests: BTreeMap<String, String>,
    /// The size of all those.
    pub bytes: u64,
    pub conditions: Conditions,
    /// For the leader of a model that spans nodes, whose server no build can start.
    pub choices: Option<Choices>,
}

pub fn of_key(key: &str) -> String {
    format!("builds/{key}")
}

pub fn of_digest(digest: &str) -> String {
    format!("deliveries/{digest}")
}

impl Delivery {
    pub async fn put(&self, store: &Artifacts, key: &str) -> Result<()> {
        let text = serde_json::json!(self).to_string();
        let digest = digest::of_bytes(text.as_bytes());
        store.write(&of_digest(&digest), text).await?;
        store.write(&of_key(key), digest).await
    }

    /// By either name. It comes with its digest.
    pub async fn get(store: &Artifacts, name: &str) -> Result<Option<(String, Self)>> {
        let digest = match name.strip_prefix(&of_digest("")) {
            Some(digest) => Some(digest.to_owned()),
            None => store.read(name).await?,
        };
        let Some(digest) = digest.filter(|digest| digest::is_hex(digest, &[64])) else { return Ok(None) };
        let Some(text) = store.read(&of_digest(&digest)).await? else { return Ok(None) };
        let delivery = serde_json::from_str(&text)
            .ok()
            .filter(|own: &Self| digest::of_bytes(text.as_bytes()) == digest && own.is_sound());
        let damaged = || {
            Error::new(
                Class::Denied,
                format!("{}/{} is damaged", store.name, of_digest(&digest)),
                "run `enginery rebuild`",
            )
        };
        Ok(Some((digest.clone(), delivery.ok_or_else(damaged)?)))
    }

    fn is_sound(&self) -> bool {
        let manifest = |name: &String| {
            Manifest::parse(self.manifests.get(name)?).ok().filter(|_| engine_files::is_name(name))
        };
        self.report.fault().is_none()
            && self.report.folders().all(|name| manifest(name).is_some())
            && manifest(&self.report.engine).is_some_and(|own| own.sha256() == self.report.engine_sha256)
    }

    /// For one of the report's folders.
    pub fn pin(&self, name: &str) -> EnginePin {
        let text = &self.manifests[name];
        EnginePin {
            id: Manifest::parse(text).expect("it was checked").engine,
            digest: digest::of_bytes(text.as_bytes()),
        }
    }

    /// Makes it this job's, and keeps the manifests in the state folder.
    pub fn receive(self, digest: String, job: &Job, state: &State) -> Result<Report> {
        let main = engine::name_for(&self.pin(&self.report.engine), state);
        for name in self.report.folders() {
            let path = state.engine(if *name == self.report.engine { &main } else { name }).join(MANIFEST);
            if !path.exists() {
                write_whole(&path, self.manifests[name].as_bytes())?;
            }
        }
        let device = job.spec.target.device_key();
        let mut report = Report { job: job.name.clone(), engine: main, ..self.report };
        report.serve_memory_bytes = Some(report.memory().saturating_mul(job.replicas() as u64));
        report.serving.replicas = job.replicas();
        report.pod = Some(InPod { conditions: self.conditions, device, delivery: digest, bytes: self.bytes });
        Ok(report)
    }
}
