//! A release as a Deployment or a LeaderWorkerSet. The gateway goes to the pods that its Service selects, one by one,
//! so that a conversation stays with its prefix cache.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use enginery_artifact::Launch;
use enginery_base::error::{Class, Error, Result};
use enginery_base::http;
use futures_util::future::BoxFuture;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::inside::{FOR_GROUP, Post, SERVED};
use super::kind::Kind;
use super::mirror::{Group, Hold, Object};
use super::objects::{self, COMPONENT, PORT, REPLICA, Release};
use super::standing::{START_PATIENCE, too_slow};
use super::{Cluster, delivery};
use crate::supervisor::{Owner, Pool, Replica};
use crate::{JobId, ReplicaSet, Replicas, Start};

/// Between the API servers that give objects their times.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// Of only what an upgrade cannot change, so that a new daemon finds the old one's pods.
fn name(job: &str, launch: &Launch) -> Option<String> {
    let identity = (&launch.pod.as_ref()?.delivery, &launch.defaults, launch.serving.replicas);
    if launch.tokenization.is_default() {
        return Some(objects::name("serve", job, &identity));
    }
    Some(objects::name("serve", job, &(identity, launch.tokenization)))
}

fn name_of(release: &ReplicaSet) -> Option<String> {
    name(&release.job, &release.launch)
}

impl Replicas for Cluster {
    fn start<'a>(&'a self, start: Start<'a>) -> BoxFuture<'a, Result<Arc<Pool>>> {
        Box::pin(self.serve(start))
    }

    /// Kubernetes does, and a pod that is not ready is no member.
    fn replace<'a>(&'a self, _: &'a Pool, _: usize, _: Arc<dyn Owner>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn are_ready(&self, release: &ReplicaSet) -> bool {
        name_of(release).is_some_and(|name| {
            self.mirror.has(&name, |group| group.one(Kind::Service).is_some() && !ready(group).is_empty())
        })
    }

    fn keep(&self, job: JobId, releases: &[ReplicaSet]) {
        self.keep_groups((job, Kind::Service), releases.iter().filter_map(name_of).collect());
    }
}

impl Cluster {
    async fn serve(&self, Start { job, launch, lease, owner, is_urgent }: Start<'_>) -> Result<Arc<Pool>> {
        let Some((pod, group)) = launch.pod.as_ref().zip(name(job, &launch)) else {
            let message =
                format!("the engine {} was gated on the daemon's host, and not in a pod", launch.engine);
            return Err(Error::new(Class::Wait, message, "wait for the job's build in the cluster"));
        };
        let (placement, replicas) = (&launch.placement, launch.serving.replicas.max(1));
        let pods = &self.site.targets.of(placement, pod.device.as_deref());
        let post = Post {
            group: group.clone(),
            names: Vec::new(),
            defaults: launch.defaults.clone(),
            tokenization: launch.tokenization,
            tool: self.site.tools.get(placement.runtime).cloned(),
            nodes: pod.conditions.nodes,
        };
        let (delivery, memory) = (delivery::of_digest(&pod.delivery), lease.bytes() / replicas as u64);
        let release = Release {
            job,
            delivery,
            image: &pod.conditions.image,
            pods,
            placement,
            replicas,
            memory,
            disk: pod.bytes,
            post,
        };
        let (mut hold, objects) = (self.hold(group).await, self.site.release(&release));
        if hold.now().one(objects[1].0).is_none() {
            hold.note_forerunners();
        }
        // Under other settings, its pods stay as they were gated until their successors are ready.
        let is_current = self.would_gate_alike(pod, placement);
        for (kind, object) in &objects {
            if is_current || hold.now().one(*kind).is_none() {
                hold.ensure(*kind, object).await?;
            }
        }
        let least = if is_urgent { 1 } else { replicas };
        until_ready(&mut hold, objects[1].0, least, pods.patience(), &*owner).await?;

        let [_, set] = objects;
        let mut members = Members {
            client: self.client(&hold.name)?,
            hold,
            owner,
            known: HashMap::new(),
            old_exits: HashMap::new(),
        };
        let pool = Pool::new(launch, lease.into(), members.look());
        tokio::spawn(
            pool.closed()
                .run_until_cancelled_owned(members.follow(Arc::downgrade(&pool), is_current.then_some(set))),
        );
        Ok(pool)
    }

