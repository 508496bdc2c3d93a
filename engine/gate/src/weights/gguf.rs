//! A GGUF's weights, decoded by ggml and put back into the checkpoint's order.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use enginery_model::{Description, Result, Role, Shape, Weights};
use enginery_reference::{ActivationScale, Kernels, NumberType, Rounding};
use enginery_runtime::ggml::Gguf;

use super::stored::{FLOAT32_BITS, StoredWeights};
use crate::architectures;
use crate::engine_file::EngineFile;

pub struct GgufWeights<'a> {
    file: Gguf,
    model: &'a Description,
    /// The index of each role's first value in its tensor, which may hold several roles.
    offsets: HashMap<Role, usize>,
    /// How many values each tensor must have.
    expected_sizes: BTreeMap<String, usize>,
}

impl<'a> GgufWeights<'a> {
    pub fn open(gguf: &Path, model: &'a Description) -> Result<Self> {
        let mut offsets = HashMap::new();
        let mut expected_sizes = BTreeMap::new();
        for role in model.roles().filter(|role| *role != Role::SoftPrompt) {
            let Shape { rows, columns } = model.shape(role);
            let size = expected_sizes.entry(architectures::of(model).tensor_name(model, role)).or_default();
            offsets.insert(role, *size);
            *size += rows * columns;
        }
        Ok(Self { file: Gguf::open(gguf)?, model, offsets, expected_sizes })
    }

    /// Whether another tool's file has exactly the tensors that are read here. Only then do the reference and the
    /// runtime compute the same from it.
    pub fn has_expected_layout(&self, file: &EngineFile) -> bool {
        // A prediction layer changes no logit of the model, so it matters only if the description has it.
        let layer_after_last = format!("blk.{}.", self.model.layers.len());
        let is_left_out =
            |name: &str| self.model.prediction_layer.is_none() && name.starts_with(&layer_after_last);
        let tensors =
            self.file.tensors().filter(|(name, _)| !name.starts_with("rope_") && !is_left_out(name));
        let actual_sizes: BTreeMap<String, usize> =
            tensors.map(|(name, tensor)| (name.into(), tensor.weights)).collect();
        file.summary.family == self.model.gguf.name && actual_sizes == self.expected_sizes
    }

    /// Reads the soft prompt as the runtime feeds it to the model. Values that the file lacks become NaN, which
    /// fails the check.
    fn read_soft_prompt(&self, first_value: usize, out: &mut [f32]) {
        let scale = match self.model.scales.lookup {
            Some(scale) if self.model.gguf.scales_vectors => scale as f32,
            _ => 1.0,
        };
        let mut values = self.file.soft_prompt.iter().skip(first_value);
        out.fill_with(|| values.next().map_or(f32::NAN, |value| value * scale));
    }

    /// Reads rows of a role whose tensor holds the transpose of each `run` rows.
    fn read_transposed(&self, role: Role, run: usize, first_row: usize, out: &mut [f32]) -> Result<()> {
        let columns = self.model.shape(role).columns;
        let mut transposed = vec![0.0; run * columns];
        for (row, values) in (first_row..).zip(out.chunks_mut(columns)) {
            if row == first_row || row.is_multiple_of(run) {
                self.file.read(&self.name(role), row / run * run * columns, &mut transposed)?;
            }
            for (value, stored_row) in values.iter_mut().zip(transposed.chunks(run)) {
                *value = stored_row[row % run];
            }
        }
        Ok(())
    }
}

impl StoredWeights for GgufWeights<'_> {
    fn significant_bits(&self, role: Role) -> Result<i32> {
        if role == Role::SoftPrompt {
            return Ok(FLOAT32_BITS);
        }
        Ok(self.file.tensor(&self.name(role))?.storage.significant_bits())
    }

    fn is_quantized(&self, role: Role) -> bool {
        // ggml rounds the input of exactly those matrices that are quantized.
        self.input(role).is_some()
    }

    fn is_transposed(&self, role: Role) -> bool {
        architectures::of(self.model).transposed_run(self.model, role).is_some()
    }
}

impl Kernels for GgufWeights<'_> {
    fn input(&self, role: Role) -> Option<Rounding> {
        let tensor = self.file.tensor(&self.name(role)).ok()?;
        let block = tensor.storage.input_block()?;
        Some(Rounding { numbers: NumberType::Int8, scale: ActivationScale::Block(block) })
    }
}

impl Weights for GgufWeights<'_> {
    fn description(&self) -> &Description {
        self.model
    }

    fn name(&self, role: Role) -> String {
        architectures::of(self.model).tensor_name(self.model, role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let columns = self.model.shape(role).columns;
        if role == Role::SoftPrompt {
            self.read_soft_prompt(first_row * columns, out);
            return Ok(());
        }
        let architecture = architectures::of(self.model);
        if let Some(run) = architecture.transposed_run(self.model, role) {
            return self.read_transposed(role, run, first_row, out);
        }
        let name = self.name(role);
        let offset = self.offsets.get(&role).copied().unwrap_or(0);
        match architecture.stored_rows(self.model, role) {
            Some(stored_row) => {
                let width = if role.is_vector() { 1 } else { columns };
                for (row, values) in (first_row..).zip(out.chunks_mut(width)) {
                    self.file.read(&name, offset + stored_row(row) * width, values)?;
                }
            }
            None => self.file.read(&name, offset + first_row * columns, out)?,
        }
        if let Some(stored_column) = architecture.stored_columns(self.model, role) {
            let places: Vec<usize> = (0..columns).map(stored_column).collect();
            for row in out.chunks_mut(columns) {
                let stored = row.to_vec();
                for (value, place) in row.iter_mut().zip(&places) {
                    *value = stored[*place];
                }
            }
        }
        if !role.is_quantizable() {
            architecture.restore(self.model, role, out);
        }
        Ok(())
    }
}
