//! A checkpoint whose weights files are open for reading.

use serde_json::{Map, Value};

use crate::files::is_weights;
use crate::form::ExtraBias;
use crate::layout::LocatedTensor;
use crate::tensor::{Plane, Tensor, rows_and_columns};
use crate::{
    Description, Files, Header, ModelChanges, ModelLayout, Problem, Quantizers, Result, Role, Shape, Storage,
    Weights, WeightsMetadata,
};

/// What a LoRA adds to a role: the product of `left`, which is the role's rows by `rank`, and `right`, which is
/// `rank` by its columns.
pub struct LoraFactors {
    pub rank: usize,
    pub left: Vec<f32>,
    pub right: Vec<f32>,
}

/// A model's weights, read from their files on demand, with adapters merged in.
pub struct Checkpoint {
    layout: ModelLayout,
}

impl Checkpoint {
    /// Opens every weights file among `files`.
    pub fn open(files: &Files) -> Result<Self> {
        Self::open_with_changes(files, &ModelChanges::default())
    }

    /// Opens a checkpoint and its adapters. Of several problems, only the first is returned.
    pub fn open_with_changes(files: &Files, changes: &ModelChanges<Files>) -> Result<Self> {
        let adapters = changes.adapters().map(open_weights_files).collect::<Result<Vec<_>>>()?;
        let base = open_weights_files(files)?;
        let layout = ModelLayout::resolve(&base, &changes.with_adapters(&adapters))
            .map_err(|mut problems| problems.swap_remove(0))?;
        let checkpoint = Self { layout };
        // These checks need the weights, so a plan, which reads only headers, could not make them.
        checkpoint.check_extra_biases()?;
        checkpoint.check_redundant_head()?;
        Ok(checkpoint)
    }

    pub fn storage(&self, role: Role) -> Storage {
        self.layout.storage(role)
    }

    /// The contents of `config.json`, with the spec's overrides.
    pub fn config(&self) -> &Map<String, Value> {
        &self.layout.config
    }

    /// The update of the last LoRA that changes the role. Its scale is multiplied into `left`.
    pub fn lora_factors(&self, role: Role) -> Result<Option<LoraFactors>> {
        let LocatedTensor { location, tensor } = self.layout.find(role);
        let Some(update) = tensor.lora_update() else { return Ok(None) };
        let rank = update.right.shape[0];
        // The stored tensor may be fused, so only some rows of its left factor belong to the role.
        let stored_left = update.left.read_values(0, update.left.count())?;
        let rows = self.description().shape(role).rows;
        let mut left = Vec::with_capacity(rows * rank);
        for row in 0..rows {
            let stored_row = &stored_left[location.stored_rows(row).first * rank..][..rank];
            left.extend(stored_row.iter().map(|value| value * update.scale * location.factor));
        }
        let right = update.right.read_values(0, update.right.count())?;
        Ok(Some(LoraFactors { rank, left, right }))
    }

    fn check_extra_biases(&self) -> Result<()> {
        for ExtraBias { name, bias } in &self.layout.extra_biases {
            if bias.read_values(0, bias.count())?.iter().any(|value| *value != 0.0) {
                let message =
                    format!("the tensor `{name}` is not zero, but the architecture has no such bias");
                return Err(Problem::new(message, "check that config.json belongs to these weights").into());
            }
        }
        Ok(())
    }

    fn check_redundant_head(&self) -> Result<()> {
        let Some(head) = &self.layout.redundant_head else { return Ok(()) };
        let Shape { rows, columns } = self.description().shape(Role::Embedding);
        let mut embedding_row = vec![0.0; columns];
        for row in 0..rows {
            self.read(Role::Embedding, row, &mut embedding_row)?;
            if head.read_values(row, columns)? != embedding_row {
                return Err(self.layout.untied_head_problem().into());
            }
        }
        Ok(())
    }

    /// Fills `out` with rows of a role, one run of consecutive stored rows at a time.
    fn read_plane(&self, plane: Plane, role: Role, first_row: usize, mut out: &mut [f32]) -> Result<()> {
        let LocatedTensor { location, tensor } = self.layout.find(role);
        let columns = rows_and_columns(&location.shape).columns;
        let row_length = plane.row_length(columns);
        let mut row = first_row;
        while !out.is_empty() {
            let run = location.stored_rows(row);
            let (values, rest) = out.split_at_mut(run.count.saturating_mul(row_length).min(out.len()));
            tensor.read(plane, run.first, values)?;
            if location.factor != 1.0 {
                for value in values.iter_mut() {
                    *value *= location.factor;
                }
            }
            if location.offset != 0.0 {
                for value in values.iter_mut() {
                    *value += location.offset;
                }
            }
            row += values.len() / row_length;
            out = rest;
        }
        Ok(())
    }
}

fn open_weights_files(files: &Files) -> Result<WeightsMetadata> {
    let weights_files = files.0.iter().filter(|(name, _)| is_weights(name));
    let headers = weights_files.map(|(name, path)| Header::open(name, path)).collect::<Result<_>>()?;
    Ok(WeightsMetadata { files: files.clone(), headers })
}

impl Weights for Checkpoint {
    fn description(&self) -> &Description {
        &self.layout.description
    }

    fn name(&self, role: Role) -> String {
        self.layout.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.read_plane(Plane::Weights, role, first_row, out)
    }

    fn read_scales(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.read_plane(Plane::Scales, role, first_row, out)
    }

    fn quantizers(&self) -> Option<&Quantizers> {
        if self.layout.quantizers.is_empty() { None } else { Some(&self.layout.quantizers) }
    }
}
