//! Reads an engine's weights back, and compares them with its checkpoint's.

pub mod folds;
pub mod gguf;
pub mod rounding;
pub mod stored;
