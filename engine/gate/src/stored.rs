//! The engine's weights, decoded by ggml and put back into the checkpoint's order.
//!
//! Names and row order are stated here a second time, on purpose: taken from the compiler, a
//! mistake there would cancel itself out.

use std::path::Path;

use enginery_model::{Description, Part, Result, Role, Weights};
use enginery_runtime::ggml::Gguf;
use rayon::prelude::*;

use crate::verdict::short;
use crate::{Check, Name, Observer};

/// Rounding to `b` bits moves a row by at most about 3.3 / 2^b of its length, which a block with
/// one outlier reaches. A misplaced or zeroed row is off by 1 or more.
const ROUNDING_BOUND: f64 = 6.0;
/// Weights this small are below what an f16 scale can resolve.
const NEGLIGIBLE: f64 = 2e-6;
const TASK_WEIGHTS: usize = 1 << 16;

pub struct Stored<'a> {
    file: Gguf,
    model: &'a Description,
}

/// The row of a role that is furthest from the checkpoint, measured against its allowance.
#[derive(Clone, Copy, Default)]
struct Worst {
    row: usize,
    excess: f64,
    relative: f64,
}

impl Worst {
    fn or(self, other: Self) -> Self {
        if other.excess > self.excess { other } else { self }
    }
}

impl<'a> Stored<'a> {
    pub fn open(gguf: &Path, model: &'a Description) -> Result<Self> {
        Ok(Self { file: Gguf::open(gguf)?, model })
    }

    pub fn input_block(&self, role: Role) -> Option<usize> {
        self.file.tensor(&self.name(role)).ok()?.storage.input_block()
    }

    /// Is every row finite, and no further from the checkpoint's than rounding explains?
    pub fn check_against(&self, checkpoint: &dyn Weights, observer: &mut dyn Observer) -> Check {
        let hint =
            "the engine's file is damaged or was written wrongly; rebuild it, and report this if it repeats";
        let (mut done, total) = (0, self.model.parameters());
        let mut largest = 0.0f64;
        for role in self.model.roles() {
            let (worst, limit) = match self.compare(checkpoint, role) {
                Ok(found) => found,
                Err(error) => return Check::new(Name::Weights, false, error.to_string(), hint),
            };
            if worst.excess > 1.0 {
                let expert = if let Role::Expert { expert, .. } = role {
                    format!("expert {expert} in ")
                } else {
                    "".into()
                };
                let fault = if worst.relative.is_nan() {
                    "holds NaN or infinity".into()
                } else {
                    let (relative, limit) = (short(worst.relative), short(limit));
                    format!("is off by {relative} of its length, where rounding explains at most {limit}")
                };
                let detail = format!("row {} of {expert}`{}` {fault}", worst.row, self.name(role));
                return Check::new(Name::Weights, false, detail, hint).measured(worst.excess, Some(1.0));
            }
            largest = largest.max(worst.excess);
            let (rows, columns) = self.model.shape(role);
            done += (rows * columns) as u64;
            observer.progress(done, total);
        }
        let detail = "every row is finite, and within rounding of the checkpoint's";
        Check::new(Name::Weights, true, detail, hint).measured(largest, Some(1.0))
    }

    fn compare(&self, checkpoint: &dyn Weights, role: Role) -> Result<(Worst, f64)> {
        let (rows, columns) = self.model.shape(role);
        let limit = ROUNDING_BOUND / 2f64.powi(self.file.tensor(&self.name(role))?.storage.precision());
        let floor = NEGLIGIBLE * (columns as f64).sqrt();
        let step = TASK_WEIGHTS.div_ceil(columns);
        let tasks = (0..rows).into_par_iter().step_by(step).map_init(
            <[Vec<f32>; 2]>::default,
            |[ours, theirs], first| {
                ours.resize(step.min(rows - first) * columns, 0.0);
                theirs.resize(ours.len(), 0.0);
                self.read(role, first, ours)?;
                checkpoint.read(role, first, theirs)?;
                let rows = ours.chunks(columns).zip(theirs.chunks(columns)).zip(first..).map(
                    |((ours, theirs), row)| {
                        let (error, length) =
                            (norm(ours, theirs, |a, b| a - b), norm(ours, theirs, |_, b| b));
                        match error.is_finite() {
                            true => Worst {
                                row,
                                excess: error / (limit * length + floor),
                                relative: error / length,
                            },
                            false => Worst { row, excess: f64::INFINITY, relative: f64::NAN },
                        }
                    },
                );
                Ok(rows.fold(Worst::default(), Worst::or))
            },
        );
        tasks.try_reduce(Worst::default, |a, b| Ok(a.or(b))).map(|worst| (worst, limit))
    }

    /// Where the checkpoint's query or key feature lies in the engine, whose rotary pairs are neighbours.
    fn paired(&self, feature: usize) -> usize {
        let (size, half) = (self.model.head_size, self.model.head_size / 2);
        let within = feature % size;
        feature - within + 2 * (within % half) + within / half
    }
}

/// The length of the vector `each(a, b)`. Separate sums let it vectorize.
fn norm(a: &[f32], b: &[f32], each: impl Fn(f32, f32) -> f32) -> f64 {
    let square = |(a, b): (&f32, &f32)| f64::from(each(*a, *b)).powi(2);
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, pair)| *sum += square(pair));
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(square)).sum::<f64>().sqrt()
}

impl Weights for Stored<'_> {
    fn description(&self) -> &Description {
        self.model
    }

    fn name(&self, role: Role) -> String {
        let (layer, part, suffix) = match role {
            Role::Embedding => return "token_embd.weight".into(),
            Role::FinalNorm => return "output_norm.weight".into(),
            Role::Head => return "output.weight".into(),
            Role::Weight { layer, part } => (layer, part, ".weight"),
            Role::Bias { layer, part } => (layer, part, ".bias"),
            Role::Expert { layer, part, .. } => (layer, part, "_exps.weight"),
        };
        match part {
            Part::AttentionNorm => format!("blk.{layer}.attn_norm{suffix}"),
            Part::Query => format!("blk.{layer}.attn_q{suffix}"),
            Part::Key => format!("blk.{layer}.attn_k{suffix}"),
            Part::Value => format!("blk.{layer}.attn_v{suffix}"),
            Part::Output => format!("blk.{layer}.attn_output{suffix}"),
            Part::FeedForwardNorm => format!("blk.{layer}.ffn_norm{suffix}"),
            Part::Router => format!("blk.{layer}.ffn_gate_inp{suffix}"),
            Part::Gate => format!("blk.{layer}.ffn_gate{suffix}"),
            Part::Up => format!("blk.{layer}.ffn_up{suffix}"),
            Part::Down => format!("blk.{layer}.ffn_down{suffix}"),
        }
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (rows, columns) = self.model.shape(role);
        let name = self.name(role);
        let mut features = |width: usize| {
            let mut features = out.chunks_mut(width).zip(first_row..);
            features.try_for_each(|(out, feature)| self.file.read(&name, self.paired(feature) * width, out))
        };
        match role {
            Role::Weight { part: Part::Query | Part::Key, .. } => features(columns),
            Role::Bias { part: Part::Query | Part::Key, .. } => features(1),
            Role::Expert { expert, .. } => self.file.read(&name, (expert * rows + first_row) * columns, out),
            _ => self.file.read(&name, first_row * columns, out),
        }
    }
}
