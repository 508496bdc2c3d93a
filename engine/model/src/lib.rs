//! Reads checkpoints: what a model is, where its weights lie, and how it turns text into tokens and back.
//!
//! A `family` turns a config into a [`Description`]: a list of layers, whose blocks each apply an [`Op`]. From the ops
//! follows every tensor that the model needs, named by its [`Role`], that is, by what it does in the model. A `form` is one way to store a checkpoint, and finds those tensors in the
//! weights files. A [`ModelLayout`] matches each role with its tensor, from the files' headers alone. A [`Checkpoint`]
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
mod fold;
mod form;
pub mod header;
mod layer;
mod layout;
mod metadata;
mod op;
mod outline;
mod part;
mod prediction;
mod quantizer;
mod role;
mod rope;
mod shape;
mod state_sizes;
mod summary;
mod tensor;
pub mod text;
mod weights;
mod wording;

pub use adapter::SOFT_PROMPT_KEY;
pub use changes::{ModelChanges, ScaledLora};
pub use checkpoint::{Checkpoint, LoraFactors};
pub use description::{Description, GgufArchitecture, Norm, Scales, SlidingWindow};
pub use embedding::{Embedding, ModelKind, PairFormat, PooledHead, PooledPart, Pooling, Reranker};
pub use error::{Error, Problem, Result, nearest};
pub use family::{Locate, TensorLocation};
pub use files::Files;
pub use fold::Fold;
pub use form::stored_shape;
pub use header::Header;
pub use layer::{Block, BlockId, Layer, NormPlace, Norms};
pub use layout::{ModelLayout, text_model_config};
pub use metadata::WeightsMetadata;
pub use op::*;
pub use part::{Part, TensorKind};
pub use quantizer::{
    ActivationPoint, Levels, Quantizer, Quantizers, ScaleAndZeroPoint, Scaling, StaticScales,
};
pub use role::Role;
pub use rope::{Rope, RopePairing, RopeScaling, YARN_TRUNCATE_KEY, YarnRamp};
pub use shape::Shape;
pub use state_sizes::StateSizes;
pub use summary::{OWN_CACHE_ARCHITECTURES, SHIFTABLE_ARCHITECTURES, Summary};
pub use tensor::{BLOCK, GlobalScale, NVFP4_BLOCK, Storage};
pub use weights::Weights;
pub use wording::counted;
