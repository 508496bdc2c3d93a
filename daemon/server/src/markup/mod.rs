//! The reasoning and the tool calls in a reply.

mod grammar;
mod reader;

use enginery_model::text::Tokenizer;
use enginery_model::text::marks::{ARGUMENTS, Layout};
pub use enginery_model::text::marks::{Calls, Thoughts};
use serde_json::Value;

pub use self::reader::{Reader, Said};

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Value,
    pub is_strict: bool,
}

/// What a reply may hold.
#[derive(Clone, Default)]
pub struct Shape {
    pub thoughts: Option<Thoughts>,
    /// The prompt has opened the reasoning.
    pub is_thinking: bool,
    pub calls: Option<Calls>,
    pub tools: Vec<Tool>,
    /// The answer must be a call.
    pub is_forced: bool,
    pub is_one_call: bool,
    /// A JSON Schema for an answer that is no call.
    pub format: Option<Value>,
}

/// Mistral's templates refuse any other id than nine letters and digits.
pub fn call_id(calls: Calls, prefix: &str) -> String {
    let letters =
        |count| rand::distr::SampleString::sample_string(&rand::distr::Alphanumeric, &mut rand::rng(), count);
    if calls.opens == ["[TOOL_CALLS]"] { letters(9) } else { format!("{prefix}_{}", letters(24)) }
}

impl Shape {
    /// The marks that are tokens, which a reply would not show if they are special.
    pub fn spelled(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let thoughts = self.thoughts.iter().flat_map(|own| [own.open, own.close]);
        let calls =
            self.calls.iter().flat_map(|own| own.opens.iter().copied().chain(own.close).chain([ARGUMENTS]));
        thoughts.chain(calls).filter_map(|mark| tokenizer.id(mark)).collect()
    }
}
