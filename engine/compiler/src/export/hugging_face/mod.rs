//! A folder as `transformers` saves it: floats, or compressed-tensors, AWQ or GPTQ.

mod checkpoint_tensor;
mod classes;
mod model_config;
mod mxfp4;
mod quantization_config;
mod quantized_module;

use enginery_model::files::{CONFIG, INDEX, SINGLE_WEIGHTS};
use enginery_model::{Description, Locate, Part};
use serde_json::{Map, Value, json};

use self::checkpoint_tensor::checkpoint_tensors;
use self::classes::ModelClass;
use self::model_config::model_config;
use self::quantization_config::quantization_config;
use self::quantized_module::QuantizedModule;
use super::artifact::{ExportLayout, Packing, unsupported_family};
use super::file::ExportFile;
use super::scheme::{FloatType, Scheme};
use super::source::ExportWeights;
use super::tensor::ExportTensor;

const MAX_FILE_BYTES: u64 = 4 << 30;

pub fn incompatibility(artifact: &ExportLayout, model: &Description) -> Option<String> {
    if ModelClass::find(model.family).is_none() {
        return unsupported_family(model, &ModelClass::model_types());
    }
    if choose_naming(artifact.scheme, model).is_none() {
        return Some(
            "its quantized forms have a tensor for each expert, but this family stacks its experts".into(),
        );
    }
    None
}

/// Whether every version of `transformers` knows the model's family.
pub fn is_portable_family(model: &Description) -> bool {
    ModelClass::find(model.family).is_some_and(ModelClass::is_portable)
}

/// Returns the first of the family's namings under which no quantized matrix is part of a stack.
fn choose_naming(scheme: Scheme, model: &Description) -> Option<Locate> {
    model.namings().iter().copied().find(|locate| {
        let mut quantized_roles = model.roles().filter(|role| scheme.quantization_for(*role).is_some());
        quantized_roles.all(|role| locate(model, role).shape.len() == 2)
    })
}

/// `config` is the checkpoint's, with its overrides.
pub fn files(
    artifact: &ExportLayout,
    packing: Packing,
    model: &Description,
    config: &Map<String, Value>,
) -> Vec<ExportFile> {
    let scheme = artifact.scheme;
    let locate = choose_naming(scheme, model).expect("the plan has refused a scheme without a naming");
    let mut tensors = Vec::new();
    let mut float_modules = Vec::new();
    for tensor in checkpoint_tensors(artifact, model, locate) {
        if let Some(plain) = scheme.quantization_for(tensor.role()) {
            let module = QuantizedModule { name: tensor.module(), matrix: tensor.shares(), plain };
            tensors.extend(module.tensors(packing, scheme));
        } else if scheme.is_mxfp4(tensor.role()) {
            tensors.extend(mxfp4::tensors(&tensor));
        } else {
            // Where no weight is quantized, the config need not list the layers' matrices as exceptions.
            let is_layer_matrix = tensor.role().is_quantizable() && tensor.role().layer().is_some();
            if tensor.is_linear() && (!is_layer_matrix || scheme.keeps_mxfp4) {
                float_modules.push(tensor.module());
            }
            tensors.push(tensor.into_floats(scheme.dtype));
        }
    }
    if scheme.kv_cache.is_some() {
        tensors.extend(kv_cache_scales(model));
    }
    if artifact.split.shares_head {
        float_modules.push("lm_head".into());
    }
    let mut config = model_config(config, model, artifact);
    if let Some(quantization) = quantization_config(scheme, packing, float_modules) {
        config.insert("quantization_config".into(), quantization);
    }
    let mut files = vec![ExportFile::json(CONFIG, config.into())];
    files.extend(weight_files(tensors));
    files
}

/// Only a model with the same attention in every layer gets a quantized KV cache.
fn kv_cache_scales(model: &Description) -> Vec<ExportTensor> {
    let mut tensors = Vec::new();
    for layer in 0..model.layers.len() {
        for (field, part) in [("k_scale", Part::Key), ("v_scale", Part::Value)] {
            let name = format!("model.layers.{layer}.self_attn.{field}");
            let scale = move |source: &ExportWeights| source.cache_scale(layer, &[part]);
            tensors.push(ExportTensor::filled(name, FloatType::Float32, vec![1], scale));
        }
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
