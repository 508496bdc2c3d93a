//! The forms in which checkpoints are stored: that of `transformers`, Meta's and NVIDIA's. Each form hands out tensors
//! as `transformers` would hold them.

mod activations;
mod error;
mod fp4;
mod interface;
mod meta;
mod nvidia;
mod nvidia_module;
mod orientation;
mod prediction_layers;
mod quantization_config;
mod quantized_module;
mod ranks;
mod stacked_fp8;
mod standard;

use serde_json::{Map, Value};

pub use self::error::{TensorError, take_float};
pub use self::interface::{ExtraBias, Form, Leftovers};
pub use self::orientation::{stored_shape, with_outputs_first};
use crate::family::Family;
use crate::files::{CONFIG, is_meta_shard};
use crate::{Result, WeightsMetadata};

/// The contents of `config.json`, or for Meta's form the config that is equivalent to its `params.json`.
pub fn read_config(checkpoint: &WeightsMetadata) -> Result<Map<String, Value>> {
    if checkpoint.headers.iter().any(|header| is_meta_shard(&header.file)) {
        meta::convert_params(checkpoint)
    } else {
        checkpoint.files.object(CONFIG)
    }
}

/// Picks the form by the name of the first weights file.
pub fn detect(checkpoint: &WeightsMetadata, family: Family) -> Result<Box<dyn Form>> {
    let first_file = checkpoint.headers.first().map_or("", |header| &header.file);
    Ok(if is_meta_shard(first_file) {
        Box::new(meta::MetaForm::new(checkpoint))
    } else if first_file.ends_with(".npz") {
        Box::new(nvidia::NvidiaForm::new(checkpoint))
    } else {
        Box::new(standard::StandardForm::new(checkpoint, family)?)
    })
}
