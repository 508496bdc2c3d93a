//! Gemma 4. Its layers with and without the sliding window have heads of different sizes, and each layer ends by
//! scaling the residual stream.

mod attention;
mod names;
mod rope;

use serde_json::json;

use super::{Family, common};
use crate::config::Config;
use crate::{Block, Description, GgufArchitecture, Layer, Mlp, NormPlace, Op};

const TEXT: Family = Family::new("gemma4_text", describe, names::NAMINGS);
const UNIFIED_TEXT: Family = Family::new("gemma4_unified_text", describe_unified, names::NAMINGS);
pub const FAMILIES: &[Family] =
    &[TEXT, TEXT.multimodal("gemma4"), UNIFIED_TEXT, UNIFIED_TEXT.multimodal("gemma4_unified")];

const GGUF: GgufArchitecture =
    GgufArchitecture { divisors: &["rope_freqs"], applies_window: true, ..GgufArchitecture::named("gemma4") };

fn describe(config: &mut Config) -> Description {
    config.set_defaults(json!({
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }));
    config.require("hidden_size_per_layer_input", json!(0));
    config.require("enable_moe_block", json!(false));
    let mut model = describe_dense(config);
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

fn scale_layers(model: &mut Description) {
    for last_block in model.layers.iter_mut().filter_map(|layer| layer.blocks.last_mut()) {
        last_block.scales_result = true;
    }
}
