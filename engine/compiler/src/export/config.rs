//! The `config.json` of `transformers` for an artifact.

use enginery_model::files::WEIGHTS_KEY;
use enginery_model::{Description, RopeScaling};
use serde_json::{Map, Value, json};

use super::Artifact;

/// Rotary positions get their older spelling, which every version reads: one that meets the newer takes its defaults.
pub fn portable(
    original: &Map<String, Value>,
    model: &Description,
    artifact: &Artifact,
) -> Map<String, Value> {
    let mut config = original.clone();
    for key in ["quantization_config", "compression_config", "auto_map", WEIGHTS_KEY] {
        config.shift_remove(key);
    }
    let size = if model.family == "chatglm" { "padded_vocab_size" } else { "vocab_size" };
    let mut set = |key: &str, value: Value| config.insert(key.into(), value);
    set("dtype", json!(artifact.scheme.dtype));
    set("torch_dtype", json!(artifact.scheme.dtype));
    set("tie_word_embeddings", artifact.split.shares_head.into());
    set(size, model.vocabulary.into());
    if let Some(rope) = &model.rope {
        set("rope_theta", rope.base.into());
        if rope.features < model.head_size {
            set("partial_rotary_factor", (rope.features as f64 / model.head_size as f64).into());
        }
        if let Some(base) = model.window.as_ref().and_then(|window| window.rope_base) {
            set("rope_local_base_freq", base.into());
        }
        let listed = || {
            let own =
                ["rope_scaling", "rope_parameters"].iter().find_map(|key| original.get(*key)?.as_object());
            let factors = |key: &str| own.and_then(|own| own.get(key)).cloned();
            let mut all = json!({ "type": "longrope" });
            for key in ["short_factor", "long_factor", "factor", "attention_factor"] {
                factors(key).into_iter().for_each(|value| all[key] = value);
            }
            all
        };
        if let RopeScaling::LongRope { original_positions, .. } = rope.scaling {
            set("original_max_position_embeddings", (original_positions as usize).into());
        }
        set("rope_scaling", scaling(&rope.scaling).unwrap_or_else(listed));
        config.shift_remove("rope_parameters");
    }
    // Meta's folders name none.
    if model.family == "llama" && !config.get("architectures").is_some_and(Value::is_array) {
        config.insert("architectures".into(), json!(["LlamaForCausalLM"]));
    }
    config
}

/// `None` for LongRoPE, of whose two sets of factors a description has only one.
pub fn scaling(scaling: &RopeScaling) -> Option<Value> {
    Some(match *scaling {
        RopeScaling::None => Value::Null,
        RopeScaling::Linear { factor } => {
            json!({ "rope_type": "linear", "type": "linear", "factor": factor })
        }
        RopeScaling::Llama3 { factor, low, high, original_positions } => json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high,
            "original_max_position_embeddings": original_positions as usize,
        }),
        RopeScaling::Yarn { factor, original_positions, attention_factor } => json!({
            "rope_type": "yarn", "factor": factor, "attention_factor": attention_factor,
            "original_max_position_embeddings": original_positions as usize,
        }),
        RopeScaling::LongRope { .. } => return None,
    })
}
