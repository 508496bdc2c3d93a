//! The prompt that asks a model to fill in the text between a prefix and a suffix.

use enginery_model::text::Tokenizer;

/// The tokens before the prefix, before the suffix and before the middle, in each family's spelling.
const MARKERS: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
];
/// A chat model's config names only the end of a turn, but the middle ends as a file did in training.
const FILE_ENDS: [&str; 7] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<|repo_name|>",
];

pub struct InfillFormat {
    markers: [&'static str; 3],
    pub end_tokens: Vec<u32>,
}

impl InfillFormat {
    /// Returns `None` if the vocabulary has no tokens for filling in.
    pub fn detect(tokenizer: &Tokenizer) -> Option<Self> {
        let has_all = |markers: &[&str; 3]| markers.iter().all(|marker| tokenizer.id(marker).is_some());
        let markers = MARKERS.into_iter().find(has_all)?;
        let end_tokens = markers.iter().chain(&FILE_ENDS).filter_map(|token| tokenizer.id(token)).collect();
        Some(Self { markers, end_tokens })
    }

    pub fn prompt(&self, prefix: &str, suffix: &str) -> String {
        let [before_prefix, before_suffix, before_middle] = self.markers;
        format!("{before_prefix}{prefix}{before_suffix}{suffix}{before_middle}")
    }
}
