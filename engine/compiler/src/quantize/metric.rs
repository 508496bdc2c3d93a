//! The cost of the errors `e` in a row of weights: `e · H · eᵀ`. The Hessian is held as `H = M · D · Mᵀ`, with `M` unit
//! lower triangular and `D` diagonal.
//!
//! Factoring, solving and error feedback are all one operation, called *propagating* here: from each pending column,
//! subtract the finished columns times their entries of `M`. It works on tiles of sixteen rows, and its sums have one
//! order at any thread count. A matrix library would give up both. Propagating a whole panel of columns is a plain
//! matrix product, which a GPU can take.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use enginery_reference::{Matrix, matmul_streamed};
use rayon::prelude::*;

use super::lanes::{LANES, Lanes, gather_tiles, scatter_tile, splat, vectorized};

/// The number of columns that a substitution finishes together.
const STEP_COLUMNS: usize = 32;
/// The number of finished columns that stay in the L1 cache during a step.
const CACHED_COLUMNS: usize = 256;
/// The number of columns that are propagated to all others by one matrix product.
pub const PANEL_COLUMNS: usize = 512;
/// The number of rows that the threads work on side by side.
pub const BAND_ROWS: usize = 32 * LANES;
/// Every group and block of every target has one of these sizes, so each stays contiguous in the metric's order.
const NESTED_SIZES: [usize; 6] = [256, 128, 64, 32, 16, 1];

pub struct ErrorMetric {
    /// The matrix's columns, from the least important to the most. The other fields are in this order.
    pub(super) order: Vec<usize>,
    /// The diagonal of `D`.
    pub(super) costs: Vec<f32>,
    /// A square matrix with `M` below the diagonal and `Mᵀ` above it. It is empty if the columns are independent.
    factor: Vec<f32>,
}

impl ErrorMetric {
    /// The plain squared error.
    pub fn uniform(columns: usize) -> Self {
        Self::diagonal(vec![1.0; columns])
    }

    /// The squared error, weighted for each column.
    pub fn diagonal(costs: Vec<f32>) -> Self {
        Self { order: (0..costs.len()).collect(), costs, factor: Vec::new() }
    }

    /// Factors `hessian` with `damping` added to its diagonal. The damping must be positive.
    pub fn from_hessian(hessian: &Matrix, damping: &[f32]) -> Self {
        let size = hessian.columns;
        let diagonal: Vec<f32> =
            (0..size).map(|column| hessian.row(column)[column] + damping[column]).collect();
        let order = order_by_importance(0..size, &NESTED_SIZES, &diagonal);
        let lower_triangle = Matrix::zeros(size, size).map_rows(|row, out| {
            let hessian_row = hessian.row(order[row]);
            for (value, column) in out[..row].iter_mut().zip(&order) {
                *value = hessian_row[*column];
            }
            out[row] = diagonal[order[row]];
        });
        let mut metric = Self { order, costs: Vec::with_capacity(size), factor: lower_triangle.values };
        for first_row in (0..size).step_by(BAND_ROWS) {
            metric.factor_band(first_row..size.min(first_row + BAND_ROWS), damping);
        }
        metric.mirror_lower_triangle();
        metric
    }

    /// Turns these rows of the Hessian into rows of `M` and entries of `D`. All rows before them are factored.
    fn factor_band(&mut self, rows: Range<usize>, damping: &[f32]) {
        let size = self.order.len();
        let band = rows.start * size..rows.end * size;
        let identity_order = Vec::from_iter(0..size);
        let mut tiles = gather_tiles(&self.factor[band.clone()], &identity_order);

        // The columns to the left of the band depend only on earlier rows.
        self.forward_substitute_all(&mut tiles, rows.start);
        self.factor[band].par_chunks_mut(size).enumerate().for_each(|(row, out)| {
            for (entry, (x, cost)) in out.iter_mut().zip(tiles[row / LANES].iter().zip(&self.costs)) {
                *entry = x.0[row % LANES] / cost;
            }
        });
        self.propagate_in_all_tiles(&mut tiles, 0..rows.start, rows.clone());

        // Within the band, each row needs the one before it.
        for (mut tile, first_row) in tiles.into_iter().zip(rows.clone().step_by(LANES)) {
            vectorized(
                #[inline(always)]
                || {
                    self.forward_substitute(&mut tile, rows.start, rows.start..first_row);
                    for row in first_row..rows.end.min(first_row + LANES) {
                        let lane = row - first_row;
                        let finished = tile.iter().zip(&self.costs).skip(rows.start);
                        for (entry, (x, cost)) in
                            self.factor[row * size + rows.start..].iter_mut().zip(finished)
                        {
                            *entry = x.0[lane] / cost;
                        }
                        self.forward_substitute(&mut tile, rows.start, row..row + 1);
                        // Only rounding errors can take a pivot below its damping.
                        self.costs.push(tile[row].0[lane].max(damping[self.order[row]]));
                    }
                },
            );
        }
    }