    fn client(&self, group: &str) -> Result<reqwest::Client> {
        let [mut key, group] = [&format!("Bearer {}", self.key.expose()), group]
            .map(|text| HeaderValue::from_str(text).expect("it is ASCII"));
        key.set_sensitive(true);
        let headers = HeaderMap::from_iter([(AUTHORIZATION, key), (FOR_GROUP, group)]);
        http::client(|builder| {
            http::without_tls(builder)
                .no_proxy()
                .default_headers(headers)
                .connect_timeout(Duration::from_secs(3))
        })
    }
}

/// Each pod that takes requests, and where.
fn ready(group: &Group) -> Vec<(String, SocketAddr)> {
    // Those of a deleted set of the same name stay ready until the garbage collector reaches them.
    let set = group.one(Kind::Deployment).or(group.one(Kind::LeaderWorkerSet));
    let is_doomed = |pod: &Object| {
        let doubt = if group.forerunners.contains(pod.uid()) { Duration::ZERO } else { CLOCK_SKEW };
        set.as_ref().is_some_and(|set| pod.age() > set.age() + doubt)
    };
    let pods = group
        .all(Kind::Pod)
        .into_iter()
        .filter(|pod| pod.label(COMPONENT) == Some(REPLICA) && !is_doomed(pod));
    pods.filter_map(|pod| Some((pod.name().into(), SocketAddr::new(pod.address()?, PORT)))).collect()
}

async fn until_ready(
    hold: &mut Hold,
    kind: Kind,
    least: usize,
    patience: Duration,
    owner: &dyn Owner,
) -> Result<()> {
    let with_gone = |group: &Group| group.all(Kind::Pod).into_iter().chain(group.gone.clone());
    // Kubernetes pauses between restarts, and one crash must not count twice.
    let before: HashMap<String, u64> =
        with_gone(&hold.now()).map(|pod| (pod.uid().into(), pod.exits())).collect();
    let (since, mut told) = (Instant::now(), false);
    loop {
        let group = hold.now();
        if ready(&group).len() >= least {
            return Ok(());
        }
        let set = group.one(kind).ok_or_else(|| lost(&hold.name))?;
        let pods: Vec<_> = group
            .all(Kind::Pod)
            .into_iter()
            .filter(|pod| !pod.is_leaving() && pod.eviction().is_none())
            .collect();
        let mut ended =
            with_gone(&group).filter(|pod| pod.exits() > before.get(pod.uid()).copied().unwrap_or(0));
        ended
            .find_map(|pod| pod.crash())
            .or(pods.iter().find_map(|pod| pod.obstacle(patience)))
            .map_or(Ok(()), Err)?;
        if set.condition("ReplicaFailure", "True").is_some()
            || (pods.is_empty() && since.elapsed() > patience.max(Duration::from_secs(30)))
        {
            return Err(set.barren(kind));
        } else if since.elapsed() > START_PATIENCE.saturating_add(patience) {
            return Err(too_slow(&hold.name));
        } else if let Some(error) = pods.iter().find_map(|pod| pod.unschedulable()).filter(|_| !told) {
            owner.log(&format!("waiting: {error}"));
            told = true;
        }
        let _ = tokio::time::timeout(Duration::from_secs(1), hold.changed()).await;
    }
}

fn lost(group: &str) -> Error {
    Error::new(
        Class::Wait,
        format!("no pod of {group} is ready"),
        "they are started again; `kubectl get events` may say why they went",
    )
}

/// In ten minutes. A controller that puts its own field back would otherwise be fought without a pause.
const MAX_RESTORES: usize = 20;

