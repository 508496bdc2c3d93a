//! A build as a Job. Its name follows from the goal, so a later attempt or a restarted daemon finds it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use enginery_artifact::{Event, Journal, Report, engine};
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::claims::Claims;
use enginery_build::History;
use enginery_model::digest;
use enginery_spec::Job;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::delivery::{self, Delivery};
use super::kind::Kind;
use super::mirror::{Hold, Object};
use super::order::Planned;
use super::standing::{START_PATIENCE, too_slow};
use super::{Cluster, logs, objects};
use crate::{Builds, JobId};

/// A Job's annotations: its order's name in the store and its key, the config that it was made with, and `patience`.
pub const ORDER: &str = "enginery/order";
const KEY: &str = "enginery/key";
const CONFIG: &str = "enginery/config";
const PATIENCE: &str = "enginery/patience";
const LAST_LINES: Duration = Duration::from_secs(10);

fn name(job: &str, goal: &str) -> String {
    objects::name("build", job, &goal)
}

impl Builds for Cluster {
    fn build<'a>(
        &'a self,
        job: &'a Job,
        goal: &'a str,
        history: History,
        claims: &'a Claims,
        journal: &'a Journal,
    ) -> BoxFuture<'a, Result<Report>> {
        Box::pin(async move {
            let (digest, delivery) = self.deliver(job, goal, &history, journal).await?;
            for name in delivery.report.folders() {
                claims.add(&self.builder.state, name).await;
            }
            delivery.receive(digest, job, &self.builder.state)
        })
    }

    fn is_current(&self, report: &Report) -> bool {
        report.pod.as_ref().is_some_and(|pod| self.would_gate_alike(pod, &report.placement))
    }

    fn folder(&self, name: &str) -> String {
        let pin =
            engine::pin(&self.builder.state.engine(name)).map(|(pin, _)| self.site.store.folder_of(&pin));
        pin.unwrap_or_else(|_| name.into())
    }

    fn is_reconfigured(&self) -> bool {
        self.is_reconfigured
    }

    fn keep(&self, job: JobId, job_name: &str, goal: Option<&str>) {
        self.keep_groups((job, Kind::Job), goal.map(|goal| name(job_name, goal)).into_iter().collect());
    }
}

impl Cluster {
    async fn deliver(
        &self,
        job: &Job,
        goal: &str,
        history: &History,
        journal: &Journal,
    ) -> Result<(String, Delivery)> {
        let (mut hold, store) = (self.hold(name(&job.name, goal)).await, &self.site.store);
        let _turn = if self.takes_up(&mut hold).await? {
            journal.log(format!("the Job {} is there already, and is taken up", hold.name));
            self.turns.try_acquire().ok()
        } else {
            let planned = self.plan(job, history, journal).await?;
            let latest = delivery::of_key(&planned.order.key());
            if let Some(found) = self.passed(&latest, journal).await? {
                return Ok(found);
            }
            journal.step("queue");
            let turn = self.turns.acquire().await.ok();
            // Another job may have had the same order.
            if let Some(found) = self.passed(&latest, journal).await? {
                return Ok(found);
            }
            // Or an earlier refusal would be taken for the answer.
            store.remove(&latest).await?;
            self.refresh_builds_secret().await?;
            self.submit(&mut hold, &planned).await?;
            journal.log(format!("the Job {} runs it on {}", hold.name, planned.order.conditions.image));
            turn
        };
        let object = hold.now().one(Kind::Job).ok_or_else(|| deleted("Job", &hold.name))?;
        let failure = self.follow(&mut hold, &object, journal).await?;
        let delivery =
            Delivery::get(store, &delivery::of_key(object.annotation(KEY).unwrap_or_default())).await;
        if !delivery.as_ref().is_err_and(|error| error.class == Class::Unreachable) {
            self.remove(&mut hold, Kind::Job, &object).await?;
        }
        delivery?.ok_or(failure)
    }

    async fn plan(&self, job: &Job, history: &History, journal: &Journal) -> Result<Planned> {
        let planned = self.site.plan(&self.builder, job, history, journal).await?;
        let spans_nodes = planned.order.conditions.nodes > 1 && self.site.runs(job);
        if spans_nodes && !self.mirror.has_leader_worker_sets.load(Ordering::SeqCst) {
            let cause = "spans nodes, but the cluster has no LeaderWorkerSets for the daemon";
            let hint =
                "install LeaderWorkerSet and restart the daemon, or split the model over fewer devices";
            return Err(Error {
                class: Class::Denied,
                problems: vec![job.refusal("parallelism", cause, hint)],
            });
        }
        planned.plan.pins.iter().for_each(|pin| journal.send(Event::Pinned(pin.clone())));
        Ok(planned)
    }

