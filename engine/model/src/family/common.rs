//! The parts of a config that most families read in the same way.

use serde_json::{Value, json};

use super::rope_config::{RotatedShare, with_rope};
use crate::config::{Config, MAX_COUNT, MAX_POSITIONS, MAX_WIDTH};
use crate::{
    Activation, Description, Experts, GgufArchitecture, Norm, NormPlace, RopePairing, SlidingWindow,
};

const MAX_HEAD_SIZE: usize = 1024;

/// Reads the sizes under Llama's keys, and describes Llama's layers without any position encoding.
pub fn base_description(config: &mut Config, gguf: GgufArchitecture) -> Description {
    let hidden = config.size("hidden_size", None, MAX_WIDTH);
    let heads = config.size("num_attention_heads", None, MAX_COUNT);
    Description {
        family: "",
        gguf,
        vocabulary: config.size("vocab_size", None, MAX_WIDTH),
        hidden,
        layers: config.size("num_hidden_layers", None, MAX_COUNT),
        heads,
        kv_heads: config.size("num_key_value_heads", Some(heads), MAX_COUNT),
        head_size: config.size("head_dim", Some(hidden / heads), MAX_HEAD_SIZE),
        feed_forward: config.size("intermediate_size", Some(4 * hidden), MAX_WIDTH),
        positions: config.size("max_position_embeddings", Some(2048), MAX_POSITIONS),
        norm: Norm::Rms,
        norm_place: NormPlace::Before,
        norm_epsilon: config.number("rms_norm_eps").unwrap_or(1e-6),
        head_norms: false,
        embedding_norm: false,
        rope: None,
        learned_positions: false,
        token_types: 0,
        alibi: false,
        window: None,
        activation: Activation::Silu,
        gated: true,
        experts: None,
        tied_head: config.flag("tie_word_embeddings"),
        attention_bias: false,
        output_bias: false,
        feed_forward_bias: false,
        scales: Default::default(),
        caps: Default::default(),
        soft_prompt: 0,
        embedding: None,
    }
}

/// Describes a model like Llama: SiLU, and rotary positions on whole heads.
pub fn rotary_decoder(config: &mut Config, gguf: GgufArchitecture) -> Description {
    require_silu(config);
    let model = base_description(config, gguf);
    with_rope(model, config, RotatedShare::Whole, RopePairing::Halves)
}

/// Describes a model like GPT-2 or BERT: GELU without a gate, layer norms, and a bias everywhere.
pub fn layer_norm_transformer(config: &mut Config, gguf: GgufArchitecture) -> Description {
    config.discard(&["num_key_value_heads", "head_dim"]);
    let model = Description {
        norm: Norm::Layer,
        activation: read_gelu(config),
        gated: false,
        attention_bias: true,
        output_bias: true,
        feed_forward_bias: true,
        ..base_description(config, gguf)
    };
    require_plain_heads(config, &model);
    model
}

pub fn require_silu(config: &mut Config) {
    config.require("hidden_act", json!(["silu", "swish"]));
}

/// Reads which form of GELU the model has. llama.cpp has only the tanh form, which is within 0.0005 of the exact one.
/// The reference, our own forward pass, can compute either form.
pub fn read_gelu(config: &mut Config) -> Activation {
    const TANH: [&str; 5] =
        ["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate"];
    const EXACT: [&str; 2] = ["gelu", "gelu_python"];
    config.require("hidden_act", json!([&TANH[..], &EXACT].concat()));
    match config.peek("hidden_act").and_then(Value::as_str) {
        Some(name) if EXACT.contains(&name) => Activation::Gelu,
        _ => Activation::GeluTanh,
    }
}

/// Refuses heads that do not add up to the hidden size, for an architecture in which llama.cpp derives the head
/// size from it.
pub fn require_plain_heads(config: &mut Config, model: &Description) {
    if model.heads * model.head_size != model.hidden {
        let cause = format!(
            "{} heads of {} do not make the hidden size {}",
            model.heads, model.head_size, model.hidden
        );
        config.refuse(cause, "the runtime needs that in this architecture");
    }
}

pub fn read_experts(config: &mut Config) -> Option<Experts> {
    config.alias("num_local_experts", "num_experts");
    // Only Qwen's router can skip normalizing its weights. In other families only an override has this key.
    if config.is_overridden("norm_topk_prob") {
        config.require_on("norm_topk_prob");
    }
    Some(Experts {
        count: config.size("num_local_experts", Some(8), MAX_COUNT),
        used: config.size("num_experts_per_tok", Some(2), MAX_COUNT),
    })
}

/// The sliding window, if the config has one and any of the `layers` uses it.
pub fn read_window(config: &mut Config, layers: Vec<bool>) -> Option<SlidingWindow> {
    if config.get("sliding_window").is_none() || !layers.contains(&true) {
        return None;
    }
    Some(SlidingWindow { size: config.size("sliding_window", None, MAX_POSITIONS), layers, rope_base: None })
}

/// For each layer, whether it has the sliding window: as `layer_types` lists it, or else as `by_default` says.
pub fn windowed_layers(
    config: &mut Config,
    layer_count: usize,
    by_default: impl Fn(usize) -> bool,
) -> Vec<bool> {
    let Some(layer_types) = config.get("layer_types") else {
        return (0..layer_count).map(by_default).collect();
    };
    if let Some(types) = layer_types.as_array()
        && types.len() == layer_count
        && types.iter().all(|name| name == "full_attention" || name == "sliding_attention")
    {
        return types.iter().map(|name| name == "sliding_attention").collect();
    }
    let expected = format!("{layer_count} of full_attention or sliding_attention");
    config.refuse_malformed("layer_types", &expected, Some(layer_types));
    vec![false; layer_count]
}
