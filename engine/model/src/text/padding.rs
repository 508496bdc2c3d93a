//! Keeps RoBERTa's padding token out of a text for an embedding model.
//!
//! In `transformers` that token has a position of its own, and is not counted in the positions of the tokens after it.
//! llama.cpp numbers a text's tokens without gaps or repeats, so it cannot do the same. The token's spelling is
//! therefore plain text.

use tokenizers::{Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token};

use super::Tokenizer;
use super::added::{MatchDecision, TextSegment, TokenMatcher};
use super::encoder::into_splits;
use super::tokenizer::{TokenizerBackend, catch_panics};
use crate::Problem;
use crate::files::TOKENIZER;

/// The id of the padding token. The plan refuses a RoBERTa model with another `pad_token_id`.
pub const ROBERTA_PADDING: u32 = 1;
const SPELLING: &str = "<pad>";

impl Tokenizer {
    /// The padding token, if the vocabulary is of RoBERTa's kind. A GGUF has no other sign of that family.
    pub fn roberta_padding(&self) -> Option<u32> {
        let piece = self.piece(ROBERTA_PADDING)?;
        (piece.spelling == SPELLING).then_some(ROBERTA_PADDING)
    }

    /// Encodes a text in which the spelling of the padding token is plain text. The other added tokens are still
    /// parsed.
    pub(super) fn encode_with_padding_as_text(&self, text: &str, padding: u32) -> Result<Vec<u32>, Problem> {
        let added = self.added_tokens();
        let other_tokens = TokenMatcher::from_spellings(added.iter().filter(|token| token.id != padding))?;
        let ids = match &self.backend {
            TokenizerBackend::Library(library) => {
                catch_panics(|| encode_with_added_tokens(library, text, &other_tokens))
                    .map_err(|cause| Problem::malformed(TOKENIZER, cause))?
            }
            TokenizerBackend::Runtime(runtime) => {
                let mut ids = Vec::new();
                for TextSegment { range, id } in other_tokens.split(text, |_| MatchDecision::Token) {
                    match id {
                        Some(id) => ids.push(id),
                        None => ids.extend((runtime.encode_plain)(&text[range])),
                    }
                }
                ids
            }
        };
        self.require_weights(&ids)?;
        if ids.contains(&padding) {
            return Err(Problem::new(
                format!("this tokenizer cannot take `{SPELLING}` as plain text"),
                "leave it out of the text",
            ));
        }
        Ok(ids)
    }
}

/// Follows the steps of the library, but matches only the tokens in `added`.
fn encode_with_added_tokens(
    library: &tokenizers::Tokenizer,
    text: &str,
    added: &TokenMatcher,
) -> tokenizers::Result<Vec<u32>> {
    let mut splits = PreTokenizedString::from(text);
    splits.split(|_, whole| into_splits(&whole, added.split(whole.get(), |_| MatchDecision::Token)))?;
    if let Some(normalizer) = library.get_normalizer() {
        splits.normalize(|segment| normalizer.normalize(segment))?;
    }
    if let Some(pre_tokenizer) = library.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut splits)?;
    }
    splits.tokenize(|word| tokenize_word(library, word.get()))?;
    let words = splits.get_splits(OffsetReferential::Original, OffsetType::None);
    Ok(words.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|token| token.id).collect())
}

/// A unigram vocabulary has the spelling among its pieces too, so the word is cut after the `<` of each `<pad>`. That
/// breaks up no other piece, since SentencePiece makes none from a bracket and a letter.
fn tokenize_word(library: &tokenizers::Tokenizer, word: &str) -> tokenizers::Result<Vec<Token>> {
    let ends = word.match_indices(SPELLING).map(|(start, _)| start + 1).chain([word.len()]);
    let mut tokens = Vec::new();
    let mut start = 0;
    for end in ends {
        tokens.extend(library.get_model().tokenize(&word[start..end])?);
        start = end;
    }
    Ok(tokens)
}
