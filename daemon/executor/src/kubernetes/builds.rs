//! Runs a build as a Job. The Job's name follows from the goal, so a later attempt or a restarted daemon finds it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use enginery_artifact::{BuildEvent, Journal, Report, engine};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::claims::Claims;
use enginery_build::BuildHistory;
use enginery_model::digest;
use enginery_spec::Job;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::build_plan::{PlannedBuild, plan_build};
use super::build_request::REQUESTS_FOLDER;
use super::cluster::Cluster;
use super::delivery::{self, StoredDelivery};
use super::kind::Kind;
use super::labels::{CONFIG_ANNOTATION, KEY_ANNOTATION, PATIENCE_ANNOTATION, REQUEST_ANNOTATION, group_name};
use super::logs::relay_log;
use super::mirror::GroupHandle;
use super::object::Object;
use super::objects::{build_job, finalize};
use super::pod_status::{MIN_POD_CREATION_TIME, RECHECK_INTERVAL, START_TIMEOUT, start_timeout_error};
use super::sweep::Purpose;
use crate::interface::{BuildRunner, JobId};

/// After a pod has ended, the rest of its log is read for at most this long.
const LOG_DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

impl BuildRunner for Cluster {
    fn build<'a>(
        &'a self,
        job: &'a Job,
        goal: &'a str,
        history: BuildHistory,
        claims: &'a Claims,
        journal: &'a Journal,
    ) -> BoxFuture<'a, Result<Report>> {
        Box::pin(async move {
            let stored = self.run_build(job, goal, &history, journal).await?;
            for name in stored.delivery.report.folders() {
                claims.add(&self.config.state, name).await;
            }
            stored.adopt(job, &self.config.state)
        })
    }

    fn is_current(&self, report: &Report) -> bool {
        report.pod.as_ref().is_some_and(|pod| self.has_same_gate_conditions(pod, &report.placement))
    }

    fn folder(&self, name: &str) -> String {
        match engine::read_pin(&self.config.state.engine(name)) {
            Ok(pin) => self.cluster_config.store.engine_location(&pin),
            Err(_) => name.into(),
        }
    }

    fn is_reconfigured(&self) -> bool {
        self.is_reconfigured
    }

    fn keep(&self, job: JobId, job_name: &str, goal: Option<&str>) {
        let group = goal.map(|goal| group_name("build", job_name, &goal));
        self.sweeper.set_wanted(job, Purpose::Build, Vec::from_iter(group));
    }
}

impl Cluster {
    /// Joins the goal's Job, reuses an earlier pass, or starts a new Job. Returns what the build has delivered.
    async fn run_build(
        &self,
        job: &Job,
        goal: &str,
        history: &BuildHistory,
        journal: &Journal,
    ) -> Result<StoredDelivery> {
        let mut group = self.sweeper.open_group(group_name("build", &job.name, &goal)).await;
        if self.keep_or_delete_existing_job(&mut group).await? {
            journal.log(format!("the Job {} is there already, and is taken up", group.name));
            // The Job runs already, so it must not wait for a slot.
            let _slot = self.build_slots.try_acquire().ok();
            return self.collect_delivery(&mut group, journal).await;
        }

        let build = self.plan(job, history, journal).await?;
        let delivery_name = delivery::name_by_key(&build.request.key());
        if let Some(stored) = self.find_passed(&delivery_name, journal).await? {
            return Ok(stored);
        }
        journal.begin_step("queue");
        let _slot = self.build_slots.acquire().await.ok();
        // Another job may have built the same meanwhile.
        if let Some(stored) = self.find_passed(&delivery_name, journal).await? {
            return Ok(stored);
        }
        // An earlier refusal must not be mistaken for the new Job's result.
        self.cluster_config.store.remove_note(&delivery_name).await?;
        self.refresh_builds_secret().await?;
        self.submit(&mut group, &build).await?;
        journal.log(format!("the Job {} runs it on {}", group.name, build.request.conditions.image));
        self.collect_delivery(&mut group, journal).await
    }

