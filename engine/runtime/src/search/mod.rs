//! From logits to tokens and text. Nothing here knows of slots or batches.

mod beams;
mod choice;
mod cutoffs;
mod decoding;
mod grammar;
mod penalties;
mod reply;
mod sampling;
mod scores;

pub use beams::Beams;
pub use choice::{Choice, Rules, no_token};
pub use grammar::{Grammar, Grammars};
pub use sampling::Sampler;
pub use scores::{Vocabulary, scored};
