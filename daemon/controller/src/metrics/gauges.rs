//! Answers a Prometheus scrape. The gauges are read from the daemon's current state each time.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use enginery_artifact::Report;
use enginery_base::http::Rejection;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::counters::{JOB_LABEL, MetricLabels};
use crate::reconcile::{Daemon, JobStatus, Phase};
use crate::store::BuildState;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A gauge about each job's release, which is read from the release's report.
struct ReportGauge {
    name: &'static str,
    help: &'static str,
    value: fn(&Report) -> Option<f64>,
}

const REPORT_GAUGES: [ReportGauge; 9] = [
    ReportGauge {
        name: "gate_kl_mean",
        help: "The release's mean KL from its reference, in nats",
        value: |report| report.verdict.figures.kl_mean,
    },
    ReportGauge {
        name: "gate_kl_p99",
        help: "The 99th percentile of that KL",
        value: |report| report.verdict.figures.kl_p99,
    },
    ReportGauge {
        name: "gate_top1",
        help: "The release's top-1 agreement with its reference",
        value: |report| report.verdict.figures.top1,
    },
    ReportGauge {
        name: "gate_score_error",
        help: "The error of a reranker's scores, relative to the spread of its reference's",
        value: |report| report.verdict.figures.score_error,
    },
    ReportGauge {
        name: "gate_order",
        help: "A reranker's agreement with its reference on the order of two scores",
        value: |report| report.verdict.figures.order,
    },
    ReportGauge {
        name: "gate_perplexity",
        help: "The release's perplexity on plain English",
        value: |report| report.verdict.figures.perplexity,
    },
    ReportGauge {
        name: "gate_tokens_per_second",
        help: "The release's speed, as the gate measured it",
        value: |report| report.verdict.figures.tokens_per_second,
    },
    ReportGauge {
        name: "gate_eval_score",
        help: "The release's score in validate.eval",
        value: |report| report.verdict.eval.as_ref().map(|eval| eval.score),
    },
    ReportGauge {
        name: "engine_bytes",
        help: "The size of the release's weights",
        value: |report| Some(report.bytes as f64),
    },
];

/// The series of one gauge, for a single scrape.
struct GaugeFamily(Family<MetricLabels, Gauge<f64, AtomicU64>>);

impl GaugeFamily {
    fn register(registry: &mut Registry, name: &str, help: &str) -> Self {
        let family = Family::default();
        registry.register(name, help, family.clone());
        Self(family)
    }

    fn set(&self, labels: &[(&'static str, &str)], value: f64) {
        let labels: MetricLabels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        self.0.get_or_create(&labels).set(value);
    }
}

struct ScrapedJob {
    status: JobStatus,
    release_report: Option<Arc<Report>>,
}

pub async fn scrape(State(daemon): State<Arc<Daemon>>) -> Result<Response, Rejection> {
    let mut registry = Registry::with_prefix("enginery");
    daemon.metrics.register(&mut registry);
    let mut jobs = Vec::new();
    for recorded in daemon.store.all_job_rows().await? {
        let report = recorded.release.as_ref().map(|current| current.release.report.clone());
        jobs.push(ScrapedJob { status: daemon.status_from_rows(recorded), release_report: report });
    }
    add_job_gauges(&mut registry, &jobs);
    add_totals(&mut registry, &jobs);
    add_serving_gauges(&mut registry, &daemon);

    let source = daemon.source.status();
    let is_up = source.error.is_none() && source.unconfirmed.is_none() && daemon.source.has_read();
    add_gauge(
        &mut registry,
        "source_up",
        "1 if the last reading of the source was applied",
        f64::from(is_up),
    );
    let help = "Webhooks and commit statuses that are yet to be delivered";
    let outbox = GaugeFamily::register(&mut registry, "outbox_waiting", help);
    for backlog in daemon.store.backlog().await? {
        outbox.set(&[("target", &backlog.target)], backlog.waiting as f64);
    }

    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response())
}

/// Adds a gauge without labels.
fn add_gauge(registry: &mut Registry, name: &str, help: &str, value: f64) {
    GaugeFamily::register(registry, name, help).set(&[], value);
}

fn add_job_gauges(registry: &mut Registry, jobs: &[ScrapedJob]) {
    let phase = GaugeFamily::register(registry, "job_phase", "1 for the phase that a job is in");
    for ScrapedJob { status, .. } in jobs {
        phase.set(&[(JOB_LABEL, &status.name), ("phase", &status.phase.to_string())], 1.0);
    }
    for gauge in REPORT_GAUGES {
        let family = GaugeFamily::register(registry, gauge.name, gauge.help);
        for job in jobs {
            if let Some(value) = job.release_report.as_deref().and_then(gauge.value) {
                family.set(&[(JOB_LABEL, &job.status.name)], value);
            }
        }
    }
}

/// Adds the numbers of jobs in each phase, and of builds.
fn add_totals(registry: &mut Registry, jobs: &[ScrapedJob]) {
    let jobs_in_phase = GaugeFamily::register(registry, "jobs", "Jobs in a phase");
    for phase in Phase::ALL {
        let count = jobs.iter().filter(|job| job.status.phase == phase).count();
        jobs_in_phase.set(&[("phase", &phase.to_string())], count as f64);
    }
    let mut queued = 0.0;
    let mut running = 0.0;
    let builds = jobs.iter().filter_map(|job| job.status.build.as_ref());
    for build in builds.filter(|build| build.state == BuildState::Running) {
        if build.step.as_deref() == Some("queue") {
            queued += 1.0;
        } else {
            running += 1.0;
        }
    }
    add_gauge(registry, "builds_queued", "Builds that wait for their turn", queued);
    add_gauge(registry, "builds_running", "Builds that plan, fetch, compile or validate", running);
}

fn add_serving_gauges(registry: &mut Registry, daemon: &Daemon) {
    let loaded = GaugeFamily::register(registry, "replica_loaded", "1 while a job has a replica");
    let requests = GaugeFamily::register(registry, "requests_open", "Requests under way");
    for route in daemon.routes.all() {
        let slots = route.release.report.load.batch_size * route.release.report.serving.replicas;
        let job = (JOB_LABEL, route.name.as_str());
        // A request that has a replica but no slot in it counts as queued.
        let dispatched = route.demand.running();
        let queued = route.demand.waiting() + dispatched.saturating_sub(slots);
        loaded.set(&[job], f64::from(route.live_pool().is_some()));
        requests.set(&[job, ("state", "running")], dispatched.min(slots) as f64);
        requests.set(&[job, ("state", "queued")], queued as f64);
    }
    let budget = &daemon.budget;
    add_gauge(registry, "memory_budget_bytes", "What replicas may have together", budget.total as f64);
    add_gauge(registry, "memory_used_bytes", "What they have, by the plans' estimates", budget.used() as f64);
}
