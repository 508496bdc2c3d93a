//! Quantizes rows to any target under any metric, sixteen rows at once.
//!
//! The solver rounds the columns from the last in the metric's order to the first. As in GPTQ, it feeds each column's
//! error back into the columns that are still pending. A group gets the scale that does best with that feedback
//! included.
//!
//! Its `state` has one vector for each column. For a pending column, that is the value that the column should now take.
//! For a finished column, it is the column's error.

use std::ops::Range;

use enginery_reference::Matrix;
use rayon::prelude::*;

use super::floats::encode_floats;
use super::form::QuantTarget;
use super::grid::Grid;
use super::lanes::{LANES, Lanes, ZERO, gather_tiles, scatter_tile, splat, vectorized};
use super::layout::Layout;
use super::metric::{BAND_ROWS, ErrorMetric, PANEL_COLUMNS};
use super::solution::Solution;
use super::tile::{BestFit, Bounds, Fit};
use super::unrepresentable::{UnrepresentableWeight, check_representable};
use crate::Format;

/// Scales are tried with error feedback only in groups of at most this many columns. In a longer group that would take
/// longer than everything else together.
const MAX_GROUP_SEARCHED_WITH_FEEDBACK: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScaleChoice {
    /// Each scale just covers its group's weights.
    MinMax,
    /// Several scales are tried, and the best may clip its group.
    Search,
}

/// Replaces the weights with their rounded values and returns their bytes. Floats are encoded but not replaced.
pub fn quantize(
    form: QuantTarget,
    metric: &ErrorMetric,
    scale_choice: ScaleChoice,
    weights: &mut Matrix,
) -> Result<Vec<u8>, UnrepresentableWeight> {
    quantize_with_peak(form, metric, scale_choice, weights, None)
}

/// Like [`quantize`]. If other weights share a scale with these, `shared_peak` is the largest magnitude of them all.
pub fn quantize_with_peak(
    form: QuantTarget,
    metric: &ErrorMetric,
    scale_choice: ScaleChoice,
    weights: &mut Matrix,
    shared_peak: Option<f32>,
) -> Result<Vec<u8>, UnrepresentableWeight> {
    let columns = weights.columns;
    let codes = form.stored_as_codes();
    // The scales of codes must fit an f16.
    let limiting_format = if codes.is_some() { Format::F16 } else { form.format };
    check_representable(limiting_format, &weights.values)?;
    let row_bytes = match codes {
        Some(plain) => plain.stored_row_bytes(columns),
        None => form.format.bytes(columns),
    };
    let mut bytes = vec![0; weights.rows() * row_bytes];

    let Some(layout) = Layout::new(form, columns, || shared_peak.unwrap_or_else(|| weights.peak())) else {
        vectorized(
            #[inline(always)]
            || encode_floats(form.format, &weights.values, &mut bytes),
        );
        return Ok(bytes);
    };
    let candidates = match scale_choice {
        ScaleChoice::Search => layout.candidate_count(),
        ScaleChoice::MinMax => 1,
    };
    let solver = Solver { layout, metric, candidates };
    let bands = weights.values.chunks_mut(BAND_ROWS * columns);
    for (rows, out) in bands.zip(bytes.chunks_mut(BAND_ROWS * row_bytes)) {
        let solutions = solver.solve(rows);
        let tiles = rows.par_chunks_mut(LANES * columns).zip(out.par_chunks_mut(LANES * row_bytes));
        tiles.zip(solutions).for_each(|((rows, out), solution)| {
            vectorized(
                #[inline(always)]
                || {
                    scatter_tile(&solution.weights, &metric.order, rows);
                    match codes {
                        Some(plain) => solution.store_codes(plain, out),
                        None => solution.pack_blocks(form.format, layout, out),
                    }
                },
            )
        });
    }
    Ok(bytes)
}

struct Solver<'a> {
    layout: Layout,
    metric: &'a ErrorMetric,
    /// How many fits are tried for each group.
    candidates: usize,
}

