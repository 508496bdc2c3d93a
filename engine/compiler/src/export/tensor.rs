//! A tensor of a file: its place in the header is known at once, and its bytes are made when its turn comes.

use enginery_model::{Problem, Result};
use safetensors::Dtype;

use super::{Float, Source};
use crate::quantize::{Codes, encode};
use crate::shard::Share;

pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
type Fill = Box<dyn Fn(&Source, Sink) -> Result<()> + Sync>;

pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub fill: Fill,
}

/// Shares that lie one below the other.
pub type Shares = Vec<Share>;

pub fn rows(matrix: &[Share]) -> usize {
    matrix.iter().map(|share| share.rows.len()).sum()
}

/// Of a matrix, or of a vector.
pub fn shape(matrix: &[Share]) -> Vec<usize> {
    [rows(matrix)].into_iter().chain((!matrix[0].role.is_vector()).then(|| matrix[0].columns.len())).collect()
}

impl Float {
    fn dtype(self) -> Dtype {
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

impl Tensor {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }

    pub fn floats(name: String, float: Float, matrix: Shares) -> Self {
        Self::shifted(name, float, matrix, 0.0)
    }

    /// With `offset` taken from each value.
    pub fn shifted(name: String, float: Float, matrix: Shares, offset: f32) -> Self {
        let shape = shape(&matrix);
        let fill = move |source: &Source, sink: Sink| {
            matrix.iter().try_for_each(|share| source.floats(share, (float.format(), offset), sink))
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    /// Each matrix with its axes swapped, one after another.
    pub fn transposed(name: String, float: Float, shape: Vec<usize>, matrices: Vec<Shares>) -> Self {
        let fill = move |source: &Source, sink: Sink| {
            matrices.iter().try_for_each(|matrix| {
                let mut bytes = Vec::new();
                for share in matrix {
                    source.floats(share, (float.format(), 0.0), &mut |more| {
                        bytes.extend(more);
                        Ok(())
                    })?;
                }
                let values: Vec<&[u8]> = bytes.chunks(float.format().bytes(1)).collect();
                sink(&transpose(&values, matrix[0].columns.len()).concat())
            })
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    /// What `pack` makes of each quantized matrix, one after another.
    pub fn packed(
        name: String,
        (dtype, shape): (Dtype, Vec<usize>),
        matrices: Vec<Shares>,
        pack: impl Fn(Codes) -> Vec<u8> + Sync + 'static,
    ) -> Self {
        let fill = move |source: &Source, sink: Sink| {
            matrices.iter().try_for_each(|matrix| sink(&pack(source.codes(matrix)?)))
        };
        Self { name, dtype, shape, fill: Box::new(fill) }
    }

    /// The same for scales.
    pub fn scales(
        name: String,
        (float, shape): (Float, Vec<usize>),
        matrices: Vec<Shares>,
        take: impl Fn(&Source, Codes) -> Vec<f32> + Sync + 'static,
    ) -> Self {
        let label = name.clone();
        let fill = move |source: &Source, sink: Sink| {
            let each = |matrix: &Shares| sink(&float.encode(&label, &take(source, source.codes(matrix)?))?);
            matrices.iter().try_for_each(each)
        };
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    /// With one value everywhere.
    pub fn filled(
        name: String,
        (float, shape): (Float, Vec<usize>),
        value: impl Fn(&Source) -> f32 + Sync + 'static,
    ) -> Self {
        let (label, count) = (name.clone(), shape.iter().product());
        let fill =
            move |source: &Source, sink: Sink| sink(&float.encode(&label, &vec![value(source); count])?);
        Self { name, dtype: float.dtype(), shape, fill: Box::new(fill) }
    }

    pub fn constant(
        name: String,
        (dtype, shape): (Dtype, Vec<usize>),
        bytes: impl Fn() -> Vec<u8> + Sync + 'static,
    ) -> Self {
        Self { name, dtype, shape, fill: Box::new(move |_, sink| sink(&bytes())) }
    }

    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        Self { shape, ..self }
    }
}

pub fn transpose<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    // A few columns at a time, so that each cache line is read once.
    const BAND: usize = 32;
    let (rows, mut out) = (values.len() / columns, values.to_vec());
    for (index, band) in out.chunks_mut(BAND * rows).enumerate() {
        for (row, own) in values.chunks(columns).enumerate() {
            band[row..].iter_mut().step_by(rows).zip(&own[BAND * index..]).for_each(|(to, from)| *to = *from);
        }
    }
    out
}

/// The bytes of signed numbers, from codes that have their zero in the middle.
pub fn signed(codes: &[u8], bits: usize) -> Vec<u8> {
    codes.iter().map(|code| code ^ (1 << (bits - 1))).collect()
}

/// Words that the codes fill from their low bits.
pub fn words(codes: &[u8], bits: usize) -> Vec<u32> {
    let word = |fields: &[u8]| fields.iter().rev().fold(0, |word, field| word << bits | u32::from(*field));
    codes.chunks(32 / bits).map(word).collect()
}

pub fn word_bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
