//! Converts a SentencePiece model into the `tokenizer.json` that `transformers` would make of it.

use std::collections::HashMap;

use base64::Engine;
use prost::Message;
use serde_json::{Value, json};

use super::settings::token_spelling;
use super::tokenizer_json::{added_token, derive_merges, post_processor};

// These are the types of a piece in SentencePiece's protobuf schema.
const NORMAL: i32 = 1;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

// These are its training algorithms.
const UNIGRAM: i32 = 1;
const BPE: i32 = 2;
/// ChatGLM3's code puts these after the model's own pieces. That code has no brackets around `sop` and `eop`. They are
/// added here, since the bare spellings would match within words.
const CHATGLM_TOKENS: [&str; 9] = [
    "[MASK]",
    "[gMASK]",
    "[sMASK]",
    "<sop>",
    "<eop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
];

/// This message and the next three hold the fields of SentencePiece's `ModelProto` that are needed here.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3", default = "1")]
    algorithm: Option<i32>,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
}

#[derive(Message)]
struct Normalizer {
    /// The precompiled map of characters.
    #[prost(bytes, tag = "2")]
    table: Vec<u8>,
    /// SentencePiece calls this `add_dummy_prefix`.
    #[prost(bool, optional, tag = "3", default = "true")]
    adds_space: Option<bool>,
    /// SentencePiece calls this `remove_extra_whitespaces`.
    #[prost(bool, optional, tag = "4", default = "true")]
    trims: Option<bool>,
}

/// `config` is `tokenizer_config.json`.
pub fn convert(bytes: &[u8], config: &Value) -> Result<Value, String> {
    let model = match Model::decode(bytes) {
        // Every real model has more than its three control pieces.
        Ok(model) if model.pieces.len() > 3 => model,
        _ => return Err("this is neither a SentencePiece nor a tiktoken file".into()),
    };
    let trainer = model.trainer.unwrap_or_default();
    let normalizer = model.normalizer.unwrap_or_default();
    let class = config["tokenizer_class"].as_str().unwrap_or_default();

    let is_like_llama = trainer.algorithm() == BPE
        && trainer.byte_fallback
        && normalizer.table.is_empty()
        && !normalizer.trims();
    let is_like_roberta =
        trainer.algorithm() == UNIGRAM && (class.is_empty() || class.starts_with("XLMRoberta"));
    if is_like_llama {
        convert_bpe(&model.pieces, &normalizer, config)
    } else if is_like_roberta {
        Ok(convert_roberta(&model.pieces, &normalizer))
    } else {
        Err("only SentencePiece models like those of Llama and XLM-RoBERTa are read without a tokenizer.json"
            .into())
    }
}

fn convert_bpe(pieces: &[Piece], normalizer: &Normalizer, config: &Value) -> Result<Value, String> {
    let ids: HashMap<&str, u32> = pieces.iter().map(|piece| piece.text.as_str()).zip(0..).collect();
    let mut by_score: Vec<&Piece> = pieces.iter().filter(|piece| piece.kind() == NORMAL).collect();
    by_score.sort_by(|a, b| b.score.total_cmp(&a.score));
    let merges = derive_merges(by_score.iter().map(|piece| piece.text.as_str()), &ids)?;

    let mut added_tokens = Vec::new();
    for (piece, id) in pieces.iter().zip(0..) {
        if piece.kind() != NORMAL && piece.kind() != BYTE {
            added_tokens.push(added_token(id, &piece.text, piece.kind() != USER_DEFINED));
        }
    }
    let mut prefix = Vec::new();
    let is_chatglm = config["tokenizer_class"] == "ChatGLMTokenizer";
    if is_chatglm {
        for (spelling, id) in CHATGLM_TOKENS.into_iter().zip(pieces.len() as u32..) {
            added_tokens.push(added_token(id, spelling, true));
            if spelling == "[gMASK]" || spelling == "<sop>" {
                prefix.push((spelling, id));
            }
        }
    } else if config["add_bos_token"] != false {
        let bos = token_spelling(&config["bos_token"]).unwrap_or("<s>");
        prefix.extend(ids.get(bos).map(|id| (bos, *id)));
    }

    let adds_space = config["add_prefix_space"].as_bool().unwrap_or(normalizer.adds_space());
    let is_legacy = config["legacy"] == true || is_chatglm;
    Ok(json!({
        "added_tokens": added_tokens,
        "pre_tokenizer": pre_tokenizer(adds_space, is_legacy),
        "post_processor": post_processor(&prefix, &[]),
        "decoder": decoder(adds_space),
        "model": { "type": "BPE", "byte_fallback": true, "fuse_unk": true, "merges": merges, "vocab": ids },
    }))
}

/// The pre-tokenizer of Llama 2's kind. A `legacy` one also adds its space after every special token.
pub fn pre_tokenizer(adds_space: bool, legacy: bool) -> Value {
    let scheme = match (adds_space, legacy) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false })
}

/// The decoder that goes with [`pre_tokenizer`].
pub fn decoder(adds_space: bool) -> Value {
    let mut decoders = vec![
        json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
    ];
    if adds_space {
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({ "type": "Sequence", "decoders": decoders })
}

/// XLM-RoBERTa's ids are one higher than SentencePiece's, with four special tokens first and the mask last.
fn convert_roberta(pieces: &[Piece], normalizer: &Normalizer) -> Value {
    let mut vocabulary = vec![("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)];
    vocabulary.extend(pieces[3..].iter().map(|piece| (piece.text.as_str(), piece.score)));
    vocabulary.push(("<mask>", 0.0));
    let special_ids = [0, 1, 2, 3, vocabulary.len() - 1];
    let added_tokens = special_ids.map(|id| added_token(id as u32, vocabulary[id].0, true));

    let mut precompiled = Value::Null;
    if !normalizer.table.is_empty() {
        let table = base64::engine::general_purpose::STANDARD.encode(&normalizer.table);
        precompiled = json!({ "type": "Precompiled", "precompiled_charsmap": table });
    }
    let metaspace =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
    json!({
        "added_tokens": added_tokens,
        "normalizer": precompiled,
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [{ "type": "WhitespaceSplit" }, metaspace] },
        "post_processor": post_processor(&[("<s>", 0)], &[("</s>", 2)]),
        "decoder": metaspace,
        "model": { "type": "Unigram", "unk_id": 3, "vocab": vocabulary },
    })
}
