//! ChatGLM3 and GLM-4: half of each head turns, in neighbouring pairs. `chatglm` is the makers' own layout.

use serde_json::json;

use super::{Family, Place, common, llama};
use crate::config::Config;
use crate::{Architecture, Description, NormPlace, Pairs, Part, Role};

pub const FAMILIES: &[Family] = &[
    Family::new("glm", |config| describe(config, "chatglm"), &[locate]),
    Family::new(
        "glm4",
        |config| Description { norm_place: NormPlace::Around, ..describe(config, "glm4") },
        &[locate],
    ),
    Family::new("chatglm", original, &[locate_original]),
];

fn describe(config: &mut Config, name: &'static str) -> Description {
    config.defaults(json!({
        "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1.5625e-7, "attention_bias": true,
    }));
    common::silu(config);
    let gguf = Architecture { pairs: Pairs::Neighbours, fuses_gate: true, ..Architecture::named(name) };
    let model = common::sizes(config, gguf).with_rope(config, Some(0.5), Pairs::Neighbours);
    if name == "chatglm" {
        common::require_plain_heads(config, &model);
    }
    Description { attention_bias: config.flag("attention_bias"), ..model }
}

fn original(config: &mut Config) -> Description {
    let groups =
        if config.flag("multi_query_attention") { "multi_query_group_num" } else { "num_attention_heads" };
    let ratio = config.number("rope_ratio", 1.0);
    config.defaults(
        json!({ "add_qkv_bias": false, "layernorm_epsilon": 1e-5, "rope_theta": 10_000.0 * ratio }),
    );
    config.aliases(&[
        ("vocab_size", "padded_vocab_size"),
        ("num_hidden_layers", "num_layers"),
        ("num_key_value_heads", groups),
        ("head_dim", "kv_channels"),
        ("intermediate_size", "ffn_hidden_size"),
        ("max_position_embeddings", "seq_length"),
        ("rms_norm_eps", "layernorm_epsilon"),
        ("attention_bias", "add_qkv_bias"),
    ]);
    for key in ["rmsnorm", "post_layer_norm"] {
        config.require(key, json!(true));
    }
    for key in ["add_bias_linear", "apply_residual_connection_post_layernorm"] {
        config.require(key, json!(false));
    }
    // ChatGLM2's code divides positions by the ratio, and only its name tells it from its successors.
    if config.peek("_name_or_path").is_some_and(|name| name.to_string().to_lowercase().contains("chatglm2")) {
        config.require("rope_ratio", json!(1));
    }
    describe(config, "chatglm")
}

pub fn locate(model: &Description, role: Role) -> Place {
    match role {
        Role::Weight { layer, part: Part::Gate | Part::Up } => Place::fused(
            model,
            role,
            format!("model.layers.{layer}.mlp.gate_up_proj"),
            &[Part::Gate, Part::Up],
        ),
        _ => llama::locate(model, role),
    }
}

fn locate_original(model: &Description, role: Role) -> Place {
    let whole = |module: &str| Place::whole(model, role, format!("transformer.{module}"));
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return whole("embedding.word_embeddings"),
        Role::FinalNorm => return whole("encoder.final_layernorm"),
        _ => return whole("output_layer"),
    };
    let (module, parts): (_, &[Part]) = match part {
        Part::AttentionNorm => ("input_layernorm", &[]),
        Part::Query | Part::Key | Part::Value => ("self_attention.query_key_value", &Part::PROJECTIONS),
        Part::Output => ("self_attention.dense", &[]),
        Part::FeedForwardNorm => ("post_attention_layernorm", &[]),
        Part::Gate | Part::Up => ("mlp.dense_h_to_4h", &[Part::Gate, Part::Up]),
        _ => ("mlp.dense_4h_to_h", &[]),
    };
    Place::fused(model, role, format!("transformer.encoder.layers.{layer}.{module}"), parts)
}