    /// A damaged one is built anew.
    async fn passed(&self, name: &str, journal: &Journal) -> Result<Option<(String, Delivery)>> {
        match Delivery::get(&self.site.store, name).await {
            Ok(Some((digest, found))) if found.report.verdict.passed => {
                journal.log(format!("the engine {} has passed this gate before", found.report.engine));
                Ok(Some((digest, found)))
            }
            Err(error) if error.class == Class::Unreachable => Err(error),
            _ => Ok(None),
        }
    }

    /// A Job that has not started under another config may never: that is perhaps why the config was changed.
    async fn takes_up(&self, hold: &mut Hold) -> Result<bool> {
        let group = hold.now();
        let Some(job) = group.one(Kind::Job) else { return Ok(false) };
        let has_started =
            group.all(Kind::Pod).iter().any(|pod| pod.is_owned_by(job.uid()) && pod.has_started());
        if has_started || job.annotation(CONFIG) == Some(&self.site.config()) {
            return Ok(true);
        }
        self.remove(hold, Kind::Job, &job).await.map(|()| false)
    }

    async fn submit(&self, hold: &mut Hold, planned: &Planned) -> Result<()> {
        let text = json!(planned.order).to_string();
        let order = format!("orders/{}", digest::of_bytes(text.as_bytes()));
        self.site.store.write(&order, text).await?;
        let mut job = self.site.job(&hold.name, planned, &order);
        job["metadata"]["annotations"] = json!({
            ORDER: order, KEY: planned.order.key(), CONFIG: self.site.config(),
            PATIENCE: planned.pods.patience().as_secs().to_string(),
        });
        hold.ensure(Kind::Job, &objects::sealed(job)).await
    }

    /// Once the pod has ended, gives what to say if it has delivered nothing. An error leaves the Job waiting.
    async fn follow(&self, hold: &mut Hold, job: &Object, journal: &Journal) -> Result<Error> {
        journal.step("queue");
        let Some(pod) = started(hold, job, journal).await? else {
            return Ok(deleted("pod of the Job", job.name()));
        };
        journal.finish();
        let ended = CancellationToken::new();
        let watch = async {
            let last = loop {
                let group = hold.now();
                match group.all(Kind::Pod).into_iter().find(|own| own.uid() == pod.uid()) {
                    Some(own) if own.has_ended() => break own,
                    Some(_) => hold.changed().await,
                    None => break group.gone.filter(|own| own.uid() == pod.uid()).unwrap_or(pod.clone()),
                }
            };
            ended.cancel();
            last
        };
        let relay = async {
            tokio::select! {
                () = logs::relay(&self.mirror, pod.name(), journal, &ended) => {}
                () = async { ended.cancelled().await; tokio::time::sleep(LAST_LINES).await } => {}
            }
        };
        let (last, ()) = tokio::join!(watch, relay);
        Ok(last.crash().or(last.eviction()).unwrap_or_else(|| deleted("pod", last.name())))
    }
}

/// `None` if it is gone.
async fn started(hold: &mut Hold, job: &Object, journal: &Journal) -> Result<Option<Arc<Object>>> {
    let patience =
        Duration::from_secs(job.annotation(PATIENCE).and_then(|time| time.parse().ok()).unwrap_or(0));
    let (since, mut told) = (Instant::now(), None);
    loop {
        let group = hold.now();
        let now = group.one(Kind::Job).filter(|own| own.uid() == job.uid());
        let is_over = now
            .is_none_or(|own| ["Failed", "Complete"].iter().any(|end| own.condition(end, "True").is_some()));
        let mut pods = group.all(Kind::Pod).into_iter().chain(group.gone);
        match pods.find(|pod| pod.is_owned_by(job.uid())) {
            Some(pod) if pod.has_started() => return Ok(Some(pod)),
            _ if is_over => return Ok(None),
            Some(pod) => {
                pod.obstacle(patience).map_or(Ok(()), Err)?;
                let news =
                    pod.unschedulable().filter(|error| told.replace(error.clone()).as_ref() != Some(error));
                news.into_iter().for_each(|error| journal.log(format!("waiting: {error}")));
            }
            None if job.age() > patience.max(Duration::from_secs(30)) => return Err(job.barren(Kind::Job)),
            None => {}
        }
        if since.elapsed() > START_PATIENCE.saturating_add(patience) {
            return Err(too_slow(job.name()));
        }
        let _ = tokio::time::timeout(Duration::from_secs(1), hold.changed()).await;
    }
}

fn deleted(what: &str, name: &str) -> Error {
    Error::new(
        Class::Retry,
        format!("the {what} {name} was deleted before it had finished"),
        "to end a build, use `enginery cancel`",
    )
}
