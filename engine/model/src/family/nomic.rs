//! Nomic's embedding models: BERT with rotary positions, a gated MLP, and no biases but those of its norms.

use serde_json::{Value, json};

use super::{Family, TensorLocation, common};
use crate::config::{Config, MAX_COUNT};
use crate::{Description, Embedding, GgufArchitecture, Norm, NormPlace, Part, Role};

pub const FAMILIES: &[Family] =
    &[Family { canonical_name, ..Family::new("nomic_bert", describe, &[locate]) }];

/// The keys of `transformers`, each with the one that the authors' own code reads.
const SYNONYMS: [(&str, &str); 6] = [
    ("hidden_size", "n_embd"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("intermediate_size", "n_inner"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("rope_theta", "rotary_emb_base"),
];
/// The switches of the authors' code that `transformers` and llama.cpp have only as off.
const SWITCHES: [&str; 8] = [
    "causal",
    "prenorm",
    "parallel_block",
    "use_rms_norm",
    "qkv_proj_bias",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "rotary_emb_interleaved",
];

fn describe(config: &mut Config) -> Description {
    for (key, authors_key) in SYNONYMS {
        config.synonym(key, authors_key);
    }
    config.set_defaults(json!({ "layer_norm_eps": 1e-12, "rope_theta": 1000 }));
    config.alias("rms_norm_eps", "layer_norm_eps");
    config.discard(&["num_key_value_heads"]);
    for key in SWITCHES {
        config.require(key, json!(false));
    }
    config.require("moe_every_n_layers", json!(0));
    config.require("activation_function", json!("swiglu"));
    config.require("rotary_emb_fraction", json!(1));
    config.require("rotary_emb_scale_base", Value::Null);

    let gguf = GgufArchitecture { fuses_attention: true, ..GgufArchitecture::named("nomic-bert") };
    let mut transformer = common::rotary_decoder(config, gguf);
    common::require_plain_heads(config, &transformer);
    transformer.norm_place = NormPlace::After;
    Description {
        norm: Norm::Layer,
        embedding_norm: true,
        token_types: config.size("type_vocab_size", Some(2), MAX_COUNT),
        embedding: Some(Embedding::default()),
        ..transformer.finish()
    }
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let module = match role.weight() {
        Role::Embedding => "embeddings.word_embeddings".into(),
        Role::TokenTypes => "embeddings.token_type_embeddings".into(),
        Role::Weight { layer, part } => format!("encoder.layers.{layer}.{}", module_name(part)),
        _ => "emb_ln".to_owned(),
    };
    if role.part().is_some_and(|part| Part::PROJECTIONS.contains(&part)) {
        return TensorLocation::fused(model, role, module, &Part::PROJECTIONS);
    }
    TensorLocation::whole(model, role, module)
}

fn module_name(part: Part) -> &'static str {
    match part {
        Part::Query | Part::Key | Part::Value => "attn.Wqkv",
        Part::Output => "attn.out_proj",
        Part::PostAttentionNorm => "norm1",
        Part::Up => "mlp.fc11",
        Part::Gate => "mlp.fc12",
        Part::Down => "mlp.fc2",
        _ => "norm2",
    }
}

/// Drops the heads of pretraining, which play no part in an embedding.
fn canonical_name(name: &str) -> Option<String> {
    let name = name.trim_start_matches("nomic_bert.").trim_start_matches("bert.");
    if name.starts_with("cls.") || name.starts_with("pooler.") { None } else { Some(name.into()) }
}
