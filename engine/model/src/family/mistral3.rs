//! Ministral 3 is Mistral with queries that grow with their position. The multimodal `mistral3` holds either that or,
//! as in Mistral Small 3.1, a plain Mistral.

use serde_json::{Value, json};

use super::{Family, common, llama, mistral};
use crate::config::{Config, MAX_POSITIONS};
use crate::{Description, GgufArchitecture, QueryTemperature, Rope, RopeScaling};

pub const FAMILIES: &[Family] = &[
    Family::new("ministral3", describe_ministral, &[llama::locate]),
    Family::new("ministral3", describe_with_vision, &[llama::locate]).multimodal("mistral3"),
];

const GGUF: GgufArchitecture = GgufArchitecture { name: "mistral3", divisors: &[], ..llama::GGUF };

fn describe_with_vision(config: &mut Config) -> Description {
    config.set_defaults(json!({ "tie_word_embeddings": true }));
    match common::text_model_type(config, &["mistral", "ministral3"]) {
        "ministral3" => describe_ministral(config),
        _ => {
            // Inside another model, `transformers` does not take a Mistral with this key for a Ministral.
            config.discard(&["layer_types"]);
            mistral::describe_mistral(config).finish()
        }
    }
}

fn describe_ministral(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
    }));
    let mut transformer = common::rotary_decoder(config, GGUF);
    let all_layers = vec![true; transformer.layer_count];
    common::read_window(config, &mut transformer, all_layers);
    transformer.attention.temperature = read_temperature(config, &transformer.model);
    transformer.finish()
}

fn read_temperature(config: &mut Config, model: &Description) -> Option<QueryTemperature> {
    const STRENGTH: &str = "llama_4_scaling_beta";
    const PERIOD: &str = "original_max_position_embeddings";
    let strength = rope_setting(config, STRENGTH);
    if strength.as_ref().and_then(Value::as_f64) == Some(0.0) {
        return None;
    }
    let strength = config.require_positive(&format!("rope_parameters.{STRENGTH}"), strength);
    // llama.cpp has one key for this period and for YaRN's original length, as the config does.
    let period = match model.rope {
        Some(Rope { scaling: RopeScaling::Yarn { original_positions, .. }, .. }) => original_positions,
        _ => config.require_positive(&format!("rope_parameters.{PERIOD}"), rope_setting(config, PERIOD)),
    };
    Some(QueryTemperature { strength, period: (period as usize).clamp(1, MAX_POSITIONS) })
}

/// A value among the rotary settings, under either of their names.
fn rope_setting(config: &Config, key: &str) -> Option<Value> {
    ["rope_scaling", "rope_parameters"]
        .into_iter()
        .find_map(|settings| config.peek(settings)?.get(key).cloned())
}
