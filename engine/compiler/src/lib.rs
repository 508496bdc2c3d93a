//! Turns a checkpoint into an engine's weights, a few rows or a layer at a time.

pub mod allocate;
pub mod calibrate;
pub mod export;
pub mod gguf;
mod precision;
pub mod quantize;
pub mod shard;

pub use enginery_reference::NumberType;
pub use precision::{Format, Precision, PrecisionRequest};
