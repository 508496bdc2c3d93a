//! BLOOM: ALiBi in place of a position embedding, and a norm on the token embedding.

use serde_json::{Value, json};

use super::location::InterleavedRuns;
use super::{Family, TensorLocation, common};
use crate::config::Config;
use crate::{Attention, Description, GgufArchitecture, Part, Role};

pub const FAMILIES: &[Family] = &[Family {
    canonical_name: |name| Some(name.trim_start_matches("transformer.").into()),
    ..Family::new("bloom", describe, &[locate])
}];

fn describe(config: &mut Config) -> Description {
    config.discard(&["intermediate_size", "rms_norm_eps", "hidden_act"]);
    config.synonym("num_hidden_layers", "n_layer");
    config.synonym("num_attention_heads", "n_head");
    config.alias("hidden_size", "n_embed");
    config.alias("max_position_embeddings", "seq_length");
    config.alias("rms_norm_eps", "layer_norm_epsilon");
    config.set_defaults(json!({ "rms_norm_eps": 1e-5, "tie_word_embeddings": true }));
    config.require("apply_residual_connection_post_layernorm", json!(false));
    if config.flag("slow_but_exact") && config.peek("pretraining_tp").and_then(Value::as_u64) > Some(1) {
        config.refuse(
            "with `slow_but_exact` and `pretraining_tp`, transformers leaves out two biases of each layer",
            "set `model.overrides: {slow_but_exact: false}`",
        );
    }
    let gguf = GgufArchitecture { fuses_attention: true, ..GgufArchitecture::named("bloom") };
    let mut transformer = common::layer_norm_transformer(config, gguf);
    transformer.attention.alibi = true;
    Description { embedding_norm: true, ..transformer.finish() }
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return TensorLocation::whole(model, role, "word_embeddings"),
        Role::EmbeddingNorm => return TensorLocation::whole(model, role, "word_embeddings_layernorm"),
        Role::FinalNorm => return TensorLocation::whole(model, role, "ln_f"),
        _ => return TensorLocation::whole(model, role, "lm_head"),
    };
    let module = match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Output => "self_attention.dense",
        Part::FeedForwardNorm => "post_attention_layernorm",
        Part::Up => "mlp.dense_h_to_4h",
        Part::Down => "mlp.dense_4h_to_h",
        _ => return locate_projection(model, role, layer),
    };
    TensorLocation::whole(model, role, format!("h.{layer}.{module}"))
}

/// Query, key and value are one tensor, in which each head has its rows of all three together.
fn locate_projection(model: &Description, role: Role, layer: usize) -> TensorLocation {
    let module = format!("h.{layer}.self_attention.query_key_value");
    let fused = TensorLocation::fused(model, role, module, &Part::PROJECTIONS);
    let Attention { heads, head_size, .. } = model.attention();
    let runs = InterleavedRuns { length: head_size, stride: 3 * head_size };
    TensorLocation { first_row: fused.first_row / heads, runs: Some(runs), ..fused }
}
