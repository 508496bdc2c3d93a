//! How much each error in a row of weights costs: `e · H · eᵀ`, with `H = M · D · Mᵀ` and `M` unit lower triangular.
//!
//! Factoring, solving and error feedback are one operation on tiles of sixteen rows, whose sums have one order at any
//! thread count. A matrix library would give up both. What one panel of columns passes to the others is a plain
//! product, which a device can take.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use enginery_reference::{Matrix, product};
use rayon::prelude::*;

use super::lanes::{LANES, Lanes, scatter, splat, tiles, vectorized};

/// Columns that are finished together, and columns that stay in the first cache meanwhile.
const STEP: usize = 32;
const DEPTH: usize = 256;
/// Columns whose effect on all others is one product.
pub(super) const PANEL: usize = 512;
/// Rows that are worked on side by side.
pub(super) const BAND: usize = 32 * LANES;
/// Every group and block of every form is one of these sizes, so each stays together in the order.
const SPANS: [usize; 6] = [256, 128, 64, 32, 16, 1];

pub struct Metric {
    /// The columns, from the least important. All else here is in this order.
    pub(super) order: Vec<usize>,
    /// `D`.
    pub(super) costs: Vec<f32>,
    /// `M` below the diagonal and `Mᵀ` above it. Empty if the columns are independent.
    factor: Vec<f32>,
}

impl Metric {
    pub fn even(columns: usize) -> Self {
        Self::diagonal(vec![1.0; columns])
    }

    pub fn diagonal(costs: Vec<f32>) -> Self {
        Self { order: (0..costs.len()).collect(), costs, factor: Vec::new() }
    }

    /// `damping` is added to the diagonal of `hessian`, and must be positive.
    pub fn new(hessian: &Matrix, damping: &[f32]) -> Self {
        let size = hessian.columns;
        let diagonal: Vec<f32> =
            (0..size).map(|column| hessian.row(column)[column] + damping[column]).collect();
        let order = nested_order(0..size, &SPANS, &diagonal);
        let factor = Matrix::zeros(size, size).change_rows(|row, out| {
            out[..row].iter_mut().zip(&order).for_each(|(to, column)| *to = hessian.row(order[row])[*column]);
            out[row] = diagonal[order[row]];
        });
        let mut metric = Self { order, costs: Vec::with_capacity(size), factor: factor.values };
        for first in (0..size).step_by(BAND) {
            metric.factor_band(first..size.min(first + BAND), damping);
        }
        for first in (0..size).step_by(LANES) {
            for column in first..size {
                (first..column.min(first + LANES))
                    .for_each(|row| metric.factor[row * size + column] = metric.factor[column * size + row]);
            }
        }
        metric
    }

    fn factor_band(&mut self, rows: Range<usize>, damping: &[f32]) {
        let (size, natural) = (self.order.len(), Vec::from_iter(0..self.order.len()));
        let band = rows.start * size..rows.end * size;
        let mut tiles = tiles(&self.factor[band.clone()], &natural);
        self.forward_all(&mut tiles, rows.start);
        self.factor[band].par_chunks_mut(size).enumerate().for_each(|(row, out)| {
            let known = tiles[row / LANES].iter().zip(&self.costs);
            out.iter_mut().zip(known).for_each(|(to, (x, cost))| *to = x.0[row % LANES] / cost);
        });
        self.pass(&mut tiles, 0..rows.start, rows.clone());
        for (mut tile, first) in tiles.into_iter().zip(rows.clone().step_by(LANES)) {
            vectorized(
                #[inline(always)]
                || {
                    self.forward(&mut tile, rows.start, rows.start..first);
                    for row in first..rows.end.min(first + LANES) {
                        let known = tile.iter().zip(&self.costs).skip(rows.start);
                        self.factor[row * size + rows.start..]
                            .iter_mut()
                            .zip(known)
                            .for_each(|(to, (x, cost))| *to = x.0[row - first] / cost);
                        self.forward(&mut tile, rows.start, row..row + 1);
                        // Only the rounding of sums can take a pivot below its damping.
                        self.costs.push(tile[row].0[row - first].max(damping[self.order[row]]));
                    }
                },
            );
        }
    }

    /// Multiplies each row with the inverse of `H`.
    pub fn solve(&self, rows: &mut Matrix) {
        let size = self.order.len();
        for rows in rows.values.chunks_mut(BAND * size) {
            let mut tiles = tiles(rows, &self.order);
            self.forward_all(&mut tiles, size);
            tiles.par_iter_mut().for_each(|tile| {
                tile.iter_mut().zip(&self.costs).for_each(|(x, cost)| *x = *x / splat(*cost));
            });
            for start in (0..size).step_by(PANEL).rev() {
                let panel = start..size.min(start + PANEL);
                tiles.par_iter_mut().for_each(|tile| {
                    vectorized(
                        #[inline(always)]
                        || self.backward(tile, panel.clone()),
                    )
                });
                self.pass(&mut tiles, panel, 0..start);
            }
            let parts = rows.par_chunks_mut(LANES * size);
            parts.zip(&tiles).for_each(|(rows, tile)| scatter(tile, &self.order, rows));
        }
    }

    /// The median share of a column's variance that the columns before it do not explain.
    pub fn spread(&self, damping: &[f32], variances: &[f32]) -> f32 {
        let shares = self.costs.iter().zip(&self.order);
        let shares = shares
            .map(|(cost, column)| (cost - damping[*column]) / variances[*column].max(f32::MIN_POSITIVE));
        let mut shares: Vec<f32> = shares.collect();
        *shares.select_nth_unstable_by(self.costs.len() / 2, f32::total_cmp).1
    }

