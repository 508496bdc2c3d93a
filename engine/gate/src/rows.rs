//! The check `weights`: each row of the engine against the checkpoint's.

use enginery_model::{Part, Result, Role, Weights};
use rayon::prelude::*;

use crate::folds::{Refolded, column_ratios};
use crate::verdict::short;
use crate::{Check, Name, Observer};

/// Rounding to `b` bits moves a row by at most about 3.3 / 2^b of its length, which a block with
/// one outlier reaches. A misplaced or zeroed row is off by 1 or more.
const ROUNDING_BOUND: f64 = 6.0;
/// Weights this small are below what an f16 scale can resolve.
const NEGLIGIBLE: f64 = 2e-6;
const TASK_WEIGHTS: usize = 1 << 16;
/// Calibration moves a row on purpose, by up to a quarter of its length, and its feedback adds to that.
const CALIBRATION_BOUND: f64 = 0.4;
/// A row's scale is known only as well as the row is.
const FOLD_BOUND: f64 = 0.15;
const LARGEST_BOUND: f64 = 0.8;
/// With one scale for a whole row of four bits, an outlier leaves little of the rest.
const SHARED_BOUND: f64 = 0.9;
/// How much larger or smaller a column may be than its neighbour's scale calls for.
const COLUMN_BOUND: f64 = 0.5;

/// What was done to the weights beyond rounding each block by itself.
#[derive(Debug, Clone, Copy, Default)]
pub struct Leeway {
    /// Channel scales were moved between neighbouring tensors.
    pub is_folded: bool,
    /// Weights were clipped, or changed to make up for others.
    pub is_moved: bool,
    /// One scale serves a larger group, a row, or at eight bits a whole matrix.
    pub shares_scales: bool,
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

/// An engine's weights, read back.
pub trait Decoded: Weights {
    /// The significant bits of the role's weights.
    fn precision(&self, role: Role) -> Result<i32>;
    /// Whether they are quantized, and not floats.
    fn is_quantized(&self, role: Role) -> bool;
}

impl dyn Decoded + '_ {
    /// Is every row finite, and no further from the checkpoint's than rounding explains?
    pub fn check_against(
        &self,
        checkpoint: &dyn Weights,
        leeway: Leeway,
        observer: &mut dyn Observer,
    ) -> Check {
        let hint =
            "the engine's file is damaged or was written wrongly; rebuild it, and report this if it repeats";
        let (mut done, total) = (0, self.description().parameters());
        let mut largest = 0.0f64;
        let mut refolded: Option<(usize, Refolded)> = None;
        for role in self.description().roles() {
            let mut judge = || {
                let Some(layer) = role.layer().filter(|_| leeway.is_folded) else {
                    return self.rows(checkpoint, role, leeway);
                };
                let known = refolded.take().filter(|(other, _)| *other == layer);
                let known = known
                    .map_or_else(|| Refolded::new(checkpoint, self, layer).map(|all| (layer, all)), Ok)?;
                let expected = &refolded.insert(known).1;
                let rows = self.rows(expected, role, leeway)?;
                let columns = (rows.0 <= 1.0 && !role.is_vector())
                    .then(|| self.columns(expected, role, leeway))
                    .transpose()?;
                Ok(columns.filter(|columns| columns.0 > rows.0).unwrap_or(rows))
            };
            let (excess, detail) = match judge() {
                Ok(found) => found,
                Err(error) => return Check::new(Name::Weights, false, error.to_string(), hint),
            };
            if excess > 1.0 {
                return Check::new(Name::Weights, false, detail, hint).measured(excess, Some(1.0));
            }
            largest = largest.max(excess);
            let (rows, columns) = self.description().shape(role);
            done += (rows * columns) as u64;
            observer.progress(done, total);
        }
        let detail = "every row is finite, and within rounding of the checkpoint's";
        Check::new(Name::Weights, true, detail, hint).measured(largest, Some(1.0))
    }

    /// A scale that only one of two neighbours has shows in a single column, which hardly moves a row.
    fn columns(&self, expected: &dyn Weights, role: Role, leeway: Leeway) -> Result<(f64, String)> {
        // A column far smaller than the others may be rounded away.
        let floor = if leeway.shares_scales { 4.0 } else { 1.0 } * ROUNDING_BOUND
            / 2f64.powi(self.precision(role)?.min(6) + 1);
        let columns = column_ratios(self, expected, role)?
            .into_iter()
            .zip(0..)
            .filter(|((ratio, _), _)| !ratio.is_nan());
        let columns = columns.map(|((ratio, size), column)| {
            let (ratio, size) = (f64::from(ratio), f64::from(size));
            ((ratio - 1.0).abs() * size / (COLUMN_BOUND * size + floor), ratio, column)
        });
        let (excess, ratio, column) = columns.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((0.0, 1.0, 0));
        let place = self.place(role);
        Ok((
            excess,
            format!(
                "column {column} of {place} is {} times what the tensor before it calls for",
                short(ratio)
            ),
        ))
    }

    /// How much of its allowance the worst row uses, and what to say if that is more than all.
    fn rows(&self, checkpoint: &dyn Weights, role: Role, leeway: Leeway) -> Result<(f64, String)> {
        let (rows, columns) = self.description().shape(role);
        let bits = self.precision(role)?;
        let mut limit = ROUNDING_BOUND / 2f64.powi(bits);
        let is_rounded = self.is_quantized(role)
            && !role.is_vector()
            && (role.layer().is_some() || role == self.description().head());
        let is_scaled = matches!(role.part(), Some(Part::Value | Part::Up | Part::Output | Part::Down));
        if leeway.is_moved && (is_rounded || is_scaled) {
            limit = (limit + CALIBRATION_BOUND).min(LARGEST_BOUND);
        } else if leeway.is_folded {
            limit = if is_scaled { limit + FOLD_BOUND } else { limit.max(1e-5) };
        }
        let shares_scales = leeway.shares_scales && is_rounded && role.layer().is_some();
        let whole = if shares_scales && bits == 8 { peak(&checkpoint.read_all(role)?) } else { 0.0 };
        let allowance = |row: &[f32], length: f64| {
            let root = (columns as f64).sqrt();
            let half_steps = if shares_scales { root * peak(row).max(whole) / 2f64.powi(bits) } else { 0.0 };
            let most = if bits < 8 { SHARED_BOUND * length } else { f64::INFINITY };
            (limit * length + half_steps).min(most) + NEGLIGIBLE * root
        };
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
                                excess: error / allowance(theirs, length),
                                relative: error / length,
                            },
                            false => Worst { row, excess: f64::INFINITY, relative: f64::NAN },
                        }
                    },
                );
                Ok(rows.fold(Worst::default(), Worst::or))
            },
        );
        let worst: Result<Worst> = tasks.try_reduce(Worst::default, |a, b| Ok(a.or(b)));
        let Worst { row, excess, relative } = worst?;
        let fault = match relative.is_nan() {
            true => "holds NaN or infinity".into(),
            false => format!(
                "is off by {} of its length, where rounding explains at most {}",
                short(relative),
                short(limit)
            ),
        };
        Ok((excess, format!("row {row} of {} {fault}", self.place(role))))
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

fn peak(values: &[f32]) -> f64 {
    values.iter().fold(0.0, |peak: f32, value| peak.max(value.abs())).into()
}
