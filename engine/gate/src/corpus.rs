//! The windows of tokens on which the engine and the reference are compared.

use enginery_model::text::{Chat, Message, PairEncoder, TemplateDate, TextProcessor, sample_query};
use enginery_model::{Embedding, Problem, Summary};
use enginery_runtime::Load;

use crate::check::CheckName;
use crate::limits::Limits;
use crate::verdict::Verdict;

pub const ENGLISH: &str = include_str!("../text/english.txt");
pub const LANGUAGES: &str = include_str!("../text/languages.txt");
pub const CODE: &str = include_str!("../text/code.txt");
/// A sample chat, whose paragraphs alternate between the user and the assistant.
const CHAT: &str = include_str!("../text/chat.txt");

/// The most tokens that the gate runs as one text.
pub const WINDOW_TOKENS: usize = 512;
const DEFAULT_TOKENS: usize = 2048;
/// A reranker gives one score for a whole window, so it is compared on more tokens.
const DEFAULT_RERANKER_TOKENS: usize = 4096;
/// Fewer tokens say nothing about a model.
const MIN_TOKENS: usize = 16;
/// The check `conversion` runs on this many tokens, which is enough for a wrong rotary base to show.
const CONVERSION_TOKENS: usize = 256;

/// Tokens that run through the model as one text.
pub struct CorpusWindow {
    pub ids: Vec<u32>,
    /// Whether the window counts towards KL and top-1.
    pub is_scored: bool,
}

/// The gate's text, tokenized and cut into windows. For a model that generates, the first window is always plain
/// English, which the checks `perplexity` and `conversion` use.
pub struct Corpus {
    pub(crate) windows: Vec<CorpusWindow>,
}

impl Corpus {
    pub fn new(model: &Summary, text: &TextProcessor, load: Load, limits: &Limits) -> Result<Self, Problem> {
        let window_size = WINDOW_TOKENS.min(load.sequence_length);
        match &model.embedding {
            None => Self::for_generation(text, load, limits),
            Some(embedding) if embedding.reranker.is_some() => {
                Self::for_reranker(embedding, text, window_size, limits)
            }
            Some(_) => Self::for_embedding(text, window_size, limits),
        }
    }

    pub(crate) fn for_generation(text: &TextProcessor, load: Load, limits: &Limits) -> Result<Self, Problem> {
        let window_size = WINDOW_TOKENS.min(load.sequence_length);
        let tokenizer = &text.tokenizer;
        let split = |ids: Vec<u32>| tokenizer.windows(&ids, window_size);
        let english = split(tokenizer.encode(ENGLISH)?);
        let sections = match &limits.text {
            Some(user_text) => vec![split(tokenizer.encode(user_text)?)],
            None => vec![
                english.clone(),
                split(encode_chat(text, limits)?),
                split(tokenizer.encode(CODE)?),
                split(tokenizer.encode(LANGUAGES)?),
            ],
        };

        let mut corpus = Self { windows: Vec::new() };
        let mut remaining = limits.tokens.unwrap_or(DEFAULT_TOKENS);
        for ids in interleave(&sections) {
            let count = ids.len().min(remaining);
            if count > 0 {
                corpus.windows.push(CorpusWindow { ids: ids[..count].to_vec(), is_scored: true });
                remaining -= count;
            }
        }
        corpus.require_enough_tokens(limits)?;

        // The first window must be a whole English one, since a short one would make the perplexity noisy.
        let first_english = english.into_iter().next().ok_or_else(no_english_tokens)?;
        if first_english != corpus.windows[0].ids {
            corpus.windows.insert(0, CorpusWindow { ids: first_english, is_scored: false });
        }
        Ok(corpus)
    }

    /// For an embedding model, a window is one line, one sentence or one block of code.
    fn for_embedding(text: &TextProcessor, window_size: usize, limits: &Limits) -> Result<Self, Problem> {
        let sections: Vec<Vec<&str>> = match &limits.text {
            Some(user_text) => vec![user_text.lines().collect()],
            None => vec![
                nonempty_lines(ENGLISH),
                nonempty_lines(CHAT),
                nonempty_lines(LANGUAGES),
                CODE.split("\n\n").collect(),
                ENGLISH.split_inclusive(". ").collect(),
            ],
        };

        let mut corpus = Self { windows: Vec::new() };
        let mut remaining = limits.tokens.unwrap_or(DEFAULT_TOKENS);
        for passage in interleave(&sections).filter(|passage| !passage.trim().is_empty()) {
            let ids = text.tokenizer.encode_for_embedding(passage, window_size.min(remaining))?;
            remaining = remaining.saturating_sub(ids.len());
            if !ids.is_empty() {
                corpus.windows.push(CorpusWindow { ids, is_scored: true });
            }
            if remaining == 0 {
                break;
            }
        }
        corpus.require_enough_tokens(limits)?;
        Ok(corpus)
    }

