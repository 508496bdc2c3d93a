//! Joins a query and a document into the input of a reranker, as `sentence-transformers` does. Both stay text: a special
//! token that they spell out does not become that token.

use std::ops::Deref;
use std::sync::Arc;

use super::settings::{TokenizerClass, TokenizerSettings};
use super::tokenizer::{TokenizerBackend, catch_panics};
use super::{Chat, ChatEncoder, Message, RenderedPrompt, TemplateDate, TextProcessor, Tokenizer};
use crate::files::TOKENIZER;
use crate::{Embedding, Files, PairFormat, Problem, Result};

/// A query that is made up from a passage has this many of its characters, at most.
const SAMPLE_QUERY_CHARACTERS: usize = 48;

/// Tokenizes the inputs of a reranker. `T` is an `Arc` or a reference.
pub struct PairEncoder<T = Arc<TextProcessor>> {
    encoder: ChatEncoder<T>,
    embedding: Embedding,
    /// The tokens that the chat template writes after the texts. It is empty for a model with a [`PairFormat`].
    template_suffix: Vec<u32>,
    /// The length of an input whose query and document have one token each.
    min_length: usize,
}

impl<T: Deref<Target = TextProcessor>> PairEncoder<T> {
    pub fn new(text: T, embedding: &Embedding) -> Result<Self, Problem> {
        let mut pairs = Self {
            encoder: ChatEncoder::new(text)?,
            embedding: embedding.clone(),
            template_suffix: Vec::new(),
            min_length: 0,
        };
        if let Some(format) = pairs.format() {
            pairs.min_length = format.token_count() + 2;
            return Ok(pairs);
        }
        // These two samples are those by which `sentence-transformers` finds the suffix.
        let short = pairs.encode_chat("0", "0")?;
        let long = pairs.encode_chat("1 2 3 4", "1 2 3 4")?;
        if pairs.encode_chat("1", "0")? == short || pairs.encode_chat("0", "1")? == short {
            return Err(Problem::new(
                "the chat template of this reranker leaves out the query or the document",
                "name a template in `model.chat_template` that writes the messages with the roles `query` and `document`",
            ));
        }
        let suffix_length = short.iter().rev().zip(long.iter().rev()).take_while(|(a, b)| a == b).count();
        pairs.template_suffix = short[short.len() - suffix_length..].to_vec();
        pairs.min_length = short.len();
        Ok(pairs)
    }

    /// The ids of a query with a document, cut to at most `limit` tokens.
    pub fn encode(&self, query: &str, document: &str, limit: usize) -> Result<Vec<u32>, Problem> {
        if limit < self.min_length {
            return Err(Problem::new(
                format!("{limit} tokens leave this reranker no room for a query and a document"),
                format!("set `target.sequence_length` to more than {}", self.min_length),
            ));
        }
        let Some(format) = self.format() else {
            let mut ids = self.encode_chat(query, document)?;
            // The score is read at the last token, so the template's end stays.
            if ids.len() > limit {
                ids.truncate(limit - self.template_suffix.len());
                ids.extend(&self.template_suffix);
            }
            return Ok(ids);
        };
        let mut query = self.encode_text(self.embedding.prepare(query))?;
        let mut document = self.encode_text(self.embedding.with_case(document))?;
        truncate_longest_first(&mut query, &mut document, limit - format.token_count());
        Ok([&format.prefix[..], &query, &format.separator, &document, &format.suffix].concat())
    }

    fn format(&self) -> Option<&PairFormat> {
        self.embedding.reranker.as_ref()?.pair_format.as_ref()
    }

    fn encode_text(&self, text: String) -> Result<Vec<u32>, Problem> {
        Ok(self.encoder.encode(&RenderedPrompt::untrusted(text))?.ids)
    }

