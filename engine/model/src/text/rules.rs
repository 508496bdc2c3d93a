//! How a tokenizer splits text, apart from its vocabulary.

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::ModelWrapper;

/// The rules of a tokenizer that a GGUF must reproduce.
#[derive(Default)]
pub struct TokenizerRules {
    /// The normalizer, as `tokenizer.json` has it.
    pub normalizer: Value,
    /// The pre-tokenizer, as `tokenizer.json` has it.
    pub pre_tokenizer: Value,
    /// The merges of a BPE model, in the order in which they are tried.
    pub merges: Option<Vec<Merge>>,
    /// The score of each id in a Unigram model.
    pub scores: Vec<f64>,
    /// The prefix with which a WordPiece model marks a piece within a word.
    pub subword_prefix: Option<String>,
}

/// Two tokens that BPE joins. The library's JSON lists them in the order of these fields.
#[derive(Deserialize)]
pub struct Merge {
    pub left: String,
    pub right: String,
}

impl TokenizerRules {
    pub(super) fn from_library(library: &tokenizers::Tokenizer) -> Self {
        #[derive(Deserialize)]
        struct Bpe {
            merges: Vec<Merge>,
        }
        let normalizer = json!(library.get_normalizer());
        let pre_tokenizer = json!(library.get_pre_tokenizer());
        let mut rules = Self { normalizer, pre_tokenizer, ..Self::default() };
        match library.get_model() {
            // The library shows its merges only in its JSON.
            ModelWrapper::BPE(model) => {
                let parsed = serde_json::to_string(model).and_then(|text| serde_json::from_str::<Bpe>(&text));
                rules.merges = parsed.ok().map(|bpe| bpe.merges);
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
