//! ALiBi in place of positions, and a norm on the embedding.

use serde_json::{Value, json};

use super::{Family, Place, common};
use crate::config::Config;
use crate::{Architecture, Description, Part, Role};

pub const FAMILIES: &[Family] = &[Family {
    usual_name: |name| Some(name.trim_start_matches("transformer.").into()),
    ..Family::new("bloom", describe, &[locate])
}];

fn describe(config: &mut Config) -> Description {
    config.discard(&["intermediate_size", "rms_norm_eps", "hidden_act"]);
    config.synonyms(&[("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head")]);
    config.aliases(&[
        ("hidden_size", "n_embed"),
        ("max_position_embeddings", "seq_length"),
        ("rms_norm_eps", "layer_norm_epsilon"),
    ]);
    config.defaults(json!({ "rms_norm_eps": 1e-5, "tie_word_embeddings": true }));
    config.require("apply_residual_connection_post_layernorm", json!(false));
    if config.flag("slow_but_exact") && config.peek("pretraining_tp").and_then(Value::as_u64) > Some(1) {
        config.refuse(
            "with `slow_but_exact` and `pretraining_tp`, transformers leaves out two biases of each layer",
            "set `model.overrides: {slow_but_exact: false}`",
        );
    }
    let gguf = Architecture { fuses_attention: true, ..Architecture::named("bloom") };
    Description { alibi: true, embedding_norm: true, ..common::classic(config, gguf) }
}

fn locate(model: &Description, role: Role) -> Place {
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return Place::whole(model, role, "word_embeddings"),
        Role::EmbeddingNorm => return Place::whole(model, role, "word_embeddings_layernorm"),
        Role::FinalNorm => return Place::whole(model, role, "ln_f"),
        _ => return Place::whole(model, role, "lm_head"),
    };
    let module = match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Output => "self_attention.dense",
        Part::FeedForwardNorm => "post_attention_layernorm",
        Part::Up => "mlp.dense_h_to_4h",
        Part::Down => "mlp.dense_4h_to_h",
        _ => {
            // Each head has its query, key and value rows together.
            let all = Place::fused(
                model,
                role,
                format!("h.{layer}.self_attention.query_key_value"),
                &Part::PROJECTIONS,
            );
            let runs = Some((model.head_size, 3 * model.head_size));
            return Place { first_row: all.first_row / model.heads, runs, ..all };
        }
    };
    Place::whole(model, role, format!("h.{layer}.{module}"))
}
