//! Rounds rows to any form under any metric, sixteen at once. Each column's error is passed on to the columns that are
//! still open, as in GPTQ. A group's scale is the one that does best with that feedback included.

use std::ops::Range;

use enginery_reference::Matrix;
use half::f16;
use rayon::prelude::*;

use super::form::{self, Shape};
use super::grid::Grid;
use super::lanes::{LANES, Lanes, ZERO, scatter, splat, tiles, vectorized};
use super::metric::{BAND, PANEL};
use super::pack::Block;
use super::tile::{Best, Fit};
use super::{Form, Metric, Plain, Unfit, check, encode};
use crate::Format;

/// In a longer group, trying each scale with feedback would take longer than all else.
const MAX_SEARCHED: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Each scale just covers its group.
    Cover,
    /// A scale may clip its group.
    Search,
}

/// Replaces the weights with their rounded values, and returns their bytes. Floats are only encoded.
pub fn round(form: Form, metric: &Metric, effort: Effort, weights: &mut Matrix) -> Result<Vec<u8>, Unfit> {
    round_within(form, metric, effort, weights, None)
}

/// `peak` is the largest magnitude under a scale that other weights share.
pub fn round_within(
    form: Form,
    metric: &Metric,
    effort: Effort,
    weights: &mut Matrix,
    peak: Option<f32>,
) -> Result<Vec<u8>, Unfit> {
    let (format, columns) = (form.format, weights.columns);
    // Codes have scales of float16.
    check(form.codes().map_or(format, |_| Format::F16), &weights.values)?;
    let row_bytes = form.codes().map_or(format.bytes(columns), |plain| plain.row_bytes(columns));
    let mut bytes = vec![0; weights.rows() * row_bytes];
    let peak = || peak.unwrap_or_else(|| weights.peak());
    if let Some(shape) = form.shape(columns, peak) {
        let solver =
            Solver { shape, metric, tries: if effort == Effort::Search { shape.tries() } else { 1 } };
        let bands = weights.values.chunks_mut(BAND * columns);
        for (rows, out) in bands.zip(bytes.chunks_mut(BAND * row_bytes)) {
            let solutions = solver.solve(rows);
            let parts = rows.par_chunks_mut(LANES * columns).zip(out.par_chunks_mut(LANES * row_bytes));
            parts.zip(solutions).for_each(|((rows, out), solution)| {
                vectorized(
                    #[inline(always)]
                    || {
                        scatter(&solution.weights, &metric.order, rows);
                        match form.codes() {
                            Some(plain) => solution.store(plain, out),
                            None => solution.pack(format, shape, out),
                        }
                    },
                )
            });
        }
    }
    if !form.rounds() {
        encode(format, &weights.values, &mut bytes)?;
    }
    Ok(bytes)
}

struct Solver<'a> {
    shape: Shape,
    metric: &'a Metric,
    tries: usize,
}

struct Solution {
    /// In the metric's order. A column is rounded when its turn comes.
    weights: Vec<Lanes>,
    /// In the matrix's own order: for each column, each group and each block.
    levels: Vec<Lanes>,
    fits: Vec<Fit>,
    steps: Vec<Fit>,
}

