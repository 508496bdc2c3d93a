//! The file of one rank of an export, and the tensors in it.

use std::path::Path;
use std::sync::Arc;

use enginery_model::header::{self, StoredTensor};
use enginery_model::{Description, Problem, Result};
use enginery_reference::Rounding;
use safetensors::Dtype;
use serde_json::Value;

pub const DAMAGED_HINT: &str =
    "the engine's files are damaged or were written wrongly; rebuild it, and report this if it repeats";
/// For its allowed error, FP8 is treated like an integer grid of this many bits. It has only four significant bits, but
/// its steps shrink with a value's size, so it errs far less than a grid of four bits would.
pub const FP8_BITS: i32 = 6;

pub fn damaged(message: impl Into<String>) -> Problem {
    Problem::new(message, DAMAGED_HINT)
}

/// Parses the float type that an export's config names.
pub fn parse_float_type(name: &Value) -> Result<Dtype, Problem> {
    match name.as_str() {
        Some("float16") => Ok(Dtype::F16),
        Some("bfloat16") => Ok(Dtype::BF16),
        Some("float32") => Ok(Dtype::F32),
        _ => Err(damaged(format!("the engine's float type is {name}"))),
    }
}

/// Parses a config in the form of `transformers`. The reader of each export format builds one from that format's own
/// settings. Only the first problem is reported, since any one shows that the export is damaged.
pub fn describe_config(config: Value) -> Result<Description, Problem> {
    let keys = config.as_object().cloned().unwrap_or_default();
    Description::from_config(keys).map_err(|mut problems| problems.swap_remove(0))
}

/// Fills its slice with whole rows, from the given row on.
type RowReader = Arc<dyn Fn(usize, &mut [f32]) -> Result<()> + Send + Sync>;

/// A tensor of one rank, which is decoded to floats as it is read. Each value of a vector counts as a row.
#[derive(Clone)]
pub struct RankTensor {
    /// The name for messages.
    pub name: String,
    pub read_rows: RowReader,
    /// The bits of a quantized weight. A tensor of floats has none.
    pub bits: Option<i32>,
    /// How the runtime's kernel rounds the activations that go into this matrix.
    pub input_rounding: Option<Rounding>,
}

impl RankTensor {
    /// Applies `transform` to each row as it is read. It gets the row's index and its `columns` values.
    pub fn map_rows(
        self,
        columns: usize,
        transform: impl Fn(usize, &mut [f32]) + Send + Sync + 'static,
    ) -> Self {
        let read_stored = self.read_rows;
        let read_rows = move |first_row, out: &mut [f32]| {
            read_stored(first_row, out)?;
            for (row, values) in (first_row..).zip(out.chunks_mut(columns)) {
                transform(row, values);
            }
            Ok(())
        };
        Self { read_rows: Arc::new(read_rows), ..self }
    }

    /// Multiplies each row by the scale that `row_scale` gives for its index.
    pub fn scale_rows(
        self,
        columns: usize,
        row_scale: impl Fn(usize) -> f32 + Send + Sync + 'static,
    ) -> Self {
        self.map_rows(columns, move |row, values| {
            let scale = row_scale(row);
            for value in values {
                *value *= scale;
            }
        })
    }
}

/// A file whose tensors are taken out one by one. Each must have the shape and the type that its runtime expects, and
/// none may be left over.
pub struct RankFile {
    name: String,
    remaining: header::TensorTable,
}

impl RankFile {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(name);
        if !path.is_file() {
            return Err(damaged(format!("{name} is missing")).into());
        }
        Ok(Self { name: name.into(), remaining: header::open_tensors(name, &path)? })
    }

    pub fn take_stored(
        &mut self,
        name: &str,
        dtype: Dtype,
        shape: &[usize],
    ) -> Result<StoredTensor, Problem> {
        let Some(stored) = self.remaining.remove(name) else {
            return Err(damaged(format!("{} lacks `{name}`", self.name)));
        };
        if stored.dtype != dtype || stored.shape != shape {
            return Err(damaged(format!(
                "`{name}` in {} is {:?} {:?}, not {dtype:?} {shape:?}",
                self.name, stored.dtype, stored.shape
            )));
        }
        Ok(stored)
    }

    /// Takes a small tensor, and reads all its values.
    pub fn take_values(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Vec<f32>> {
        let stored = self.take_stored(name, dtype, shape)?;
        stored.read_rows(0, stored.count())
    }

    /// Takes a tensor that holds one float32.
    pub fn take_scalar(&mut self, name: &str) -> Result<f32> {
        Ok(self.take_values(name, Dtype::F32, &[1])?[0])
    }

    pub fn take_tensor(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<RankTensor, Problem> {
        let stored = self.take_stored(name, dtype, shape)?;
        Ok(self.wrap(name, stored))
    }

    /// Makes a tensor that reads the stored values as they are.
    pub fn wrap(&self, name: &str, stored: StoredTensor) -> RankTensor {
        let read_rows = move |first_row, out: &mut [f32]| {
            out.copy_from_slice(&stored.read_rows(first_row, out.len())?);
            Ok(())
        };
        RankTensor {
            name: self.full_name(name),
            read_rows: Arc::new(read_rows),
            bits: None,
            input_rounding: None,
        }
    }

    /// Returns the name by which messages call one of this file's tensors.
    pub fn full_name(&self, tensor: &str) -> String {
        format!("{}: {tensor}", self.name)
    }

    pub fn require_all_taken(self) -> Result<()> {
        match self.remaining.keys().next() {
            Some(unused) => Err(damaged(format!("{} has `{unused}`, which no rank uses", self.name)).into()),
            None => Ok(()),
        }
    }
}
