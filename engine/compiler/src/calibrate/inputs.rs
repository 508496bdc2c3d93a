//! What the input of a matrix says about the cost of its errors.

use enginery_model::{Part, Role};
use enginery_reference::{Matrix, Routed, moments};
use rayon::prelude::*;

use crate::quantize::Metric;

/// No token counts for more than this many usual ones. The first of a text may be a million times as large.
const MAX_WEIGHT: f32 = 8.0;
const SAMPLE_TOKENS: usize = 1024;
/// In units of a usual column's mean square.
const FLOOR: f32 = 0.6;
/// Far more than GPTQ's usual 0.01: that gains a twentieth on text like the calibration's, and loses a third on others.
const DAMPING: f32 = 1.3;

/// The first of the roles that read the same input as this one.
pub fn site(role: Role) -> Role {
    match role {
        Role::Weight { layer, part: Part::Key | Part::Value } => Role::Weight { layer, part: Part::Query },
        Role::Weight { layer, part: Part::Gate } => Role::Weight { layer, part: Part::Up },
        Role::Expert { layer, part: Part::Gate, expert } => Role::Expert { layer, part: Part::Up, expert },
        _ => role,
    }
}

/// Whether the role's output is what its block adds to the residual stream.
pub fn is_last(role: Role) -> bool {
    matches!(role.part(), Some(Part::Output | Part::Down))
}

/// How much each row of `x` counts. They add up to one.
pub fn shares(x: &Matrix, routed: Routed) -> Vec<f32> {
    let share = |row: usize| routed.map_or(1.0, |routed| routed[row].1.powi(2));
    let squares: Vec<f32> = x.values.par_chunks(x.columns).map(|row| dot(row, row)).collect();
    let limit = MAX_WEIGHT * median(&squares);
    let shares = squares
        .iter()
        .enumerate()
        .map(|(row, square)| share(row) * if *square > limit && limit > 0.0 { limit / square } else { 1.0 });
    let shares: Vec<f32> = shares.collect();
    let total = shares.iter().sum::<f32>().max(f32::MIN_POSITIVE);
    shares.into_iter().map(|share| share / total).collect()
}

/// Separate sums let it vectorize.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub fn median(values: &[f32]) -> f32 {
    if values.is_empty() {
        0.0
    } else {
        *values.to_vec().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
    }
}

/// An input, column by column.
#[derive(Clone)]
pub struct Input {
    pub tokens: usize,
    /// The mean squares, and the largest magnitudes.
    pub squares: Vec<f32>,
    pub peaks: Vec<f32>,
    /// Some of its rows, each scaled by the root of its share.
    pub sample: Matrix,
}

impl Input {
    pub fn of(x: &Matrix, shares: &[f32], wants_sample: bool) -> Self {
        let none = || (vec![0.0; x.columns], vec![0.0f32; x.columns]);
        let parts = x.values.par_chunks(256 * x.columns).zip(shares.par_chunks(256)).map(|(rows, shares)| {
            let (mut squares, mut peaks) = none();
            for (row, share) in rows.chunks(x.columns).zip(shares) {
                squares.iter_mut().zip(row).for_each(|(square, value)| *square += share * value * value);
                peaks.iter_mut().zip(row).for_each(|(peak, value)| *peak = peak.max(value.abs()));
            }
            (squares, peaks)
        });
        // In one order, whatever the threads.
        let (mut squares, mut peaks) = none();
        for part in parts.collect::<Vec<_>>() {
            squares.iter_mut().zip(part.0).for_each(|(sum, square)| *sum += square);
            peaks.iter_mut().zip(part.1).for_each(|(all, peak)| *all = all.max(peak));
        }
        // An odd step meets every position of a window.
        let (step, count) = ((x.rows() / SAMPLE_TOKENS) | 1, if wants_sample { x.rows() } else { 0 });
        let sample = Matrix::of_rows(x.columns, x.values.chunks(x.columns).take(count).step_by(step));
        let sample = sample.change_rows(|row, values| {
            values.iter_mut().for_each(|value| *value *= shares[row * step].sqrt())
        });
        Self { tokens: x.rows(), squares, peaks, sample }
    }

    pub fn divide(&mut self, scales: &[f32]) {
        self.squares.iter_mut().zip(scales).for_each(|(square, scale)| *square /= scale * scale);
        self.peaks.iter_mut().zip(scales).for_each(|(peak, scale)| *peak /= scale);
        divide(&mut self.sample, scales);
    }

    pub fn peak(&self) -> f32 {
        self.peaks.iter().copied().fold(0.0, f32::max)
    }

    /// The squares, with a floor: a column that this text leaves idle may be busy in another.
    pub fn costs(&self) -> Vec<f32> {
        let floor = (FLOOR + 8.0 / self.tokens as f32) * usual(&self.squares);
        self.squares.iter().map(|square| square + floor).collect()
    }
}

pub fn divide(x: &mut Matrix, scales: &[f32]) {
    let rows = x.values.par_chunks_mut(x.columns).with_min_len(64);
    rows.for_each(|row| row.iter_mut().zip(scales).for_each(|(value, scale)| *value /= scale));
}

/// A positive size of a column, which a few outliers do not move.
fn usual(squares: &[f32]) -> f32 {
    let size = median(squares) + 0.01 * squares.iter().sum::<f32>() / squares.len() as f32;
    if size > 1e-30 { size } else { 1.0 }
}

/// The second moments of an input, and the metric that they give.
pub struct Hessian {
    pub moments: Matrix,
    pub metric: Metric,
    /// The tokens leave most directions of the input unexplored.
    pub is_singular: bool,
}

impl Hessian {
    /// The fewer tokens there are for each column, the less their correlations are trusted.
    pub fn of(x: &Matrix, shares: &[f32]) -> Self {
        let moments = moments(x, x, shares);
        let diagonal: Vec<f32> = (0..x.columns).map(|column| moments.row(column)[column]).collect();
        let scarcity = (x.columns as f32 * dot(shares, shares)).min(x.columns as f32);
        let own = 0.01 + 0.2 * scarcity;
        let common = (DAMPING + scarcity) * usual(&diagonal);
        let damping: Vec<f32> = diagonal.iter().map(|square| own * square + common).collect();
        let metric = Metric::new(&moments, &damping);
        // That is what a handful of directions would leave.
        let is_singular = metric.spread(&damping, &diagonal) < 8.0 / x.columns as f32;
        Self { moments, metric, is_singular }
    }
}
