use super::{Family, Place};
use crate::config::{Config, MAX_COUNT, MAX_POSITIONS, MAX_WIDTH};
use crate::{Description, Part, Role, Scales};

pub const FAMILY: Family = Family { model_type: "llama", describe, locate };

pub fn describe(config: &mut Config) -> Description {
    config.require("hidden_act", &["silu".into(), "swish".into()]);
    config.require("rope_interleaved", &[false.into()]);
    let hidden = config.size("hidden_size", None, MAX_WIDTH);
    let heads = config.size("num_attention_heads", None, MAX_COUNT);
    Description {
        family: FAMILY.model_type,
        gguf_architecture: "llama",
        vocabulary: config.size("vocab_size", None, MAX_WIDTH),
        hidden,
        layers: config.size("num_hidden_layers", None, MAX_COUNT),
        heads,
        kv_heads: config.size("num_key_value_heads", Some(heads), MAX_COUNT),
        head_size: config.size("head_dim", Some(hidden / heads), 1024),
        feed_forward: config.size("intermediate_size", None, MAX_WIDTH),
        positions: config.size("max_position_embeddings", Some(2048), MAX_POSITIONS),
        norm_epsilon: config.number("rms_norm_eps", 1e-6),
        rope: config.rope(),
        experts: None,
        tied_head: config.flag("tie_word_embeddings"),
        attention_bias: config.flag("attention_bias"),
        feed_forward_bias: config.flag("mlp_bias"),
        scales: Scales::default(),
    }
}

pub fn locate(model: &Description, role: Role) -> Place {
    let tensor = match role {
        Role::Embedding => "model.embed_tokens.weight".into(),
        Role::FinalNorm => "model.norm.weight".into(),
        Role::Head => "lm_head.weight".into(),
        Role::Bias { layer, part } => format!("model.layers.{layer}.{}.bias", module(part)),
        Role::Weight { layer, part } | Role::Expert { layer, part, .. } => {
            format!("model.layers.{layer}.{}.weight", module(part))
        }
    };
    Place::whole(tensor, model, role)
}

fn module(part: Part) -> &'static str {
    match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Query => "self_attn.q_proj",
        Part::Key => "self_attn.k_proj",
        Part::Value => "self_attn.v_proj",
        Part::Output => "self_attn.o_proj",
        Part::FeedForwardNorm => "post_attention_layernorm",
        Part::Router => "mlp.gate",
        Part::Gate => "mlp.gate_proj",
        Part::Up => "mlp.up_proj",
        Part::Down => "mlp.down_proj",
    }
}
