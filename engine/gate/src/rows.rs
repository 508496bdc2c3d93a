//! The check `weights`: each row of the engine against the checkpoint's.

use enginery_model::{Part, Result, Role, Weights};
use rayon::prelude::*;

use crate::folds::Refolded;
use crate::stored::Stored;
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
const LARGEST_BOUND: f64 = 0.8;

/// What was done to the weights beyond rounding each block by itself.
#[derive(Debug, Clone, Copy, Default)]
pub struct Leeway {
    pub is_calibrated: bool,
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

impl Stored<'_> {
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
        let mut compare = |role: Role| match role.layer().filter(|_| leeway.is_calibrated) {
            None => self.compare(checkpoint, role, leeway),
            Some(layer) => {
                let known = refolded.take().filter(|(other, _)| *other == layer);
                let known = known
                    .map_or_else(|| Refolded::new(checkpoint, self, layer).map(|all| (layer, all)), Ok)?;
                self.compare(&refolded.insert(known).1, role, leeway)
            }
        };
        for role in self.description().roles() {
            let (worst, limit) = match compare(role) {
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
            let (rows, columns) = self.description().shape(role);
            done += (rows * columns) as u64;
            observer.progress(done, total);
        }
        let detail = "every row is finite, and within rounding of the checkpoint's";
        Check::new(Name::Weights, true, detail, hint).measured(largest, Some(1.0))
    }

    fn compare(&self, checkpoint: &dyn Weights, role: Role, leeway: Leeway) -> Result<(Worst, f64)> {
        let (rows, columns) = self.description().shape(role);
        let bits = self.precision(role)?;
        let mut limit = ROUNDING_BOUND / 2f64.powi(bits);
        if leeway.is_calibrated {
            // The scales of these biases are known only as well as the rows of their matrices.
            let is_moved = match role.part() {
                Some(Part::Value | Part::Up | Part::Output | Part::Down) => true,
                _ => !role.is_vector() && bits < 24,
            };
            limit = if is_moved { (limit + CALIBRATION_BOUND).min(LARGEST_BOUND) } else { limit.max(1e-5) };
        }
        let shares_scales = leeway.shares_scales && role.layer().is_some() && !role.is_vector();
        let whole = if shares_scales && bits == 8 { peak(&checkpoint.read_all(role)?) } else { 0.0 };
        // Half a step for each weight.
        let floor = |row: &[f32]| {
            let half_step = if shares_scales { peak(row).max(whole) / 2f64.powi(bits) } else { 0.0 };
            (NEGLIGIBLE + half_step) * (columns as f64).sqrt()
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
                                excess: error / (limit * length + floor(theirs)),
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