    fn mirror_lower_triangle(&mut self) {
        let size = self.order.len();
        // Taking sixteen rows at a time reads each cache line once.
        for first_row in (0..size).step_by(LANES) {
            for column in first_row..size {
                for row in first_row..column.min(first_row + LANES) {
                    self.factor[row * size + column] = self.factor[column * size + row];
                }
            }
        }
    }

    /// Multiplies each row by the inverse of `H`.
    pub fn solve(&self, rows: &mut Matrix) {
        let size = self.order.len();
        for band in rows.values.chunks_mut(BAND_ROWS * size) {
            let mut tiles = gather_tiles(band, &self.order);
            self.forward_substitute_all(&mut tiles, size);
            tiles.par_iter_mut().for_each(|tile| {
                for (x, cost) in tile.iter_mut().zip(&self.costs) {
                    *x = *x / splat(*cost);
                }
            });
            self.back_substitute_all(&mut tiles);
            let tile_rows = band.par_chunks_mut(LANES * size);
            tile_rows.zip(&tiles).for_each(|(rows, tile)| scatter_tile(tile, &self.order, rows));
        }
    }

    /// The median share of a column's variance that the columns before it do not explain.
    pub fn median_unexplained_share(&self, damping: &[f32], variances: &[f32]) -> f32 {
        let share = |(cost, &column): (&f32, &usize)| {
            (cost - damping[column]) / variances[column].max(f32::MIN_POSITIVE)
        };
        let mut shares: Vec<f32> = self.costs.iter().zip(&self.order).map(share).collect();
        let (_, median, _) = shares.select_nth_unstable_by(self.costs.len() / 2, f32::total_cmp);
        *median
    }

    /// Multiplies the columns before `end` by the inverse of `Mᵀ`.
    fn forward_substitute_all(&self, tiles: &mut [Vec<Lanes>], end: usize) {
        for start in (0..end).step_by(PANEL_COLUMNS) {
            let panel = start..end.min(start + PANEL_COLUMNS);
            tiles.par_iter_mut().for_each(|tile| {
                vectorized(
                    #[inline(always)]
                    || self.forward_substitute(tile, start, panel.clone()),
                )
            });
            self.propagate_in_all_tiles(tiles, panel.clone(), panel.end..end);
        }
    }

    /// Multiplies `columns` of one tile by the inverse of `Mᵀ`. All columns before them are finished, and those before
    /// `propagated_end` have been propagated.
    #[inline(always)]
    fn forward_substitute(&self, tile: &mut [Lanes], propagated_end: usize, columns: Range<usize>) {
        for first in columns.clone().step_by(STEP_COLUMNS) {
            let (finished, step) = tile[..columns.end.min(first + STEP_COLUMNS)].split_at_mut(first);
            self.propagate(step, first, &finished[propagated_end..], propagated_end);
            for index in 1..step.len() {
                let (finished, pending) = step.split_at_mut(index);
                self.propagate(&mut pending[..1], first + index, finished, first);
            }
        }
    }

    /// Multiplies all columns by the inverse of `M`.
    fn back_substitute_all(&self, tiles: &mut [Vec<Lanes>]) {
        let size = self.order.len();
        for start in (0..size).step_by(PANEL_COLUMNS).rev() {
            let panel = start..size.min(start + PANEL_COLUMNS);
            tiles.par_iter_mut().for_each(|tile| {
                vectorized(
                    #[inline(always)]
                    || self.back_substitute(tile, panel.clone()),
                )
            });
            self.propagate_in_all_tiles(tiles, panel, 0..start);
        }
    }

    /// Multiplies `columns` of one tile by the inverse of `M`. All columns after them have been propagated.
    #[inline(always)]
    fn back_substitute(&self, tile: &mut [Lanes], columns: Range<usize>) {
        for first in columns.clone().step_by(STEP_COLUMNS).rev() {
            let end = columns.end.min(first + STEP_COLUMNS);
            let (pending, finished) = tile[..columns.end].split_at_mut(end);
            self.propagate(&mut pending[first..], first, finished, end);
            for column in (first..end).rev() {
                let (pending, finished) = tile.split_at_mut(column);
                self.propagate_column(&mut pending[first..], finished[0], column);
            }
        }
    }

