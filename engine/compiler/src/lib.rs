//! Turns a checkpoint into an engine's weights, a few rows at a time.

pub mod gguf;
mod precision;
pub mod quantize;

pub use precision::{Format, Precision, Request};
