//! What most families read in the same way.

use serde_json::{Value, json};

use crate::config::{Config, MAX_COUNT, MAX_POSITIONS, MAX_WIDTH};
use crate::{Activation, Architecture, Description, Experts, Norm, NormPlace, Pairs, Window};

/// The sizes, under Llama's keys, and Llama's layers without their positions.
pub fn sizes(config: &mut Config, gguf: Architecture) -> Description {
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
        head_size: config.size("head_dim", Some(hidden / heads), 1024),
        feed_forward: config.size("intermediate_size", Some(4 * hidden), MAX_WIDTH),
        positions: config.size("max_position_embeddings", Some(2048), MAX_POSITIONS),
        norm: Norm::Rms,
        norm_place: NormPlace::Before,
        norm_epsilon: config.number("rms_norm_eps", 1e-6),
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

/// SiLU and rotary positions on whole heads.
pub fn modern(config: &mut Config, gguf: Architecture) -> Description {
    silu(config);
    sizes(config, gguf).with_rope(config, None, Pairs::Halves)
}

/// GELU without a gate, layer norms, and a bias everywhere.
pub fn classic(config: &mut Config, gguf: Architecture) -> Description {
    config.discard(&["num_key_value_heads", "head_dim"]);
    let model = Description {
        norm: Norm::Layer,
        activation: gelu(config),
        gated: false,
        attention_bias: true,
        output_bias: true,
        feed_forward_bias: true,
        ..sizes(config, gguf)
    };
    require_plain_heads(config, &model);
    model
}

pub fn silu(config: &mut Config) {
    config.require("hidden_act", json!(["silu", "swish"]));
}

/// llama.cpp has the tanh form only, which is within 0.0005 of the exact one. The reference computes either.
pub fn gelu(config: &mut Config) -> Activation {
    const TANH: [&str; 5] =
        ["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate"];
    const EXACT: [&str; 2] = ["gelu", "gelu_python"];
    config.require("hidden_act", json!([&TANH[..], &EXACT].concat()));
    match config.peek("hidden_act").and_then(Value::as_str) {
        Some(name) if EXACT.contains(&name) => Activation::Gelu,
        _ => Activation::GeluTanh,
    }
}

/// For an architecture in which llama.cpp takes the head size from the hidden size.
pub fn require_plain_heads(config: &mut Config, model: &Description) {
    if model.heads * model.head_size != model.hidden {
        let cause = format!(
            "{} heads of {} do not make the hidden size {}",
            model.heads, model.head_size, model.hidden
        );
        config.refuse(cause, "the runtime needs that in this architecture");
    }
}

pub fn experts(config: &mut Config) -> Option<Experts> {
    config.aliases(&[("num_local_experts", "num_experts")]);
    // Only Qwen's router can leave its weights as they are.
    if config.is_overridden("norm_topk_prob") {
        config.require_on("norm_topk_prob");
    }
    Some(Experts {
        count: config.size("num_local_experts", Some(8), MAX_COUNT),
        used: config.size("num_experts_per_tok", Some(2), MAX_COUNT),
    })
}

pub fn window(config: &mut Config, layers: Vec<bool>) -> Option<Window> {
    config.get("sliding_window").filter(|_| layers.contains(&true))?;
    Some(Window { size: config.size("sliding_window", None, MAX_POSITIONS), layers, rope_base: None })
}

/// Which layers have the window: those that the config lists, or else the `usual` ones.
pub fn windowed_layers(config: &mut Config, count: usize, usual: impl Fn(usize) -> bool) -> Vec<bool> {
    let Some(listed) = config.get("layer_types") else { return (0..count).map(usual).collect() };
    let slides = |kind: &Value| ["full_attention", "sliding_attention"].iter().position(|name| kind == name);
    let layers = listed.as_array().and_then(|all| all.iter().map(|kind| Some(slides(kind)? == 1)).collect());
    layers.filter(|layers: &Vec<bool>| layers.len() == count).unwrap_or_else(|| {
        config.malformed(
            "layer_types",
            &format!("{count} of full_attention or sliding_attention"),
            Some(listed),
        );
        vec![false; count]
    })
}