    fn encode_chat(&self, query: &str, document: &str) -> Result<Vec<u32>, Problem> {
        let Some(template) = &self.encoder.text().template else {
            let hint = "name one in `model.chat_template`";
            return Err(Problem::new("this reranker needs a chat template, and has none", hint));
        };
        let mut messages = Vec::new();
        if !self.embedding.prompt.is_empty() {
            messages.push(Message::new("system", &self.embedding.prompt));
        }
        messages.extend([Message::new("query", query), Message::new("document", document)]);
        let chat = Chat::default().with_messages(serde_json::json!(messages));
        let prompt = self.encoder.render(&chat, |chat| template.render_chat(chat, TemplateDate::Fixed))?;
        Ok(self.encoder.encode(&prompt)?.ids)
    }
}

impl PairFormat {
    fn token_count(&self) -> usize {
        self.prefix.len() + self.separator.len() + self.suffix.len()
    }
}

/// Makes up a query that a passage answers, for the gate and for a calibration.
pub fn sample_query(passage: &str) -> String {
    passage.trim().chars().take(SAMPLE_QUERY_CHARACTERS).collect()
}

/// Cuts the longer text until both fit, and both to half of the room if that is not enough.
fn truncate_longest_first(first: &mut Vec<u32>, second: &mut Vec<u32>, room: usize) {
    let (shorter, longer) = if first.len() <= second.len() { (first, second) } else { (second, first) };
    if shorter.len() + longer.len() > room {
        shorter.truncate(room / 2);
        longer.truncate(room - shorter.len());
    }
}

/// Reads how `transformers` joins two texts with a checkpoint's tokenizer.
pub(crate) fn read_pair_format(files: &Files) -> Result<PairFormat> {
    let settings = TokenizerSettings::read(files)?;
    let (tokenizer, _) = Tokenizer::load(files, &settings)?;
    let with_separator = |separator: Vec<u32>, has_segments| PairFormat {
        prefix: tokenizer.prefix().to_vec(),
        separator,
        suffix: tokenizer.suffix().to_vec(),
        has_segments,
    };
    // These two classes replace the post-processor of `tokenizer.json`.
    let mut format = match settings.class {
        TokenizerClass::Bert => Some(with_separator(tokenizer.suffix().to_vec(), true)),
        TokenizerClass::XlmRoberta => Some(with_separator(tokenizer.suffix().repeat(2), false)),
        _ => post_processor_format(&tokenizer),
    };
    if let Some(format) = &mut format {
        format.has_segments &= match settings.values["model_input_names"].as_array() {
            Some(inputs) => inputs.iter().any(|name| name == "token_type_ids"),
            None => {
                let class_name = settings.values["tokenizer_class"].as_str().unwrap_or_default();
                settings.class == TokenizerClass::Bert && !class_name.starts_with("DistilBert")
            }
        };
    }
    match format {
        Some(format) if !format.has_segments || format.separator.len() == 1 => Ok(format),
        _ => Err(Problem::new(
            format!("{TOKENIZER}: the way in which it joins two texts is not supported"),
            "the forms of BERT and of RoBERTa are",
        )
        .into()),
    }
}

/// Finds the format by encoding a sample pair.
fn post_processor_format(tokenizer: &Tokenizer) -> Option<PairFormat> {
    let TokenizerBackend::Library(library) = &tokenizer.backend else { return None };
    let sample = catch_panics(|| library.encode(("a", "b"), true)).ok()?;
    let sequences = sample.get_sequence_ids();
    let span = |sequence: usize| {
        let first = sequences.iter().position(|id| *id == Some(sequence))?;
        let last = sequences.iter().rposition(|id| *id == Some(sequence))?;
        Some(first..last + 1)
    };
    let query = span(0)?;
    let document = span(1)?;

    let (first_types, second_types) = sample.get_type_ids().split_at(document.start);
    let second_type = second_types[0];
    let has_usual_types = second_type <= 1
        && first_types.iter().all(|token_type| *token_type == 0)
        && second_types.iter().all(|token_type| *token_type == second_type);
    if !has_usual_types {
        return None;
    }
    let ids = sample.get_ids();
    Some(PairFormat {
        prefix: ids[..query.start].to_vec(),
        separator: ids.get(query.end..document.start)?.to_vec(),
        suffix: ids[document.end..].to_vec(),
        has_segments: second_type == 1,
    })
}
