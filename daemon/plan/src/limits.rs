//! Turns a spec's `validate` into the gate's limits.

use enginery_gate::{Eval, Limits, Metric};
use enginery_runtime::Load;
use enginery_spec::Job;

use crate::input::PlanInput;
use crate::inspection::Inspection;
use crate::prebuilt::Prebuilt;

pub const DEFAULT_EVAL_METRIC: Metric = Metric::Contains;
pub const DEFAULT_MAX_REGRESSION: f64 = 0.01;
const DEFAULT_EVAL_TOKENS: u32 = 128;

/// Returns the spec's `validate.eval`, without a baseline yet.
pub fn eval(job: &Job) -> Option<Eval> {
    let spec_eval = job.spec.validate.eval.as_ref()?;
    Some(Eval {
        cases: job.cases.clone()?,
        metric: spec_eval.metric.unwrap_or(DEFAULT_EVAL_METRIC),
        max_regression: spec_eval.max_regression.unwrap_or(DEFAULT_MAX_REGRESSION),
        max_new_tokens: spec_eval.max_new_tokens.unwrap_or(DEFAULT_EVAL_TOKENS),
        baseline: None,
    })
}

pub fn choose_limits(job: &Job, input: &PlanInput, inspection: &Inspection, load: Load) -> Limits {
    let gated_limits = input.prebuilt().and_then(Prebuilt::gated_limits);
    let mut defaults = gated_limits.unwrap_or_else(|| default_limits(inspection, load));
    let validate = &job.spec.validate;
    if let Some(max_kl) = validate.max_kl {
        defaults = defaults.with_max_kl(max_kl);
    }
    Limits {
        max_kl_p99: validate.max_kl_p99.unwrap_or(defaults.max_kl_p99),
        min_top1: validate.min_top1.unwrap_or(defaults.min_top1),
        max_perplexity: validate.max_perplexity.or(defaults.max_perplexity),
        // Only an embedding model has the first of these limits, and only a reranker the other two.
        min_cosine: defaults.min_cosine.map(|default| validate.min_cosine.unwrap_or(default)),
        max_score_error: defaults.max_score_error.map(|default| validate.max_score_error.unwrap_or(default)),
        min_order: defaults.min_order.map(|default| validate.min_order.unwrap_or(default)),
        min_tokens_per_second: validate.min_tokens_per_second,
        tokens: validate.tokens,
        prompts: validate.prompts.clone(),
        skip: validate.skip.clone(),
        parses_special_tokens: job.gate_parses_special_tokens(),
        system: job.gate_system_message().map(String::from),
        text: job.gate_text.clone(),
        ..defaults
    }
}

fn default_limits(inspection: &Inspection, load: Load) -> Limits {
    let model = &inspection.contents.summary;
    let for_engine = Limits::defaults(model, inspection.bits.engine, load.kv_cache);
    let for_coarsest = Limits::defaults(model, inspection.bits.coarsest, load.kv_cache);
    // In the conversion check, the reference runs the engine's own rounded weights. So that limit depends only on the
    // engine's width, and not on an earlier rounding.
    Limits { max_conversion_kl: for_engine.max_conversion_kl, ..for_coarsest }
}