impl Solver<'_> {
    /// Returns one solution for every sixteen rows.
    fn solve(&self, rows: &[f32]) -> Vec<Solution> {
        let block_size = self.layout.block_size;
        let mut states = gather_tiles(rows, &self.metric.order);
        let mut solutions: Vec<Solution> =
            states.par_iter().map(|weights| Solution::unsolved(weights.clone(), &self.layout)).collect();
        let all_blocks = self.split_from_last(0..self.metric.order.len(), block_size);
        for blocks in all_blocks.chunks(PANEL_COLUMNS.div_ceil(block_size)) {
            states.par_iter_mut().zip(&mut solutions).for_each(|(state, solution)| {
                vectorized(
                    #[inline(always)]
                    || self.solve_panel(blocks, state, solution),
                )
            });
            let panel = blocks[blocks.len() - 1].start..blocks[0].end;
            self.metric.propagate_in_all_tiles(&mut states, panel.clone(), 0..panel.start);
        }
        solutions
    }

    /// Splits `columns` of the metric's order into the groups or blocks of `size` columns that they form in the matrix.
    /// The last comes first.
    fn split_from_last(&self, columns: Range<usize>, size: usize) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        let mut end = columns.end;
        for run in self.metric.order[columns].chunk_by(|a, b| a / size == b / size).rev() {
            ranges.push(end - run.len()..end);
            end -= run.len();
        }
        ranges
    }

    /// Rounds neighbouring `blocks`, the last first. The errors of all columns after them are already in `state`.
    #[inline(always)]
    fn solve_panel(&self, blocks: &[Range<usize>], state: &mut [Lanes], solution: &mut Solution) {
        let Self { layout, metric, .. } = self;
        let panel_end = blocks[0].end;
        let mut scratch = Vec::new();
        for block in blocks {
            self.feed_errors_into(block, &mut state[..panel_end]);
            let groups = self.split_from_last(block.clone(), layout.group_size);
            let block_index = metric.order[block.start] / layout.block_size;
            if layout.has_block_steps() {
                self.unrounded_values(block, state, &solution.weights, &mut scratch);
                let bounds_of = |group: &Range<usize>| {
                    Bounds::enclosing(&scratch[group.start - block.start..][..group.len()])
                };
                let group_bounds: Vec<Bounds> = groups.iter().map(bounds_of).collect();
                solution.block_steps[block_index] = layout.block_steps(&group_bounds);
            }
            for group in groups {
                self.feed_errors_into(&group, &mut state[..block.end]);
                let steps = solution.block_steps[block_index];
                let fit = self.choose_fit(&group, state, &solution.weights, steps, &mut scratch);
                solution.group_fits[metric.order[group.start] / layout.group_size] = fit;
                self.round_group(&group, fit, state, &mut solution.weights, &mut solution.levels);
            }
        }
    }

    /// Adjusts the pending `columns` for the errors of all columns that follow them in `state`.
    #[inline(always)]
    fn feed_errors_into(&self, columns: &Range<usize>, state: &mut [Lanes]) {
        let (pending, errors) = state.split_at_mut(columns.end);
        self.metric.propagate(&mut pending[columns.start..], columns.start, errors, columns.end);
    }

    #[inline(always)]
    fn round_group(
        &self,
        group: &Range<usize>,
        fit: Fit,
        state: &mut [Lanes],
        weights: &mut [Lanes],
        levels: &mut [Lanes],
    ) {
        let inverse_scale = fit.scale.inverse();
        for column in group.clone().rev() {
            let level = self.layout.grid.nearest((state[column] - fit.offset) * inverse_scale);
            let value = level.mul_add(fit.scale, fit.offset);
            let error = value - weights[column];
            self.metric.propagate_column(&mut state[group.start..column], error, column);
            state[column] = error;
            weights[column] = value;
            levels[self.metric.order[column]] = level;
        }
    }

    /// Puts into `out` the values that `columns` would take if they got feedback but were not rounded.
    #[inline(always)]
    fn unrounded_values(
        &self,
        columns: &Range<usize>,
        state: &[Lanes],
        weights: &[Lanes],
        out: &mut Vec<Lanes>,
    ) {
        state[columns.clone()].clone_into(out);
        // The last columns of the row have had no feedback, and so have nothing to pass on.
        if columns.end < state.len() {
            for (index, column) in columns.clone().enumerate().rev() {
                let error = out[index] - weights[column];
                self.metric.propagate_column(&mut out[..index], error, column);
            }
        }
    }

    /// Rounds a copy of the group with each candidate fit, and returns the fit with the least loss.
    #[inline(always)]
    fn choose_fit(
        &self,
        group: &Range<usize>,
        state: &[Lanes],
        weights: &[Lanes],
        block_steps: Fit,
        pending: &mut Vec<Lanes>,
    ) -> Fit {
        self.unrounded_values(group, state, weights, pending);
        let bounds = Bounds::enclosing(pending);
        if self.candidates == 1 {
            return self.layout.candidate_fit(0, bounds, block_steps);
        }
        let mut best = BestFit::new();
        for candidate in 0..self.candidates {
            let fit = self.layout.candidate_fit(candidate, bounds, block_steps);
            let inverse_scale = fit.scale.inverse();
            let mut loss = ZERO;
            state[group.clone()].clone_into(pending);
            for (index, column) in group.clone().enumerate().rev() {
                let level = self.layout.grid.nearest((pending[index] - fit.offset) * inverse_scale);
                let value = level.mul_add(fit.scale, fit.offset);
                let rounding_error = value - pending[index];
                loss = (rounding_error * splat(self.metric.costs[column])).mul_add(rounding_error, loss);
                if group.len() <= MAX_GROUP_SEARCHED_WITH_FEEDBACK {
                    self.metric.propagate_column(&mut pending[..index], value - weights[column], column);
                }
            }
            best.consider(fit, loss);
        }
        best.fit
    }
}
