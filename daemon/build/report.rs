use enginery_compiler::Precision;
use enginery_compiler::gguf::Fallback;
use enginery_gate::{Limits, Verdict};
use enginery_runtime::{Generation, Load, llama};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::worker::Outcome;
use super::{Plan, Step};
use crate::host;
use crate::spec::Job;

/// The gate's verdict on an engine under given limits, load settings, runtime and device.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub job: String,
    pub model: String,
    /// Of a model from the Hub.
    pub commit: Option<String>,
    pub engine: String,
    /// Of the weights' file that was gated.
    pub engine_sha256: String,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The size of the weights' file.
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub precision: Precision,
    pub fallbacks: Vec<Fallback>,
    /// How many devices the engine is split over.
    pub ranks: usize,
    pub load: Load,
    pub limits: Limits,
    /// The spec's `serve.defaults`, in a folder that `enginery build` wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Generation>,
    pub runtime: String,
    pub device: String,
    pub steps: Vec<Step>,
    pub created_at: String,
}

impl Report {
    pub fn new(job: &Job, plan: Plan, engine: String, outcome: Outcome, steps: Vec<Step>) -> Self {
        let (runtime, device) = runtime_identity();
        Self {
            job: job.name.clone(),
            model: plan.model,
            commit: plan.commit,
            engine,
            engine_sha256: outcome.sha256,
            verdict: outcome.verdict,
            bytes: plan.engine_bytes,
            bits_per_weight: plan.bits_per_weight,
            precision: plan.precision,
            fallbacks: plan.fallbacks,
            ranks: 1,
            load: plan.load,
            limits: plan.limits,
            defaults: None,
            runtime,
            device,
            steps,
            created_at: host::rfc3339(host::now()),
        }
    }
}

/// The runtime and the device. When either changes, engines are gated again.
pub fn runtime_identity() -> (String, String) {
    (
        format!("enginery {}, {}", env!("CARGO_PKG_VERSION"), llama::version()),
        format!("cpu ({})", llama::kernels()),
    )
}
