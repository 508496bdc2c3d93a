//! Assembles the report of a build that has just ended.

use enginery_artifact::{Attachments, BuildStep, Report, RuntimeIdentity};
use enginery_base::clock;
use enginery_plan::Plan;
use enginery_spec::{Job, Tokenization};

use crate::protocol::WorkerResult;

pub fn new_report(job: &Job, plan: Plan, result: WorkerResult, steps: Vec<BuildStep>) -> Report {
    let RuntimeIdentity { runtime, device } = RuntimeIdentity::current();
    let contents = result.contents;
    let serve_memory_bytes = plan.serve_memory_for(contents.bytes);
    Report {
        job: job.name.clone(),
        model: plan.provenance.model,
        commit: plan.provenance.commit,
        spec_commit: None,
        reference: plan.provenance.reference,
        changes: plan.provenance.changes,
        license: plan.provenance.license,
        engine: result.engine,
        engine_sha256: result.sha256,
        verdict: result.verdict,
        bytes: contents.bytes,
        bits_per_weight: contents.bits_per_weight,
        precision: contents.precision,
        fallbacks: contents.fallbacks,
        quantization: contents.quantization,
        ranks: plan.placement.parallelism.world_size(),
        placement: plan.placement,
        export: plan.kind.export_summary().cloned(),
        published: None,
        load: plan.load,
        serving: plan.serving,
        tuning: result.tuning,
        attached: Attachments { adapters: result.adapters, draft: None },
        serve_memory_bytes,
        limits: plan.limits,
        text_sha256: job.gate_text_sha256(),
        defaults: None,
        tokenization: Tokenization::default(),
        runtime,
        device,
        pod: None,
        choices: result.probes,
        steps,
        created_at: clock::rfc3339(clock::now()),
    }
}
