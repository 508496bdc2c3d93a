//! Gemma 4. Its layers with and without the sliding window have heads of different sizes, and each layer ends by
//! scaling the residual stream. The small models add per-layer inputs, and one model has experts beside its MLPs.

mod attention;
mod names;
mod rope;

use serde_json::json;

use super::{Family, common};
use crate::config::{Config, MAX_COUNT, MAX_WIDTH};
use crate::{
    Block, Description, GgufArchitecture, Layer, Mlp, Moe, NormPlace, Norms, Op, ParallelMoe, Part,
    PerLayerInput, Routing,
};

const TEXT: Family = Family::new("gemma4_text", describe, names::NAMINGS);
const UNIFIED_TEXT: Family = Family::new("gemma4_unified_text", describe_unified, names::NAMINGS);
pub const FAMILIES: &[Family] =
    &[TEXT, TEXT.multimodal("gemma4"), UNIFIED_TEXT, UNIFIED_TEXT.multimodal("gemma4_unified")];

const GGUF: GgufArchitecture = GgufArchitecture {
    divisors: &["rope_freqs"],
    applies_window: true,
    ignores_adapters_on: &[Part::EmbeddingProjection],
    ..GgufArchitecture::named("gemma4")
};

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }));
    let mut model = describe_dense(config);
    if config.flag("enable_moe_block") {
        add_experts(config, &mut model);
    }
    if config.get("hidden_size_per_layer_input").is_some_and(|width| width != 0) {
        add_per_layer_inputs(config, &mut model);
    }
    scale_layers(&mut model);
    model
}

/// The model that takes images and sound without an encoder has the same language model, with other defaults.
fn describe_unified(config: &mut Config) -> Description {
    config.set_defaults(json!({ "max_position_embeddings": 262_144, "sliding_window": 1024 }));
    let mut model = describe_dense(config);
    scale_layers(&mut model);
    model
}

/// Describes layers of attention and an MLP.
fn describe_dense(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "vocab_size": 262_144,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh",
    }));
    config.alias("hidden_act", "hidden_activation");
    let transformer = common::base_transformer(config, GGUF);
    let attentions = attention::read_layers(config, transformer.attention, transformer.layer_count);
    let mlp = Mlp { activation: common::read_gelu(config), ..transformer.mlp };
    let widens_mlp = config.flag("use_double_wide_mlp");

    let mut model = transformer.model;
    for attention in attentions {
        let width = if widens_mlp && attention.kv_source.is_some() { 2 * mlp.width } else { mlp.width };
        let mixer = Block::mixer(Op::Attention(attention), NormPlace::Around);
        let feed_forward = Block::feed_forward(Op::Mlp(Mlp { width, ..mlp }), NormPlace::Around);
        model.layers.push(Layer { blocks: vec![mixer, feed_forward] });
    }
    rope::read_positions(config, &mut model);
    model.scales.lookup = Some((model.hidden as f64).sqrt());
    model.logit_cap = config.number("final_logit_softcapping");
    model
}

fn add_experts(config: &mut Config, model: &mut Description) {
    let moe = Moe {
        count: config.size("num_experts", None, MAX_COUNT),
        used: config.size("top_k_experts", None, MAX_COUNT),
        expert: Mlp { width: config.size("moe_intermediate_size", None, MAX_WIDTH), ..model.mlp() },
        routing: Routing::SOFTMAX,
        shared: None,
        latent_size: None,
    };
    for block in model.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
        if let Op::Mlp(mlp) = block.op {
            block.op = Op::ParallelMoe(ParallelMoe { mlp, moe });
            // The op has its own norms for its input.
            block.norms.input = None;
        }
    }
}

fn add_per_layer_inputs(config: &mut Config, model: &mut Description) {
    config.set_defaults(json!({ "vocab_size_per_layer_input": 262_144 }));
    config.require("vocab_size_per_layer_input", json!(model.vocabulary));
    // One table has the columns of all layers.
    let width = config.size("hidden_size_per_layer_input", None, MAX_WIDTH / model.layers.len());
    let op = Op::PerLayerInput(PerLayerInput { width, activation: model.mlp().activation });
    for layer in &mut model.layers {
        layer.blocks.push(Block::new(op, Norms { output: Some(Part::PostPerLayerNorm), ..Norms::default() }));
    }
}

fn scale_layers(model: &mut Description) {
    for last_block in model.layers.iter_mut().filter_map(|layer| layer.blocks.last_mut()) {
        last_block.scales_result = true;
    }
}
