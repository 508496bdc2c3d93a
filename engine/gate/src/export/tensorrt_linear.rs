//! Decodes a linear layer of TensorRT-LLM's checkpoint, under each of its quantization algorithms.

use std::sync::Arc;

use enginery_model::Result;
use enginery_model::files::CONFIG;
use enginery_model::header::StoredTensor;
use enginery_reference::{ActivationScale, NumberType, Rounding};
use safetensors::Dtype::{self, F8_E4M3, F32, I8};
use serde_json::Value;

use super::rank_file::{FP8_BITS, RankFile, RankTensor, damaged};

const INT8_MAX: f32 = 127.0;
const FP8_MAX: f32 = 448.0;
const DEFAULT_AWQ_GROUP_SIZE: u64 = 128;

/// The shape of one rank's part of a linear layer.
#[derive(Clone, Copy)]
pub struct LinearShape {
    /// How many experts' matrices are stacked in the tensor, if it holds experts.
    pub experts: Option<usize>,
    pub rows: usize,
    pub columns: usize,
}

impl LinearShape {
    pub fn matrix(rows: usize, columns: usize) -> Self {
        Self { experts: None, rows, columns }
    }

    /// Returns the dimensions of a tensor that has the `inner` ones for each expert, or once if there are none.
    fn stacked(self, inner: &[usize]) -> Vec<usize> {
        [self.experts.as_slice(), inner].concat()
    }

    fn dimensions(self) -> Vec<usize> {
        self.stacked(&[self.rows, self.columns])
    }
}

/// Takes linear layers, each with its scales, out of one rank's file.
pub struct LinearReader<'a> {
    pub file: &'a mut RankFile,
    pub config: &'a Value,
    pub dtype: Dtype,
}

impl<'a> LinearReader<'a> {
    /// Returns the quantization algorithm, which is empty for floats.
    fn algorithm(&self) -> &'a str {
        self.config["quantization"]["quant_algo"].as_str().unwrap_or_default()
    }

    /// Takes the layer `module`. Under SmoothQuant, the tensor `input_scale` scales its input to integers.
    pub fn take(
        &mut self,
        module: &str,
        shape: LinearShape,
        input_scale: Option<&str>,
    ) -> Result<RankTensor> {
        let algorithm = self.algorithm();
        let is_smoothquant = algorithm.starts_with("W8A8_SQ") && algorithm.ends_with("PLUGIN");
        match algorithm {
            "" => self.take_weight(module, self.dtype, shape),
            "W8A16" if self.config["disable_weight_only_quant_plugin"] == true => {
                self.take_int8(module, shape)
            }
            "W8A16" => self.take_rounded_on_load(module, shape, 8),
            "W4A16" => self.take_rounded_on_load(module, shape, 4),
            "W4A16_AWQ" => self.take_awq(module, shape),
            "FP8" => self.take_fp8(module, shape),
            _ if is_smoothquant && shape.experts.is_none() => {
                let input_rounding = self.take_smoothquant_input(input_scale.unwrap_or_default())?;
                self.take_smoothquant(module, shape, input_rounding)
            }
            _ => Err(damaged(format!("{CONFIG} has the algorithm `{algorithm:.100}`")).into()),
        }
    }

    /// Takes a layer that has the same input as `sibling`. Under SmoothQuant they share that input's scale.
    pub fn take_with_same_input(
        &mut self,
        module: &str,
        shape: LinearShape,
        sibling: &RankTensor,
    ) -> Result<RankTensor> {
        match sibling.input_rounding {
            Some(rounding) if self.algorithm().starts_with("W8A8") => {
                self.take_smoothquant(module, shape, rounding)
            }
            _ => self.take(module, shape, None),
        }
    }

    fn take_weight(&mut self, module: &str, dtype: Dtype, shape: LinearShape) -> Result<RankTensor> {
        Ok(self.file.take_tensor(&format!("{module}.weight"), dtype, &shape.dimensions())?)
    }

    /// Without the weight-only plugin, the file has the integers, transposed, and a scale for each row.
    fn take_int8(&mut self, module: &str, shape: LinearShape) -> Result<RankTensor> {
        let name = format!("{module}.weight");
        let integers = self.file.take_stored(&name, I8, &[shape.columns, shape.rows])?.transpose();
        let scales =
            self.file.take_values(&format!("{module}.per_channel_scale"), self.dtype, &[shape.rows])?;
        let tensor = self.file.wrap(&name, integers).scale_rows(shape.columns, move |row| scales[row]);
        Ok(RankTensor { bits: Some(8), ..tensor })
    }

    /// With the weight-only plugin, the file has floats, and the loader rounds each row of this rank.
    fn take_rounded_on_load(&mut self, module: &str, shape: LinearShape, bits: i32) -> Result<RankTensor> {
        let half_range = (1 << (bits - 1)) as f32;
        let tensor =
            self.take_weight(module, self.dtype, shape)?.map_rows(shape.columns, move |_, values| {
                let largest =
                    values.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
                let step = largest / half_range;
                for value in values {
                    *value = (*value / step).round().clamp(-half_range, half_range - 1.0) * step;
                }
            });
        Ok(RankTensor { bits: Some(bits), ..tensor })
    }

    fn take_awq(&mut self, module: &str, shape: LinearShape) -> Result<RankTensor> {
        let LinearShape { rows, columns, .. } = shape;
        let group_size = self.config["quantization"]["group_size"].as_u64().unwrap_or(DEFAULT_AWQ_GROUP_SIZE);
        let group_size = group_size.max(1) as usize;
        let groups = columns.div_ceil(group_size);

        let name = format!("{module}.weight");
        let group_scales_name = format!("{module}.weights_scaling_factor");
        let input_scales_name = format!("{module}.prequant_scaling_factor");
        let matrix = AwqMatrix {
            packed: self.file.take_stored(&name, I8, &shape.stacked(&[rows / 2, columns]))?,
            group_scales: self.file.take_stored(&group_scales_name, F32, &shape.stacked(&[rows, groups]))?,
            input_scales: self.file.take_values(
                &input_scales_name,
                self.dtype,
                &shape.stacked(&[columns]),
            )?,
            columns,
            group_size,
        };
        let read_rows = Arc::new(move |first_row, out: &mut [f32]| matrix.read_rows(first_row, out));
        Ok(RankTensor { name: self.file.full_name(&name), read_rows, bits: Some(4), input_rounding: None })
    }

    /// FP8 has one scale for each matrix, and one for the input.
    fn take_fp8(&mut self, module: &str, shape: LinearShape) -> Result<RankTensor> {
        let unscaled = self.take_weight(module, F8_E4M3, shape)?;
        let scales =
            self.file.take_values(&format!("{module}.weights_scaling_factor"), F32, &shape.stacked(&[1]))?;
        let input_scale = self.file.take_scalar(&format!("{module}.activation_scaling_factor"))?;
        let input_rounding =
            Rounding { numbers: NumberType::Fp8, scale: ActivationScale::Static(FP8_MAX * input_scale) };
        let tensor = unscaled.scale_rows(shape.columns, move |row| scales[row / shape.rows]);
        Ok(RankTensor { bits: Some(FP8_BITS), input_rounding: Some(input_rounding), ..tensor })
    }

    /// Returns how SmoothQuant rounds a layer's input. The tensor `scale_name` multiplies it into the range of int8.
    fn take_smoothquant_input(&mut self, scale_name: &str) -> Result<Rounding> {
        let scale = if self.algorithm().contains("PER_TOKEN") {
            // A norm stores a static scale even with per-token scaling, although the runtime does not use it. It is
            // taken and discarded, so that it does not count as a leftover tensor.
            if scale_name.ends_with("scale_to_int") {
                self.file.take_scalar(scale_name)?;
            }
            ActivationScale::Token
        } else {
            ActivationScale::Static(INT8_MAX / self.file.take_scalar(scale_name)?)
        };
        Ok(Rounding { numbers: NumberType::Int8, scale })
    }

    fn take_smoothquant(
        &mut self,
        module: &str,
        shape: LinearShape,
        input_rounding: Rounding,
    ) -> Result<RankTensor> {
        // The fused attention matrix has a scale for each row in any case, since its three parts have their own.
        let has_row_scales = self.algorithm().contains("PER_CHANNEL") || module.ends_with("qkv");
        let scale_count = if has_row_scales { shape.rows } else { 1 };
        let scales = self.file.take_values(&format!("{module}.per_channel_scale"), F32, &[1, scale_count])?;
        // With a static input scale, the stored scales include the input's and lack the output's.
        let correction = match input_rounding.scale {
            ActivationScale::Static(input_max) => {
                let output_scale = self.file.take_values(&format!("{module}.act_scale"), F32, &[1, 1])?[0];
                output_scale * INT8_MAX / input_max
            }
            _ => 1.0,
        };
        if module.ends_with("dense") || module.ends_with("proj") {
            self.require_neutral_smoother(module, shape.columns)?;
        }
        let integers = self.take_weight(module, I8, shape)?;
        let tensor = integers.scale_rows(shape.columns, move |row| correction * scales[row % scale_count]);
        Ok(RankTensor { bits: Some(8), input_rounding: Some(input_rounding), ..tensor })
    }

    /// The smoothing is folded into the weights already, so the runtime's own factors must all be one.
    fn require_neutral_smoother(&mut self, module: &str, columns: usize) -> Result<()> {
        let name = format!("{module}.smoother");
        let factors = self.file.take_values(&name, F32, &[1, columns])?;
        if factors.iter().any(|factor| *factor != 1.0) {
            return Err(damaged(format!("`{name}` would smooth a second time")).into());
        }
        Ok(())
    }
}

