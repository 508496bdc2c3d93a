//! ModernBERT, as an embedding model or a reranker: rotary positions, a window in most layers, and no biases.

use serde_json::json;

use super::rope_config::{RotatedShare, with_rope};
use super::{Family, TensorLocation, common, gemma3};
use crate::config::{Config, MAX_COUNT};
use crate::{
    Description, Embedding, GgufArchitecture, Norm, Part, PooledHead, PooledPart, Pooling, Role, RopePairing,
};

pub const FAMILIES: &[Family] = &[Family {
    canonical_name,
    reranker_name: Some(reranker_name),
    ..Family::new("modernbert", describe, &[locate])
}];
const GGUF: GgufArchitecture = GgufArchitecture {
    fuses_attention: true,
    fuses_gate: true,
    applies_window: true,
    ..GgufArchitecture::named("modern-bert")
};

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 8192, "norm_eps": 1e-5, "hidden_activation": "gelu", "local_attention": 128,
        "global_rope_theta": 160_000, "local_rope_theta": 10_000,
    }));
    config.discard(&["num_key_value_heads", "head_dim"]);
    config.alias("rms_norm_eps", "norm_eps");
    config.alias("hidden_act", "hidden_activation");
    config.alias("sliding_window", "local_attention");
    config.alias("rope_theta", "global_rope_theta");
    config.alias("rope_local_base_freq", "local_rope_theta");
    for key in ["norm_bias", "attention_bias", "mlp_bias"] {
        config.require(key, json!(false));
    }
    config.require("rope_scaling", json!(null));
    let transformer = common::base_transformer(config, GGUF);
    let mut transformer = with_rope(transformer, config, RotatedShare::Whole, RopePairing::Halves);
    common::require_plain_heads(config, &transformer);
    if config.peek("hidden_act").is_none_or(|name| name != "silu" && name != "swish") {
        transformer.mlp.activation = common::read_gelu(config);
    }
    let period = config.size("global_attn_every_n_layers", Some(3), MAX_COUNT);
    let layers = common::windowed_layers(config, transformer.layer_count, |layer| layer % period != 0);
    common::read_window(config, &mut transformer, layers);

    let mut model = transformer.finish();
    gemma3::read_window_rope(config, &mut model);
    // The embedding's norm takes the place of the first layer's.
    model.layers[0].blocks[0].norms.input = None;
    let embedding = Some(read_head(config, model.norm_epsilon));
    Description { norm: Norm::Layer, has_norm_bias: false, embedding_norm: true, embedding, ..model }
}

fn read_head(config: &mut Config, epsilon: f64) -> Embedding {
    if !common::is_cross_encoder(config) {
        return Embedding::default();
    }
    config.require("classifier_bias", json!(false));
    config.require("classifier_activation", json!("gelu"));
    config.require("classifier_pooling", json!(["cls", "mean"]));
    let takes_mean = config.peek("classifier_pooling").is_some_and(|name| name == "mean");
    let pooling = if takes_mean { Pooling::Mean } else { Pooling::Cls };
    Embedding::cross_encoder(pooling, PooledHead::NormalizedClassifier { epsilon })
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let whole = |module: &str| TensorLocation::whole(model, role, module);
    let (layer, part) = match role.weight() {
        Role::Weight { layer, part } => (layer, part),
        Role::Embedding => return whole("embeddings.tok_embeddings"),
        Role::EmbeddingNorm => return whole("embeddings.norm"),
        Role::Pooled(PooledPart::Dense) => return whole("head.dense"),
        Role::Pooled(PooledPart::Norm) => return whole("head.norm"),
        Role::Pooled(_) => return whole("classifier"),
        _ => return whole("final_norm"),
    };
    let (module, parts): (&str, &[Part]) = match part {
        Part::Query | Part::Key | Part::Value => ("attn.Wqkv", &Part::PROJECTIONS),
        Part::Gate | Part::Up => ("mlp.Wi", &[Part::Gate, Part::Up]),
        Part::Output => return whole(&format!("layers.{layer}.attn.Wo")),
        Part::Down => return whole(&format!("layers.{layer}.mlp.Wo")),
        Part::AttentionNorm => return whole(&format!("layers.{layer}.attn_norm")),
        _ => return whole(&format!("layers.{layer}.mlp_norm")),
    };
    TensorLocation::fused(model, role, format!("layers.{layer}.{module}"), parts)
}

/// Drops the head of pretraining, which plays no part in an embedding.
fn canonical_name(name: &str) -> Option<String> {
    if name.starts_with("head.") || name.starts_with("decoder.") { None } else { reranker_name(name) }
}

fn reranker_name(name: &str) -> Option<String> {
    Some(name.trim_start_matches("model.").into())
}
