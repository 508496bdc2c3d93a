//! Gives a reranker's document the second token type.
//!
//! llama.cpp adds the first type's vector to every token. But it also takes vectors in place of tokens, so the tokens
//! are looked up here, and those of the document get the difference between the two types added.

use enginery_model::Problem;

use crate::BatchEntry;
use crate::ggml::Gguf;

pub(super) struct Segments {
    /// The last token of the first segment.
    separator: u32,
    /// The second type's vector minus the first's.
    difference: Vec<f32>,
}

impl Segments {
    pub fn load(file: &Gguf, separator: u32, hidden: usize) -> Result<Self, Problem> {
        let types = file.read_values("token_types.weight", 0, 2 * hidden)?;
        let (first, second) = types.split_at(hidden);
        let difference = second.iter().zip(first).map(|(second, first)| second - first).collect();
        Ok(Self { separator, difference })
    }

    /// The vectors to give llama.cpp for a step's entries, one after the other. Each slot holds one text.
    pub fn input_vectors(&self, file: &Gguf, entries: &[BatchEntry]) -> Result<Vec<f32>, Problem> {
        let hidden = self.difference.len();
        let mut vectors = Vec::with_capacity(entries.len() * hidden);
        for text in entries.chunk_by(|a, b| a.slot == b.slot) {
            let mut is_document = false;
            for entry in text {
                let mut vector =
                    file.read_values("token_embd.weight", entry.token as usize * hidden, hidden)?;
                if is_document {
                    for (value, difference) in vector.iter_mut().zip(&self.difference) {
                        *value += difference;
                    }
                }
                vectors.extend(vector);
                is_document |= entry.token == self.separator;
            }
        }
        Ok(vectors)
    }
}