/// Keeps a pool's members those pods that are ready.
struct Members {
    hold: Hold,
    client: reqwest::Client,
    owner: Arc<dyn Owner>,
    known: HashMap<(String, SocketAddr), Arc<Replica>>,
    /// By each pod's uid, as it was last ready. A pod's status keeps its last exit for ever.
    old_exits: HashMap<String, u64>,
}

impl Members {
    /// Also undoes what others change in the `set`, such as its image.
    async fn follow(mut self, pool: Weak<Pool>, set: Option<(Kind, Value)>) {
        let (mut generation, mut restored) = (None, Vec::<Instant>::new());
        loop {
            restored.retain(|time| time.elapsed() < Duration::from_secs(600));
            if let Some((kind, object)) = set.as_ref().filter(|_| restored.len() < MAX_RESTORES)
                && let Some(own) = self.hold.now().one(*kind)
                && generation
                    .replace(own.meta.generation)
                    .map_or(own.is_touched, |old| old != own.meta.generation)
            {
                restored.push(Instant::now());
                if let Err(error) = self.hold.restore(*kind, object).await {
                    self.owner.log(&format!("warning: {error}"));
                } else if restored.len() == MAX_RESTORES {
                    self.owner.log(&format!(
                        "warning: something keeps changing the {kind} {}; its changes now stay",
                        own.name()
                    ));
                }
            }
            let (now, Some(pool)) = (self.look(), pool.upgrade()) else { return };
            let was_dead = pool.death().is_some();
            pool.change(|members| *members = now);
            if was_dead != pool.death().is_some() {
                self.owner.changed();
            }
            drop(pool);
            self.hold.changed().await;
        }
    }

    /// Without a pod, one dead member says why.
    fn look(&mut self) -> Vec<Arc<Replica>> {
        let group = self.hold.now();
        let ready = ready(&group);
        self.known.retain(|pod, _| ready.contains(pod));
        let pods = group.all(Kind::Pod);
        let old = |pod: &Object| match pod.address() {
            Some(_) => pod.exits(),
            None => self.old_exits.get(pod.uid()).copied().unwrap_or(0),
        };
        self.old_exits = pods.iter().map(|pod| (pod.uid().into(), old(pod))).collect();
        if ready.is_empty() {
            let mut ended =
                pods.iter().filter(|pod| !pod.is_leaving() && pod.exits() > self.old_exits[pod.uid()]);
            let crash = ended.find_map(|pod| pod.crash());
            // That is no fault of the release, which must not fall back for it.
            let eviction = pods
                .iter()
                .chain(&group.gone)
                .find_map(|pod| pod.eviction())
                .map(|error| Error { class: Class::Wait, ..error });
            return vec![Replica::dead(
                self.client.clone(),
                crash.or(eviction).unwrap_or_else(|| lost(&self.hold.name)),
            )];
        }
        let member = |pod: (String, SocketAddr)| {
            let replica = self.known.entry(pod.clone()).or_insert_with(|| {
                let (url, stop) = (format!("http://{}", pod.1), CancellationToken::new());
                let hear = hear(self.client.clone(), format!("{url}{SERVED}"), self.owner.clone());
                tokio::spawn(stop.clone().run_until_cancelled_owned(hear));
                Replica::in_pod(pod.0, url, self.client.clone(), stop.drop_guard())
            });
            replica.clone()
        };
        ready.into_iter().map(member).collect()
    }
}

/// What the pod tells of its replies, for the metrics.
async fn hear(client: reqwest::Client, url: String, owner: Arc<dyn Owner>) {
    for pause in (0..).map(|failures: u32| Duration::from_secs(1 << failures.min(6))) {
        if let Ok(mut reply) = client.get(&url).send().await {
            let mut lines = http::Lines::default();
            while let Ok(Some(part)) = reply.chunk().await {
                serde_json::Deserializer::from_str(&lines.complete(&part))
                    .into_iter()
                    .map_while(Result::ok)
                    .for_each(|one| owner.served(one));
            }
        }
        tokio::time::sleep(pause).await;
    }
}
