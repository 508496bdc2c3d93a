//! Lists the values that a plan has chosen for the keys that a spec leaves out.
//!
//! A key is listed only if its value has an effect on this job.

use bytesize::ByteSize;
use enginery_compiler::calibrate::Method;
use enginery_compiler::export::Scheme;
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_spec::{Hardware, Job, Origin};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::choices::CompileOutput;
use crate::input::PlanInput;
use crate::limits::{DEFAULT_EVAL_METRIC, DEFAULT_MAX_REGRESSION};
use crate::plan::Plan;
use crate::resources::PlannedKind;

/// `gate_tokens` is how many tokens the gate compares.
pub fn list_defaults(
    job: &Job,
    input: &PlanInput,
    plan: &Plan,
    gate_tokens: Option<usize>,
) -> Map<String, Value> {
    let mut defaults = Defaults { job, plan, values: Map::new() };
    let is_built_here = input.prebuilt().is_none();
    let generates_text = plan.contents.summary.embedding.is_none();
    if is_built_here && matches!(job.origin, Origin::Hub { .. }) {
        defaults.add_if_unset("model.revision", &job.spec.model.revision, "main");
    }
    defaults.add_target();
    if is_built_here {
        defaults.add_quantization();
    }
    if generates_text {
        defaults.add_if_unset("quantization.kv_cache", &job.spec.quantization.kv_cache, plan.load.kv_cache);
    }
    if is_built_here {
        defaults.add_gate_limits();
        defaults.add_if_unset("validate.tokens", &job.spec.validate.tokens, gate_tokens);
    }
    if let Some(eval) = &job.spec.validate.eval {
        defaults.add_if_unset("validate.eval.metric", &eval.metric, DEFAULT_EVAL_METRIC);
        defaults.add_if_unset("validate.eval.max_regression", &eval.max_regression, DEFAULT_MAX_REGRESSION);
    }
    if let (PlannedKind::Embedded, Some(serve)) = (&plan.kind, &job.spec.serve)
        && generates_text
    {
        let size = ByteSize(plan.serving.prefix_cache_bytes).to_string();
        defaults.add_if_unset("serve.prefix_cache", &serve.prefix_cache, size);
    }
    defaults.values
}

struct Defaults<'a> {
    job: &'a Job,
    plan: &'a Plan,
    values: Map<String, Value>,
}

impl Defaults<'_> {
    /// A null value is left out.
    fn add(&mut self, key: &str, value: impl Serialize) {
        let value = json!(value);
        if !value.is_null() {
            self.values.insert(key.into(), value);
        }
    }

    fn add_if_unset<T>(&mut self, key: &str, spec_value: &Option<T>, value: impl Serialize) {
        if spec_value.is_none() {
            self.add(key, value);
        }
    }

    fn export_scheme(&self) -> Option<Scheme> {
        match &self.plan.choices.output {
            CompileOutput::Export { export, .. } => Some(export.artifact.scheme),
            CompileOutput::Gguf { .. } | CompileOutput::Unchanged => None,
        }
    }

    fn add_target(&mut self) {
        let Plan { load, placement, .. } = self.plan;
        let target = &self.job.spec.target;
        if matches!(target.hardware, None | Some(Hardware::Auto)) {
            self.add("target.hardware", placement.hardware);
        }
        self.add_if_unset("target.runtime", &target.runtime, placement.runtime);
        self.add_if_unset("target.batch_size", &target.batch_size, load.batch_size);
        self.add_if_unset("target.sequence_length", &target.sequence_length, load.sequence_length);
        self.add_if_unset("target.dtype", &target.dtype, self.export_scheme().map(|scheme| scheme.dtype));
        if self.job.spec.parallelism.layout.is_some() {
            self.add("parallelism.tensor", placement.parallelism.tensor);
            self.add("parallelism.pipeline", placement.parallelism.pipeline);
        }
    }

    fn add_quantization(&mut self) {
        let choices = &self.plan.choices;
        let spec = &self.job.spec.quantization;
        let mut rounds_weights = false;
        let mut symmetric = spec.group_size.map(|_| true);
        match &choices.output {
            CompileOutput::Unchanged => {}
            CompileOutput::Gguf { precision, .. } if precision.as_stored => {
                self.add_if_unset("quantization.weights", &spec.weights, "as stored");
            }
            CompileOutput::Gguf { .. } => {
                self.add_if_unset("quantization.weights", &spec.weights, "int8");
                rounds_weights = spec.weights.is_none_or(|weights| weights.format().bits() < 16);
            }
            CompileOutput::Export { export, .. } if export.artifact.scheme.as_stored => {
                self.add_if_unset("quantization.weights", &spec.weights, "as stored");
            }
            CompileOutput::Export { export, .. } => {
                let scheme = export.artifact.scheme;
                let weights = scheme.weights.map_or(json!(scheme.dtype), |plain| json!(plain.numbers));
                self.add_if_unset("quantization.weights", &spec.weights, weights);
                rounds_weights = scheme.weights.is_some();
                if let Some(plain @ PlainQuant { granularity: Granularity::Group(size), .. }) = scheme.weights
                {
                    self.add_if_unset("quantization.group_size", &spec.group_size, size);
                    symmetric = Some(plain.symmetric);
                }
            }
        }
        if rounds_weights {
            self.add_if_unset("quantization.method", &spec.method, choices.method());
        }
        self.add_if_unset("quantization.symmetric", &spec.symmetric, symmetric);
        if let Some(rounding) = &choices.rounding {
            if rounding.method == Method::Gptq {
                self.add_if_unset("quantization.correct_drift", &spec.correct_drift, rounding.corrects_drift);
            }
            self.add_if_unset("quantization.alpha", &spec.alpha, rounding.alpha);
        }
        let tokens = choices.calibration_tokens();
        if tokens > 0 {
            let spec_tokens = spec.calibration.as_ref().and_then(|calibration| calibration.tokens);
            self.add_if_unset("quantization.calibration.tokens", &spec_tokens, tokens);
        }
    }

    fn add_gate_limits(&mut self) {
        let Plan { limits, choices, contents, provenance, .. } = self.plan;
        let validate = &self.job.spec.validate;
        let generates_text = contents.summary.embedding.is_none();
        let has_reference = choices.is_compiled() || provenance.reference.is_some();
        if has_reference && generates_text {
            self.add_if_unset("validate.max_kl", &validate.max_kl, limits.max_kl);
            self.add_if_unset("validate.max_kl_p99", &validate.max_kl_p99, limits.max_kl_p99);
            self.add_if_unset("validate.min_top1", &validate.min_top1, limits.min_top1);
        }
        if generates_text {
            self.add_if_unset("validate.max_perplexity", &validate.max_perplexity, limits.max_perplexity);
        }
        if has_reference {
            self.add_if_unset("validate.min_cosine", &validate.min_cosine, limits.min_cosine);
            self.add_if_unset("validate.max_score_error", &validate.max_score_error, limits.max_score_error);
            self.add_if_unset("validate.min_order", &validate.min_order, limits.min_order);
        }
    }
}
