//! Tensors under the names of `transformers`, in safetensors or PyTorch files.

use std::collections::HashMap;
use std::sync::Arc;

use super::activations::Reader;
use super::quantized::Quantization;
use super::{Flaw, Form, Rest, float};
use crate::family::{Family, Locate, Place};
use crate::header::Table;
use crate::tensor::Shared;
use crate::{Description, Parts, Problem, Quantizers, Result, Role};

/// The scales for rounding activations or the KV cache. As in `transformers`, one that the method has no use for is dropped.
const ACTIVATION_SCALES: [&str; 10] = [
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "k_scale",
    "v_scale",
    "k_zero_point",
    "v_zero_point",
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

pub fn module(place: &Place) -> &str {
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

    fn quantizers(&self, model: &Description, locate: Locate) -> Result<Quantizers, Flaw> {
        let Quantization { method, config } = &self.quantization;
        let packed = self.packed.iter().map(String::as_str).collect();
        Reader { model, locate, method, config, table: &self.table, packed }.read()
    }

    fn finish(mut self: Box<Self>) -> Rest {
        // AutoGPTQ gives every module a bias.
        let biases = self.packed.iter().map(|module| format!("{module}.bias"));
        let zeros = biases
            .filter_map(|name| self.table.remove_entry(&name).filter(|(_, bias)| bias.is_float()))
            .collect();
        let is_scale = |name: &String| ACTIVATION_SCALES.contains(&name.rsplit('.').next().unwrap_or(name));
        let unused = self.table.into_keys().filter(|name| !is_scale(name)).collect();
        Rest { unused, zeros, has_unread_scales: false }
    }
}
