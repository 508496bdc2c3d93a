//! The `config.json` of `transformers` for an artifact.

use enginery_model::files::WEIGHTS_KEY;
use enginery_model::{Description, Rope, RopeScaling};
use serde_json::{Map, Value, json};

use super::artifact::ExportLayout;

/// The checkpoint's config, changed to describe the artifact to any version of `transformers`.
pub fn portable(
    original: &Map<String, Value>,
    model: &Description,
    artifact: &ExportLayout,
) -> Map<String, Value> {
    let mut config = original.clone();
    describe_artifact(&mut config, model, artifact);
    if let Some(rope) = &model.rope {
        set_rope_keys(&mut config, model, rope);
    }
    // Meta's own checkpoints name no architecture.
    if model.family == "llama" && !config.get("architectures").is_some_and(Value::is_array) {
        config.insert("architectures".into(), json!(["LlamaForCausalLM"]));
    }
    config
}

/// Replaces what the config says about the checkpoint's files with what holds for the artifact's.
pub fn describe_artifact(config: &mut Map<String, Value>, model: &Description, artifact: &ExportLayout) {
    for key in ["quantization_config", "compression_config", "auto_map", WEIGHTS_KEY] {
        config.shift_remove(key);
    }
    let vocabulary_key = if model.family == "chatglm" { "padded_vocab_size" } else { "vocab_size" };
    config.insert("dtype".into(), json!(artifact.scheme.dtype));
    config.insert("torch_dtype".into(), json!(artifact.scheme.dtype));
    config.insert("tie_word_embeddings".into(), artifact.split.shares_head.into());
    config.insert(vocabulary_key.into(), model.vocabulary.into());
}

/// Writes the rotary settings under their older keys, which every version of `transformers` reads. An old version would
/// ignore the newer `rope_parameters`, and take its defaults.
fn set_rope_keys(config: &mut Map<String, Value>, model: &Description, rope: &Rope) {
    let scaling = rope_scaling(&rope.scaling).unwrap_or_else(|| long_rope_scaling(config));
    let mut set = |key: &str, value: Value| config.insert(key.into(), value);
    set("rope_theta", rope.base.into());
    if rope.features < model.attention().head_size {
        set("partial_rotary_factor", (rope.features as f64 / model.attention().head_size as f64).into());
    }
    if let Some(base) = model.window.as_ref().and_then(|window| window.rope.as_ref()).map(|rope| rope.base) {
        set("rope_local_base_freq", base.into());
    }
    if let RopeScaling::LongRope { original_positions, .. } = rope.scaling {
        set("original_max_position_embeddings", (original_positions as usize).into());
    }
    set("rope_scaling", scaling);
    config.shift_remove("rope_parameters");
}

/// Copies LongRoPE's factors from the checkpoint's config.
fn long_rope_scaling(config: &Map<String, Value>) -> Value {
    let original = ["rope_scaling", "rope_parameters"].iter().find_map(|key| config.get(*key)?.as_object());
    let mut scaling = json!({ "type": "longrope" });
    for key in ["short_factor", "long_factor", "factor", "attention_factor"] {
        if let Some(value) = original.and_then(|original| original.get(key)) {
            scaling[key] = value.clone();
        }
    }
    scaling
}

/// Returns the config's value for `rope_scaling`. It is `None` for LongRoPE, because a description may have only one of
/// LongRoPE's two sets of factors.
pub fn rope_scaling(scaling: &RopeScaling) -> Option<Value> {
    Some(match *scaling {
        RopeScaling::None => Value::Null,
        RopeScaling::Linear { factor } => {
            json!({ "rope_type": "linear", "type": "linear", "factor": factor })
        }
        RopeScaling::Llama3 { factor, low, high, original_positions } => json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high,
            "original_max_position_embeddings": original_positions as usize,
        }),
        RopeScaling::Yarn { factor, original_positions, attention_factor, truncate, ramp } => {
            let mut yarn = json!({
                "rope_type": "yarn", "factor": factor, "attention_factor": attention_factor,
                "original_max_position_embeddings": original_positions as usize,
            });
            if !ramp.is_usual() {
                yarn["beta_fast"] = ramp.beta_fast.into();
                yarn["beta_slow"] = ramp.beta_slow.into();
            }
            if !truncate {
                yarn["truncate"] = false.into();
            }
            yarn
        }
        RopeScaling::LongRope { .. } | RopeScaling::Proportional { .. } => return None,
    })
}
