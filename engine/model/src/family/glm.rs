//! GLM-4 as `transformers` has it. It rotates half of each head, in neighbouring pairs.

use serde_json::json;

use super::rope_config::{RotatedShare, with_rope};
use super::{Family, TensorLocation, Transformer, common, llama};
use crate::config::Config;
use crate::{Description, GgufArchitecture, NormPlace, Part, Role, RopePairing};

pub const FAMILIES: &[Family] =
    &[Family::new("glm", describe_glm, &[locate]), Family::new("glm4", describe_glm4, &[locate])];

fn describe_glm(config: &mut Config) -> Description {
    describe(config, "chatglm").finish()
}

fn describe_glm4(config: &mut Config) -> Description {
    Transformer { norm_place: NormPlace::Around, ..describe(config, "glm4") }.finish()
}

pub fn describe(config: &mut Config, gguf_name: &'static str) -> Transformer {
    config.set_defaults(json!({
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": true,
    }));
    common::require_silu(config);
    let gguf = GgufArchitecture {
        pairs: RopePairing::Neighbours,
        fuses_gate: true,
        ..GgufArchitecture::named(gguf_name)
    };
    let transformer = common::base_transformer(config, gguf);
    let mut transformer =
        with_rope(transformer, config, RotatedShare::Configurable { default: 0.5 }, RopePairing::Neighbours);
    if gguf_name == "chatglm" {
        common::require_plain_heads(config, &transformer);
    }
    transformer.attention.input_bias = config.flag("attention_bias");
    transformer
}

/// Llama's names, with the gate and the up projection fused.
pub fn locate(model: &Description, role: Role) -> TensorLocation {
    match role {
        Role::Weight { layer, part: Part::Gate | Part::Up } => TensorLocation::fused(
            model,
            role,
            format!("model.layers.{layer}.mlp.gate_up_proj"),
            &[Part::Gate, Part::Up],
        ),
        _ => llama::locate(model, role),
    }
}
