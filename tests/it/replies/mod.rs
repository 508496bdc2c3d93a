//! Reasoning and tool calls in every model's own form.

mod fitting;
mod grammars;
mod published;
mod served;
