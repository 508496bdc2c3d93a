//! Gemma 2, and what Gemma 3 shares with it: norms around each block, GELU, and a sliding window in most layers.

use serde_json::json;

use super::rope_config::{RotatedShare, with_rope};
use super::{Family, TensorLocation, Transformer, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture, NormPlace, Part, Role, RopePairing, SlidingWindow};

pub const FAMILIES: &[Family] = &[Family::new("gemma2", describe_gemma2, &[locate])];

/// The 27B models scale their attention differently, and llama.cpp recognizes them by their number of layers.
const GEMMA2_27B_LAYERS: usize = 46;

/// Reads what both versions share. Of every `window_period` layers, the last has no sliding window.
pub fn describe(
    config: &mut Config,
    gguf: GgufArchitecture,
    window_period: usize,
    layers_of_27b: usize,
) -> Transformer {
    config.set_defaults(json!({
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    }));
    config.alias("hidden_act", "hidden_activation");
    config.require("attention_bias", json!(false));
    let transformer = common::base_transformer(config, GgufArchitecture { applies_window: true, ..gguf });
    let mut transformer = with_rope(transformer, config, RotatedShare::Whole, RopePairing::Halves);

    let hidden = transformer.model.hidden;
    let attention = &mut transformer.attention;
    let query_scalar =
        if transformer.layer_count == layers_of_27b { hidden / attention.heads } else { attention.head_size };
    config.require("query_pre_attn_scalar", json!(query_scalar));
    attention.scale = Some((query_scalar as f64).powf(-0.5));

    let has_window = |layer: usize| !(layer + 1).is_multiple_of(window_period);
    let layers = common::windowed_layers(config, transformer.layer_count, has_window);
    common::read_window(config, &mut transformer, layers);
    transformer.norm_place = NormPlace::Around;
    transformer.mlp.activation = common::read_gelu(config);
    transformer.model.scales.lookup = Some((hidden as f64).sqrt());
    transformer.model.logit_cap = config.number("final_logit_softcapping");
    transformer
}

fn describe_gemma2(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }));
    config.require("use_bidirectional_attention", json!(false));
    // llama.cpp cannot turn these caps off.
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        if config.peek(key).is_none() {
            config.refuse_ignored(key, &json!(null), &json!("its default"));
        }
    }
    let gguf =
        GgufArchitecture { ties_head: true, scales_vectors: true, ..GgufArchitecture::named("gemma2") };
    let mut transformer = describe(config, gguf, 2, GEMMA2_27B_LAYERS);
    transformer.attention.score_cap = config.number("attn_logit_softcapping");
    let mut model = transformer.finish();
    // llama.cpp always has a window here, so the file must give it one that hides nothing.
    if model.window.is_none() {
        model.window = Some(SlidingWindow { size: model.positions, rope: None });
    }
    model
}

pub fn locate(model: &Description, role: Role) -> TensorLocation {
    let in_layer =
        |layer, module| TensorLocation::whole(model, role, format!("model.layers.{layer}.{module}"));
    let location = match role {
        Role::Weight { layer, part: Part::PostAttentionNorm } => in_layer(layer, "post_attention_layernorm"),
        Role::Weight { layer, part: Part::FeedForwardNorm } => in_layer(layer, "pre_feedforward_layernorm"),
        Role::Weight { layer, part: Part::PostFeedForwardNorm } => {
            in_layer(layer, "post_feedforward_layernorm")
        }
        _ => llama::locate(model, role),
    };
    // Gemma stores each weight of a norm minus one, so the one is added back.
    TensorLocation { offset: if role.is_norm() { 1.0 } else { 0.0 }, ..location }
}