    /// Returns whether the group has a Job that is worth waiting for. One that has not started under an earlier config
    /// is deleted, as that may be why the config was changed.
    async fn keep_or_delete_existing_job(&self, group: &mut GroupHandle) -> Result<bool> {
        let snapshot = group.snapshot();
        let Some(job) = snapshot.applied(Kind::Job) else {
            return Ok(false);
        };
        let has_started =
            snapshot.all(Kind::Pod).iter().any(|pod| pod.is_owned_by(job.uid()) && pod.has_started());
        if has_started || job.annotation(CONFIG_ANNOTATION) == Some(&self.cluster_config.config_digest()) {
            return Ok(true);
        }
        self.sweeper.delete(group, Kind::Job, &job).await?;
        Ok(false)
    }

    async fn plan(&self, job: &Job, history: &BuildHistory, journal: &Journal) -> Result<PlannedBuild> {
        let build =
            plan_build(&self.cluster_config, &self.config, &self.builder, job, history, journal).await?;
        let spans_nodes = build.request.conditions.nodes > 1 && self.cluster_config.runs_engine(job);
        if spans_nodes && !self.mirror.has_leader_worker_sets() {
            let problem = job.key_problem(
                "parallelism",
                "spans nodes, but the cluster has no LeaderWorkerSets for the daemon",
                "install LeaderWorkerSet and restart the daemon, or split the model over fewer devices",
            );
            return Err(Error { class: ErrorClass::Denied, problems: vec![problem] });
        }
        for pin in &build.plan.download.pins {
            journal.send(BuildEvent::Pinned(pin.clone()));
        }
        Ok(build)
    }

    /// Looks for a delivery that has passed its gate. A damaged one counts as none, so that it is built anew.
    async fn find_passed(&self, name: &str, journal: &Journal) -> Result<Option<StoredDelivery>> {
        match StoredDelivery::load(&self.cluster_config.store, name).await {
            Ok(Some(stored)) if stored.delivery.report.verdict.passed => {
                journal
                    .log(format!("the engine {} has passed this gate before", stored.delivery.report.engine));
                Ok(Some(stored))
            }
            Err(error) if error.class == ErrorClass::Unreachable => Err(error),
            _ => Ok(None),
        }
    }

    /// Puts the request into the artifact store, and creates the Job.
    async fn submit(&self, group: &mut GroupHandle, build: &PlannedBuild) -> Result<()> {
        let request_json = json!(build.request).to_string();
        let request_name = format!("{REQUESTS_FOLDER}{}", digest::of_bytes(request_json.as_bytes()));
        self.cluster_config.store.write_note(&request_name, request_json).await?;
        let mut job = build_job(&self.cluster_config, &group.name, build, &request_name);
        job["metadata"]["annotations"] = json!({
            REQUEST_ANNOTATION: request_name,
            KEY_ANNOTATION: build.request.key(),
            CONFIG_ANNOTATION: self.cluster_config.config_digest(),
            PATIENCE_ANNOTATION: build.pods.scheduling_timeout().as_secs().to_string(),
        });
        group.ensure(Kind::Job, &finalize(job)).await
    }

    /// Waits for the group's Job to end, fetches its delivery, and deletes the Job.
    async fn collect_delivery(&self, group: &mut GroupHandle, journal: &Journal) -> Result<StoredDelivery> {
        let Some(job) = group.snapshot().applied(Kind::Job) else {
            return Err(deleted_error("Job", &group.name));
        };
        journal.begin_step("queue");
        let error_without_delivery = match wait_for_pod_start(group, &job, journal).await? {
            Some(pod) => {
                journal.end_step();
                let pod = self.follow_pod(group, pod, journal).await;
                pod.crash_error().or(pod.eviction_error()).unwrap_or_else(|| deleted_error("pod", pod.name()))
            }
            None => deleted_error("pod of the Job", job.name()),
        };

        let delivery_name = delivery::name_by_key(job.annotation(KEY_ANNOTATION).unwrap_or_default());
        let stored = StoredDelivery::load(&self.cluster_config.store, &delivery_name).await;
        // While the store cannot be reached the Job stays, so that the next attempt need not build again.
        let is_store_down = stored.as_ref().is_err_and(|error| error.class == ErrorClass::Unreachable);
        if !is_store_down {
            self.sweeper.delete(group, Kind::Job, &job).await?;
        }
        stored?.ok_or(error_without_delivery)
    }

