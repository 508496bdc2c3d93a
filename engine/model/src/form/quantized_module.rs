//! Reads one module that was quantized with AWQ, GPTQ, compressed-tensors or FP8.
//!
//! The module's tensors tell its format. The config adds what they cannot tell.

use std::sync::Arc;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::error::take_typed;
use super::quantization_config::QuantizationConfig;
use super::{TensorError, take_float};
use crate::tensor::{
    ColumnGroups, PackedAcrossRows, PackedAlongRows, QuantizedTensor, SharedTensor, StoredTensor, TensorTable,
};

/// For each of the eight outputs that share a word, the field that holds it.
const AWQ_FIELD_ORDER: [u32; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
const PLAIN_FIELD_ORDER: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// Takes the tensors of one linear module out of a table. A field is the last part of a tensor's name.
pub struct ModuleReader<'a> {
    pub config: &'a QuantizationConfig,
    pub table: &'a mut TensorTable,
    pub name: &'a str,
    /// The number of outputs.
    pub rows: usize,
    /// The number of inputs.
    pub columns: usize,
}

/// The order of the axes in a stored tensor of scales.
#[derive(Clone, Copy)]
enum ScaleAxes {
    RowsByGroups,
    GroupsByRows,
}

/// The rectangle of weights that share a scale.
struct ScaleBlock {
    rows: usize,
    columns: usize,
}

