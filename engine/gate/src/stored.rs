//! The engine's weights, decoded by ggml and put back into the checkpoint's order.
//!
//! Names and row order are stated here a second time, on purpose: taken from the compiler, a
//! mistake there would cancel itself out.

use std::path::Path;

use enginery_model::{Description, NormPlace, Part, Result, Role, SOFT_PROMPT_KEY, Weights};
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
        let bits = if role == Role::SoftPrompt {
            23
        } else {
            self.file.tensor(&self.name(role))?.storage.precision()
        };
        let limit = ROUNDING_BOUND / 2f64.powi(bits);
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

    /// The parts that share this part's tensor, in their order there.
    fn neighbours(&self, part: Part) -> &'static [Part] {
        match part {
            Part::Query | Part::Key | Part::Value if self.model.gguf.fuses_attention => {
                &[Part::Query, Part::Key, Part::Value]
            }
            Part::Gate | Part::Up if self.model.gguf.fuses_gate => &[Part::Gate, Part::Up],
            _ => &[],
        }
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
        let suffix = if role.is_bias() { ".bias" } else { ".weight" };
        let (layer, part, suffix) = match role.weight() {
            Role::Weight { layer, part } => (layer, part, suffix),
            Role::Expert { layer, part, .. } => (layer, part, "_exps.weight"),
            Role::Embedding => return "token_embd.weight".into(),
            Role::Positions => return "position_embd.weight".into(),
            Role::TokenTypes => return "token_types.weight".into(),
            Role::SoftPrompt => return SOFT_PROMPT_KEY.into(),
            Role::EmbeddingNorm => return format!("token_embd_norm{suffix}"),
            Role::FinalNorm => return format!("output_norm{suffix}"),
            _ => return "output.weight".into(),
        };
        let module = match (part, self.neighbours(part), self.model.norm_place) {
            (_, [Part::Query, ..], _) => "attn_qkv",
            (Part::Up, ..) | (_, [Part::Gate, ..], _) => "ffn_up",
            (Part::PostAttentionNorm, _, NormPlace::After) => "attn_output_norm",
            (Part::PostFeedForwardNorm, _, NormPlace::After) => "layer_output_norm",
            (Part::AttentionNorm, ..) => "attn_norm",
            (Part::Query, ..) => "attn_q",
            (Part::Key, ..) => "attn_k",
            (Part::Value, ..) => "attn_v",
            (Part::QueryNorm, ..) => "attn_q_norm",
            (Part::KeyNorm, ..) => "attn_k_norm",
            (Part::Output, ..) => "attn_output",
            (Part::PostAttentionNorm, ..) => "post_attention_norm",
            (Part::FeedForwardNorm, ..) => "ffn_norm",
            (Part::Router, ..) => "ffn_gate_inp",
            (Part::Gate, ..) => "ffn_gate",
            (Part::Down, ..) => "ffn_down",
            (Part::PostFeedForwardNorm, ..) => "post_ffw_norm",
        };
        format!("blk.{layer}.{module}{suffix}")
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        let (rows, columns) = self.model.shape(role);
        let name = self.name(role);
        let mut features = |width: usize| {
            let mut features = out.chunks_mut(width).zip(first_row..);
            features.try_for_each(|(out, feature)| self.file.read(&name, self.paired(feature) * width, out))
        };
        let width = if role.is_bias() { 1 } else { columns };
        match role {
            Role::SoftPrompt => {
                let scale =
                    self.model.scales.lookup.filter(|_| self.model.gguf.scales_vectors).unwrap_or(1.0) as f32;
                let mut values = self.file.soft_prompt.iter().skip(first_row * columns);
                out.fill_with(|| values.next().map_or(f32::NAN, |value| value * scale));
                Ok(())
            }
            Role::Weight { part, .. } | Role::Bias { part, .. }
                if self.model.pairs_differ() && [Part::Query, Part::Key].contains(&part) =>
            {
                features(width)
            }
            Role::Weight { layer, part } | Role::Bias { layer, part } => {
                let above = self.neighbours(part).iter().take_while(|other| **other != part);
                let above: usize =
                    above.map(|part| self.model.shape(Role::Weight { layer, part: *part }).0).sum();
                self.file.read(&name, (above + first_row) * width, out)
            }
            Role::Expert { expert, .. } => self.file.read(&name, (expert * rows + first_row) * columns, out),
            _ => self.file.read(&name, first_row * columns, out),
        }
    }
}
