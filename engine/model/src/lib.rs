//! Reads checkpoints: what a model is, where its weights lie, and how it turns text into tokens and back.
//!
//! A `family` turns a config into a [`Description`], which lists the [`Role`] of every tensor that the model needs. A
//! `form` finds those tensors in the weights files, and a layout joins the two from headers alone. A [`Checkpoint`]
//! then reads the weights. The tokenizer and the chat template are in [`text`].

mod adapter;
mod changes;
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
mod metadata;
mod quantizer;
mod role;
mod rope;
mod summary;
mod tensor;
pub mod text;
mod weights;

pub use adapter::SOFT_PROMPT_KEY;
pub use changes::Changes;
pub use checkpoint::{Checkpoint, Factors};
pub use description::{
    Activation, Architecture, Caps, Description, Experts, Norm, NormPlace, Scales, Window,
};
pub use embedding::{Embedding, Pooling};
pub use error::{Error, Problem, Result, nearest};
pub use family::Place;
pub use files::Files;
pub use header::Header;
pub use layout::Layout;
pub use metadata::Parts;
pub use quantizer::{Levels, Quantizer, Quantizers, Scaling, Site, StaticScales};
pub use role::{Part, Role};
pub use rope::{Pairs, Rope, RopeScaling};
pub use summary::{ROTATE_KEYS, Summary};
pub use tensor::{BLOCK, Storage};
pub use weights::Weights;
