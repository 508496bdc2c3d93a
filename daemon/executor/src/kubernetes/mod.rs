//! The executor that has Kubernetes run builds and replicas.
//!
//! An `order` goes to a build's pod through the artifact store, and a `delivery` comes back that way. The daemon keeps
//! only an engine's manifest. What it knows of the cluster comes from watches, so it asks only to change something.

mod builds;
mod delivery;
pub mod inside;
mod kind;
mod logs;
mod mirror;
mod objects;
mod order;
mod pods;
pub mod render;
mod replicas;
mod standing;
mod sweep;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::sync::Arc;

use base64::Engine;
use enginery_artifact::{InPod, Placement};
use enginery_base::error::{Error, Result};
use enginery_base::secrets::{API_KEY, HUB_TOKEN, Secret, variable};
use enginery_base::state::State;
use enginery_build::Builder;
use enginery_model::digest;
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore};

use self::kind::Kind;
use self::mirror::Mirror;
pub use self::objects::Site;
use self::objects::{BUILDS_SECRET, REPLICAS_SECRET};
pub use self::pods::Targets;
pub use self::render::render;
use self::sweep::Kept;

/// The ConfigMap that owns all else.
const OWNER: &str = "enginery-owner";
/// What pods are told of the artifact store. The others name files or addresses of the daemon's own pod.
const STORE_VARIABLES: [&str; 8] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
];
const HUB_VARIABLES: [&str; 2] = ["HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT"];

pub struct Cluster {
    builder: Arc<Builder>,
    site: Site,
    mirror: Arc<Mirror>,
    /// Which replicas ask of the gateway.
    key: Secret,
    turns: Semaphore,
    kept: Kept,
    /// Held while the sweep deletes an object.
    deletion: Mutex<()>,
    /// Since the last start.
    is_reconfigured: bool,
    /// As it was last applied.
    builds_secret: Mutex<Value>,
}

impl Cluster {
    /// Returns once it knows what an earlier run has left in the namespace.
    pub async fn join(builder: Arc<Builder>, mut site: Site, parallel_builds: usize) -> Result<Arc<Self>> {
        let (mirror, key) = (Mirror::connect(site.namespace.clone()).await?, key(&builder.state)?);
        let (namespace, state) = (&mirror.namespace, digest::of_value(&key.expose()));
        // Each would take the other's objects for leftovers.
        let old = mirror.get(Kind::ConfigMap, OWNER).await?.map(|mut old| old.data["data"].take());
        if old.as_ref().is_some_and(|old| old["state"] != state) {
            return Err(Error::stall(
                format!("the namespace {namespace} belongs to a daemon with another state folder"),
                format!(
                    "choose another with --namespace; or `kubectl delete configmap {OWNER}` there, which ends all its builds and replicas"
                ),
            ));
        }
        let mut owner = site.object(Kind::ConfigMap, OWNER);
        owner["data"] = json!({ "state": state, "config": site.config() });
        let is_reconfigured = old.as_ref() != Some(&owner["data"]);
        let uid = mirror.apply(Kind::ConfigMap, &owner).await?;
        site.owner = Some(json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": OWNER, "uid": uid }));

        let replicas_secret = secret(&site, REPLICAS_SECRET, &[], Some((API_KEY, key.clone())));
        mirror.apply(Kind::Secret, &replicas_secret).await?;
        let builds_secret = builds_secret(&site, &builder);
        mirror.apply(Kind::Secret, &builds_secret).await?;
        let mirror = mirror.watch().await?;
        tracing::info!("builds and replicas run in the namespace {}", mirror.namespace);
        Ok(Arc::new(Self {
            builder,
            site,
            mirror,
            key,
            turns: Semaphore::new(parallel_builds),
            kept: Kept::default(),
            deletion: Mutex::default(),
            is_reconfigured,
            builds_secret: builds_secret.into(),
        }))
    }

    /// The Hub's token changes with SIGHUP and with `hf auth login`, and each build must get the current one.
    async fn refresh_builds_secret(&self) -> Result<()> {
        let mut applied = self.builds_secret.lock().await;
        let current = builds_secret(&self.site, &self.builder);
        if *applied != current {
            self.mirror.apply(Kind::Secret, &current).await?;
            *applied = current;
        }
        Ok(())
    }

    fn would_gate_alike(&self, pod: &InPod, placement: &Placement) -> bool {
        let pods = self.site.targets.of(placement, pod.device.as_deref());
        self.site.conditions(placement, &pods).as_ref() == Some(&pod.conditions)
    }
}

fn builds_secret(site: &Site, builder: &Builder) -> Value {
    secret(site, BUILDS_SECRET, &HUB_VARIABLES, builder.hub.token().map(|token| (HUB_TOKEN, token)))
}

/// A Secret with the store's variables, further `variables` of this process, and `own`.
fn secret(site: &Site, name: &str, variables: &[&'static str], own: Option<(&'static str, Secret)>) -> Value {
    let values = STORE_VARIABLES.iter().chain(variables).filter_map(|name| Some((*name, variable(name)?)));
    let values = values.chain(own.map(|(name, secret)| (name, secret.expose())));
    let data = values.map(|(name, value)| (name, base64::prelude::BASE64_STANDARD.encode(value)));
    let mut secret = site.object(Kind::Secret, name);
    secret["data"] = json!(data.collect::<BTreeMap<_, _>>());
    secret
}

/// Pods outlive the daemon, so it must too.
fn key(state: &State) -> Result<Secret> {
    let path = state.replicas_key();
    if !fs::exists(&path).map_err(Error::io(&path))? {
        // Only its owner can read such a file.
        let mut aside = tempfile::NamedTempFile::new_in(state.path()).map_err(Error::io(&path))?;
        let written = aside.write_all(hex::encode(rand::random::<[u8; 32]>()).as_bytes());
        written.and_then(|()| aside.as_file().sync_all()).map_err(Error::io(&path))?;
        aside.persist(&path).map_err(|failure| Error::io(&path)(failure.error))?;
    }
    Secret::from_file("replicas.key", &path)
}
