//! A SentencePiece model, as the `tokenizer.json` that `transformers` would make of it.

use std::collections::HashMap;

use base64::Engine;
use prost::Message;
use serde_json::{Value, json};

use super::conversion::{added, merges, template};

const NORMAL: i32 = 1;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;
const BPE: i32 = 2;
/// ChatGLM3's code puts these after the model's own pieces. It has no brackets around `sop` and `eop`,
/// which would then match within words.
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
    #[prost(bytes, tag = "2")]
    table: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    trims: Option<bool>,
}

/// `config` is `tokenizer_config.json`.
pub fn definition(bytes: &[u8], config: &Value) -> Result<Value, String> {
    let model = Model::decode(bytes).ok().filter(|model| model.pieces.len() > 3);
    let Model { pieces, trainer, normalizer } =
        model.ok_or("this is neither a SentencePiece nor a tiktoken file")?;
    let (trainer, normalizer) = (trainer.unwrap_or_default(), normalizer.unwrap_or_default());
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if trainer.algorithm() == BPE
        && trainer.byte_fallback
        && normalizer.table.is_empty()
        && !normalizer.trims()
    {
        bpe(&pieces, config["add_prefix_space"].as_bool().unwrap_or(normalizer.adds_space()), config)
    } else if trainer.algorithm() == 1 && (class.is_empty() || class.starts_with("XLMRoberta")) {
        Ok(roberta(&pieces, &normalizer))
    } else {
        Err("only SentencePiece models like those of Llama and XLM-RoBERTa are read without a tokenizer.json"
            .into())
    }
}

fn bpe(pieces: &[Piece], adds_space: bool, config: &Value) -> Result<Value, String> {
    let ids: HashMap<&str, u32> = pieces.iter().map(|piece| piece.text.as_str()).zip(0..).collect();
    let mut by_score: Vec<&Piece> = pieces.iter().filter(|piece| piece.kind() == NORMAL).collect();
    by_score.sort_by(|a, b| b.score.total_cmp(&a.score));
    let whole = pieces.iter().zip(0..).filter(|(piece, _)| ![NORMAL, BYTE].contains(&piece.kind()));
    let mut whole: Vec<Value> =
        whole.map(|(piece, id)| added(id, &piece.text, piece.kind() != USER_DEFINED)).collect();
    let (mut ids_after, is_chatglm) =
        (pieces.len() as u32.., config["tokenizer_class"] == "ChatGLMTokenizer");
    let named = |key: &str, usual| {
        config[key].get("content").unwrap_or(&config[key]).as_str().unwrap_or(usual).to_owned()
    };
    let bos = named("bos_token", "<s>");
    let mut prefix =
        Vec::from_iter(ids.get(&*bos).filter(|_| config["add_bos_token"] != false).map(|id| (&*bos, *id)));
    if is_chatglm {
        let tokens: Vec<_> = CHATGLM_TOKENS.into_iter().zip(ids_after.by_ref()).collect();
        whole.extend(tokens.iter().map(|(text, id)| added(*id, text, true)));
        prefix = vec![tokens[1], tokens[3]];
    }
    Ok(json!({
        "added_tokens": whole,
        "pre_tokenizer": spaces(adds_space, config["legacy"] == true || is_chatglm),
        "post_processor": template(&prefix, &[]),
        "decoder": decoder(adds_space),
        "model": {
            "type": "BPE", "byte_fallback": true, "fuse_unk": true,
            "merges": merges(by_score.iter().map(|piece| piece.text.as_str()), &ids)?, "vocab": ids,
        },
    }))
}

/// The pre-tokenizer of Llama 2's kind. A `legacy` one also adds its space after every special token.
pub fn spaces(adds_space: bool, legacy: bool) -> Value {
    let scheme = match (adds_space, legacy) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false })
}

/// The decoder that goes with [`spaces`].
pub fn decoder(adds_space: bool) -> Value {
    let mut decoders = vec![
        json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
    ];
    decoders.extend(adds_space.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 })));
    json!({ "type": "Sequence", "decoders": decoders })
}

/// Its ids are one higher than SentencePiece's, with four tokens of its own first and the mask last.
fn roberta(pieces: &[Piece], normalizer: &Normalizer) -> Value {
    let own = ["<s>", "<pad>", "</s>", "<unk>"].map(|text| (text, 0.0));
    let rest = pieces[3..].iter().map(|piece| (piece.text.as_str(), piece.score));
    let vocabulary: Vec<(&str, f32)> = own.into_iter().chain(rest).chain([("<mask>", 0.0)]).collect();
    let special = [0, 1, 2, 3, vocabulary.len() - 1].map(|id| added(id as u32, vocabulary[id].0, true));
    let table = base64::engine::general_purpose::STANDARD.encode(&normalizer.table);
    let spaces =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
    json!({
        "added_tokens": special,
        "normalizer": (!table.is_empty()).then(|| json!({ "type": "Precompiled", "precompiled_charsmap": table })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [{ "type": "WhitespaceSplit" }, spaces] },
        "post_processor": template(&[("<s>", 0)], &[("</s>", 2)]),
        "decoder": spaces,
        "model": { "type": "Unigram", "unk_id": 3, "vocab": vocabulary },
    })
}