    /// Propagates the `finished` columns to the `pending` ones in all tiles, with one matrix product.
    pub(super) fn propagate_in_all_tiles(
        &self,
        tiles: &mut [Vec<Lanes>],
        finished: Range<usize>,
        pending: Range<usize>,
    ) {
        if self.factor.is_empty() || finished.is_empty() || pending.is_empty() {
            return;
        }
        let finished_values = Matrix::zeros(LANES * tiles.len(), finished.len()).map_rows(|row, out| {
            for (value, x) in out.iter_mut().zip(&tiles[row / LANES][finished.clone()]) {
                *value = x.0[row % LANES];
            }
        });
        let Ok(corrections) =
            matmul_streamed::<Infallible>(&finished_values, pending.len(), |first_row, out| {
                for (out, row) in out.chunks_mut(finished.len()).zip(pending.start + first_row..) {
                    out.copy_from_slice(&self.factor[row * self.order.len()..][finished.clone()]);
                }
                Ok(())
            });
        let tile_corrections = corrections.values.par_chunks(LANES * pending.len());
        tiles.par_iter_mut().zip(tile_corrections).for_each(|(tile, rows)| {
            for (column, x) in tile[pending.clone()].iter_mut().enumerate() {
                *x = *x - Lanes::from_fn(|lane| rows[lane * pending.len() + column]);
            }
        });
    }

    /// Propagates within one tile. `pending` starts at column `pending_start`, and `finished` at `finished_start`.
    #[inline(always)]
    pub(super) fn propagate(
        &self,
        pending: &mut [Lanes],
        pending_start: usize,
        finished: &[Lanes],
        finished_start: usize,
    ) {
        if self.factor.is_empty() {
            return;
        }
        for (finished, start) in
            finished.chunks(CACHED_COLUMNS).zip((finished_start..).step_by(CACHED_COLUMNS))
        {
            let factors = |index: usize| {
                &self.factor[(pending_start + index) * self.order.len() + start..][..finished.len()]
            };
            // Four columns at a time share each load of a finished column.
            let (quads, remainder) = pending.as_chunks_mut::<4>();
            for (index, quad) in quads.iter_mut().enumerate() {
                let first = 4 * index;
                let rows = [factors(first), factors(first + 1), factors(first + 2), factors(first + 3)];
                subtract_weighted_sums(quad, finished, rows);
            }
            for (index, column) in remainder.iter_mut().enumerate() {
                subtract_weighted_sums(
                    std::array::from_mut(column),
                    finished,
                    [factors(4 * quads.len() + index)],
                );
            }
        }
    }

    /// Propagates the `value` of one finished `column` to the `pending` columns just before it.
    #[inline(always)]
    pub(super) fn propagate_column(&self, pending: &mut [Lanes], value: Lanes, column: usize) {
        if self.factor.is_empty() {
            return;
        }
        let diagonal_index = column * (self.order.len() + 1);
        let factors = &self.factor[diagonal_index - pending.len()..][..pending.len()];
        for (x, factor) in pending.iter_mut().zip(factors) {
            *x = value.mul_add(splat(-factor), *x);
            // The fence emits no instruction. Without it the compiler may vectorize across columns, with slow gathers.
            compiler_fence(Ordering::Release);
        }
    }
}

/// Subtracts from each of `out` the sum of `values`, weighted by its row of `factors`.
#[inline(always)]
fn subtract_weighted_sums<const N: usize>(out: &mut [Lanes; N], values: &[Lanes], factors: [&[f32]; N]) {
    let mut sums = [splat(0.0); N];
    for (index, value) in values.iter().enumerate() {
        for row in 0..N {
            sums[row] = value.mul_add(splat(factors[row][index]), sums[row]);
        }
    }
    for row in 0..N {
        out[row] = out[row] - sums[row];
    }
}

/// Sorts runs of `sizes[0]` columns by their mean diagonal, and then each run in the same way by the smaller sizes.
///
/// The solver starts from the end, so the columns whose errors cost most have the most others left to compensate.
fn order_by_importance(columns: Range<usize>, sizes: &[usize], diagonal: &[f32]) -> Vec<usize> {
    let Some((&size, smaller_sizes)) = sizes.split_first() else { return columns.collect() };
    let mut runs = Vec::new();
    for first in columns.clone().step_by(size) {
        let run = first..columns.end.min(first + size);
        let importance = diagonal[run.clone()].iter().sum::<f32>() / run.len() as f32;
        runs.push((importance, run));
    }
    runs.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    runs.into_iter().flat_map(|(_, run)| order_by_importance(run, smaller_sizes, diagonal)).collect()
}