impl ModuleReader<'_> {
    /// Returns `None` if the module is not quantized.
    pub fn take_quantized(mut self) -> Result<Option<QuantizedTensor>, TensorError> {
        self.require_configured_tensors()?;
        let method = self.config.method.as_str();
        let is_compressed_tensors = method == "compressed-tensors";
        let dtype = self.table.get(&self.tensor_name("weight")).map(|stored| stored.dtype);
        let tensor = if self.has("qweight") {
            match method {
                "awq" => self.take_awq()?,
                "gptq" => self.take_gptq()?,
                _ => {
                    let cause = format!("`{}.qweight`, as no config says if it is AWQ or GPTQ", self.name);
                    return Err(TensorError::Unreadable(cause));
                }
            }
        } else if is_compressed_tensors && self.has("weight_packed") {
            self.take_pack_quantized()?
        } else if dtype == Some(Dtype::F8_E4M3) || (is_compressed_tensors && dtype == Some(Dtype::I8)) {
            self.take_unpacked()?
        } else {
            return Ok(None);
        };
        Ok(Some(tensor))
    }

    /// A module of compressed-tensors can be read without its zero points or its group indices, but then gives wrong
    /// weights. Only the config tells that they are missing.
    fn require_configured_tensors(&self) -> Result<(), TensorError> {
        let schemes: Vec<&Value> = self
            .config
            .schemes()
            .map(|scheme| &scheme["weights"])
            .filter(|weights| weights.is_object())
            .collect();
        if schemes.is_empty() || !self.has("weight_scale") {
            return Ok(());
        }
        let missing = |field: &str, key: &str| {
            TensorError::Missing(format!("`{}`, which `{key}` calls for", self.tensor_name(field)))
        };
        let is_asymmetric = schemes.iter().all(|weights| weights["symmetric"] == false);
        if is_asymmetric && !self.has("weight_zero_point") {
            return Err(missing("weight_zero_point", "symmetric"));
        }
        let is_reordered =
            schemes.iter().all(|weights| weights["actorder"] == "group" || weights["actorder"] == true);
        if is_reordered && !self.has("weight_g_idx") {
            return Err(missing("weight_g_idx", "actorder"));
        }
        Ok(())
    }

    fn take_awq(&mut self) -> Result<QuantizedTensor, TensorError> {
        let scales = self.take_scales("scales", ScaleAxes::GroupsByRows)?;
        let levels = self.take_awq_packed("qweight", self.columns);
        let zero_points = self.take_awq_packed("qzeros", scales.shape[1]);
        // Both are taken before either can fail, so that the second is not also reported as unused.
        let levels = levels?;
        let zero_points = Some(zero_points?);
        self.require_equal_groups("scales", &scales)?;
        Ok(QuantizedTensor { zero_points, ..self.base_tensor(Some(4), levels, scales) })
    }

    fn take_awq_packed(&mut self, field: &str, columns: usize) -> Result<SharedTensor, TensorError> {
        let words = self.take_words(field, [columns, self.rows.div_ceil(8)])?.transpose();
        Ok(Arc::new(PackedAcrossRows { words, bits: 4, field_order: &AWQ_FIELD_ORDER, word_offset: 0 }))
    }

    fn take_gptq(&mut self) -> Result<QuantizedTensor, TensorError> {
        let config = &self.config.values;
        // `dynamic` gives single modules other settings, so the bits are taken from the shape.
        let module_overrides = config["dynamic"].to_string();
        let bits = self.infer_bits("qweight", 0);
        let values_per_word = 32 / bits as usize;
        let words =
            self.take_words("qweight", [self.columns.div_ceil(values_per_word), self.rows])?.transpose();
        let levels = Arc::new(PackedAlongRows { words, bits, columns: self.columns });
        let scales = self.take_scales("scales", ScaleAxes::GroupsByRows)?;
        let group_count = scales.shape[1];

        // GPTQ's first format stores each zero point minus one. It subtracts the ones from the packed word as a whole,
        // so they must be added back before unpacking.
        let is_first_format = self.config.gptq_format().is_none_or(|format| format == "gptq");
        let one_in_each_field = u32::MAX / ((1 << bits) - 1);
        let zero_points = PackedAcrossRows {
            words: self.take_words("qzeros", [group_count, self.rows.div_ceil(values_per_word)])?.transpose(),
            bits,
            field_order: &PLAIN_FIELD_ORDER[..values_per_word],
            word_offset: if is_first_format { one_in_each_field } else { 0 },
        };

        let indices = self.take_group_indices("g_idx")?;
        let is_reordered = (config["desc_act"] == true && config["static_groups"] != true)
            || module_overrides.contains("desc_act");
        if is_reordered && indices.is_none() && group_count > 1 {
            return Err(TensorError::missing(&self.tensor_name("g_idx")));
        }
        let group_size = match config["group_size"].as_u64().map(|size| size as usize) {
            Some(size) if size > 0 && self.columns.div_ceil(size) == group_count => size,
            _ => self.columns.div_ceil(group_count),
        };
        let is_symmetric = config["sym"] == true && !module_overrides.contains("sym");
        Ok(QuantizedTensor {
            zero_points: Some(Arc::new(zero_points)),
            symmetric_zero: is_symmetric.then_some(middle_level(bits)),
            groups: ColumnGroups { size: group_size, indices, in_order: !is_reordered || group_count == 1 },
            ..self.base_tensor(Some(bits), levels, scales)
        })
    }

    /// Reads the `pack-quantized` format of compressed-tensors.
    fn take_pack_quantized(&mut self) -> Result<QuantizedTensor, TensorError> {
        let bits = self.infer_bits("weight_packed", 1);
        let values_per_word = 32 / bits as usize;
        let words = self.take_words("weight_packed", [self.rows, self.columns.div_ceil(values_per_word)])?;
        let levels = Arc::new(PackedAlongRows { words, bits, columns: self.columns });
        // The stored shape is not needed, since the config gives it. It is removed so that it is not reported as
        // unused.
        self.table.remove(&self.tensor_name("weight_shape"));
        let scales = self.take_scales("weight_scale", ScaleAxes::RowsByGroups)?;
        self.require_equal_groups("weight_scale", &scales)?;
        let group_count = scales.shape[1];

        let mut tensor = self.base_tensor(Some(bits), levels, scales);
        if self.has("weight_zero_point") {
            let words =
                self.take_words("weight_zero_point", [self.rows.div_ceil(values_per_word), group_count])?;
            let field_order = &PLAIN_FIELD_ORDER[..values_per_word];
            tensor.zero_points =
                Some(Arc::new(PackedAcrossRows { words, bits, field_order, word_offset: 0 }));
        } else {
            tensor.symmetric_zero = Some(middle_level(bits));
        }
        tensor.groups = self.take_groups(self.columns / group_count)?;
        Ok(tensor)
    }

    /// Reads one byte for each weight, with a scale for the whole tensor, each row, each group or each block.
    fn take_unpacked(&mut self) -> Result<QuantizedTensor, TensorError> {
        let levels = self.take("weight", &[self.rows, self.columns], &[Dtype::I8, Dtype::F8_E4M3])?;
        // Despite its name, `weight_scale_inv` is multiplied with the levels too.
        let scales_name =
            self.tensor_name(if self.has("weight_scale_inv") { "weight_scale_inv" } else { "weight_scale" });
        let mut scales = self.table.remove(&scales_name).ok_or_else(|| TensorError::missing(&scales_name))?;
        // With `scale_fmt: ue8m0` the scales are powers of two, which may be stored as exponents.
        if !scales.is_float() && scales.dtype != Dtype::F8_E8M0 {
            return Err(TensorError::wrong_dtype(&scales_name, &scales));
        }
        let Some(block) = self.scale_block(&scales.shape) else {
            return Err(TensorError::wrong_shape(&scales_name, &scales.shape, &[self.rows, 1]));
        };
        scales.shape = vec![self.rows.div_ceil(block.rows), self.columns.div_ceil(block.columns)];

        let configured_bits =
            self.config.schemes().filter_map(|scheme| scheme["weights"]["num_bits"].as_u64()).max();
        let bits = (levels.dtype == Dtype::I8).then_some(configured_bits.unwrap_or(8) as u32);
        let mut tensor = self.base_tensor(bits, Arc::new(levels), scales);
        tensor.rows_per_scale = block.rows;

        let zero_points_name = self.tensor_name("weight_zero_point");
        match self.table.remove(&zero_points_name) {
            Some(stored) if bits.is_some() => {
                tensor.zero_points = Some(byte_zero_points(&zero_points_name, stored, &tensor.scales.shape)?);
            }
            // FP8 has no use for zero points, even if some are stored.
            _ => tensor.symmetric_zero = Some(0.0),
        }
        tensor.groups = self.take_groups(block.columns)?;
        Ok(tensor)
    }

    /// Finds the block that gives scales of this shape: one that the config names, or else one that the shape implies.
    fn scale_block(&self, scales_shape: &[usize]) -> Option<ScaleBlock> {
        let scheme_blocks = self.config.schemes().map(|scheme| &scheme["weights"]["block_structure"]);
        // This is the default of `transformers`.
        let default_block = json!([128, 128]);
        let block = self.config.values.get("weight_block_size").unwrap_or(&default_block);
        for configured in scheme_blocks.chain([block]) {
            if let Ok([rows, columns]) = serde_json::from_value::<[usize; 2]>(configured.clone())
                && rows > 0
                && columns > 0
                && scales_shape == [self.rows.div_ceil(rows), self.columns.div_ceil(columns)]
            {
                return Some(ScaleBlock { rows, columns });
            }
        }
        match *scales_shape {
            [] | [1] | [1, 1] => Some(ScaleBlock { rows: self.rows, columns: self.columns }),
            [rows] if rows == self.rows => Some(ScaleBlock { rows: 1, columns: self.columns }),
            [rows, groups] if rows == self.rows && groups > 0 && self.columns.is_multiple_of(groups) => {
                Some(ScaleBlock { rows: 1, columns: self.columns / groups })
            }
            _ => None,
        }
    }

    /// A tensor with equal groups in the order of the columns, and no zero point yet.
    fn base_tensor(&self, bits: Option<u32>, levels: SharedTensor, scales: StoredTensor) -> QuantizedTensor {
        QuantizedTensor {
            name: self.name.into(),
            columns: self.columns,
            bits,
            levels,
            needs_rounding: false,
            groups: ColumnGroups {
                size: self.columns.div_ceil(scales.shape[1]),
                indices: None,
                in_order: true,
            },
            scales,
            rows_per_scale: 1,
            zero_points: None,
            symmetric_zero: None,
            input_scales: None,
        }
    }

    fn tensor_name(&self, field: &str) -> String {
        format!("{}.{field}", self.name)
    }

    fn has(&self, field: &str) -> bool {
        self.table.contains_key(&self.tensor_name(field))
    }

    fn take(&mut self, field: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<StoredTensor, TensorError> {
        let name = self.tensor_name(field);
        take_typed(self.table, &name, shape, dtypes)
    }

    fn take_words(&mut self, field: &str, shape: [usize; 2]) -> Result<StoredTensor, TensorError> {
        self.take(field, &shape, &[Dtype::I32])
    }

    /// Tells 8 bits from 4 by how many words hold a row. A shape that fits neither is later refused as one of 4 bits.
    fn infer_bits(&self, field: &str, packed_axis: usize) -> u32 {
        let words = self.table.get(&self.tensor_name(field)).and_then(|stored| stored.shape.get(packed_axis));
        if words == Some(&self.columns.div_ceil(4)) { 8 } else { 4 }
    }

    fn take_group_indices(&mut self, field: &str) -> Result<Option<StoredTensor>, TensorError> {
        if !self.has(field) {
            return Ok(None);
        }
        self.take(field, &[self.columns], &[Dtype::I32, Dtype::I64]).map(Some)
    }

    /// Groups of this size, whose columns are in order unless compressed-tensors has stored their indices.
    fn take_groups(&mut self, size: usize) -> Result<ColumnGroups, TensorError> {
        let indices = self.take_group_indices("weight_g_idx")?;
        Ok(ColumnGroups { size, in_order: indices.is_none(), indices })
    }

    /// Returns the scales as rows by groups, whichever way they are stored.
    fn take_scales(&mut self, field: &str, axes: ScaleAxes) -> Result<StoredTensor, TensorError> {
        let name = self.tensor_name(field);
        let stored = take_float(self.table, &name, None)?;
        let scales = match axes {
            ScaleAxes::RowsByGroups => stored.clone(),
            ScaleAxes::GroupsByRows => stored.clone().transpose(),
        };
        match scales.shape[..] {
            [rows, groups] if rows == self.rows && (1..=self.columns).contains(&groups) => Ok(scales),
            _ => Err(TensorError::WrongShape(format!(
                "`{name}` is {:?}, for {} outputs",
                stored.shape, self.rows
            ))),
        }
    }

    fn require_equal_groups(&self, field: &str, scales: &StoredTensor) -> Result<(), TensorError> {
        let group_count = scales.shape[1];
        if self.columns.is_multiple_of(group_count) {
            return Ok(());
        }
        let name = self.tensor_name(field);
        let columns = self.columns;
        Err(TensorError::WrongShape(format!(
            "`{name}` has {group_count} groups, which do not divide {columns} inputs"
        )))
    }
}

/// The unsigned level that stands for zero in symmetric quantization.
fn middle_level(bits: u32) -> f32 {
    (1 << (bits - 1)) as f32
}

/// Checks that there is one int8 zero point for each scale, and gives them the shape of the scales.
fn byte_zero_points(
    name: &str,
    stored: StoredTensor,
    scales_shape: &[usize],
) -> Result<SharedTensor, TensorError> {
    match stored.clone().reshape_to_rows(scales_shape[0]) {
        Some(reshaped) if reshaped.dtype == Dtype::I8 && reshaped.shape == scales_shape => {
            Ok(Arc::new(reshaped))
        }
        _ => Err(TensorError::wrong_shape(name, &stored.shape, scales_shape)),
    }
}
