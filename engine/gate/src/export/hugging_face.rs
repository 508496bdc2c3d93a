//! A folder of `transformers`. The reader of checkpoints takes its weights; what its kernels round is read here.

use std::path::Path;
use std::sync::Arc;

use enginery_model::files::{CONFIG, is_weights};
use enginery_model::{Changes, Checkpoint, Files, Part, Result, Role, Storage, Weights, header};
use enginery_reference::{Numbers, Rounding, Scale};
use serde_json::Value;

use super::ranks::{FP8_BITS, Held, Ranks, damaged, dtype};

/// The runtime splits the model over `tensor` ranks as it loads it.
pub fn read(folder: &Path, tensor: usize, long_context: bool) -> Result<Ranks> {
    let files = Files::in_folder(folder)?;
    let checkpoint = Arc::new(Checkpoint::changed(&files, &Changes { long_context, ..Changes::default() })?);
    let (model, config) = (checkpoint.description(), Value::from(files.object(CONFIG)?));
    let (mut ranks, mut tensors) =
        (Ranks::new(model.clone(), dtype(&config["dtype"])?), header::Table::new());
    for (name, path) in files.0.iter().filter(|(name, _)| is_weights(name)) {
        tensors.extend(header::tensors(name, path)?);
    }
    let numbers = |arguments: &Value| if arguments["type"] == "float" { Numbers::Fp8 } else { Numbers::Int8 };
    let fixed = |arguments: &Value, name: String| -> Result<Rounding> {
        let stored = tensors.get(&name).filter(|stored| stored.count() == 1 && stored.is_float());
        let scale = stored.ok_or_else(|| damaged(format!("`{name}` is missing")))?.rows(0, 1)?[0];
        Ok(Rounding {
            numbers: numbers(arguments),
            scale: Scale::Static(scale * numbers(arguments).largest()),
        })
    };
    let settings = &config["quantization_config"];
    let inputs = &settings["config_groups"]["group_0"]["input_activations"];
    for role in model.roles() {
        let (name, own) = (checkpoint.name(role), checkpoint.clone());
        let bits = match checkpoint.storage(role) {
            Storage::Integers { bits, .. } | Storage::Scattered { bits } => Some(bits as i32),
            Storage::Fp8 => Some(FP8_BITS),
            _ => None,
        };
        // Each rank sees its own part of what these multiply.
        let parts =
            if matches!(role, Role::Weight { part: Part::Output | Part::Down, .. }) { tensor } else { 1 };
        let input = match bits.and(inputs["dynamic"].as_bool()) {
            None => None,
            Some(true) => {
                Some(Rounding { numbers: numbers(inputs), scale: Scale::Block(model.shape(role).1 / parts) })
            }
            Some(false) => Some(fixed(inputs, name.replace(".weight", ".input_scale"))?),
        };
        let read = Arc::new(move |first, out: &mut [f32]| own.read(role, first, out));
        ranks.add_whole(role, &Held { name, read, bits, input });
    }
    for layer in (0..model.layers).filter(|_| settings["kv_cache_scheme"].is_object()) {
        for (field, part) in [("k_scale", Part::Key), ("v_scale", Part::Value)] {
            let rounding =
                fixed(&settings["kv_cache_scheme"], format!("model.layers.{layer}.self_attn.{field}"))?;
            ranks.add_cache(layer, part, rounding)?;
        }
    }
    Ok(ranks)
}
