//! The standard form: tensors under the names of `transformers`, in safetensors or PyTorch files.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::activations::QuantizerReader;
use super::fp4::{BLOCKS_SUFFIX, take_fp4};
use super::prediction_layers::prediction_prefixes;
use super::quantization_config::QuantizationConfig;
use super::quantized_module::ModuleReader;
use super::stacked_fp8::take_stacked_fp8;
use super::{ExtraBias, Form, Leftovers, TensorError, stored_shape, take_float, with_outputs_first};
use crate::family::{Family, Locate, TensorLocation};
use crate::tensor::{Fp4Kind, SharedTensor, TensorTable};
use crate::{Description, Problem, Quantizers, Result, Role, WeightsMetadata};

/// The fields that hold scales for quantizing activations or the KV cache. As in `transformers`, a scale that the
/// quantization method has no use for is dropped.
const ACTIVATION_SCALES: &[&str] = &[
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "k_scale",
    "v_scale",
    "k_zero_point",
    "v_zero_point",
    "kv_scale",
    "act_scale",
    "activation_scale",
];

pub struct StandardForm {
    /// The tensors that were not taken yet, by their canonical names.
    table: TensorTable,
    /// Where each tensor starts, also after it was taken.
    starts: HashMap<String, TensorStart>,
    /// How the names of the prediction layers' tensors start.
    prediction_prefixes: Vec<String>,
    quantization: QuantizationConfig,
    /// The modules that were read as quantized.
    quantized_modules: Vec<String>,
    /// Those of them that are NVFP4.
    nvfp4_modules: HashSet<String>,
}

#[derive(PartialEq)]
struct TensorStart {
    file_index: usize,
    offset: u64,
}

impl StandardForm {
    pub fn new(checkpoint: &WeightsMetadata, family: Family) -> Result<Self> {
        let mut table = TensorTable::new();
        let mut starts = HashMap::new();
        for (file_index, header) in checkpoint.headers.iter().enumerate() {
            for (stored_name, stored) in &header.tensors {
                // Old checkpoints store rotary frequencies, which follow from the config.
                if stored_name.ends_with(".inv_freq") {
                    continue;
                }
                // The modules in subfolders all give their tensors the same names.
                let full_name = match header.file.rsplit_once('/') {
                    Some((folder, _)) => format!("{folder}.{stored_name}"),
                    None => stored_name.clone(),
                };
                let Some(name) = (family.canonical_name)(&full_name) else { continue };
                table.insert(name.clone(), stored.clone());
                if let Some(earlier) = starts.insert(name, TensorStart { file_index, offset: stored.offset })
                {
                    let earlier_file = &checkpoint.headers[earlier.file_index].file;
                    let cause = format!("the tensor `{stored_name}` is also in {earlier_file}");
                    return Err(Problem::malformed(&header.file, cause).into());
                }
            }
        }
        let quantization = QuantizationConfig::load(&checkpoint.files)?;
        Ok(Self {
            prediction_prefixes: prediction_prefixes(&table),
            table,
            starts,
            quantization,
            quantized_modules: Vec::new(),
            nvfp4_modules: HashSet::new(),
        })
    }
}

impl Form for StandardForm {
    fn has_module(&self, location: &TensorLocation) -> bool {
        let has_field = |field: &str| self.table.contains_key(&format!("{}.{field}", location.module()));
        let has_blocks = self.table.contains_key(&format!("{}{BLOCKS_SUFFIX}", location.tensor));
        self.table.contains_key(&location.tensor)
            || has_blocks
            || has_field("qweight")
            || has_field("weight_packed")
    }

    fn drop_alias(&mut self, alias: &TensorLocation, original: &TensorLocation) {
        if self.starts.get(&alias.tensor) == self.starts.get(&original.tensor) {
            self.table.remove(&alias.tensor);
        }
    }

    fn take(
        &mut self,
        _: &Description,
        _: Role,
        location: &TensorLocation,
    ) -> Result<SharedTensor, TensorError> {
        let name = location.module();
        if let Some(stack) = take_stacked_fp8(&mut self.table, &self.quantization, location)? {
            self.quantized_modules.push(name.into());
            return Ok(stack);
        }
        if let Some(tensor) = take_fp4(&mut self.table, location)? {
            self.quantized_modules.push(name.into());
            if matches!(tensor.kind, Fp4Kind::Nvfp4(_)) {
                self.nvfp4_modules.insert(name.into());
            }
            return Ok(Arc::new(tensor));
        }
        if let [rows, columns] = location.shape[..] {
            let reader =
                ModuleReader { config: &self.quantization, table: &mut self.table, name, rows, columns };
            // A module counts as quantized even if it cannot be read, so that its bias is not reported as well.
            if let Some(quantized) = reader.take_quantized().transpose() {
                self.quantized_modules.push(name.into());
                return Ok(Arc::new(quantized?));
            }
        }
        let stored = take_float(&mut self.table, &location.tensor, Some(&stored_shape(location)))?;
        Ok(with_outputs_first(stored, location))
    }

    fn quantizers(&self, model: &Description, locate: Locate) -> Result<Quantizers, TensorError> {
        let quantized_modules = self.quantized_modules.iter().map(String::as_str).collect();
        QuantizerReader {
            model,
            locate,
            config: &self.quantization,
            table: &self.table,
            quantized_modules,
            nvfp4_modules: &self.nvfp4_modules,
        }
        .read()
    }

    fn into_leftovers(mut self: Box<Self>) -> Leftovers {
        // AutoGPTQ gives every module a bias, also where the architecture has none.
        let mut extra_biases = Vec::new();
        for module in &self.quantized_modules {
            if let Some((name, bias)) = self.table.remove_entry(&format!("{module}.bias"))
                && bias.is_float()
            {
                extra_biases.push(ExtraBias { name, bias });
            }
        }
        // A prediction layer changes no reply, and is read only for a job that drafts with it.
        self.table.retain(|name, _| !self.prediction_prefixes.iter().any(|prefix| name.starts_with(prefix)));
        let unused = self.table.into_keys().filter(|name| !is_activation_scale(name)).collect();
        Leftovers { unused, extra_biases }
    }
}

fn is_activation_scale(name: &str) -> bool {
    let field = name.rsplit('.').next().unwrap_or(name);
    ACTIVATION_SCALES.contains(&field)
}
