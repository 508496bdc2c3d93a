//! SmolLM3 is Llama without rotary positions in every fourth layer.

use serde_json::{Value, json};

use super::{Family, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture, Op, RopePairing};

pub const FAMILIES: &[Family] = &[Family::new("smollm3", describe, &[llama::locate])];

const GGUF: GgufArchitecture =
    GgufArchitecture { pairs: RopePairing::Neighbours, ..GgufArchitecture::named("smollm3") };
/// llama.cpp leaves out the positions in the last of every so many layers, whatever the file says.
const NO_ROPE_PERIOD: usize = 4;

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
    }));
    config.require("attention_bias", json!(false));
    config.require("mlp_bias", json!(false));
    let mut transformer = common::rotary_decoder(config, GGUF);
    require_usual_rope_layers(config, transformer.layer_count);

    let uses_window = config.flag("use_sliding_window");
    let windowed_layers =
        common::windowed_layers(config, transformer.layer_count, |layer| uses_window && skips_rope(layer));
    common::read_window(config, &mut transformer, windowed_layers);
    transformer.finish_with(|layer, ops| {
        if let Op::Attention(attention) = &mut ops.mixer {
            attention.skips_rope = skips_rope(layer);
        }
    })
}

fn skips_rope(layer: usize) -> bool {
    (layer + 1).is_multiple_of(NO_ROPE_PERIOD)
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that has positions. It may list more layers than there are.
fn require_usual_rope_layers(config: &mut Config, layer_count: usize) {
    const KEY: &str = "no_rope_layers";
    let Some(listed) = config.get(KEY) else {
        return config.require("no_rope_layer_interval", json!(NO_ROPE_PERIOD));
    };
    let usual: Vec<Value> = (0..layer_count).map(|layer| u8::from(!skips_rope(layer)).into()).collect();
    if !listed.as_array().is_some_and(|listed| listed.starts_with(&usual)) {
        config.refuse_ignored(KEY, &listed, &usual.into());
    }
}
