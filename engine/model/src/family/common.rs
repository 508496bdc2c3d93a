//! The parts of a config that most families read in the same way.

use serde_json::{Value, json};

use super::Transformer;
use super::rope_config::{RotatedShare, with_rope};
use crate::config::{Config, MAX_COUNT, MAX_POSITIONS, MAX_WIDTH, TEXT_MODEL_TYPE};
use crate::{
    Activation, Attention, Description, GgufArchitecture, Mlp, Moe, Norm, NormPlace, RopePairing, Routing,
    SlidingWindow,
};

pub const MAX_HEAD_SIZE: usize = 1024;

/// Reads the sizes under Llama's keys, and describes Llama's layers without any position encoding.
pub fn base_transformer(config: &mut Config, gguf: GgufArchitecture) -> Transformer {
    let hidden = config.size("hidden_size", None, MAX_WIDTH);
    let heads = config.size("num_attention_heads", None, MAX_COUNT);
    let vocabulary = config.size("vocab_size", None, MAX_WIDTH);
    let layer_count = config.size("num_hidden_layers", None, MAX_COUNT);
    let attention = Attention {
        heads,
        kv_heads: config.size("num_key_value_heads", Some(heads), MAX_COUNT),
        head_size: config.size("head_dim", Some(hidden / heads), MAX_HEAD_SIZE),
        ..Attention::default()
    };
    let width = config.size("intermediate_size", Some(4 * hidden), MAX_WIDTH);
    let model = Description {
        family: "",
        gguf,
        vocabulary,
        hidden,
        layers: Vec::new(),
        prediction_layer: None,
        positions: config.size("max_position_embeddings", Some(2048), MAX_POSITIONS),
        norm: Norm::Rms,
        norm_epsilon: config.number("rms_norm_eps").unwrap_or(1e-6),
        has_norm_bias: true,
        embedding_norm: false,
        final_norm: true,
        rope: None,
        learned_positions: false,
        token_types: 0,
        window: None,
        tied_head: config.flag("tie_word_embeddings"),
        scales: Default::default(),
        logit_cap: None,
        soft_prompt: 0,
        embedding: None,
    };
    Transformer {
        model,
        layer_count,
        norm_place: NormPlace::Before,
        attention,
        windowed_layers: vec![false; layer_count],
        mlp: Mlp { width, activation: Activation::Silu, gated: true, has_bias: false },
        experts: None,
    }
}

/// Describes a model like Llama: SiLU, and rotary positions on whole heads.
pub fn rotary_decoder(config: &mut Config, gguf: GgufArchitecture) -> Transformer {
    require_silu(config);
    let transformer = base_transformer(config, gguf);
    with_rope(transformer, config, RotatedShare::Whole, RopePairing::Halves)
}

/// Describes a model like GPT-2 or BERT: GELU without a gate, layer norms, and a bias everywhere.
pub fn layer_norm_transformer(config: &mut Config, gguf: GgufArchitecture) -> Transformer {
    config.discard(&["num_key_value_heads", "head_dim"]);
    let activation = read_gelu(config);
    let mut transformer = base_transformer(config, gguf);
    transformer.model.norm = Norm::Layer;
    transformer.attention.input_bias = true;
    transformer.attention.output_bias = true;
    transformer.mlp = Mlp { activation, gated: false, has_bias: true, ..transformer.mlp };
    require_plain_heads(config, &transformer);
    transformer
}

/// Whether the checkpoint is a classifier with one label, whose logit is then a score.
pub fn is_cross_encoder(config: &mut Config) -> bool {
    let classes = config.get("architectures").unwrap_or_default();
    let is_classifier = classes[0].as_str().is_some_and(|class| class.ends_with("ForSequenceClassification"));
    let label_count = match config.peek("id2label").and_then(Value::as_object) {
        Some(labels) => Some(labels.len() as u64),
        None => config.peek("num_labels").and_then(Value::as_u64),
    };
    is_classifier && label_count == Some(1)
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
pub fn require_plain_heads(config: &mut Config, transformer: &Transformer) {
    let Attention { heads, head_size, .. } = transformer.attention;
    let hidden = transformer.model.hidden;
    if heads * head_size != hidden {
        let cause = format!("{heads} heads of {head_size} do not make the hidden size {hidden}");
        config.refuse(cause, "the runtime needs that in this architecture");
    }
}

/// Reads a mixture like Mixtral's, whose experts are each like `expert`.
pub fn read_experts(config: &mut Config, expert: Mlp) -> Moe {
    config.alias("num_local_experts", "num_experts");
    // Only Qwen's router can skip normalizing its weights. In other families only an override has this key.
    if config.is_overridden("norm_topk_prob") {
        config.require_on("norm_topk_prob");
    }
    Moe {
        count: config.size("num_local_experts", Some(8), MAX_COUNT),
        used: config.size("num_experts_per_tok", Some(2), MAX_COUNT),
        expert,
        routing: Routing::SOFTMAX,
        shared: None,
        latent_size: None,
    }
}

/// Gives the config's sliding window, if it has one, to the layers that are true in `layers`.
pub fn read_window(config: &mut Config, transformer: &mut Transformer, layers: Vec<bool>) {
    if config.get("sliding_window").is_none() || !layers.contains(&true) {
        return;
    }
    let size = config.size("sliding_window", None, MAX_POSITIONS);
    transformer.model.window = Some(SlidingWindow { size, rope: None });
    transformer.windowed_layers = layers;
}

/// For each layer, whether it has the sliding window: as `layer_types` lists it, or else as `by_default` says.
pub fn windowed_layers(
    config: &mut Config,
    layer_count: usize,
    by_default: impl Fn(usize) -> bool,
) -> Vec<bool> {
    match layer_types(config, layer_count, &["full_attention", "sliding_attention"]) {
        Some(types) => types.iter().map(|name| *name == "sliding_attention").collect(),
        None => (0..layer_count).map(by_default).collect(),
    }
}

/// Reads `layer_types`, if the config has it. Each layer's type must be one of the `known`.
pub fn layer_types(
    config: &mut Config,
    layer_count: usize,
    known: &[&'static str],
) -> Option<Vec<&'static str>> {
    let listed = config.get("layer_types")?;
    let find = |name: &Value| known.iter().copied().find(|known| name == known);
    let types: Option<Vec<&str>> = listed.as_array().and_then(|names| names.iter().map(find).collect());
    if let Some(types) = types
        && types.len() == layer_count
    {
        return Some(types);
    }
    config.refuse_malformed("layer_types", &format!("{layer_count} of {}", known.join(" or ")), Some(listed));
    Some(vec![known[0]; layer_count])
}

/// Reads which of the `known` language models a multimodal checkpoint holds. The first is the default.
pub fn text_model_type(config: &mut Config, known: &[&'static str]) -> &'static str {
    let Some(named) = config.get(TEXT_MODEL_TYPE) else { return known[0] };
    if let Some(found) = known.iter().find(|known| named == **known) {
        return found;
    }
    config.refuse(
        format!("the language model {:.100} in `text_config` is not supported", named.to_string()),
        format!("name a ready GGUF of it in `model.file`. Here {} is compiled", known.join(" or ")),
    );
    known[0]
}
