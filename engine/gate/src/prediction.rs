//! The part of the check `conversion` that is for a prediction layer.
//!
//! The model rejects every wrong draft, so a wrongly converted layer shows in no reply. It only makes replies slower.

use std::sync::Arc;

use enginery_model::Result;
use enginery_reference::Reference;
use enginery_runtime::llama::{LlamaModel, PredictingBackend};
use enginery_runtime::{KvCache, Load};

use crate::check::{Check, CheckName};
use crate::corpus::WINDOW_TOKENS;
use crate::setup::GateSetup;
use crate::statistics;
use crate::weights::gguf::GgufWeights;

/// Adds the prediction layer's result to the check that the model has passed. `rounded_states` are the reference's
/// last hidden states for `ids`, computed with the engine's weights.
pub fn extend_conversion_check(
    mut model_check: Check,
    setup: &GateSetup,
    model: &Arc<LlamaModel>,
    engine_weights: &GgufWeights,
    rounded_states: &[f32],
    ids: &[u32],
) -> Result<Check> {
    // A single token has no next one, from which the layer could predict.
    if ids.len() < 2 {
        return Ok(model_check);
    }
    // A quantized KV cache is the user's choice, and no fault of the conversion.
    let kv_cache = if setup.load.kv_cache.is_quantized() { KvCache::Float16 } else { setup.load.kv_cache };
    let load = Load { batch_size: 1, sequence_length: WINDOW_TOKENS, kv_cache, ..setup.load };
    let engine_logits = PredictingBackend::new(model, load, setup.threads)?.prediction_logits(ids)?;

    let reference = Reference::simulating(engine_weights);
    let reference_logits = reference.logits(&reference.prediction_states(ids, rounded_states)?)?;
    let scores = statistics::compare_logits(&reference_logits, &engine_logits, &ids[1..]);
    let layer_check = Check::at_most(
        CheckName::Conversion,
        "the prediction layer's mean KL from the reference with the same rounded weights",
        statistics::mean_kl(&scores),
        setup.limits.max_conversion_kl,
        "the runtime drafts otherwise than the checkpoint does: remove `serve.draft`, and report this",
    );
    if layer_check.passed != Some(true) {
        return Ok(layer_check);
    }
    model_check.detail = format!("{}; {}", model_check.detail, layer_check.detail);
    Ok(model_check)
}
