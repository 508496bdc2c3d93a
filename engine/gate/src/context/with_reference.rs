//! The check `context` for an engine that has a reference.
//!
//! Where it can, the reference runs the engine's own rounded weights under the model's settings. What is left of the
//! difference is then as small at four bits as at eight.

use std::sync::Arc;

use enginery_model::text::TextProcessor;
use enginery_model::{Description, Result, Weights};
use enginery_reference::Reference;
use enginery_runtime::llama::LlamaModel;
use enginery_runtime::{KvCache, Load};

use super::shared::{SHORTEN_HINT, first_failure_or_first, lengths_to_test, with_state_check};
use super::spread_text::{BridgeToken, SpreadText};
use super::tail_text::TailText;
use crate::check::{Check, CheckName};
use crate::setup::GateSetup;
use crate::statistics::{compare_logits, mean_kl, vector_similarity};
use crate::verdict::Verdict;
use crate::weights::gguf::GgufWeights;

/// A text with gaps is noisier than a plain one, so its KL may be this many times the limit of `conversion`.
const CONVERSION_LIMIT_FACTOR: f64 = 2.0;
/// The KL of a text with gaps may also be this many times the KL that rounding alone is seen to cause, if that gives a
/// higher limit.
const NOISE_FACTOR: f64 = 4.0;
/// Rotary angles are products in float32, so two sound programs drift apart as positions grow. This much KL is
/// allowed for that at [`ANGLE_DRIFT_POSITIONS`], and the allowance grows with the square of the length.
const ANGLE_DRIFT_KL: f64 = 0.0002;
const ANGLE_DRIFT_POSITIONS: f64 = 131_072.0;
/// The limit for an embedding model, against the reference with the engine's rounded weights.
const MIN_COSINE: f64 = 0.99;

/// The weights that the reference runs for this check.
#[derive(Clone, Copy)]
pub enum ContextReference<'a> {
    /// The engine's own weights, with activations rounded as its kernels round them.
    Rounded(&'a GgufWeights<'a>),
    /// The model's original weights, for a ready GGUF whose tensors are not laid out as the reference reads them.
    Original(&'a dyn Weights),
}

impl<'a> ContextReference<'a> {
    fn forward_pass(self) -> Reference<'a> {
        match self {
            Self::Rounded(weights) => Reference::simulating(weights),
            Self::Original(weights) => Reference::new(weights),
        }
    }

    fn description(self) -> &'a Description {
        match self {
            Self::Rounded(weights) => weights.description(),
            Self::Original(weights) => weights.description(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Rounded(_) => "the reference with the same rounded weights",
            Self::Original(_) => "the reference",
        }
    }
}

/// A text, with the reference's last hidden states for it.
struct Sample {
    text: SpreadText,
    states: Vec<f32>,
}

impl Sample {
    fn compute(text: SpreadText, reference: ContextReference) -> Result<Self> {
        let states = text.reference_states(reference.forward_pass())?;
        Ok(Self { text, states })
    }
}

enum ExpectedOutputs {
    Logits {
        /// A text without gaps, which shows the usual noise. It is left out if `conversion` gives that figure.
        without_gaps: Option<Sample>,
        /// A text for each length to test, in rising order.
        with_gaps: Vec<Sample>,
        /// A long text without gaps, if the model has a recurrent state.
        after_lead_in: Option<Sample>,
    },
    Vector {
        text: TailText,
        vector: Vec<f32>,
    },
}

/// The reference's side of the check, which is computed before the engine is loaded.
pub struct ContextComparison<'a> {
    reference: ContextReference<'a>,
    expected: ExpectedOutputs,
}

impl<'a> ContextComparison<'a> {
    pub fn prepare(
        reference: ContextReference<'a>,
        text: &TextProcessor,
        served_length: usize,
        has_conversion_check: bool,
    ) -> Result<Self> {
        let model = reference.description();
        if model.embedding.is_some() {
            let text = TailText::new(text, served_length)?;
            let vector = text.reference_vector(reference.forward_pass())?;
            return Ok(Self { reference, expected: ExpectedOutputs::Vector { text, vector } });
        }

        let lengths = lengths_to_test(served_length, model.short_rope_positions(), model.soft_prompt);
        let mut without_gaps = None;
        if !has_conversion_check {
            without_gaps = Some(Sample::compute(SpreadText::without_gaps(text, lengths[0])?, reference)?);
        }
        let mut with_gaps = Vec::new();
        for length in lengths {
            with_gaps.push(Sample::compute(SpreadText::with_gaps(text, length)?, reference)?);
        }
        let mut after_lead_in = None;
        if model.is_recurrent() {
            after_lead_in =
                Some(Sample::compute(SpreadText::after_lead_in(text, served_length)?, reference)?);
        }
        Ok(Self { reference, expected: ExpectedOutputs::Logits { without_gaps, with_gaps, after_lead_in } })
    }

