//! The values that a plan has chosen for the keys that a spec leaves out.

use bytesize::ByteSize;
use enginery_compiler::calibrate::Method;
use enginery_compiler::quantize::Span;
use enginery_gate::Metric;
use enginery_spec::{Hardware, Job, Origin};
use serde_json::{Map, Value, json};

use crate::{MAX_REGRESSION, Plan};

impl Plan {
    /// `tokens` are those that the gate compares.
    pub(super) fn defaults(&self, job: &Job, tokens: Option<usize>, is_prebuilt: bool) -> Map<String, Value> {
        let chosen = self.candidates(job, tokens).into_iter().filter(|(key, is_chosen, value)| {
            *is_chosen && !value.is_null() && self.applies(key, is_prebuilt)
        });
        chosen.map(|(key, _, value)| (key.into(), value)).collect()
    }

    /// Whether a default of this key has any effect.
    fn applies(&self, key: &str, is_prebuilt: bool) -> bool {
        let (embeds, is_compiled) = (self.contents.summary.embedding.is_some(), self.choices.is_compiled());
        let has_reference = is_compiled || self.reference.is_some();
        match key {
            "quantization.kv_cache" | "serve.prefix_cache" => !embeds,
            _ if ["target.", "parallelism.", "validate.eval"].iter().any(|start| key.starts_with(start)) => {
                true
            }
            _ if is_prebuilt => false,
            "quantization.weights" | "quantization.method" => is_compiled,
            "validate.max_kl" | "validate.max_kl_p99" | "validate.min_top1" => has_reference && !embeds,
            "validate.max_perplexity" => !embeds,
            "validate.min_cosine" => has_reference,
            _ => true,
        }
    }

    /// Each key, whether it was left out, and its value.
    fn candidates(&self, job: &Job, tokens: Option<usize>) -> Vec<(&'static str, bool, Value)> {
        let Self { load, limits, choices, placement, .. } = self;
        let (target, quantization, validate) = (&job.spec.target, &job.spec.quantization, &job.spec.validate);
        let (own, tuning) = (validate.eval.as_ref(), choices.tuning.as_ref());
        let scheme = choices.export.as_ref().map(|(export, _)| export.artifact.scheme);
        let as_stored =
            choices.precision.is_some_and(|all| all.as_stored) || scheme.is_some_and(|all| all.as_stored);
        let (rounds, weights) = match scheme {
            Some(scheme) => (
                scheme.weights.is_some(),
                scheme.weights.map_or(json!(scheme.dtype), |plain| json!(plain.numbers)),
            ),
            None => (quantization.weights.is_none_or(|weights| weights.format().bits() < 16), json!("int8")),
        };
        let groups = scheme.and_then(|scheme| scheme.weights).filter(|_| !as_stored).and_then(|plain| {
            match plain.span {
                Span::Group(size) => Some((size, plain.symmetric)),
                _ => None,
            }
        });
        let is_auto = job.spec.parallelism.layout.is_some();
        vec![
            (
                "model.revision",
                matches!(job.origin, Origin::Hub { .. }) && job.spec.model.revision.is_none(),
                json!("main"),
            ),
            (
                "target.hardware",
                target.hardware.is_none_or(|own| own == Hardware::Auto),
                json!(placement.hardware),
            ),
            ("target.runtime", target.runtime.is_none(), json!(placement.runtime)),
            ("target.batch_size", target.batch_size.is_none(), json!(load.batch_size)),
            ("target.sequence_length", target.sequence_length.is_none(), json!(load.sequence_length)),
            ("target.dtype", target.dtype.is_none(), json!(scheme.map(|scheme| scheme.dtype))),
            ("parallelism.tensor", is_auto, json!(placement.parallelism.tensor)),
            ("parallelism.pipeline", is_auto, json!(placement.parallelism.pipeline)),
            (
                "quantization.weights",
                quantization.weights.is_none(),
                if as_stored { json!("as stored") } else { weights },
            ),
            (
                "quantization.group_size",
                quantization.group_size.is_none(),
                json!(groups.map(|(size, _)| size)),
            ),
            (
                "quantization.method",
                rounds && !as_stored && quantization.method.is_none(),
                json!(tuning.map_or(Method::Rtn, |tuning| tuning.method)),
            ),
            (
                "quantization.symmetric",
                (quantization.group_size.is_some() || groups.is_some()) && quantization.symmetric.is_none(),
                json!(groups.is_none_or(|(_, symmetric)| symmetric)),
            ),
            (
                "quantization.correct_drift",
                quantization.correct_drift.is_none(),
                json!(
                    tuning.filter(|tuning| tuning.method == Method::Gptq).map(|tuning| tuning.corrects_drift)
                ),
            ),
            (
                "quantization.alpha",
                quantization.alpha.is_none(),
                json!(tuning.and_then(|tuning| tuning.alpha)),
            ),
            (
                "quantization.calibration.tokens",
                choices.tokens() > 0
                    && quantization.calibration.as_ref().is_none_or(|own| own.tokens.is_none()),
                json!(choices.tokens()),
            ),
            ("quantization.kv_cache", quantization.kv_cache.is_none(), json!(load.kv_cache)),
            ("validate.max_kl", validate.max_kl.is_none(), json!(limits.max_kl)),
            ("validate.max_kl_p99", validate.max_kl_p99.is_none(), json!(limits.max_kl_p99)),
            ("validate.min_top1", validate.min_top1.is_none(), json!(limits.min_top1)),
            ("validate.max_perplexity", validate.max_perplexity.is_none(), json!(limits.max_perplexity)),
            ("validate.min_cosine", validate.min_cosine.is_none(), json!(limits.min_cosine)),
            ("validate.tokens", validate.tokens.is_none(), json!(tokens)),
            ("validate.eval.metric", own.is_some_and(|own| own.metric.is_none()), json!(Metric::Contains)),
            (
                "validate.eval.max_regression",
                own.is_some_and(|own| own.max_regression.is_none()),
                json!(MAX_REGRESSION),
            ),
            (
                "serve.prefix_cache",
                self.export.is_none()
                    && job.spec.serve.as_ref().is_some_and(|serve| serve.prefix_cache.is_none()),
                json!(ByteSize(self.serving.prefix_cache_bytes).to_string()),
            ),
        ]
    }
}
