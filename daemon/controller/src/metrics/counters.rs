//! The counters and histograms, which the daemon updates as things happen.

use std::collections::BTreeSet;
use std::sync::Mutex;

use axum::http::StatusCode;
use enginery_artifact::BuildStep;
use enginery_server::ReplyStats;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::store::BuildState;

/// The label for a job's name. It is not `job`, because Prometheus gives that label to the scraped target.
pub(super) const JOB_LABEL: &str = "model";

pub(super) type MetricLabels = Vec<(&'static str, String)>;

pub struct Metrics {
    builds: Family<MetricLabels, Counter>,
    requests: Family<MetricLabels, Counter>,
    tokens: Family<MetricLabels, Counter>,
    crashes: Family<MetricLabels, Counter>,
    deliveries: Family<MetricLabels, Counter>,
    step_seconds: Family<MetricLabels, Histogram>,
    first_token_seconds: Family<MetricLabels, Histogram>,
    tokens_per_second: Family<MetricLabels, Histogram>,
    /// Every set of labels that names a job, so that a job's series can be removed with it. The job's label is first.
    job_series: Mutex<BTreeSet<MetricLabels>>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            builds: Family::default(),
            requests: Family::default(),
            tokens: Family::default(),
            crashes: Family::default(),
            deliveries: Family::default(),
            job_series: Mutex::default(),
            step_seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.25, 2.0, 16))),
            first_token_seconds: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.01, 2.0, 15))
            }),
            tokens_per_second: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1.0, 1.5, 20))
            }),
        }
    }
}

impl Metrics {
    pub fn count_build(&self, job: &str, state: BuildState) {
        self.builds.get_or_create(&self.job_labels(job, Some(("result", &state.to_string())))).inc();
    }

    pub fn record_step(&self, step: &BuildStep) {
        self.step_seconds.get_or_create(&vec![("step", step.name.clone())]).observe(step.seconds);
    }

    pub fn count_request(&self, job: &str, status: StatusCode) {
        self.requests.get_or_create(&self.job_labels(job, Some(("status", status.as_str())))).inc();
    }

    pub fn count_crash(&self, job: &str) {
        self.crashes.get_or_create(&self.job_labels(job, None)).inc();
    }

    /// Counts an incoming webhook.
    pub fn count_delivery(&self, sender: &str, status: StatusCode) {
        self.deliveries
            .get_or_create(&vec![("sender", sender.into()), ("status", status.as_str().into())])
            .inc();
    }

    pub fn record_reply(&self, job: &str, reply: &ReplyStats) {
        for (kind, count) in [("prompt", reply.prompt_tokens), ("completion", reply.completion_tokens)] {
            self.tokens.get_or_create(&self.job_labels(job, Some(("kind", kind)))).inc_by(count as u64);
        }
        self.first_token_seconds
            .get_or_create(&self.job_labels(job, None))
            .observe(reply.first_token_seconds);
        // The first token is timed above, so the rate counts only the tokens after it.
        if reply.completion_tokens > 1 && reply.decode_seconds > 0.0 {
            let rate = (reply.completion_tokens - 1) as f64 / reply.decode_seconds;
            self.tokens_per_second.get_or_create(&self.job_labels(job, None)).observe(rate);
        }
    }

    /// Removes all series of a job that was removed or renamed.
    pub fn remove_job(&self, job: &str) {
        for labels in self.job_series.lock().unwrap().extract_if(.., |labels| labels[0].1 == job) {
            for counters in [&self.builds, &self.requests, &self.tokens, &self.crashes] {
                counters.remove(&labels);
            }
            self.first_token_seconds.remove(&labels);
            self.tokens_per_second.remove(&labels);
        }
    }

    /// Returns the labels of one of a job's series, and remembers them for [`Self::remove_job`].
    fn job_labels(&self, job: &str, extra: Option<(&'static str, &str)>) -> MetricLabels {
        let mut labels = vec![(JOB_LABEL, job.to_owned())];
        if let Some((name, value)) = extra {
            labels.push((name, value.to_owned()));
        }
        self.job_series.lock().unwrap().insert(labels.clone());
        labels
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("builds", "Builds that have ended", self.builds.clone());
        registry.register(
            "build_step_seconds",
            "The time that a step of a build took",
            self.step_seconds.clone(),
        );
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
            self.first_token_seconds.clone(),
        );
        registry.register(
            "tokens_per_second",
            "Of one reply, after its first token",
            self.tokens_per_second.clone(),
        );
    }
}
