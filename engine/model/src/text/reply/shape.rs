//! What a reply may hold, given the model's syntax and the request.

use std::sync::Arc;

use serde_json::Value;

use super::calls::{ArgumentSyntax, CallSyntax};
use super::syntax::{Enclosure, ReplySyntax};
use crate::text::Tokenizer;

#[derive(Debug, Clone)]
pub struct Tool {
    pub name: String,
    /// The JSON Schema of the arguments.
    pub parameters: Value,
    /// Whether a grammar must enforce that schema.
    pub is_strict: bool,
}

impl Tool {
    pub fn new(name: &str, parameters: Value) -> Self {
        Self { name: name.into(), parameters, is_strict: false }
    }
}

/// The default is the shape of a plain text.
#[derive(Debug, Clone, Default)]
pub struct ReplyShape {
    pub syntax: Arc<ReplySyntax>,
    pub reasoning: Option<Enclosure>,
    /// Whether the prompt has opened the reasoning.
    pub starts_in_reasoning: bool,
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub is_one_call: bool,
    /// A JSON Schema for an answer that is not a call.
    pub format: Option<Value>,
}

impl ReplyShape {
    /// The shape of a reply to a chat that was rendered as `prompt`, still without tools.
    pub fn after_prompt(syntax: Arc<ReplySyntax>, prompt: &str) -> Self {
        let opened = syntax.reasoning_opened_by(prompt);
        Self {
            reasoning: opened.or(syntax.reasoning.first()).cloned(),
            starts_in_reasoning: opened.is_some(),
            syntax,
            ..Self::default()
        }
    }

    /// How the model writes a call, if the request offers it any tool.
    pub fn calls(&self) -> Option<&CallSyntax> {
        if self.tools.is_empty() { None } else { self.syntax.calls.as_ref() }
    }

    pub fn allows_only_one_call(&self) -> bool {
        self.is_one_call || self.calls().is_some_and(|calls| calls.between.is_none())
    }

    /// Whether a grammar holds the reply to this shape.
    pub fn is_enforced(&self) -> bool {
        self.must_call || self.format.is_some() || self.tools.iter().any(|tool| tool.is_strict)
    }

    /// The ids of the tokens in the markup. The parser must see them, even if they are special tokens.
    pub fn markup_tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let mut patterns = Vec::from_iter(self.syntax.answer_opens.iter().chain(&self.syntax.answer_closes));
        if let Some(Enclosure { open, close }) = &self.reasoning {
            patterns.extend([open, close]);
        }
        if let Some(calls) = self.calls() {
            patterns.extend(calls.openers.iter().chain(&calls.loose_openers));
            patterns.extend(calls.between.iter().chain([&calls.end]));
            if let ArgumentSyntax::Pairs(pairs) = &calls.arguments {
                patterns.extend(pairs.forms.iter().flat_map(|form| [&form.open, &form.close]));
            }
        }
        if patterns.is_empty() {
            return Vec::new();
        }
        let markup: Vec<String> = patterns.iter().map(ToString::to_string).collect();
        let mut ids = tokenizer.markers(&markup.join(" "));
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
