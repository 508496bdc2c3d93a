//! `/metrics`, for Prometheus. Counts run from the daemon's start; all else is read at the scrape.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use enginery_artifact::Step;
use enginery_base::http::Rejection;
use enginery_server::Served;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::reconcile::{Daemon, Phase};
use crate::store::BuildState;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Not `job`: Prometheus gives that label to the target.
const JOB: &str = "model";

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

pub struct Metrics {
    builds: Family<Labels, Counter>,
    requests: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    crashes: Family<Labels, Counter>,
    deliveries: Family<Labels, Counter>,
    steps: Family<Labels, Histogram>,
    first_token: Family<Labels, Histogram>,
    speed: Family<Labels, Histogram>,
    /// To remove a job's series when it goes.
    series: Mutex<BTreeSet<Labels>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let (builds, requests, tokens, crashes, deliveries, series) = Default::default();
        Self {
            builds,
            requests,
            tokens,
            crashes,
            deliveries,
            series,
            steps: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.25, 2.0, 16))),
            first_token: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 2.0, 15))),
            speed: Family::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 1.5, 20))),
        }
    }
}

impl Metrics {
    pub fn build(&self, job: &str, state: BuildState) {
        self.builds.get_or_create(&self.of(job, Some(("result", &state.to_string())))).inc();
    }

    pub fn step(&self, step: &Step) {
        self.steps.get_or_create(&vec![("step", step.name.clone())]).observe(step.seconds);
    }

    pub fn request(&self, job: &str, status: StatusCode) {
        self.requests.get_or_create(&self.of(job, Some(("status", status.as_str())))).inc();
    }

    pub fn crash(&self, job: &str) {
        self.crashes.get_or_create(&self.of(job, None)).inc();
    }

    pub fn delivery(&self, sender: &str, status: StatusCode) {
        self.deliveries
            .get_or_create(&vec![("sender", sender.into()), ("status", status.as_str().into())])
            .inc();
    }

    pub fn served(&self, job: &str, reply: &Served) {
        for (kind, count) in [("prompt", reply.prompt_tokens), ("completion", reply.completion_tokens)] {
            self.tokens.get_or_create(&self.of(job, Some(("kind", kind)))).inc_by(count as u64);
        }
        self.first_token.get_or_create(&self.of(job, None)).observe(reply.first_token_seconds);
        if reply.completion_tokens > 1 && reply.decode_seconds > 0.0 {
            let rate = (reply.completion_tokens - 1) as f64 / reply.decode_seconds;
            self.speed.get_or_create(&self.of(job, None)).observe(rate);
        }
    }

    pub fn forget(&self, job: &str) {
        for labels in self.series.lock().unwrap().extract_if(.., |labels| labels[0].1 == job) {
            [&self.builds, &self.requests, &self.tokens, &self.crashes]
                .iter()
                .for_each(|family| _ = family.remove(&labels));
            [&self.first_token, &self.speed].iter().for_each(|family| _ = family.remove(&labels));
        }
    }

