//! Runs a release as a Deployment or a LeaderWorkerSet.
//!
//! The gateway sends requests to single pods and not through their Service, so that a conversation stays with its
//! prefix cache.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use enginery_artifact::LaunchSettings;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http;
use futures_util::future::BoxFuture;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};

use super::cluster::Cluster;
use super::delivery;
use super::inside::{GROUP_HEADER, ReplicaConfig};
use super::kind::Kind;
use super::labels::group_name;
use super::members::{MemberTracker, no_ready_pod_error, ready_pods};
use super::mirror::GroupHandle;
use super::objects::{ReleaseSettings, release_objects};
use super::pod_status::{MIN_POD_CREATION_TIME, RECHECK_INTERVAL, START_TIMEOUT, start_timeout_error};
use super::sweep::Purpose;
use crate::interface::{JobId, ReplicaRunner, ReplicaSet, StartRequest};
use crate::supervisor::{ReplicaListener, ReplicaPool};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Names a release's group, or returns `None` if its engine was not gated in a pod. The name depends only on what an
/// upgrade cannot change, so that a new daemon finds the old one's pods.
fn release_group_name(job: &str, launch: &LaunchSettings) -> Option<String> {
    let identity = (&launch.pod.as_ref()?.delivery, &launch.defaults, launch.serving.replicas);
    if launch.tokenization.is_default() {
        Some(group_name("serve", job, &identity))
    } else {
        Some(group_name("serve", job, &(identity, &launch.tokenization)))
    }
}

impl ReplicaRunner for Cluster {
    fn start<'a>(&'a self, request: StartRequest<'a>) -> BoxFuture<'a, Result<Arc<ReplicaPool>>> {
        Box::pin(self.start_pool(request))
    }

    /// There is nothing to do: Kubernetes replaces a pod, and a pod that is not ready is no member of the pool.
    fn replace<'a>(
        &'a self,
        _: &'a ReplicaPool,
        _: usize,
        _: Arc<dyn ReplicaListener>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn are_ready(&self, replicas: &ReplicaSet) -> bool {
        let name = release_group_name(&replicas.job, &replicas.launch);
        let Some(group) = name.and_then(|name| self.mirror.peek(&name)) else {
            return false;
        };
        group.applied(Kind::Service).is_some() && !ready_pods(&group).is_empty()
    }

    fn keep(&self, job: JobId, wanted: &[ReplicaSet]) {
        let groups = wanted.iter().filter_map(|replicas| release_group_name(&replicas.job, &replicas.launch));
        self.sweeper.set_wanted(job, Purpose::Release, groups.collect());
    }
}

impl Cluster {
    async fn start_pool(&self, request: StartRequest<'_>) -> Result<Arc<ReplicaPool>> {
        let StartRequest { job, launch, lease, owner, is_urgent } = request;
        let (Some(gated_in), Some(group_name)) = (&launch.pod, release_group_name(job, &launch)) else {
            let message =
                format!("the engine {} was gated on the daemon's host, and not in a pod", launch.engine);
            return Err(Error::new(ErrorClass::Wait, message, "wait for the job's build in the cluster"));
        };
        let placement = &launch.placement;
        let replicas = launch.serving.replicas.max(1);
        let pods = self.cluster_config.pods.resolve(placement, gated_in.device.as_deref());
        let settings = ReleaseSettings {
            job,
            delivery: delivery::name_by_digest(&gated_in.delivery),
            image: &gated_in.conditions.image,
            pods: &pods,
            placement,
            replicas,
            memory_bytes: lease.bytes() / replicas as u64,
            disk_bytes: gated_in.bytes,
            replica_config: ReplicaConfig {
                group: group_name.clone(),
                names: Vec::new(),
                defaults: launch.defaults.clone(),
                tokenization: launch.tokenization.clone(),
                tool: self.cluster_config.tools.get(placement.runtime).cloned(),
                nodes: gated_in.conditions.nodes,
            },
        };
        let objects = release_objects(&self.cluster_config, &settings);

        let mut group = self.sweeper.open_group(group_name).await;
        if group.snapshot().applied(objects.workload_kind).is_none() {
            group.mark_pods_as_preexisting();
        }
        // If the config has changed since the gate, running pods stay as they were gated until their successors are ready.
        let may_update = self.has_same_gate_conditions(gated_in, placement);
        for (kind, object) in [(Kind::Service, &objects.service), (objects.workload_kind, &objects.workload)]
        {
            if may_update || group.snapshot().applied(kind).is_none() {
                group.ensure(kind, object).await?;
            }
        }
        let min_ready = if is_urgent { 1 } else { replicas };
        wait_until_ready(&mut group, objects.workload_kind, min_ready, pods.scheduling_timeout(), &*owner)
            .await?;

        let client = self.pod_client(&group.name)?;
        let mut tracker = MemberTracker::new(group, client, owner);
        let pool = ReplicaPool::new(launch, lease.into(), tracker.current_members());
        let enforced = if may_update { Some(objects) } else { None };
        tokio::spawn(pool.closed().run_until_cancelled_owned(tracker.run(Arc::downgrade(&pool), enforced)));
        Ok(pool)
    }