    /// Runs the engine on the prepared texts, and adds the check.
    pub fn add_check(&self, setup: &GateSetup, model: &Arc<LlamaModel>, verdict: &mut Verdict) -> Result<()> {
        let runner = SampleRunner { reference: self.reference, setup, model };
        let check = match &self.expected {
            ExpectedOutputs::Vector { text, vector } => runner.check_vector(text, vector)?,
            ExpectedOutputs::Logits { without_gaps, with_gaps, after_lead_in } => {
                let kl_without_gaps = match without_gaps {
                    Some(sample) => runner.measure_kl(sample, runner.unquantized_kv_cache())?,
                    None => verdict.find(CheckName::Conversion).and_then(|check| check.value).unwrap_or(0.0),
                };
                let mut check = runner.check_logits(with_gaps, kl_without_gaps)?;
                if let Some(sample) = after_lead_in {
                    let kv_cache = runner.unquantized_kv_cache();
                    let in_a_row =
                        runner.check_sample(sample, kv_cache, runner.base_limit(kl_without_gaps))?;
                    check = with_state_check(check, in_a_row, sample.text.span());
                }
                check
            }
        };
        verdict.figures.reach = check.reach;
        verdict.add(check);
        Ok(())
    }
}

/// Runs texts on the engine, and compares the results with the reference's.
struct SampleRunner<'a> {
    reference: ContextReference<'a>,
    setup: &'a GateSetup<'a>,
    model: &'a Arc<LlamaModel>,
}

impl SampleRunner<'_> {
    /// Returns the served KV cache type, or float16 in place of a quantized one.
    fn unquantized_kv_cache(&self) -> KvCache {
        let served = self.setup.load.kv_cache;
        if served.is_quantized() { KvCache::Float16 } else { served }
    }

    fn base_limit(&self, kl_without_gaps: f64) -> f64 {
        (CONVERSION_LIMIT_FACTOR * self.setup.limits.max_conversion_kl).max(NOISE_FACTOR * kl_without_gaps)
    }

    fn check_logits(&self, samples: &[Sample], kl_without_gaps: f64) -> Result<Check> {
        let base_limit = self.base_limit(kl_without_gaps);
        let served_kv_cache = self.setup.load.kv_cache;
        let mut checks = Vec::new();
        for sample in samples.iter().rev() {
            checks.push(self.check_sample(sample, self.unquantized_kv_cache(), base_limit)?);
            // The noise of a quantized KV cache would hide a fault, so it has a run and a limit of its own.
            if served_kv_cache.is_quantized() {
                checks.push(self.check_sample(sample, served_kv_cache, base_limit)?);
            }
        }
        Ok(first_failure_or_first(checks))
    }

    fn check_sample(&self, sample: &Sample, kv_cache: KvCache, base_limit: f64) -> Result<Check> {
        let span = sample.text.span();
        let kl = self.measure_kl(sample, kv_cache)?;

        let mut limit = base_limit + ANGLE_DRIFT_KL * (span as f64 / ANGLE_DRIFT_POSITIONS).powi(2);
        if kv_cache.is_quantized() {
            limit += NOISE_FACTOR * self.setup.limits.max_kl;
        }
        // Measuring the noise takes another forward pass, so it is done only if the engine would otherwise fail. Few
        // sound engines need it.
        if kl > limit {
            limit = limit.max(NOISE_FACTOR * self.measure_rounding_noise(sample)?);
        }
        // The limit appears in the report, so it is rounded to five decimals.
        let limit = (limit * 1e5).round() / 1e5;

        let subject = format!(
            "{}, with the {kv_cache} KV cache, mean KL from {}",
            sample.text.describe(),
            self.reference.name()
        );
        let hint = if kv_cache.is_quantized() {
            format!("use more bits in `quantization.kv_cache`, or {SHORTEN_HINT}")
        } else {
            format!(
                "the runtime's sliding window or rotary scaling is not the model's: {SHORTEN_HINT}, or report it"
            )
        };
        Ok(Check::at_most(CheckName::Context, &subject, kl, limit, &hint).with_reach(span))
    }

    fn measure_kl(&self, sample: &Sample, kv_cache: KvCache) -> Result<f64> {
        let load = Load { kv_cache, ..self.setup.load };
        let engine_logits =
            sample.text.engine_logits(self.model, load, self.setup.threads, BridgeToken::Hidden)?;
        let reference_logits = self.reference.forward_pass().logits(&sample.states)?;
        Ok(mean_kl(&compare_logits(&reference_logits, &engine_logits, &sample.text.ids)))
    }

    /// Returns the KL that rounding alone causes on this text. Gaps confuse some models, which then magnify every
    /// rounding. The runtime has no part in the figure, so its faults cannot raise it.
    fn measure_rounding_noise(&self, sample: &Sample) -> Result<f64> {
        let ContextReference::Rounded(weights) = self.reference else { return Ok(self.setup.limits.max_kl) };
        let exact_states = sample.text.reference_states(Reference::new(weights))?;
        let exact_logits = Reference::new(weights).logits(&exact_states)?;
        let rounded_logits = self.reference.forward_pass().logits(&sample.states)?;
        Ok(mean_kl(&compare_logits(&exact_logits, &rounded_logits, &sample.text.ids)))
    }

    fn check_vector(&self, text: &TailText, reference_vector: &[f32]) -> Result<Check> {
        let limit = match self.reference {
            ContextReference::Rounded(_) => MIN_COSINE,
            // The rounding of the weights counts too, so the spec's limit applies if it is looser.
            ContextReference::Original(_) => {
                self.setup.limits.min_cosine.unwrap_or(MIN_COSINE).min(MIN_COSINE)
            }
        };
        let similarity = vector_similarity(&text.engine_vector(self.setup, self.model)?, reference_vector);
        let subject = format!("{}, the cosine similarity with {}", text.describe(), self.reference.name());
        let hint = format!("the runtime's last positions are not the model's: {SHORTEN_HINT}, or report it");
        Ok(Check::at_least(CheckName::Context, &subject, similarity, limit, &hint)
            .with_reach(text.end_position()))
    }
}
