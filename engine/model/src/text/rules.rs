//! How a tokenizer splits text, apart from its vocabulary.

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::ModelWrapper;

#[derive(Default)]
pub struct Rules {
    /// As `tokenizer.json` has it, and so the next.
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    /// BPE's, in the order in which they are tried.
    pub merges: Option<Vec<(String, String)>>,
    /// Unigram's, by id.
    pub scores: Vec<f64>,
    /// WordPiece's.
    pub subword_prefix: Option<String>,
}

impl Rules {
    pub(super) fn of(inner: &tokenizers::Tokenizer) -> Self {
        #[derive(Deserialize)]
        struct Bpe {
            merges: Vec<(String, String)>,
        }
        let (normalizer, pre_tokenizer) = (json!(inner.get_normalizer()), json!(inner.get_pre_tokenizer()));
        let mut rules = Self { normalizer, pre_tokenizer, ..Self::default() };
        match inner.get_model() {
            // The library shows its merges only in its JSON.
            ModelWrapper::BPE(model) => {
                let read = serde_json::to_string(model).and_then(|text| serde_json::from_str::<Bpe>(&text));
                rules.merges = read.ok().map(|bpe| bpe.merges);
            }
            ModelWrapper::Unigram(model) => rules.scores = model.iter().map(|(_, score)| *score).collect(),
            ModelWrapper::WordPiece(model) => {
                rules.subword_prefix = Some(model.continuing_subword_prefix.clone())
            }
            ModelWrapper::WordLevel(_) => {}
        }
        rules
    }
}
