//! BERT and XLM-RoBERTa, as embedding models or rerankers.

use serde_json::json;

use super::{Family, TensorLocation, common};
use crate::config::{Config, MAX_COUNT};
use crate::{
    Description, Embedding, GgufArchitecture, NormPlace, Part, PooledHead, PooledPart, Pooling, Role,
};

/// RoBERTa counts positions from after its padding token.
const ROBERTA_SKIPPED_POSITIONS: usize = 2;

pub const FAMILIES: &[Family] = &[
    Family { canonical_name, reranker_name: Some(reranker_name), ..Family::new("bert", describe, &[locate]) },
    Family { canonical_name, ..Family::new("xlm-roberta", describe_roberta, &[locate]) },
];

fn describe(config: &mut Config) -> Description {
    config.discard(&["rms_norm_eps"]);
    config.alias("rms_norm_eps", "layer_norm_eps");
    config.set_defaults(json!({
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-12,
        "hidden_act": "gelu",
    }));
    config.require("position_embedding_type", json!("absolute"));
    config.require("is_decoder", json!(false));
    let mut transformer = common::layer_norm_transformer(config, GgufArchitecture::named("bert"));
    transformer.norm_place = NormPlace::After;
    let embedding = if common::is_cross_encoder(config) {
        Embedding::cross_encoder(Pooling::Cls, PooledHead::Classifier)
    } else {
        Embedding::default()
    };
    Description {
        embedding_norm: true,
        learned_positions: true,
        tied_head: false,
        token_types: config.size("type_vocab_size", Some(2), MAX_COUNT),
        embedding: Some(embedding),
        ..transformer.finish()
    }
}

fn describe_roberta(config: &mut Config) -> Description {
    config.require("pad_token_id", json!(ROBERTA_SKIPPED_POSITIONS - 1));
    let model = describe(config);
    Description { positions: model.positions.saturating_sub(ROBERTA_SKIPPED_POSITIONS).max(1), ..model }
}

fn locate(model: &Description, role: Role) -> TensorLocation {
    let module = match role.weight() {
        Role::Embedding => "embeddings.word_embeddings".into(),
        Role::Positions => "embeddings.position_embeddings".into(),
        Role::TokenTypes => "embeddings.token_type_embeddings".into(),
        Role::Weight { layer, part } => format!("encoder.layer.{layer}.{}", module_name(part)),
        Role::Pooled(PooledPart::Dense) if model.family == "bert" => "pooler.dense".into(),
        Role::Pooled(_) if model.family == "bert" => "classifier".into(),
        Role::Pooled(PooledPart::Dense) => "classifier.dense".into(),
        Role::Pooled(_) => "classifier.out_proj".into(),
        _ => "embeddings.LayerNorm".to_owned(),
    };
    let mut location = TensorLocation::whole(model, role, module);
    if role == Role::Positions && model.family != "bert" {
        location.first_row = ROBERTA_SKIPPED_POSITIONS;
        location.shape[0] = model.positions + ROBERTA_SKIPPED_POSITIONS;
    }
    location
}

fn module_name(part: Part) -> &'static str {
    match part {
        Part::Query => "attention.self.query",
        Part::Key => "attention.self.key",
        Part::Value => "attention.self.value",
        Part::Output => "attention.output.dense",
        Part::PostAttentionNorm => "attention.output.LayerNorm",
        Part::Up => "intermediate.dense",
        Part::Down => "output.dense",
        _ => "output.LayerNorm",
    }
}

/// Drops the heads of pretraining and the buffers of ids, which play no part in an embedding.
fn canonical_name(name: &str) -> Option<String> {
    let name = name.trim_start_matches("bert.").trim_start_matches("roberta.");
    let is_unused =
        ["pooler.", "cls.", "lm_head."].iter().any(|head| name.starts_with(head)) || name.ends_with("_ids");
    if is_unused { None } else { Some(name.replace(".gamma", ".weight").replace(".beta", ".bias")) }
}

/// BERT's classifier reads the pooler's output.
fn reranker_name(name: &str) -> Option<String> {
    let name = name.trim_start_matches("bert.");
    if name.starts_with("pooler.") { Some(name.into()) } else { canonical_name(name) }
}