    /// Relays a pod's log into the journal until the pod ends. Returns the pod as it was last seen.
    async fn follow_pod(&self, group: &mut GroupHandle, pod: Arc<Object>, journal: &Journal) -> Arc<Object> {
        let pod_ended = CancellationToken::new();
        let watch = async {
            let last_seen = wait_for_pod_end(group, &pod).await;
            pod_ended.cancel();
            last_seen
        };
        let drain_timeout = async {
            pod_ended.cancelled().await;
            tokio::time::sleep(LOG_DRAIN_TIMEOUT).await;
        };
        let relay = async {
            tokio::select! {
                () = relay_log(&self.mirror.api, pod.name(), journal, &pod_ended) => {}
                () = drain_timeout => {}
            }
        };
        let (last_seen, ()) = tokio::join!(watch, relay);
        last_seen
    }
}

/// Returns the Job's pod once it has started, or `None` if the Job is over without one. After an error the Job stays, so
/// that it can still start.
async fn wait_for_pod_start(
    group: &mut GroupHandle,
    job: &Object,
    journal: &Journal,
) -> Result<Option<Arc<Object>>> {
    let timeout_seconds = job.annotation(PATIENCE_ANNOTATION).and_then(|seconds| seconds.parse().ok());
    let scheduling_timeout = Duration::from_secs(timeout_seconds.unwrap_or(0));
    let waiting_since = Instant::now();
    let mut last_logged = None;
    loop {
        let snapshot = group.snapshot();
        let is_job_running = snapshot.applied(Kind::Job).is_some_and(|current| {
            let has_ended = ["Failed", "Complete"].iter().any(|end| current.condition(end, "True").is_some());
            current.uid() == job.uid() && !has_ended
        });
        let pod = snapshot.pods_with_last_deleted().into_iter().find(|pod| pod.is_owned_by(job.uid()));
        match pod {
            Some(pod) if pod.has_started() => return Ok(Some(pod)),
            _ if !is_job_running => return Ok(None),
            Some(pod) => {
                if let Some(error) = pod.start_error(scheduling_timeout) {
                    return Err(error);
                }
                if let Some(error) = pod.scheduling_error()
                    && last_logged.as_ref() != Some(&error)
                {
                    journal.log(format!("waiting: {error}"));
                    last_logged = Some(error);
                }
            }
            None if job.age() > scheduling_timeout.max(MIN_POD_CREATION_TIME) => {
                return Err(job.no_pod_error(Kind::Job));
            }
            None => {}
        }
        if waiting_since.elapsed() > START_TIMEOUT.saturating_add(scheduling_timeout) {
            return Err(start_timeout_error(job.name()));
        }
        let _ = tokio::time::timeout(RECHECK_INTERVAL, group.changed()).await;
    }
}

/// Returns the pod as it was last seen, once it has ended or is deleted.
async fn wait_for_pod_end(group: &mut GroupHandle, pod: &Arc<Object>) -> Arc<Object> {
    let is_same_pod = |known: &Arc<Object>| known.uid() == pod.uid();
    loop {
        let snapshot = group.snapshot();
        match snapshot.all(Kind::Pod).into_iter().find(is_same_pod) {
            Some(current) if current.has_ended() => return current,
            Some(_) => group.changed().await,
            None => return snapshot.last_deleted_pod.filter(is_same_pod).unwrap_or_else(|| pod.clone()),
        }
    }
}

fn deleted_error(kind: &str, name: &str) -> Error {
    Error::new(
        ErrorClass::Retry,
        format!("the {kind} {name} was deleted before it had finished"),
        "to end a build, use `enginery cancel`",
    )
}
