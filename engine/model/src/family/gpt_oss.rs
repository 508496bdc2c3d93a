//! gpt-oss: attention with sinks and alternating windows, and experts with biases and a clamped activation.

use serde_json::json;

use super::location::InterleavedRuns;
use super::rope_config::{RotatedShare, with_rope};
use super::{Family, TensorLocation, common, llama};
use crate::config::Config;
use crate::{Activation, Attention, Description, GgufArchitecture, Mlp, Part, Role, RopePairing, Shape};

pub const FAMILIES: &[Family] = &[Family::new("gpt_oss", describe, &[locate])];
const GGUF: GgufArchitecture =
    GgufArchitecture { applies_window: true, ..GgufArchitecture::named("gpt-oss") };

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "head_dim": 64,
        "num_key_value_heads": 8,
        "intermediate_size": 2880,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
    }));
    if config.peek("rope_scaling").is_none() && config.peek("rope_parameters").is_none() {
        config.discard(&["rope_parameters"]);
        config.set_defaults(json!({ "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
        }}));
    }
    config.require_on("attention_bias");
    config.require("tie_word_embeddings", json!(false));
    config.require("swiglu_alpha", json!(Activation::SWIGLU_ALPHA));
    config.require("swiglu_limit", json!(Activation::SWIGLU_LIMIT));

    let transformer = common::base_transformer(config, GGUF);
    let mut transformer = with_rope(transformer, config, RotatedShare::Whole, RopePairing::Halves);
    transformer.attention =
        Attention { input_bias: true, output_bias: true, has_sinks: true, ..transformer.attention };
    let layers = common::windowed_layers(config, transformer.layer_count, |layer| layer.is_multiple_of(2));
    common::read_window(config, &mut transformer, layers);
    if transformer.model.window.is_none() {
        let hint = "the runtime needs one in this architecture; make it as long as the context";
        config.refuse("no layer has a `sliding_window`", hint);
    }

    let expert = Mlp { activation: Activation::ClampedSwiglu, has_bias: true, ..transformer.mlp };
    let mut experts = common::read_experts(config, expert);
    experts.routing.has_bias = true;
    transformer.experts = Some(experts);
    transformer.finish()
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    match role.weight() {
        Role::Weight { layer, part: Part::Sinks } => {
            TensorLocation::named(model, role, format!("model.layers.{layer}.self_attn.sinks"))
        }
        Role::Weight { layer, part: Part::Router } => {
            TensorLocation::whole(model, role, format!("model.layers.{layer}.mlp.router"))
        }
        Role::Expert { layer, part, expert } => locate_expert(model, role, layer, part, expert),
        _ => llama::locate(model, role),
    }
}

/// One tensor has all experts' down projections. Another has their gates and up projections, whose outputs alternate.
fn locate_expert(model: &Description, role: Role, layer: usize, part: Part, expert: usize) -> TensorLocation {
    let (module, parts) = if part == Part::Down { ("down_proj", 1) } else { ("gate_up_proj", 2) };
    let suffix = if role.is_bias() { "_bias" } else { "" };
    let mut location =
        TensorLocation::named(model, role, format!("model.layers.{layer}.mlp.experts.{module}{suffix}"));

    let count = model.experts().map_or(0, |experts| experts.count);
    let Shape { rows, columns: inputs } = model.shape(role.weight());
    let outputs = parts * rows;
    location.first_row = expert * outputs + usize::from(part == Part::Up);
    if part != Part::Down {
        location.runs = Some(InterleavedRuns { length: 1, stride: 2 });
    }
    if role.is_bias() {
        location.shape = vec![count * outputs];
        location.file_shape = Some(vec![count, outputs]);
    } else {
        location.shape = vec![count, outputs, inputs];
        location.transposed = true;
    }
    location
}
