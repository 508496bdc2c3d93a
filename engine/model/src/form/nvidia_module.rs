//! Reads the weights of one module in NVIDIA's `.npz` form, which may be quantized.

use std::sync::Arc;

use safetensors::Dtype;

use super::{TensorError, take_float};
use crate::tensor::{
    ColumnGroups, PackedAcrossRows, QuantizedTensor, RowConcat, RowRun, RowSelection, SharedTensor,
    StoredTensor, TensorTable, rows_and_columns,
};
use crate::{Levels, Shape};

/// A tensor with its size.
#[derive(Clone)]
pub struct NvidiaMatrix {
    pub tensor: SharedTensor,
    pub rows: usize,
    pub columns: usize,
    /// Set if the module quantizes its input.
    pub input: Option<QuantizedInput>,
}

/// How a module quantizes its input. A tensor may have one entry for each expert.
#[derive(Clone)]
pub struct QuantizedInput {
    pub name: String,
    pub scale: StoredTensor,
    pub factors: Option<StoredTensor>,
    pub levels: Levels,
}

impl QuantizedInput {
    /// Keeps the entries of one expert, whose input has this many columns.
    pub fn of_expert(self, expert: usize, columns: usize) -> Self {
        Self {
            scale: values_of_expert(self.scale, expert, 1),
            factors: self.factors.map(|factors| values_of_expert(factors, expert, columns)),
            ..self
        }
    }
}

impl From<StoredTensor> for NvidiaMatrix {
    fn from(stored: StoredTensor) -> Self {
        let Shape { rows, columns } = rows_and_columns(&stored.shape);
        Self { tensor: Arc::new(stored), rows, columns, input: None }
    }
}

/// The stored tensors of a quantized module, with their names for messages.
struct QuantizedModule {
    weights: StoredTensor,
    weights_name: String,
    scales: StoredTensor,
    scales_name: String,
    input_scales: Option<StoredTensor>,
    input_scales_name: String,
}

/// The size and the method of a quantized module, as its tensors' shapes tell them.
#[derive(Clone, Copy)]
struct ModuleFormat {
    /// This is 1 for a module that is a single matrix.
    experts: usize,
    rows_per_expert: usize,
    columns: usize,
    /// The width of its integers, or `None` for FP8.
    bits: Option<u32>,
    /// Whether a byte holds the 4-bit weights of two rows.
    is_packed: bool,
}

/// Takes a module's weights and scales out of the table. If it holds several experts, they come one below the other.
pub fn take_weights(table: &mut TensorTable, module: &str) -> Result<NvidiaMatrix, TensorError> {
    let weights_name = format!("{module}:weight");
    let scales_name = format!("{module}:weights_scaling_factor");
    let input_scales_name = format!("{module}:prequant_scaling_factor");
    if !table.contains_key(&scales_name) {
        return take_float(table, &weights_name, None).map(NvidiaMatrix::from);
    }
    let weights = table.remove(&weights_name).ok_or_else(|| TensorError::missing(&weights_name))?;
    let scales = take_float(table, &scales_name, None)?;
    let mut input_scales = None;
    if table.contains_key(&input_scales_name) {
        input_scales = Some(take_float(table, &input_scales_name, None)?);
    }
    let quantized =
        QuantizedModule { weights, weights_name, scales, scales_name, input_scales, input_scales_name };
    let input = quantized.take_input(table, module)?;
    Ok(NvidiaMatrix { input, ..quantized.into_matrix()? })
}

impl QuantizedModule {
    fn take_input(
        &self,
        table: &mut TensorTable,
        module: &str,
    ) -> Result<Option<QuantizedInput>, TensorError> {
        let name = format!("{module}:activation_scaling_factor");
        if !table.contains_key(&name) {
            return Ok(None);
        }
        let format = self.format()?;
        let scale = take_float(table, &name, None)?;
        if ![1, format.experts].contains(&scale.count()) {
            return Err(TensorError::wrong_shape(&name, &scale.shape, &[1]));
        }
        // SmoothQuant has int8 inputs. The other methods with quantized inputs are FP8 and W4A8, which has FP8 too.
        let levels = if format.bits == Some(8) { Levels::Integers { bits: 8 } } else { Levels::Fp8 };
        Ok(Some(QuantizedInput { name, scale, factors: self.input_scales.clone(), levels }))
    }

