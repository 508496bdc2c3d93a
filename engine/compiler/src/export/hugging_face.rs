//! A folder as `transformers` saves it: floats, or compressed-tensors, AWQ or GPTQ.

use std::collections::HashMap;

use enginery_model::files::{CONFIG, INDEX, SINGLE_WEIGHTS};
use enginery_model::{Description, Part, Role, TensorLocation};
use serde_json::{Map, Value, json};

use super::artifact::{ExportLayout, Packing, unsupported_family};
use super::file::ExportFile;
use super::hugging_face_config::quantization_config;
use super::hugging_face_packing::QuantizedModule;
use super::scheme::FloatType;
use super::source::ExportWeights;
use super::tensor::{ExportTensor, Shares};

const FAMILIES: [&str; 13] = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granite",
    "granitemoe",
    "phi3",
    "glm",
    "glm4",
    "gemma2",
    "gemma3_text",
];
const MAX_FILE_BYTES: u64 = 4 << 30;

pub fn incompatibility(artifact: &ExportLayout, model: &Description) -> Option<String> {
    if let Some(cause) = unsupported_family(model, &FAMILIES) {
        return Some(cause);
    }
    let is_quantized_stack = |role| {
        artifact.scheme.quantization_for(role).is_some() && model.standard_location(role).shape.len() > 2
    };
    if model.layer_weights(0).any(is_quantized_stack) {
        return Some(
            "its quantized forms have a tensor for each expert, but this family stacks its experts".into(),
        );
    }
    None
}

pub fn files(
    artifact: &ExportLayout,
    packing: Packing,
    model: &Description,
    mut config: Map<String, Value>,
) -> Vec<ExportFile> {
    let scheme = artifact.scheme;
    let mut tensors = Vec::new();
    let mut float_modules = Vec::new();
    for (place, matrix) in checkpoint_tensors(artifact, model) {
        let role = matrix[0].role;
        let name = place.tensor.trim_end_matches(".weight").to_owned();
        if let Some(plain) = scheme.quantization_for(role) {
            tensors.extend(QuantizedModule { name, matrix, plain }.tensors(packing, scheme));
            continue;
        }
        if role == Role::Head || role.part() == Some(Part::Router) {
            float_modules.push(name);
        }
        tensors.push(
            ExportTensor::shifted(place.tensor, scheme.dtype, matrix, place.offset).reshaped(place.shape),
        );
    }
    if scheme.kv_cache.is_some() {
        for layer in 0..model.layers.len() {
            for (field, part) in [("k_scale", Part::Key), ("v_scale", Part::Value)] {
                let name = format!("model.layers.{layer}.self_attn.{field}");
                let scale = move |source: &ExportWeights| source.cache_scale(layer, &[part]);
                tensors.push(ExportTensor::filled(name, FloatType::Float32, vec![1], scale));
            }
        }
    }
    if artifact.split.shares_head {
        float_modules.push("lm_head".into());
    }
    if let Some(quantization) = quantization_config(scheme, packing, float_modules) {
        config.insert("quantization_config".into(), quantization);
    }
    let mut files = vec![ExportFile::json(CONFIG, config.into())];
    files.extend(weight_files(tensors));
    files
}

/// Each tensor as the checkpoint's family stores it, with the shares that it is made of.
fn checkpoint_tensors(artifact: &ExportLayout, model: &Description) -> Vec<(TensorLocation, Shares)> {
    let mut tensors: Vec<(TensorLocation, Shares)> = Vec::new();
    let mut index_by_name = HashMap::new();
    for share in artifact.split.ranks().flat_map(|rank| artifact.split.shares(model, rank)) {
        let place = model.standard_location(share.role);
        let index = *index_by_name.entry(place.tensor.clone()).or_insert(tensors.len());
        if index == tensors.len() {
            tensors.push((place, Vec::new()));
        }
        tensors[index].1.push(share);
    }
    for (_, shares) in &mut tensors {
        shares.sort_by_cached_key(|share| model.standard_location(share.role).first_row);
    }
    tensors
}

/// One safetensors file, or several with their index.
fn weight_files(tensors: Vec<ExportTensor>) -> Vec<ExportFile> {
    let total_bytes: u64 = tensors.iter().map(ExportTensor::bytes).sum();
    let mut shards = split_into_shards(tensors);
    let count = shards.len();
    if count == 1 {
        return vec![ExportFile::safetensors(SINGLE_WEIGHTS.into(), shards.remove(0))];
    }
    let mut files = Vec::new();
    let mut weight_map = Map::new();
    for (shard, number) in shards.into_iter().zip(1..) {
        let name = format!("model-{number:05}-of-{count:05}.safetensors");
        weight_map.extend(shard.iter().map(|tensor| (tensor.name.clone(), json!(name))));
        files.push(ExportFile::safetensors(name, shard));
    }
    files.push(ExportFile::json(
        INDEX,
        json!({ "metadata": { "total_size": total_bytes }, "weight_map": weight_map }),
    ));
    files
}

fn split_into_shards(tensors: Vec<ExportTensor>) -> Vec<Vec<ExportTensor>> {
    let module = |tensor: &ExportTensor| tensor.name.rsplit_once('.').map(|(module, _)| module.to_owned());
    let mut shards = Vec::new();
    let mut shard: Vec<ExportTensor> = Vec::new();
    let mut shard_bytes = 0;
    for tensor in tensors {
        // Some loaders need all of a module's tensors in one file.
        let starts_module = shard.last().is_some_and(|last| module(last) != module(&tensor));
        if starts_module && shard_bytes + tensor.bytes() > MAX_FILE_BYTES {
            shards.push(std::mem::take(&mut shard));
            shard_bytes = 0;
        }
        shard_bytes += tensor.bytes();
        shard.push(tensor);
    }
    shards.push(shard);
    shards
}
