//! What a reply may hold, given the model's template and the request.

use enginery_model::text::Tokenizer;
use enginery_model::text::marks::{ARGUMENTS, ReasoningTags, ToolCallFormat};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::Value;

use crate::tools::Tool;

#[derive(Clone, Default)]
pub struct ReplyShape {
    pub reasoning_tags: Option<ReasoningTags>,
    /// Whether the prompt has opened the reasoning.
    pub starts_in_reasoning: bool,
    /// How the model writes a tool call. It is `None` if the request has no tools.
    pub call_syntax: Option<ToolCallFormat>,
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub is_one_call: bool,
    /// A JSON Schema for an answer that is not a call.
    pub format: Option<Value>,
}

impl ReplyShape {
    /// The ids of the tags that are single tokens. The parser must see them, even if they are special tokens.
    pub fn tag_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let mut tags = Vec::new();
        if let Some(reasoning) = self.reasoning_tags {
            tags.extend([reasoning.open, reasoning.close]);
        }
        if let Some(syntax) = self.call_syntax {
            tags.extend(syntax.opens.iter().copied());
            tags.extend(syntax.close);
            tags.push(ARGUMENTS);
        }
        tags.into_iter().filter_map(|tag| tokenizer.id(tag)).collect()
    }

    /// A random id for a call. Mistral's templates accept only nine letters and digits, so the ids for such a model get
    /// no prefix.
    pub fn new_call_id(&self, prefix: &str) -> Option<String> {
        let random_text = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
        let is_mistral = self.call_syntax?.opens == ["[TOOL_CALLS]"];
        Some(if is_mistral { random_text(9) } else { format!("{prefix}_{}", random_text(24)) })
    }
}
