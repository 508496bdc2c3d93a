//! Keeps a pool's members equal to the ready pods of its release, and undoes others' edits to the release's workload.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use enginery_base::error::{Error, ErrorClass};
use enginery_base::http;
use tokio_util::sync::CancellationToken;

use super::inside::REPLY_STATS_ROUTE;
use super::kind::Kind;
use super::labels::{COMPONENT_LABEL, REPLICA_COMPONENT};
use super::mirror::GroupHandle;
use super::object::{Group, Object};
use super::objects::{REPLICA_PORT, ReleaseObjects};
use crate::supervisor::{Replica, ReplicaListener, ReplicaPool};

/// The clocks of the API servers that give objects their times may differ by this much.
const CLOCK_SKEW: Duration = Duration::from_secs(5);
/// A workload is restored at most this often within [`RESTORE_WINDOW`]. Otherwise the daemon would fight without a pause
/// against a controller that puts its own field back.
const MAX_RESTORES: usize = 20;
const RESTORE_WINDOW: Duration = Duration::from_secs(600);
const MAX_RECONNECT_PAUSE: Duration = Duration::from_secs(64);

/// A pod that takes requests.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ReadyPod {
    name: String,
    address: SocketAddr,
}

pub fn ready_pods(group: &Group) -> Vec<ReadyPod> {
    let workload = group.applied(Kind::Deployment).or(group.applied(Kind::LeaderWorkerSet));
    // The pods of a deleted workload of the same name stay ready until the garbage collector reaches them.
    let predates_workload = |pod: &Object| {
        let margin = if group.preexisting_pods.contains(pod.uid()) { Duration::ZERO } else { CLOCK_SKEW };
        workload.as_ref().is_some_and(|workload| pod.age() > workload.age() + margin)
    };
    let mut ready = Vec::new();
    for pod in group.all(Kind::Pod) {
        if pod.label(COMPONENT_LABEL) == Some(REPLICA_COMPONENT)
            && !predates_workload(&pod)
            && let Some(ip) = pod.ready_address()
        {
            ready.push(ReadyPod { name: pod.name().into(), address: SocketAddr::new(ip, REPLICA_PORT) });
        }
    }
    ready
}

pub fn no_ready_pod_error(group: &str) -> Error {
    Error::new(
        ErrorClass::Wait,
        format!("no pod of {group} is ready"),
        "they are started again; `kubectl get events` may say why they went",
    )
}

pub struct MemberTracker {
    group: GroupHandle,
    client: reqwest::Client,
    owner: Arc<dyn ReplicaListener>,
    replicas: HashMap<ReadyPod, Arc<Replica>>,
    /// Each pod's exit count when it was last ready, by uid. A pod's status keeps its last exit for ever, so this tells a
    /// new crash from an old one.
    exits_when_ready: HashMap<String, u64>,
    /// The workload's generation at the last look, or `None` before the first.
    seen_generation: Option<Option<i64>>,
    restore_times: Vec<Instant>,
}

impl MemberTracker {
    pub fn new(group: GroupHandle, client: reqwest::Client, owner: Arc<dyn ReplicaListener>) -> Self {
        Self {
            group,
            client,
            owner,
            replicas: HashMap::new(),
            exits_when_ready: HashMap::new(),
            seen_generation: None,
            restore_times: Vec::new(),
        }
    }

    /// Updates the pool at each change in the group, until the pool is gone. If `enforced` is given, others' edits to its
    /// workload, such as another image, are undone.
    pub async fn run(mut self, pool: Weak<ReplicaPool>, enforced: Option<ReleaseObjects>) {
        loop {
            if let Some(objects) = &enforced {
                self.restore_if_edited(objects).await;
            }
            let members = self.current_members();
            let Some(pool) = pool.upgrade() else {
                return;
            };
            let was_down = pool.failure().is_some();
            pool.set_members(members);
            if was_down != pool.failure().is_some() {
                self.owner.changed();
            }
            // Holding the pool while waiting would keep it alive.
            drop(pool);
            self.group.changed().await;
        }
    }

