//! Reads Gemma 4's sliding window and rotary positions. Unlike other families, it takes no rotary setting from the
//! config's top level.

use serde_json::{Value, json};

use crate::config::{Config, MAX_POSITIONS, unknown_key_hint};
use crate::{Description, Rope, RopePairing, RopeScaling, SlidingWindow};

const KEY: &str = "rope_parameters";
const WINDOWED: &str = "sliding_attention";
const GLOBAL: &str = "full_attention";

/// `model` has its layers already.
pub fn read_positions(config: &mut Config, model: &mut Description) {
    config.require("rope_scaling", json!(null));
    let by_type = config.get(KEY).unwrap_or(json!({
        WINDOWED: { "rope_type": "default", "rope_theta": 1e4 },
        GLOBAL: { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
    }));
    for key in by_type.as_object().into_iter().flat_map(|settings| settings.keys()) {
        refuse_ineffective_override(config, KEY, key, &[WINDOWED, GLOBAL]);
    }
    let windowed_rope = read_rope(config, &by_type, WINDOWED, model.attention_by_window(true).head_size);
    let size = config.size("sliding_window", None, MAX_POSITIONS);
    model.window = Some(SlidingWindow { size, rope: Some(windowed_rope) });
    model.rope = Some(read_rope(config, &by_type, GLOBAL, model.attention_by_window(false).head_size));
}

fn read_rope(config: &mut Config, by_type: &Value, layer_type: &str, head_size: usize) -> Rope {
    let name = format!("{KEY}.{layer_type}");
    let settings = &by_type[layer_type];
    let mut known_keys = vec!["rope_type", "rope_theta"];
    let scaling = match settings["rope_type"].as_str() {
        // llama.cpp always divides the frequencies of the layers without a window, and never those of the others.
        Some("default") if layer_type == GLOBAL => {
            RopeScaling::Proportional { turning_pairs: head_size / 2, factor: 1.0 }
        }
        Some("default") => RopeScaling::None,
        Some("proportional") if layer_type == GLOBAL => {
            known_keys.extend(["partial_rotary_factor", "factor"]);
            read_proportional(config, &name, settings, head_size)
        }
        _ => {
            let expected = if layer_type == GLOBAL { "proportional or default" } else { "default" };
            config.refuse_malformed(
                &format!("{name}.rope_type"),
                expected,
                settings.get("rope_type").cloned(),
            );
            RopeScaling::None
        }
    };
    for key in settings.as_object().into_iter().flat_map(|settings| settings.keys()) {
        refuse_ineffective_override(config, &name, key, &known_keys);
    }
    if !head_size.is_multiple_of(2) {
        config.refuse(format!("rotary positions need an even head size, not {head_size}"), "correct it");
    }
    let base = config.require_positive(&format!("{name}.rope_theta"), settings.get("rope_theta").cloned());
    Rope { base, scaling, features: head_size, pairs: RopePairing::Halves }
}

fn read_proportional(config: &mut Config, name: &str, settings: &Value, head_size: usize) -> RopeScaling {
    let mut number_or_one = |key: &str| {
        let value = settings.get(key).cloned().unwrap_or(1.into());
        config.require_positive(&format!("{name}.{key}"), Some(value))
    };
    let factor = number_or_one("factor");
    let share = number_or_one("partial_rotary_factor");
    if share > 1.0 {
        config.refuse_malformed(&format!("{name}.partial_rotary_factor"), "at most 1", Some(share.into()));
    }
    RopeScaling::Proportional { turning_pairs: (share * head_size as f64) as usize / 2, factor }
}

/// A checkpoint's config may hold anything, but every key that a spec sets must take effect.
fn refuse_ineffective_override(config: &mut Config, object: &str, key: &str, known_keys: &[&str]) {
    if config.is_overridden(KEY) && !known_keys.contains(&key) {
        config.refuse(format!("`{object}.{key:.100}` has no effect"), unknown_key_hint(key, known_keys));
    }
}
