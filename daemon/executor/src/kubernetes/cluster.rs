//! The daemon's connection to its namespace, which both its builds and its replicas use.

use std::sync::Arc;

use enginery_artifact::{Placement, PodReport};
use enginery_base::error::{Error, Result};
use enginery_base::secrets::Secret;
use enginery_build::{BuildConfig, Builder};
use enginery_model::digest;
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore};

use super::api::ApiClient;
use super::cluster_config::ClusterConfig;
use super::kind::Kind;
use super::mirror::Mirror;
use super::secrets::{builds_secret, load_or_create_replicas_key, replicas_secret};
use super::sweep::Sweeper;

/// The ConfigMap that owns all other objects, so that deleting it deletes them too.
const OWNER_NAME: &str = "enginery-owner";

/// The executor for Kubernetes.
pub struct Cluster {
    pub(super) config: BuildConfig,
    /// It only plans. Each build's pod has a builder of its own.
    pub(super) builder: Builder,
    pub(super) cluster_config: ClusterConfig,
    pub(super) mirror: Arc<Mirror>,
    pub(super) sweeper: Sweeper,
    /// The key that replicas demand of the gateway.
    pub(super) replicas_key: Secret,
    pub(super) build_slots: Semaphore,
    /// Whether `pods` or `tools` have changed since the daemon's last start.
    pub(super) is_reconfigured: bool,
    /// The builds' Secret as it was last applied.
    applied_builds_secret: Mutex<Value>,
}

impl Cluster {
    /// Claims the namespace for this state folder. Returns once it knows what an earlier run has left there.
    pub async fn join(
        config: BuildConfig,
        mut cluster_config: ClusterConfig,
        parallel_builds: usize,
    ) -> Result<Arc<Self>> {
        let api = ApiClient::connect(cluster_config.namespace.clone()).await?;
        let replicas_key = load_or_create_replicas_key(&config.state)?;
        let state_id = digest::of_value(&replicas_key.expose());

        let earlier_owner = api.get(Kind::ConfigMap, OWNER_NAME).await?;
        let earlier_data = earlier_owner.as_ref().map(|owner| &owner.data["data"]);
        // Two daemons in one namespace would each delete the other's objects as leftovers.
        if earlier_data.is_some_and(|data| data["state"] != state_id) {
            return Err(Error::stall(
                format!("the namespace {} belongs to a daemon with another state folder", api.namespace),
                format!(
                    "choose another with --namespace; or `kubectl delete configmap {OWNER_NAME}` there, which ends all its builds and replicas"
                ),
            ));
        }
        let mut owner = cluster_config.new_object(Kind::ConfigMap, OWNER_NAME);
        owner["data"] = json!({ "state": state_id, "config": cluster_config.config_digest() });
        let is_reconfigured = earlier_data != Some(&owner["data"]);
        let owner_uid = api.apply(Kind::ConfigMap, &owner).await?;
        cluster_config.owner =
            Some(json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": OWNER_NAME, "uid": owner_uid }));

        api.apply(Kind::Secret, &replicas_secret(&cluster_config, &replicas_key)).await?;
        let builds_secret = builds_secret(&cluster_config, config.hub.token());
        api.apply(Kind::Secret, &builds_secret).await?;

        let mirror = Mirror::start(api).await?;
        tracing::info!("builds and replicas run in the namespace {}", mirror.api.namespace);
        Ok(Arc::new(Self {
            sweeper: Sweeper::new(mirror.clone(), cluster_config.store.clone(), owner_uid),
            builder: Builder::new(config.clone(), 1),
            config,
            cluster_config,
            mirror,
            replicas_key,
            build_slots: Semaphore::new(parallel_builds),
            is_reconfigured,
            applied_builds_secret: builds_secret.into(),
        }))
    }

    /// Deletes the objects that no job wants, for as long as the daemon runs. It must not start before every job has
    /// declared what it wants.
    pub async fn sweep(self: Arc<Self>) {
        self.sweeper.run().await;
    }

    /// The Hub's token changes with SIGHUP and with `hf auth login`, and each build must get the current one.
    pub(super) async fn refresh_builds_secret(&self) -> Result<()> {
        let mut applied = self.applied_builds_secret.lock().await;
        let current = builds_secret(&self.cluster_config, self.config.hub.token());
        if *applied != current {
            self.mirror.api.apply(Kind::Secret, &current).await?;
            *applied = current;
        }
        Ok(())
    }

    /// Whether today's config would gate an engine under the same conditions as its report records.
    pub(super) fn has_same_gate_conditions(&self, pod: &PodReport, placement: &Placement) -> bool {
        let pods = self.cluster_config.pods.resolve(placement, pod.device.as_deref());
        self.cluster_config.gate_conditions(placement, &pods).as_ref() == Some(&pod.conditions)
    }
}