    /// For a reranker, a window is a query and a document. Each passage gives a query, which is paired with the passage
    /// itself and with the next one, so that there are high scores and low ones.
    fn for_reranker(
        embedding: &Embedding,
        text: &TextProcessor,
        window_size: usize,
        limits: &Limits,
    ) -> Result<Self, Problem> {
        let sections: Vec<Vec<&str>> = match &limits.text {
            Some(user_text) => vec![user_text.lines().collect()],
            None => vec![
                ENGLISH.split_inclusive(". ").collect(),
                nonempty_lines(CHAT),
                nonempty_lines(LANGUAGES),
                CODE.split("\n\n").collect(),
            ],
        };
        let passages: Vec<&str> =
            interleave(&sections).copied().filter(|passage| !passage.trim().is_empty()).collect();
        let pairs = PairEncoder::new(text, embedding)?;

        let mut corpus = Self { windows: Vec::new() };
        let mut remaining = limits.tokens.unwrap_or(DEFAULT_RERANKER_TOKENS);
        for (index, passage) in passages.iter().enumerate() {
            for document in passages[index..].iter().take(2) {
                if remaining == 0 {
                    return Ok(corpus);
                }
                let mut ids = pairs.encode(&sample_query(passage), document, window_size)?;
                ids.truncate(remaining);
                remaining -= ids.len();
                if !ids.is_empty() {
                    corpus.windows.push(CorpusWindow { ids, is_scored: true });
                }
            }
        }
        corpus.require_enough_tokens(limits)?;
        Ok(corpus)
    }

    fn require_enough_tokens(&self, limits: &Limits) -> Result<(), Problem> {
        let available = self.scored_tokens();
        let needed = limits.tokens.unwrap_or(MIN_TOKENS);
        if available < needed {
            return Err(Problem::new(
                format!("the gate needs {needed} tokens, but its text has only {available}"),
                "name a longer text in `validate.file`, or lower `validate.tokens`",
            ));
        }
        Ok(())
    }

    /// Returns how many positions count towards KL and top-1.
    pub fn scored_tokens(&self) -> usize {
        self.scored_windows().map(|window| window.ids.len()).sum()
    }

    fn scored_windows(&self) -> impl Iterator<Item = &CorpusWindow> {
        self.windows.iter().filter(|window| window.is_scored)
    }

    pub(crate) fn window_ids(&self) -> Vec<&[u32]> {
        self.windows.iter().map(|window| window.ids.as_slice()).collect()
    }

    /// Returns the start of the first window, on which the check `conversion` runs.
    pub(crate) fn conversion_ids(&self) -> &[u32] {
        let english = &self.windows[0].ids;
        &english[..english.len().min(CONVERSION_TOKENS)]
    }

    /// Records in each check that ran on these windows how many positions it looked at.
    pub(crate) fn record_reach(&self, verdict: &mut Verdict) {
        let longest = self.windows.iter().map(|window| window.ids.len()).max().unwrap_or(0);
        let longest_scored = self.scored_windows().map(|window| window.ids.len()).max().unwrap_or(0);
        verdict.set_reach(&[CheckName::Finite], longest);
        verdict.set_reach(&[CheckName::Conversion], self.conversion_ids().len());
        verdict.set_reach(&[CheckName::Perplexity], self.windows[0].ids.len());
        verdict.set_reach(&CheckName::COMPARISONS, longest_scored);
    }
}

pub fn no_english_tokens() -> Problem {
    Problem::malformed("tokenizer.json", "English text gives no tokens")
}

/// Takes one item from each section in turn, so that a short run still sees several kinds of text.
fn interleave<T>(sections: &[Vec<T>]) -> impl Iterator<Item = &T> {
    let longest = sections.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest).flat_map(move |index| sections.iter().filter_map(move |section| section.get(index)))
}

fn nonempty_lines(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.is_empty()).collect()
}

/// Tokenizes the built-in chat through the model's template, or as plain text if it has none.
fn encode_chat(text: &TextProcessor, limits: &Limits) -> Result<Vec<u32>, Problem> {
    let Some(template) = &text.template else { return text.tokenizer.encode(CHAT) };
    let roles = ["user", "assistant"].into_iter().cycle();
    let paragraphs = CHAT.trim().split("\n\n");
    let messages: Vec<Message> =
        roles.zip(paragraphs).map(|(role, content)| Message::new(role, content)).collect();
    let chat = Chat::default().with_messages(serde_json::json!(messages));
    let encoder = limits.chat_encoder(text)?;
    let rendered = encoder.render(&chat, |chat| template.render_chat(chat, TemplateDate::Fixed))?;
    Ok(encoder.encode(&rendered)?.ids)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_alternate_until_the_longest_ends() {
        let sections = [vec![1, 2, 3], vec![], vec![10]];
        assert_eq!(interleave(&sections).copied().collect::<Vec<_>>(), [1, 10, 2, 3]);
    }
}
