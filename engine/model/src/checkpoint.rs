use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::files::is_weights;
use crate::tensor::{Plane, Tensor, flat};
use crate::{Description, Files, Header, Layout, Parts, Problem, Quantizers, Result, Role, Storage};

/// A model's weights as f32, in the row order of `transformers`.
pub trait Weights: Sync {
    fn description(&self) -> &Description;

    /// The name under which a user finds the role's tensor.
    fn name(&self, role: Role) -> String;

    /// The same for a message. One tensor may hold all of a layer's experts.
    fn place(&self, role: Role) -> String {
        match role {
            Role::Expert { expert, .. } => format!("expert {expert} in `{}`", self.name(role)),
            _ => format!("`{}`", self.name(role)),
        }
    }

    /// Fills `out` with whole rows, starting at `first_row`.
    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()>;

    fn read_all(&self, role: Role) -> Result<Vec<f32>> {
        let (rows, columns) = self.description().shape(role);
        let mut out = vec![0.0; rows * columns];
        self.read(role, 0, &mut out)?;
        Ok(out)
    }

    /// Like [`Self::read`], for the scale of each block of a role that is stored as [`Storage::Integers`].
    fn read_scales(&self, role: Role, _first_row: usize, _out: &mut [f32]) -> Result<()> {
        Err(Problem::malformed(&self.name(role), "it is not stored as integers").into())
    }

    /// How a quantized checkpoint has its activations rounded, if it does.
    fn quantizers(&self) -> Option<&Quantizers> {
        None
    }
}

/// What a spec does to a checkpoint. `T` stands for an adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Changes<T> {
    pub overrides: Map<String, Value>,
    /// Each with its scale, in the order of merging.
    pub lora: Vec<(T, f64)>,
    pub prompt_tuning: Option<T>,
    /// Texts may be longer than LongRoPE's original length, so its long factors are needed too.
    pub long_context: bool,
}

impl<T> Default for Changes<T> {
    fn default() -> Self {
        Self { overrides: Map::new(), lora: Vec::new(), prompt_tuning: None, long_context: false }
    }
}

impl<T> Changes<T> {
    pub fn is_empty(&self) -> bool {
        self.overrides.is_empty() && self.adapters().next().is_none() && !self.long_context
    }

    pub fn adapters(&self) -> impl Iterator<Item = &T> {
        self.lora.iter().map(|(adapter, _)| adapter).chain(&self.prompt_tuning)
    }

    pub fn adapters_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.lora.iter_mut().map(|(adapter, _)| adapter).chain(&mut self.prompt_tuning)
    }

    /// With other things in place of [`Self::adapters`], in their order.
    pub fn with<U>(&self, adapters: impl IntoIterator<Item = U>) -> Changes<U> {
        let mut adapters = adapters.into_iter();
        let lora =
            self.lora.iter().zip(adapters.by_ref()).map(|((_, scale), adapter)| (adapter, *scale)).collect();
        Changes {
            overrides: self.overrides.clone(),
            lora,
            prompt_tuning: adapters.next(),
            long_context: self.long_context,
        }
    }
}

/// What a LoRA adds to a role: `left`, of its rows by `rank`, times `right`, of `rank` by its columns.
pub struct Factors {
    pub rank: usize,
    pub left: Vec<f32>,
    pub right: Vec<f32>,
}

/// Weight files that are open for reading.
pub struct Checkpoint(Layout);

impl Checkpoint {
    /// Opens every weight file among `files`.
    pub fn open(files: &Files) -> Result<Self> {
        Self::changed(files, &Changes::default())
    }

    pub fn changed(files: &Files, changes: &Changes<Files>) -> Result<Self> {
        let open = |files: &Files| -> Result<Parts> {
            let weights = files.0.iter().filter(|(name, _)| is_weights(name));
            let headers = weights.map(|(name, path)| Header::open(name, path)).collect::<Result<_>>()?;
            Ok(Parts { files: files.clone(), headers })
        };
        let adapters = changes.adapters().map(open).collect::<Result<Vec<_>>>()?;
        let layout =
            Layout::of(&open(files)?, &changes.with(&adapters)).map_err(|mut all| all.swap_remove(0))?;
        let checkpoint = Self(layout);
        checkpoint.check_left_out()?;
        Ok(checkpoint)
    }

    pub fn storage(&self, role: Role) -> Storage {
        self.0.storage(role)
    }

    /// With the overrides.
    pub fn config(&self) -> &Map<String, Value> {
        &self.0.config
    }

    /// Of the last LoRA that changes the role.
    pub fn factors(&self, role: Role) -> Result<Option<Factors>> {
        let (place, tensor) = self.0.tensor(role);
        let Some((left, right, scale)) = tensor.low_rank() else { return Ok(None) };
        let (rank, all) = (right.shape[0], left.values(0, left.count())?);
        let rows =
            (0..self.description().shape(role).0).flat_map(|row| &all[place.run(row).0 * rank..][..rank]);
        Ok(Some(Factors {
            rank,
            left: rows.map(|value| value * scale).collect(),
            right: right.values(0, right.count())?,
        }))
    }

    /// What a plan had to take on trust.
    fn check_left_out(&self) -> Result<()> {
        for (name, zeros) in &self.0.zeros {
            if zeros.values(0, zeros.count())?.iter().any(|value| *value != 0.0) {
                let message =
                    format!("the tensor `{name}` is not zero, but the architecture has no such bias");
                return Err(Problem::new(message, "check that config.json belongs to these weights").into());
            }
        }
        let (Some(head), (rows, columns)) = (&self.0.idle_head, self.description().shape(Role::Embedding))
        else {
            return Ok(());
        };
        let mut embedding = vec![0.0; columns];
        for row in 0..rows {
            self.read(Role::Embedding, row, &mut embedding)?;
            if head.values(row, columns)? != embedding {
                return Err(self.0.untied().into());
            }
        }
        Ok(())
    }

    fn read_plane(&self, plane: Plane, role: Role, first_row: usize, mut out: &mut [f32]) -> Result<()> {
        let (place, tensor) = self.0.tensor(role);
        let (width, mut row) = (plane.width(flat(&place.shape).1), first_row);
        while !out.is_empty() {
            let (there, rows) = place.run(row);
            let (run, rest) = out.split_at_mut(rows.saturating_mul(width).min(out.len()));
            tensor.read(plane, there, run)?;
            if place.offset != 0.0 {
                run.iter_mut().for_each(|value| *value += place.offset);
            }
            (row, out) = (row + run.len() / width, rest);
        }
        Ok(())
    }
}

impl Weights for Checkpoint {
    fn description(&self) -> &Description {
        &self.0.description
    }

    fn name(&self, role: Role) -> String {
        self.0.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.read_plane(Plane::Weights, role, first_row, out)
    }

    fn read_scales(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.read_plane(Plane::Scales, role, first_row, out)
    }

    fn quantizers(&self) -> Option<&Quantizers> {
        if self.0.quantizers.is_empty() { None } else { Some(&self.0.quantizers) }
    }
}