    fn of(&self, job: &str, more: Option<(&'static str, &str)>) -> Labels {
        let labels: Labels =
            [(JOB, job)].into_iter().chain(more).map(|(name, value)| (name, value.into())).collect();
        self.series.lock().unwrap().insert(labels.clone());
        labels
    }

    fn register(&self, registry: &mut Registry) {
        registry.register("builds", "Builds that have ended", self.builds.clone());
        registry.register("build_step_seconds", "The time that a step of a build took", self.steps.clone());
        registry.register(
            "requests",
            "Requests for a job, by the status of the answer",
            self.requests.clone(),
        );
        registry.register("tokens", "Tokens of finished replies and their prompts", self.tokens.clone());
        registry.register("replica_crashes", "Replicas that ended unasked", self.crashes.clone());
        registry.register(
            "webhooks",
            "Webhooks that came in, by the status of the answer",
            self.deliveries.clone(),
        );
        registry.register(
            "time_to_first_token_seconds",
            "From a request's arrival, with any wait for a replica or a slot",
            self.first_token.clone(),
        );
        registry.register("tokens_per_second", "Of one reply, after its first token", self.speed.clone());
    }
}

pub async fn scrape(State(daemon): State<Arc<Daemon>>) -> Result<Response, Rejection> {
    let mut registry = Registry::with_prefix("enginery");
    daemon.metrics.register(&mut registry);
    let mut gauge = |name: &str, help: &str| {
        let family = Gauges::default();
        registry.register(name, help, family.clone());
        move |labels: &[(&'static str, &str)], value: f64| {
            family
                .get_or_create(&labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect())
                .set(value);
        }
    };
    let phase = gauge("job_phase", "1 for the phase that a job is in");
    let kl = gauge("gate_kl_mean", "The release's mean KL from its reference, in nats");
    let tail = gauge("gate_kl_p99", "The 99th percentile of that KL");
    let top1 = gauge("gate_top1", "The release's top-1 agreement with its reference");
    let perplexity = gauge("gate_perplexity", "The release's perplexity on plain English");
    let speed = gauge("gate_tokens_per_second", "The release's speed, as the gate measured it");
    let eval = gauge("gate_eval_score", "The release's score in validate.eval");
    let bytes = gauge("engine_bytes", "The size of the release's weights");
    let (mut phases, mut queued, mut building) = (Vec::new(), 0.0, 0.0);
    for recorded in daemon.store.all_recorded().await? {
        let report = recorded.release.as_ref().map(|(release, _)| release.report.clone());
        let job = daemon.status_of(recorded);
        phase(&[(JOB, &job.name), ("phase", &job.phase.to_string())], 1.0);
        phases.push(job.phase);
        if let Some(build) = job.build.filter(|build| build.state == BuildState::Running) {
            *(if build.step.as_deref() == Some("queue") { &mut queued } else { &mut building }) += 1.0;
        }
        let Some(report) = report else { continue };
        let (figures, score) = (&report.verdict.figures, report.verdict.eval.as_ref().map(|eval| eval.score));
        let all = [
            (&kl, figures.kl_mean),
            (&tail, figures.kl_p99),
            (&top1, figures.top1),
            (&perplexity, figures.perplexity),
            (&speed, figures.tokens_per_second),
            (&eval, score),
            (&bytes, Some(report.bytes as f64)),
        ];
        all.into_iter()
            .for_each(|(set, value)| value.into_iter().for_each(|value| set(&[(JOB, &job.name)], value)));
    }
    let jobs = gauge("jobs", "Jobs in a phase");
    for wanted in Phase::ALL {
        jobs(
            &[("phase", &wanted.to_string())],
            phases.iter().filter(|phase| **phase == wanted).count() as f64,
        );
    }
    gauge("builds_queued", "Builds that wait for their turn")(&[], queued);
    gauge("builds_running", "Builds that plan, fetch, compile or validate")(&[], building);

    let (loaded, requests) = (
        gauge("replica_loaded", "1 while a job has a replica"),
        gauge("requests_open", "Requests under way"),
    );
    for route in daemon.routes.all() {
        let slots = route.release.report.load.batch_size * route.release.report.serving.replicas;
        let (running, name) = (route.demand.running(), (JOB, route.name.as_str()));
        loaded(&[name], f64::from(u8::from(route.live().is_some())));
        requests(&[name, ("state", "running")], running.min(slots) as f64);
        requests(
            &[name, ("state", "queued")],
            (route.demand.waiting() + running.saturating_sub(slots)) as f64,
        );
    }
    gauge("memory_budget_bytes", "What replicas may have together")(&[], daemon.budget.total as f64);
    gauge("memory_used_bytes", "What they have, by the plans' estimates")(&[], daemon.budget.used() as f64);
    let source = daemon.reading.status();
    let is_followed = source.error.is_none() && source.unconfirmed.is_none() && daemon.reading.has_read();
    gauge("source_up", "1 if the last reading of the source was applied")(
        &[],
        f64::from(u8::from(is_followed)),
    );
    let outbox = gauge("outbox_waiting", "Webhooks and commit statuses that are yet to be delivered");
    daemon
        .store
        .backlog()
        .await?
        .iter()
        .for_each(|backlog| outbox(&[("target", &backlog.target)], backlog.waiting as f64));

    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response())
}
