//! Tensors under the names of `transformers`, in safetensors or PyTorch files.

use std::collections::HashMap;
use std::sync::Arc;

use super::quantized::Quantization;
use super::{Flaw, Form, Rest, float};
use crate::family::{Family, Place};
use crate::header::Table;
use crate::tensor::Shared;
use crate::{Description, Parts, Problem, Result, Role};

/// The scales with which a runtime may round activations or its KV cache. Ours does neither with them.
const ACTIVATION_SCALES: [&str; 8] = [
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "k_scale",
    "v_scale",
    "kv_scale",
    "act_scale",
];

pub struct Standard {
    table: Table,
    /// The file and the offset of each tensor.
    starts: HashMap<String, (usize, u64)>,
    quantization: Quantization,
    /// The modules that were read as quantized.
    packed: Vec<String>,
}

impl Standard {
    pub fn new(parts: &Parts, family: Family) -> Result<Self> {
        let (mut table, mut starts) = (Table::new(), HashMap::new());
        for (file, header) in parts.headers.iter().enumerate() {
            for (name, stored) in &header.tensors {
                // Old checkpoints store rotary frequencies, which follow from the config.
                let Some(usual) = (family.usual_name)(name).filter(|_| !name.ends_with(".inv_freq")) else {
                    continue;
                };
                table.insert(usual.clone(), stored.clone());
                if let Some((other, _)) = starts.insert(usual, (file, stored.offset)) {
                    let cause = format!("the tensor `{name}` is also in {}", parts.headers[other].file);
                    return Err(Problem::malformed(&header.file, cause).into());
                }
            }
        }
        Ok(Self { table, starts, quantization: Quantization::load(&parts.files)?, packed: Vec::new() })
    }
}

fn module(place: &Place) -> &str {
    place.tensor.strip_suffix(".weight").unwrap_or(&place.tensor)
}

impl Form for Standard {
    fn offers(&self, place: &Place) -> bool {
        let names = ["qweight", "weight_packed"].map(|field| format!("{}.{field}", module(place)));
        names.iter().chain([&place.tensor]).any(|name| self.table.contains_key(name))
    }

    fn drop_alias(&mut self, alias: &Place, other: &Place) {
        let start = |place: &Place| self.starts.get(&place.tensor);
        if start(alias) == start(other) {
            self.table.remove(&alias.tensor);
        }
    }

    fn take(&mut self, _: &Description, _: Role, place: &Place) -> Result<Shared, Flaw> {
        if let [rows, columns] = place.shape[..]
            && let Some(found) = self.quantization.take(&mut self.table, module(place), (rows, columns))
        {
            self.packed.push(module(place).into());
            return Ok(Arc::new(found?));
        }
        let mut shape = place.shape.clone();
        if place.transposed {
            shape.reverse();
        }
        let stored = float(&mut self.table, &place.tensor, Some(&shape))?;
        Ok(Arc::new(if place.transposed { stored.flipped() } else { stored }))
    }

    fn finish(mut self: Box<Self>) -> Rest {
        // AutoGPTQ gives every module a bias.
        let biases = self.packed.iter().map(|module| format!("{module}.bias"));
        let zeros = biases
            .filter_map(|name| self.table.remove_entry(&name).filter(|(_, bias)| bias.is_float()))
            .collect();
        let is_scale = |name: &String| ACTIVATION_SCALES.contains(&name.rsplit('.').next().unwrap_or(name));
        let (scales, unused): (Vec<_>, _) = self.table.into_keys().partition(is_scale);
        Rest { unused, zeros, rounds_activations: !scales.is_empty() || self.quantization.rounds_activations }
    }
}
