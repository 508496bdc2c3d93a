//! Hands a `tokenizer.json` to the library, at the least cost in memory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Result, Token, Tokenizer, TokenizerImpl,
};

/// Parses it as BPE first, which most tokenizers are. Unless it is told the kind of model, the library copies the
/// vocabulary twice to find out.
pub fn parse(source: &str) -> Result<Tokenizer> {
    type Bpe = TokenizerImpl<
        UncachedBpe,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;
    Bpe::from_str(source).map(Into::into).or_else(|_| Tokenizer::from_str(source))
}

/// A BPE model whose cache is turned off when it enters a tokenizer. The library keeps that cache in each thread,
/// even after the tokenizer is dropped, and gives no mutable access to a tokenizer's model.
#[derive(Deserialize)]
struct UncachedBpe(BPE);

impl From<UncachedBpe> for ModelWrapper {
    fn from(UncachedBpe(mut model): UncachedBpe) -> Self {
        model.resize_cache(0);
        model.into()
    }
}

impl Model for UncachedBpe {
    type Trainer = BpeTrainer;

    fn tokenize(&self, sequence: &str) -> Result<Vec<Token>> {
        self.0.tokenize(sequence)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.0.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.0.get_vocab_size()
    }

    fn save(&self, folder: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.0.save(folder, prefix)
    }

    fn get_trainer(&self) -> BpeTrainer {
        self.0.get_trainer()
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_tokenizer_that_is_dropped_leaves_no_words_behind() {
    use serde_json::json;
    const IS_ALONE: &str = "ENGINERY_TEST_IS_ALONE";
    // The memory of other tests would count too, so this one runs again in a process of its own.
    if std::env::var_os(IS_ALONE).is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        let output = alone.arg("leaves_no_words_behind").env(IS_ALONE, "1").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("ok. 1 passed"), "{printed}");
        return;
    }

    let vocabulary: HashMap<_, _> = (0..10).map(|digit| (digit.to_string(), digit)).collect();
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    let source = json!({ "model": model, "pre_tokenizer": { "type": "Whitespace" } }).to_string();
    let words: String = (0..10_000).map(|word| format!("{word} ")).collect();
    let kilobytes_after = |rounds: usize| {
        for _ in 0..rounds {
            parse(&source).unwrap().encode_fast(&*words, false).unwrap();
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status
            .split_whitespace()
            .skip_while(|word| *word != "RssAnon:")
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    // With the cache, each round keeps over 2 MB.
    assert!(kilobytes_after(2) + 30_000 > kilobytes_after(40));
}
