//! Checkpoints in: what a model is, where its weights lie, and how it reads and writes text.

mod adapter;
mod checkpoint;
mod config;
pub mod decoding;
mod description;
pub mod digest;
mod embedding;
mod error;
pub mod exact_json;
mod family;
pub mod files;
mod form;
pub mod header;
mod layout;
mod quantizer;
mod role;
mod rope;
mod summary;
mod tensor;
pub mod text;

pub use adapter::SOFT_PROMPT_KEY;
pub use checkpoint::{Changes, Checkpoint, Factors, Weights};
pub use description::{
    Activation, Architecture, Caps, Description, Experts, Norm, NormPlace, Scales, Window,
};
pub use embedding::{Embedding, Pooling};
pub use error::{Error, Problem, Result, nearest};
pub use family::Place;
pub use files::Files;
pub use header::Header;
pub use layout::{Layout, Parts};
pub use quantizer::{Levels, Quantizer, Quantizers, Scaling, Site, StaticScales};
pub use role::{Part, Role};
pub use rope::{Pairs, Rope, RopeScaling};
pub use summary::{ROTATE_KEYS, Summary};
pub use tensor::{BLOCK, Storage};
