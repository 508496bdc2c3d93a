//! A tensor of a file: its place in the header is known at once, and its bytes are computed while it is written.

use enginery_model::{Problem, Result};
use safetensors::Dtype;

use super::packing::transpose;
use super::scheme::FloatType;
use super::source::ExportWeights;
use crate::quantize::{Codes, encode};
use crate::shard::TensorShard;

pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
type Fill = Box<dyn Fn(&ExportWeights, Sink) -> Result<()> + Sync>;

pub struct ExportTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Computes the tensor's bytes, and gives them to the sink in order.
    pub fill: Fill,
}

/// A matrix that is made of shares, stacked one below the other.
pub type Shares = Vec<TensorShard>;

pub fn rows(matrix: &[TensorShard]) -> usize {
    matrix.iter().map(|share| share.rows.len()).sum()
}

/// A vector's shape has one axis.
pub fn shape(matrix: &[TensorShard]) -> Vec<usize> {
    if matrix[0].role.is_vector() { vec![rows(matrix)] } else { vec![rows(matrix), matrix[0].columns.len()] }
}

impl FloatType {
    pub(super) fn dtype(self) -> Dtype {
        match self {
            Self::Float32 => Dtype::F32,
            Self::Bfloat16 => Dtype::BF16,
            Self::Float16 => Dtype::F16,
        }
    }

    fn encode(self, name: &str, values: &[f32]) -> Result<Vec<u8>, Problem> {
        let mut bytes = vec![0; self.format().bytes(values.len())];
        encode(self.format(), values, &mut bytes)
            .map_err(|weight| weight.into_problem(name, self.format()))?;
        Ok(bytes)
    }
}

impl ExportTensor {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }

    pub fn floats(name: String, float: FloatType, matrix: Shares) -> Self {
        let shape = shape(&matrix);
        let fill = move |source: &ExportWeights, sink: Sink| {
            matrix.iter().try_for_each(|share| source.write_floats(share, float.format(), 0.0, sink))
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    /// Holds each matrix with its axes swapped, one after another.
    pub fn transposed(name: String, float: FloatType, shape: Vec<usize>, matrices: Vec<Shares>) -> Self {
        let fill = move |source: &ExportWeights, sink: Sink| {
            for matrix in &matrices {
                let mut bytes = Vec::new();
                for share in matrix {
                    source.write_floats(share, float.format(), 0.0, &mut |band| {
                        bytes.extend(band);
                        Ok(())
                    })?;
                }
                let values: Vec<&[u8]> = bytes.chunks(float.format().bytes(1)).collect();
                sink(&transpose(&values, matrix[0].columns.len()).concat())?;
            }
            Ok(())
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    /// Holds what `pack` makes of each quantized matrix, one after another.
    pub fn packed(
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        matrices: Vec<Shares>,
        pack: impl Fn(Codes) -> Vec<u8> + Sync + 'static,
    ) -> Self {
        let fill = move |source: &ExportWeights, sink: Sink| {
            matrices.iter().try_for_each(|matrix| sink(&pack(source.codes(matrix)?)))
        };
        Self { name, dtype, shape, fill: Box::new(fill) }
    }

    /// Holds the scales that `take` picks from each quantized matrix, one after another.
    pub fn scales(
        name: String,
        float: FloatType,
        shape: Vec<usize>,
        matrices: Vec<Shares>,
        take: impl Fn(&ExportWeights, Codes) -> Vec<f32> + Sync + 'static,
    ) -> Self {
        let label = name.clone();
        let fill = move |source: &ExportWeights, sink: Sink| {
            let write_scales =
                |matrix: &Shares| sink(&float.encode(&label, &take(source, source.codes(matrix)?))?);
            matrices.iter().try_for_each(write_scales)
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    /// Holds one value everywhere.
    pub fn filled(
        name: String,
        float: FloatType,
        shape: Vec<usize>,
        value: impl Fn(&ExportWeights) -> f32 + Sync + 'static,
    ) -> Self {
        let label = name.clone();
        let count = shape.iter().product();
        let fill = move |source: &ExportWeights, sink: Sink| {
            sink(&float.encode(&label, &vec![value(source); count])?)
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    pub fn constant(
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        bytes: impl Fn() -> Vec<u8> + Sync + 'static,
    ) -> Self {
        Self { name, dtype, shape, fill: Box::new(move |_, sink| sink(&bytes())) }
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        Self { shape, ..self }
    }
}
