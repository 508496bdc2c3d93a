//! Qwen3-Next and Qwen3.5, which compute the same. Most layers have a gated DeltaNet in place of attention.

use serde_json::json;

use super::qwen3_5_names::{NEXT_NAMINGS, QWEN3_5_NAMINGS};
use super::rope_config::{RotatedShare, with_rope};
use super::{Family, Transformer, common, delta_net_config};
use crate::config::{Config, MAX_WIDTH};
use crate::{Description, GgufArchitecture, Mlp, Moe, Op, RopePairing, SharedExpert};

const DENSE: Family = Family::new("qwen3_5_text", describe_dense, QWEN3_5_NAMINGS);
const MOE: Family = Family::new("qwen3_5_moe_text", describe_moe, QWEN3_5_NAMINGS);

/// A fine-tune of the text model alone keeps the multimodal checkpoint's names for its tensors.
pub const FAMILIES: &[Family] = &[
    Family::new("qwen3_next", describe_next, NEXT_NAMINGS),
    DENSE.multimodal("qwen3_5"),
    DENSE.multimodal("qwen3_5_text"),
    MOE.multimodal("qwen3_5_moe"),
    MOE.multimodal("qwen3_5_moe_text"),
];

fn describe_dense(config: &mut Config) -> Description {
    config.set_defaults(json!({ "num_key_value_heads": 4, "intermediate_size": 12_288 }));
    let transformer = describe_attention(config, "qwen35");
    finish(config, transformer)
}

/// llama.cpp has an architecture for Qwen3-Next too. That of Qwen3.5 computes the same without copying each key for
/// its value heads, and it can take back draft tokens.
fn describe_next(config: &mut Config) -> Description {
    config.set_defaults(json!({ "num_experts": 512, "num_experts_per_tok": 10 }));
    config.require_on("norm_topk_prob");
    config.require("decoder_sparse_step", json!(1));
    config.require("mlp_only_layers", json!([[]]));
    describe_moe(config)
}

fn describe_moe(config: &mut Config) -> Description {
    config.set_defaults(json!({ "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8 }));
    config.set_defaults(json!({ "moe_intermediate_size": 512 }));
    config.alias("intermediate_size", "moe_intermediate_size");
    let mut transformer = describe_attention(config, "qwen35moe");
    let width = config.size("shared_expert_intermediate_size", Some(512), MAX_WIDTH);
    let shared = SharedExpert { mlp: Mlp { width, ..transformer.mlp }, has_gate: true };
    transformer.experts = Some(Moe { shared: Some(shared), ..common::read_experts(config, transformer.mlp) });
    finish(config, transformer)
}

/// In a text, the three axes of Qwen3.5's rotary positions are equal, so `mrope_section` changes nothing.
fn describe_attention(config: &mut Config, gguf_name: &'static str) -> Transformer {
    config.set_defaults(json!({ "head_dim": 256, "max_position_embeddings": 32_768 }));
    config.require("attention_bias", json!(false));
    config.require("attn_output_gate", json!(true));
    common::require_silu(config);
    let gguf = GgufArchitecture { refuses_vectors: true, ..GgufArchitecture::named(gguf_name) };
    let mut transformer = common::base_transformer(config, gguf);
    transformer.attention.head_norms = true;
    transformer.attention.has_output_gate = true;
    with_rope(transformer, config, RotatedShare::Configurable { default: 0.25 }, RopePairing::Halves)
}

fn finish(config: &mut Config, transformer: Transformer) -> Description {
    let delta_net = delta_net_config::read(config, transformer.model.norm_epsilon);
    let linear_layers = delta_net_config::linear_layers(config, transformer.layer_count);
    let mut model = transformer.finish_with(|layer, ops| {
        if linear_layers[layer] {
            ops.mixer = Op::DeltaNet(delta_net);
        }
    });
    // With an embedding of its own, the prediction layer would draft from the wrong one.
    if !config.flag("mtp_use_dedicated_embeddings") {
        model.prediction_layer = model.layers.iter().find(|layer| layer.attention().is_some()).cloned();
    }
    model
}