impl Solver<'_> {
    fn solve(&self, rows: &[f32]) -> Vec<Solution> {
        let (size, none) = (self.metric.order.len(), Fit::scaled(ZERO));
        // For an open column, the value that it should best take; for a finished one, its error.
        let mut states = tiles(rows, &self.metric.order);
        let solutions = states.par_iter().map(|weights| Solution {
            weights: weights.clone(),
            levels: vec![ZERO; size],
            fits: vec![none; size.div_ceil(self.shape.group)],
            steps: vec![none; size.div_ceil(self.shape.block)],
        });
        let mut solutions: Vec<Solution> = solutions.collect();
        for blocks in self.runs(0..size, self.shape.block).chunks(PANEL.div_ceil(self.shape.block)) {
            let panel = blocks[blocks.len() - 1].start..blocks[0].end;
            states.par_iter_mut().zip(&mut solutions).for_each(|(state, solution)| {
                vectorized(
                    #[inline(always)]
                    || self.panel(blocks, state, solution),
                )
            });
            self.metric.pass(&mut states, panel.clone(), 0..panel.start);
        }
        solutions
    }

    /// Rounds neighbouring `blocks`, from the last. The columns after them have passed their errors on.
    #[inline(always)]
    fn panel(&self, blocks: &[Range<usize>], state: &mut [Lanes], solution: &mut Solution) {
        let (Self { shape, metric, .. }, mut scratch) = (self, Vec::new());
        let Solution { weights, levels, fits, steps: all_steps } = solution;
        for block in blocks {
            let (open, errors) = state[..blocks[0].end].split_at_mut(block.end);
            metric.pull(&mut open[block.start..], block.start, errors, block.end);
            let groups = self.runs(block.clone(), shape.group);
            let steps = &mut all_steps[metric.order[block.start] / shape.block];
            if shape.block > shape.group {
                self.settle(block, state, weights, &mut scratch);
                let ranges =
                    groups.iter().map(|group| range(&scratch[group.start - block.start..][..group.len()]));
                *steps = shape.steps(&ranges.collect::<Vec<_>>());
            }
            for group in groups {
                let (open, errors) = state[..block.end].split_at_mut(group.end);
                metric.pull(&mut open[group.start..], group.start, errors, group.end);
                let fit = self.search(&group, state, weights, *steps, &mut scratch);
                fits[metric.order[group.start] / shape.group] = fit;
                let inverse = fit.scale.inverse();
                for column in group.clone().rev() {
                    let level = shape.grid.nearest((state[column] - fit.offset) * inverse);
                    let value = level.mul_add(fit.scale, fit.offset);
                    let error = value - weights[column];
                    metric.push(&mut state[group.start..column], error, column);
                    (state[column], weights[column], levels[metric.order[column]]) = (error, value, level);
                }
            }
        }
    }

    /// The runs of columns that share a span of the matrix's own order, from the last.
    fn runs(&self, columns: Range<usize>, span: usize) -> Vec<Range<usize>> {
        let runs = self.metric.order[columns.clone()].chunk_by(|a, b| a / span == b / span).rev();
        runs.scan(columns.end, |end, run| Some(*end - run.len()..std::mem::replace(end, *end - run.len())))
            .collect()
    }

    /// Puts into `out` the values that these columns would take if they were not rounded.
    #[inline(always)]
    fn settle(&self, columns: &Range<usize>, state: &[Lanes], weights: &[Lanes], out: &mut Vec<Lanes>) {
        state[columns.clone()].clone_into(out);
        if columns.end < state.len() {
            for (index, column) in columns.clone().enumerate().rev() {
                let error = out[index] - weights[column];
                self.metric.push(&mut out[..index], error, column);
            }
        }
    }

    #[inline(always)]
    fn search(
        &self,
        group: &Range<usize>,
        state: &[Lanes],
        weights: &[Lanes],
        steps: Fit,
        open: &mut Vec<Lanes>,
    ) -> Fit {
        self.settle(group, state, weights, open);
        let (range, mut best) = (range(open), Best::new());
        if self.tries == 1 {
            return self.shape.fit(0, range, steps);
        }
        for index in 0..self.tries {
            let fit = self.shape.fit(index, range, steps);
            let (inverse, mut loss) = (fit.scale.inverse(), ZERO);
            state[group.clone()].clone_into(open);
            for (index, column) in group.clone().enumerate().rev() {
                let value = self
                    .shape
                    .grid
                    .nearest((open[index] - fit.offset) * inverse)
                    .mul_add(fit.scale, fit.offset);
                let miss = value - open[index];
                loss = (miss * splat(self.metric.costs[column])).mul_add(miss, loss);
                if group.len() <= MAX_SEARCHED {
                    self.metric.push(&mut open[..index], value - weights[column], column);
                }
            }
            best.offer(fit, loss);
        }
        best.fit
    }
}

#[inline(always)]
fn range(weights: &[Lanes]) -> form::Range {
    weights.iter().fold(
        (weights[0], weights[0]),
        #[inline(always)]
        |(low, high), x| (low.min(*x), high.max(*x)),
    )
}

impl Solution {
    fn store(&self, plain: Plain, out: &mut [u8]) {
        let columns = self.levels.len();
        for (lane, row) in out.chunks_mut(plain.row_bytes(columns)).enumerate() {
            let fits = self.fits.iter().map(|fit| (fit.scale.0[lane], fit.offset.0[lane]));
            plain.store(self.levels.iter().map(|level| level.0[lane]), fits, row.split_at_mut(columns));
        }
    }

    #[inline(always)]
    fn pack(&self, format: Format, shape: Shape, out: &mut [u8]) {
        let (width, columns) = (format.block_weights(), self.levels.len());
        let (mut levels, mut scales, mut offsets) = ([0; 256], [0; 16], [0; 16]);
        for first in (0..columns).step_by(width) {
            let (fits, steps) = (&self.fits[first / shape.group..], self.steps[first / shape.block]);
            for (lane, row) in out.chunks_mut(format.bytes(columns)).enumerate() {
                levels[..width]
                    .iter_mut()
                    .zip(&self.levels[first..])
                    .for_each(|(to, level)| *to = level.0[lane] as i8);
                let (levels, half) = (&levels[..width], |x: Lanes| f16::from_f32(x.0[lane]));
                let block = if shape.block > shape.group {
                    let count = width / shape.group;
                    for (group, fit) in fits[..count].iter().enumerate() {
                        // Under a step of zero, the NaN becomes 0.
                        scales[group] = (fit.scale.0[lane] / steps.scale.0[lane]).round() as i8;
                        offsets[group] = (fit.offset.0[lane] / steps.offset.0[lane]).round() as i8;
                    }
                    Block {
                        steps: [half(steps.scale), -half(steps.offset)],
                        scales: &scales[..count],
                        offsets: &offsets[..count],
                        levels,
                    }
                } else {
                    Block::flat(half(fits[0].scale), half(fits[0].offset), levels)
                };
                block.pack(format, &mut row[format.bytes(first)..][..format.bytes(width)]);
            }
        }
    }
}
