//! The report of a build that has just ended.

use enginery_artifact::{Attachments, Report, Step, runtime_identity};
use enginery_base::clock;
use enginery_plan::Plan;
use enginery_spec::{Job, Tokenization};

use crate::worker::Outcome;

pub fn new_report(job: &Job, plan: Plan, outcome: Outcome, steps: Vec<Step>) -> Report {
    let (runtime, device) = runtime_identity();
    let contents = outcome.contents.unwrap_or_else(|| plan.contents.clone());
    let serve_memory_bytes = Some(plan.serve_memory(contents.bytes));
    Report {
        job: job.name.clone(),
        model: plan.model,
        commit: plan.commit,
        spec_commit: None,
        reference: plan.reference,
        changes: plan.changes,
        license: plan.license,
        engine: outcome.engine,
        engine_sha256: outcome.sha256,
        verdict: outcome.verdict,
        bytes: contents.bytes,
        bits_per_weight: contents.bits_per_weight,
        precision: contents.precision,
        fallbacks: contents.fallbacks,
        quantization: contents.quantization,
        ranks: plan.placement.parallelism.world(),
        placement: plan.placement,
        export: plan.export,
        published: None,
        load: plan.load,
        serving: plan.serving,
        tuning: outcome.tuning,
        attached: Attachments { adapters: outcome.adapters, draft: None },
        serve_memory_bytes,
        limits: plan.limits,
        text_sha256: job.text_sha256(),
        defaults: None,
        tokenization: Tokenization::default(),
        runtime,
        device,
        pod: None,
        choices: outcome.choices,
        steps,
        created_at: clock::rfc3339(clock::now()),
    }
}
