//! Turns logits into tokens and text. Nothing here knows of slots or batches.

mod beams;
mod choice;
mod cutoffs;
mod decoding;
mod grammar;
mod penalties;
mod rules;
mod sampling;
mod scores;
mod text_stream;

pub use beams::{BeamSearch, BeamStep, Continuation};
pub use choice::{Hypothesis, no_token_allowed};
pub use grammar::{Grammar, GrammarCompiler, GrammarMatcher};
pub use rules::ReplyRules;
pub use sampling::Sampler;
pub use scores::{VocabularyMask, token_logprobs};
