//! Reads an export in the format of `transformers`. The reader of checkpoints decodes its weights; this file adds how
//! the runtime's kernels round activations and the KV cache.

use std::path::Path;
use std::sync::Arc;

use enginery_model::files::{CONFIG, is_weights};
use enginery_model::{Checkpoint, Files, ModelChanges, Part, Result, Role, Storage, Weights, header};
use enginery_reference::{ActivationScale, NumberType, Rounding};
use serde_json::Value;

use super::rank_file::{FP8_BITS, RankTensor, damaged, parse_float_type};
use super::ranks::Ranks;
use super::vllm_config;

/// The files are not split, but the runtime splits the model over `tensor_ranks` as it loads it.
pub fn read(folder: &Path, tensor_ranks: usize, long_context: bool) -> Result<Ranks> {
    let files = Files::in_folder(folder)?;
    let checkpoint = Arc::new(Checkpoint::open_with_changes(
        &files,
        &ModelChanges { long_context, ..ModelChanges::default() },
    )?);
    let model = checkpoint.description();
    let config = Value::from(files.object(CONFIG)?);
    vllm_config::require_same_model(model, &config)?;
    vllm_config::require_float_modules(&checkpoint, &config)?;
    let mut ranks = Ranks::new(model.clone(), parse_float_type(&config["dtype"])?);
    let mut tensors = header::TensorTable::new();
    for (name, path) in files.0.iter().filter(|(name, _)| is_weights(name)) {
        tensors.extend(header::open_tensors(name, path)?);
    }

    let input_scheme = &config["quantization_config"]["config_groups"]["group_0"]["input_activations"];
    for role in model.roles() {
        let name = checkpoint.name(role);
        let bits = quantized_bits(checkpoint.storage(role));
        let input_rounding = match input_scheme["dynamic"].as_bool() {
            Some(true) if bits.is_some() => {
                // Where the input is split over the ranks, each rank scales its own part.
                let columns = model.shape(role).columns;
                let block = if is_input_split(role) { columns / tensor_ranks } else { columns };
                Some(Rounding { numbers: number_format(input_scheme), scale: ActivationScale::Block(block) })
            }
            Some(false) if bits.is_some() => {
                Some(static_rounding(&tensors, input_scheme, &name.replace(".weight", ".input_scale"))?)
            }
            _ => None,
        };
        let weights = checkpoint.clone();
        // The reader multiplies latent attention's matrices by this, to get the epsilon that `transformers` has in its
        // norms. vLLM takes the values as they are stored, with the epsilon of all other norms.
        let factor = model.standard_location(role).factor;
        let read_rows = Arc::new(move |first_row: usize, out: &mut [f32]| -> Result<()> {
            weights.read(role, first_row, out)?;
            if factor != 1.0 {
                for value in out.iter_mut() {
                    *value /= factor;
                }
            }
            Ok(())
        });
        ranks.add_whole(role, &RankTensor { name, read_rows, bits, input_rounding });
    }

    let kv_cache_scheme = &config["quantization_config"]["kv_cache_scheme"];
    if kv_cache_scheme.is_object() {
        for layer in 0..model.layers.len() {
            for (scale, part) in [("k_scale", Part::Key), ("v_scale", Part::Value)] {
                let scale_name = format!("model.layers.{layer}.self_attn.{scale}");
                ranks.set_kv_cache_rounding(
                    layer,
                    part,
                    static_rounding(&tensors, kv_cache_scheme, &scale_name)?,
                )?;
            }
        }
    }
    Ok(ranks)
}

fn is_input_split(role: Role) -> bool {
    let Role::Weight { part, .. } = role else { return false };
    matches!(part, Part::Output | Part::Down | Part::SharedDown | Part::ShortConvOutput | Part::StateOutput)
}

fn quantized_bits(storage: Storage) -> Option<i32> {
    match storage {
        Storage::Integers { bits, .. } | Storage::Scattered { bits } => Some(bits as i32),
        Storage::Fp8 => Some(FP8_BITS),
        _ => None,
    }
}

/// Returns the numbers to which a scheme of `compressed-tensors` rounds.
fn number_format(scheme: &Value) -> NumberType {
    if scheme["type"] == "float" { NumberType::Fp8 } else { NumberType::Int8 }
}

/// Returns the rounding of a scheme whose scale is stored in the tensor `scale_name`.
fn static_rounding(tensors: &header::TensorTable, scheme: &Value, scale_name: &str) -> Result<Rounding> {
    let Some(stored) = tensors.get(scale_name).filter(|stored| stored.count() == 1 && stored.is_float())
    else {
        return Err(damaged(format!("`{scale_name}` is missing")).into());
    };
    let scale = stored.read_rows(0, 1)?[0];
    let numbers = number_format(scheme);
    Ok(Rounding { numbers, scale: ActivationScale::Static(scale * numbers.largest()) })
}