/// A matrix of four-bit integers, or a stack of experts' matrices.
struct AwqMatrix {
    /// Each byte holds one column of two rows: the even row in its low bits, and the odd row in its high bits.
    packed: StoredTensor,
    /// Each row has a scale for each group of columns.
    group_scales: StoredTensor,
    /// The runtime multiplies the input by these, which is the same as multiplying the columns. Only the first expert's
    /// are used.
    input_scales: Vec<f32>,
    columns: usize,
    group_size: usize,
}

impl AwqMatrix {
    fn read_rows(&self, first_row: usize, out: &mut [f32]) -> Result<()> {
        let columns = self.columns;
        let groups = columns.div_ceil(self.group_size);
        let row_count = out.len() / columns;
        let first_packed_row = first_row / 2;
        let packed_row_count = (first_row + row_count).div_ceil(2) - first_packed_row;
        let packed = self.packed.read_rows(first_packed_row, packed_row_count * columns)?;
        let group_scales = self.group_scales.read_rows(first_row, row_count * groups)?;

        let rows = out.chunks_mut(columns).zip(group_scales.chunks(groups));
        for (row, (values, row_scales)) in (first_row..).zip(rows) {
            let packed_row = &packed[(row / 2 - first_packed_row) * columns..];
            // The row's four bits move to the top of the byte, so that the shift back down extends their sign.
            let shift = if row % 2 == 0 { 4 } else { 0 };
            let sources = packed_row.iter().zip(&self.input_scales[..columns]);
            for (column, (value, (&byte, input_scale))) in values.iter_mut().zip(sources).enumerate() {
                let integer = ((byte as i8) << shift) >> 4;
                *value = f32::from(integer) * row_scales[column / self.group_size] * input_scale;
            }
        }
        Ok(())
    }
}
