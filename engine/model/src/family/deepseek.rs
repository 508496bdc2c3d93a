//! DeepSeek V3 and R1, and Kimi K2, which has the same architecture.

use serde_json::json;

use super::deepseek_names::NAMINGS;
use super::rope_config::{RotatedShare, with_rope, yarn_score_factor};
use super::{Family, Transformer, common, deepseek_moe};
use crate::config::{Config, MAX_WIDTH};
use crate::{Description, GgufArchitecture, LatentAttention, Op, Part, RopePairing};

pub const FAMILIES: &[Family] = &[
    Family::new("deepseek_v3", describe, NAMINGS),
    Family::new("kimi_k2", describe, NAMINGS),
    Family::new("kimi_k2", describe, NAMINGS).multimodal("kimi_k25"),
];
const GGUF: GgufArchitecture = GgufArchitecture {
    pairs: RopePairing::Neighbours,
    ignores_adapters_on: &[Part::Query, Part::QueryDown, Part::QueryUp, Part::KvDown, Part::KeyUp],
    has_yarn_ramp: true,
    ..GgufArchitecture::named("deepseek2")
};

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
    }));
    let dense_layers = deepseek_moe::read_dense_layers(config);
    describe_latent(config, dense_layers)
}

/// Describes a model with latent attention, whose layers have experts after the first `dense_layers`.
pub fn describe_latent(config: &mut Config, dense_layers: usize) -> Description {
    config.set_defaults(json!({ "kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": true }));
    common::require_silu(config);
    config.require("attention_bias", json!(false));
    config.require_on("rope_interleave");
    let rotated_size = config.size("qk_rope_head_dim", None, common::MAX_HEAD_SIZE);
    config.require("head_dim", json!(rotated_size));
    config.alias("head_dim", "qk_rope_head_dim");

    let transformer = common::base_transformer(config, GGUF);
    let transformer = with_rope(transformer, config, RotatedShare::Whole, RopePairing::Neighbours);
    config.require("num_key_value_heads", json!(transformer.attention.heads));
    let attention = LatentAttention {
        heads: transformer.attention.heads,
        query_rank: read_query_rank(config, &transformer),
        kv_rank: config.size("kv_lora_rank", None, common::MAX_HEAD_SIZE),
        unrotated_size: config.size("qk_nope_head_dim", None, common::MAX_HEAD_SIZE),
        rotated_size,
        value_size: config.size("v_head_dim", None, common::MAX_HEAD_SIZE),
        score_factor: yarn_score_factor(config, &transformer.model),
    };
    let mut model =
        deepseek_moe::finish(config, transformer, dense_layers, Some(Op::LatentAttention(attention)));
    // llama.cpp aborts on a prediction layer whose queries have no latent.
    if attention.query_rank.is_none() {
        model.prediction_layer = None;
    }
    model
}

fn read_query_rank(config: &mut Config, transformer: &Transformer) -> Option<usize> {
    config.get("q_lora_rank")?;
    let layers = transformer.layer_count;
    if matches!((layers, transformer.model.vocabulary), (26 | 27, _) | (48, 128_256)) {
        let cause = format!("`q_lora_rank` is set, but llama.cpp ignores it in a model of {layers} layers");
        config.refuse(cause, "this variant of the architecture cannot be served faithfully");
    }
    Some(config.size("q_lora_rank", None, MAX_WIDTH))
}