    /// Multiplies the columns before `end` with the inverse of `Mᵀ`.
    fn forward_all(&self, tiles: &mut [Vec<Lanes>], end: usize) {
        for start in (0..end).step_by(PANEL) {
            let panel = start..end.min(start + PANEL);
            tiles.par_iter_mut().for_each(|tile| {
                vectorized(
                    #[inline(always)]
                    || self.forward(tile, start, panel.clone()),
                )
            });
            self.pass(tiles, panel.clone(), panel.end..end);
        }
    }

    /// The same in these columns. Those before them are done, and those before `from` have passed their part on.
    #[inline(always)]
    fn forward(&self, tile: &mut [Lanes], from: usize, columns: Range<usize>) {
        for first in columns.clone().step_by(STEP) {
            let (known, open) = tile[..columns.end.min(first + STEP)].split_at_mut(first);
            self.pull(open, first, &known[from..], from);
            for index in 1..open.len() {
                let (known, open) = open.split_at_mut(index);
                self.pull(&mut open[..1], first + index, known, first);
            }
        }
    }

    /// Multiplies with the inverse of `M`, in these columns. Those after them have passed their part on.
    #[inline(always)]
    fn backward(&self, tile: &mut [Lanes], columns: Range<usize>) {
        for first in columns.clone().step_by(STEP).rev() {
            let end = columns.end.min(first + STEP);
            let (open, known) = tile[..columns.end].split_at_mut(end);
            self.pull(&mut open[first..], first, known, end);
            for column in (first..end).rev() {
                let (open, known) = tile.split_at_mut(column);
                self.push(&mut open[first..], known[0], column);
            }
        }
    }

    /// Takes from the `open` columns of all tiles what the `known` ones pass to them.
    pub(super) fn pass(&self, tiles: &mut [Vec<Lanes>], known: Range<usize>, open: Range<usize>) {
        if self.factor.is_empty() || known.is_empty() || open.is_empty() {
            return;
        }
        let x = Matrix::zeros(LANES * tiles.len(), known.len()).change_rows(|row, out| {
            out.iter_mut().zip(&tiles[row / LANES][known.clone()]).for_each(|(to, x)| *to = x.0[row % LANES]);
        });
        let Ok(passed) = product::<Infallible>(&x, open.len(), |first, out| {
            for (out, row) in out.chunks_mut(known.len()).zip(open.start + first..) {
                out.copy_from_slice(&self.factor[row * self.order.len()..][known.clone()]);
            }
            Ok(())
        });
        tiles.par_iter_mut().zip(passed.values.par_chunks(LANES * open.len())).for_each(|(tile, rows)| {
            for (column, x) in tile[open.clone()].iter_mut().enumerate() {
                *x = *x - Lanes::from_fn(|lane| rows[lane * open.len() + column]);
            }
        });
    }

    /// The same in one tile, for the columns from `first` on and the `known` ones from `from` on.
    #[inline(always)]
    pub(super) fn pull(&self, open: &mut [Lanes], first: usize, known: &[Lanes], from: usize) {
        if self.factor.is_empty() {
            return;
        }
        for (known, from) in known.chunks(DEPTH).zip((from..).step_by(DEPTH)) {
            let row = |index: usize| &self.factor[(first + index) * self.order.len() + from..][..known.len()];
            let (fours, rest) = open.as_chunks_mut::<4>();
            for (index, four) in fours.iter_mut().enumerate() {
                subtract(
                    four,
                    known,
                    [row(4 * index), row(4 * index + 1), row(4 * index + 2), row(4 * index + 3)],
                );
            }
            for (index, one) in rest.iter_mut().enumerate() {
                subtract(std::array::from_mut(one), known, [row(4 * fours.len() + index)]);
            }
        }
    }

    /// The same, from one `column` to those just before it.
    #[inline(always)]
    pub(super) fn push(&self, open: &mut [Lanes], known: Lanes, column: usize) {
        if !self.factor.is_empty() {
            let row = &self.factor[column * (self.order.len() + 1) - open.len()..][..open.len()];
            for (x, factor) in open.iter_mut().zip(row) {
                *x = known.mul_add(splat(-factor), *x);
                // No instruction, but without it the compiler may vectorize across columns, with slow gathers.
                compiler_fence(Ordering::Release);
            }
        }
    }
}

#[inline(always)]
fn subtract<const N: usize>(out: &mut [Lanes; N], known: &[Lanes], rows: [&[f32]; N]) {
    let mut sums = [splat(0.0); N];
    for (index, x) in known.iter().enumerate() {
        for row in 0..N {
            sums[row] = x.mul_add(splat(rows[row][index]), sums[row]);
        }
    }
    for row in 0..N {
        out[row] = out[row] - sums[row];
    }
}

/// The solver starts from the end, where errors cost most and the most columns are left to make up for them.
fn nested_order(columns: Range<usize>, spans: &[usize], diagonal: &[f32]) -> Vec<usize> {
    let Some((&span, finer)) = spans.split_first() else { return columns.collect() };
    let parts = columns.clone().step_by(span).map(|first| first..columns.end.min(first + span));
    let mut parts: Vec<_> =
        parts.map(|part| (diagonal[part.clone()].iter().sum::<f32>() / part.len() as f32, part)).collect();
    parts.sort_by(|a, b| a.0.total_cmp(&b.0));
    parts.into_iter().flat_map(|(_, part)| nested_order(part, finer, diagonal)).collect()
}