    async fn restore_if_edited(&mut self, objects: &ReleaseObjects) {
        self.restore_times.retain(|time| time.elapsed() < RESTORE_WINDOW);
        if self.restore_times.len() >= MAX_RESTORES {
            return;
        }
        let kind = objects.workload_kind;
        let Some(workload) = self.group.snapshot().applied(kind) else {
            return;
        };
        let is_edited = match self.seen_generation {
            None => workload.has_foreign_edits,
            Some(generation) => generation != workload.meta.generation,
        };
        self.seen_generation = Some(workload.meta.generation);
        if !is_edited {
            return;
        }

        self.restore_times.push(Instant::now());
        if let Err(error) = self.group.restore(kind, &objects.workload).await {
            self.owner.log(&format!("warning: {error}"));
        } else if self.restore_times.len() == MAX_RESTORES {
            let name = workload.name();
            self.owner
                .log(&format!("warning: something keeps changing the {kind} {name}; its changes now stay"));
        }
    }

    /// Returns a replica for each ready pod. Without one, it returns a single failed replica that says why.
    pub fn current_members(&mut self) -> Vec<Arc<Replica>> {
        let snapshot = self.group.snapshot();
        let ready = ready_pods(&snapshot);
        self.replicas.retain(|pod, _| ready.contains(pod));
        self.update_exit_counts(&snapshot);
        if ready.is_empty() {
            return vec![Replica::failed(self.client.clone(), self.explain_outage(&snapshot))];
        }
        ready.into_iter().map(|pod| self.replica_for(pod)).collect()
    }

    fn update_exit_counts(&mut self, snapshot: &Group) {
        let mut counts = HashMap::new();
        for pod in snapshot.all(Kind::Pod) {
            let count = if pod.ready_address().is_some() {
                pod.exit_count()
            } else {
                self.exits_when_ready.get(pod.uid()).copied().unwrap_or(0)
            };
            counts.insert(pod.uid().to_owned(), count);
        }
        self.exits_when_ready = counts;
    }

    fn explain_outage(&self, snapshot: &Group) -> Error {
        for pod in snapshot.all(Kind::Pod) {
            let has_new_exit = !pod.is_terminating() && pod.exit_count() > self.exits_when_ready[pod.uid()];
            if has_new_exit && let Some(error) = pod.crash_error() {
                return error;
            }
        }
        match snapshot.pods_with_last_deleted().iter().find_map(|pod| pod.eviction_error()) {
            // An eviction is no fault of the release, so the job must wait and not fall back.
            Some(error) => Error { class: ErrorClass::Wait, ..error },
            None => no_ready_pod_error(&self.group.name),
        }
    }

    fn replica_for(&mut self, pod: ReadyPod) -> Arc<Replica> {
        if let Some(replica) = self.replicas.get(&pod) {
            return replica.clone();
        }
        let url = format!("http://{}", pod.address);
        let stop = CancellationToken::new();
        let stats =
            forward_reply_stats(self.client.clone(), format!("{url}{REPLY_STATS_ROUTE}"), self.owner.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(stats));
        let replica = Replica::in_pod(pod.name.clone(), url, self.client.clone(), stop.drop_guard());
        self.replicas.insert(pod, replica.clone());
        replica
    }
}

/// Passes the figures of a pod's finished replies on, for the metrics. It connects again whenever the stream ends.
async fn forward_reply_stats(client: reqwest::Client, url: String, owner: Arc<dyn ReplicaListener>) {
    let mut pause = Duration::from_secs(1);
    loop {
        if let Ok(mut response) = client.get(&url).send().await {
            let mut lines = http::LineBuffer::default();
            while let Ok(Some(chunk)) = response.chunk().await {
                let complete_lines = lines.push_chunk(&chunk);
                for reply in
                    serde_json::Deserializer::from_str(&complete_lines).into_iter().map_while(Result::ok)
                {
                    owner.served(reply);
                }
            }
        }
        tokio::time::sleep(pause).await;
        pause = (2 * pause).min(MAX_RECONNECT_PAUSE);
    }
}