    /// Makes a client that sends the replicas' key, and says which group it means to reach.
    fn pod_client(&self, group: &str) -> Result<reqwest::Client> {
        let mut key =
            HeaderValue::from_str(&format!("Bearer {}", self.replicas_key.expose())).expect("it is ASCII");
        key.set_sensitive(true);
        let group = HeaderValue::from_str(group).expect("it is ASCII");
        let headers = HeaderMap::from_iter([(AUTHORIZATION, key), (GROUP_HEADER, group)]);
        http::client(|builder| {
            http::without_tls(builder).no_proxy().default_headers(headers).connect_timeout(CONNECT_TIMEOUT)
        })
    }
}

/// Waits until `min_ready` pods take requests. It fails as soon as one crashes or cannot start.
async fn wait_until_ready(
    group: &mut GroupHandle,
    workload_kind: Kind,
    min_ready: usize,
    scheduling_timeout: Duration,
    owner: &dyn ReplicaListener,
) -> Result<()> {
    // Kubernetes pauses between restarts, so a crash that an earlier call has reported may still show. Only new ones count.
    let earlier_exits: HashMap<String, u64> = group
        .snapshot()
        .pods_with_last_deleted()
        .iter()
        .map(|pod| (pod.uid().into(), pod.exit_count()))
        .collect();
    let waiting_since = Instant::now();
    let mut has_logged_wait = false;
    loop {
        let snapshot = group.snapshot();
        if ready_pods(&snapshot).len() >= min_ready {
            return Ok(());
        }
        let Some(workload) = snapshot.applied(workload_kind) else {
            return Err(no_ready_pod_error(&group.name));
        };
        for pod in snapshot.pods_with_last_deleted() {
            let has_new_exit = pod.exit_count() > earlier_exits.get(pod.uid()).copied().unwrap_or(0);
            if has_new_exit && let Some(error) = pod.crash_error() {
                return Err(error);
            }
        }
        let mut active_pods = snapshot.all(Kind::Pod);
        active_pods.retain(|pod| !pod.is_terminating() && pod.eviction_error().is_none());
        if let Some(error) = active_pods.iter().find_map(|pod| pod.start_error(scheduling_timeout)) {
            return Err(error);
        }

        let waited = waiting_since.elapsed();
        let is_pod_overdue = active_pods.is_empty() && waited > scheduling_timeout.max(MIN_POD_CREATION_TIME);
        if is_pod_overdue || workload.condition("ReplicaFailure", "True").is_some() {
            return Err(workload.no_pod_error(workload_kind));
        }
        if waited > START_TIMEOUT.saturating_add(scheduling_timeout) {
            return Err(start_timeout_error(&group.name));
        }
        if !has_logged_wait && let Some(error) = active_pods.iter().find_map(|pod| pod.scheduling_error()) {
            owner.log(&format!("waiting: {error}"));
            has_logged_wait = true;
        }
        let _ = tokio::time::timeout(RECHECK_INTERVAL, group.changed()).await;
    }
}