    fn into_matrix(self) -> Result<NvidiaMatrix, TensorError> {
        let format = self.format()?;
        let ModuleFormat { experts, rows_per_expert, columns, bits, is_packed } = format;
        let rows = experts * rows_per_expert;
        let scales = self.scales_in_rows(format)?;
        self.check_input_scales(format)?;

        let is_float = self.weights.is_float();
        if bits.is_none() && is_float {
            if self.input_scales.is_some() {
                return Err(TensorError::Unreadable(format!(
                    "`{}` beside one scale",
                    self.input_scales_name
                )));
            }
            // The weights were never rounded to FP8, so they are the best that the file has.
            return Ok(self.weights.into());
        }
        let levels = as_levels(self.weights, bits);
        // Each expert is a tensor of its own, since it may have its own input scales.
        let mut parts: Vec<SharedTensor> = Vec::new();
        for expert in 0..experts {
            let source = Arc::new(QuantizedTensor {
                name: self.weights_name.clone(),
                columns,
                bits,
                levels: levels.clone(),
                needs_rounding: is_float,
                scales: scales.clone(),
                rows_per_scale: rows / scales.shape[0],
                zero_points: None,
                symmetric_zero: Some(if is_packed { 8.0 } else { 0.0 }),
                groups: ColumnGroups { size: columns / scales.shape[1], indices: None, in_order: true },
                input_scales: self
                    .input_scales
                    .clone()
                    .map(|stored| values_of_expert(stored, expert, columns)),
            });
            let source_rows = Box::new(move |row| RowRun::starting_at(expert * rows_per_expert + row));
            parts.push(Arc::new(RowSelection { source, columns, source_rows }));
        }
        Ok(NvidiaMatrix {
            tensor: Arc::new(RowConcat { parts, rows_per_part: rows_per_expert, columns }),
            rows,
            columns,
            input: None,
        })
    }

    fn format(&self) -> Result<ModuleFormat, TensorError> {
        let weights = &self.weights;
        let (experts, stored_rows, columns) = match weights.shape[..] {
            [rows, columns] if weights.count() > 0 => (1, rows, columns),
            [experts, rows, columns] if weights.count() > 0 => (experts, rows, columns),
            _ => {
                return Err(TensorError::WrongShape(format!(
                    "`{}` is {:?}",
                    self.weights_name, weights.shape
                )));
            }
        };
        if !weights.is_float() && ![Dtype::I8, Dtype::U8].contains(&weights.dtype) {
            return Err(TensorError::wrong_dtype(&self.weights_name, weights));
        }
        let bits = infer_bits(self.scales.count(), experts, stored_rows);
        let is_packed = !weights.is_float() && bits == Some(4);
        let rows_per_expert = if is_packed { 2 * stored_rows } else { stored_rows };
        Ok(ModuleFormat { experts, rows_per_expert, columns, bits, is_packed })
    }

    /// The scales with one column for each group. Integer weights have one row of scales for each row of weights.
    fn scales_in_rows(&self, format: ModuleFormat) -> Result<StoredTensor, TensorError> {
        let mut scales = self.scales.clone();
        // ModelOpt stores the scales of queries, keys and values group by group.
        if self.scales_name.contains("qkv")
            && let [group_count, row_count] = scales.shape[..]
            && row_count == format.rows_per_expert
            && group_count != format.rows_per_expert
        {
            scales = scales.transpose();
        }
        // FP8 has one scale for the whole module, or one for each expert.
        let scale_rows = match format.bits {
            Some(_) => format.experts * format.rows_per_expert,
            None if scales.count() == 1 => 1,
            None => format.experts,
        };
        match scales.clone().reshape_to_rows(scale_rows) {
            Some(reshaped) if format.columns.is_multiple_of(reshaped.shape[1]) => Ok(reshaped),
            _ => Err(TensorError::WrongShape(format!(
                "`{}` is {:?}, for weights of {:?}",
                self.scales_name, scales.shape, self.weights.shape
            ))),
        }
    }

    fn check_input_scales(&self, format: ModuleFormat) -> Result<(), TensorError> {
        let Some(stored) = &self.input_scales else { return Ok(()) };
        if stored.transposed || ![format.columns, format.experts * format.columns].contains(&stored.count()) {
            return Err(TensorError::wrong_shape(&self.input_scales_name, &stored.shape, &[format.columns]));
        }
        Ok(())
    }
}

/// The number of scales tells the method: one per matrix for FP8 (`None`), one per row for int8, and more for int4.
fn infer_bits(scale_count: usize, experts: usize, rows: usize) -> Option<u32> {
    if scale_count <= experts {
        None
    } else if scale_count == experts * rows {
        Some(8)
    } else {
        Some(4)
    }
}

/// Gives stored bytes the type that the method calls for. Float weights are rounded later, as they are read.
fn as_levels(weights: StoredTensor, bits: Option<u32>) -> SharedTensor {
    if weights.is_float() {
        return Arc::new(weights);
    }
    match bits {
        None => Arc::new(StoredTensor { dtype: Dtype::F8_E4M3, ..weights }),
        Some(4) => {
            Arc::new(PackedAcrossRows { words: weights, bits: 4, field_order: &[0, 1], word_offset: 0 })
        }
        Some(_) => Arc::new(StoredTensor { dtype: Dtype::I8, ..weights }),
    }
}

/// The experts either share a tensor of `count` values, or have that many each.
fn values_of_expert(stored: StoredTensor, expert: usize, count: usize) -> StoredTensor {
    let skipped_values = if stored.count() > count { expert * count } else { 0 };
    let offset = stored.offset + (skipped_values * stored.dtype.bitsize() / 8) as u64;
    StoredTensor { shape: vec![count], offset, ..stored }
}
