//! `x · wᵀ` in f32, which is nearly all of the reference's time.
//!
//! A matrix library wants all of `w` widened in memory first. Here each thread reads a block of it
//! and multiplies while that is in its cache. Each sum has one order, whatever the threads.

use std::convert::Infallible;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::{Matrix, device};

/// A tile of the result stays in registers: this many rows of `x` by a panel, which is two vectors of rows of `w`.
pub const TILE_ROWS: usize = 6;
/// Columns in one step, so that a tile's part of `x` stays in the first cache.
pub const DEPTH: usize = 512;
/// Rows of `w` in a block, so that a step's part of two stays in the second cache.
pub const BLOCK_ROWS: usize = 64;
/// Each task streams all of `x`, so it takes two blocks where every thread still gets this many tasks.
const TASKS_OF_THREAD: usize = 4;
pub const CACHE_LINE: usize = 64;

/// For each step, for each tile of rows, for each column: that tile's values.
struct Tiled {
    steps: Vec<Vec<[f32; TILE_ROWS]>>,
    rows: usize,
    columns: usize,
}

#[derive(Default)]
struct Scratch {
    block: Vec<f32>,
    panels: Vec<f32>,
    sums: Vec<f32>,
}

/// `w` has `outputs` rows as long as those of `x`. `read` fills a buffer with them, from the given one on.
pub fn product<E: Send>(
    x: &Matrix,
    outputs: usize,
    read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
) -> Result<Matrix, E> {
    if let Some(device) = device::for_sizes([x.rows(), x.columns, outputs])
        && let Some(result) = device.product(x, outputs, &read)?
    {
        return Ok(result);
    }
    let x = Tiled::new(x);
    let mut result = Matrix::zeros(x.rows, outputs);
    let is_large = outputs / (2 * BLOCK_ROWS) >= TASKS_OF_THREAD * rayon::current_num_threads();
    let task_rows = if is_large { 2 * BLOCK_ROWS } else { BLOCK_ROWS };
    let mut shares: Vec<Vec<&mut [f32]>> = (0..outputs.div_ceil(task_rows)).map(|_| Vec::new()).collect();
    for row in result.values.chunks_mut(outputs) {
        shares.iter_mut().zip(row.chunks_mut(task_rows)).for_each(|(share, part)| share.push(part));
    }
    shares.into_par_iter().enumerate().try_for_each_init(Scratch::default, |scratch, (index, share)| {
        let first = index * task_rows;
        scratch.block.resize(task_rows.min(outputs - first) * x.columns, 0.0);
        read(first, &mut scratch.block).map(|()| {
            Arch::new().dispatch(Task { x: &x, rows: task_rows, scratch });
            for (part, sums) in share.into_iter().zip(scratch.sums.chunks(task_rows)) {
                part.copy_from_slice(&sums[..part.len()]);
            }
        })
    })?;
    Ok(result)
}

/// `x · wᵀ`, for a `w` that is in memory.
pub fn product_with(x: &Matrix, w: &Matrix) -> Matrix {
    let Ok(result) = product::<Infallible>(x, w.rows(), |first, out| {
        out.copy_from_slice(&w.values[first * w.columns..][..out.len()]);
        Ok(())
    });
    result
}

impl Tiled {
    fn new(x: &Matrix) -> Self {
        let (rows, columns) = (x.rows(), x.columns);
        let steps = (0..columns).into_par_iter().step_by(DEPTH).map(|first| {
            let depth = DEPTH.min(columns - first);
            let mut step = vec![[0.0; TILE_ROWS]; rows.div_ceil(TILE_ROWS) * depth];
            for row in 0..rows {
                let tile = step[row / TILE_ROWS * depth..].iter_mut();
                tile.zip(&x.row(row)[first..][..depth]).for_each(|(to, value)| to[row % TILE_ROWS] = *value);
            }
            step
        });
        Self { steps: steps.collect(), rows, columns }
    }
}

/// Multiplies `x` with the scratch's block, into its sums.
struct Task<'a> {
    x: &'a Tiled,
    /// Those of a whole task; the last may have fewer.
    rows: usize,
    scratch: &'a mut Scratch,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { x, rows, scratch: Scratch { block, panels, sums } } = self;
        let width = size_of::<[S::f32s; 2]>() / size_of::<f32>();
        sums.clear();
        sums.resize(x.rows.next_multiple_of(TILE_ROWS) * rows, 0.0);
        panels.resize(rows * DEPTH.min(x.columns) + CACHE_LINE, 0.0);
        let aligned = panels.as_ptr().align_offset(CACHE_LINE).min(CACHE_LINE);

        for (step, first) in x.steps.iter().zip((0..).step_by(DEPTH)) {
            let depth = DEPTH.min(x.columns - first);
            // Lanes past the block's last row keep old values; their sums are never read.
            let panels = &mut panels[aligned..][..(block.len() / x.columns).next_multiple_of(width) * depth];
            for (panel, rows) in panels.chunks_mut(width * depth).zip(block.chunks(width * x.columns)) {
                for (lane, row) in rows.chunks(x.columns).enumerate() {
                    panel
                        .chunks_exact_mut(width)
                        .zip(&row[first..])
                        .for_each(|(to, value)| to[lane] = *value);
                }
            }
            accumulate(simd, step, panels, depth, sums, rows);
        }
    }
}

/// Adds the product of each tile with each panel to `sums`, whose rows have so many columns.
#[inline(always)]
pub fn accumulate<S: Simd>(
    simd: S,
    tiles: &[[f32; TILE_ROWS]],
    panels: &[f32],
    depth: usize,
    sums: &mut [f32],
    columns: usize,
) {
    let panels: &[[S::f32s; 2]] = bytemuck::cast_slice(panels);
    let stride = columns * size_of::<f32>() / size_of::<[S::f32s; 2]>();
    for (tile, sums) in tiles.chunks(depth).zip(sums.chunks_mut(TILE_ROWS * columns)) {
        // With registers for two panels' sums, each of the tile's values is loaded half as often.
        let at_once = if S::REGISTER_COUNT >= 32 { 2 } else { 1 };
        for (index, panels) in panels.chunks(at_once * depth).enumerate() {
            let sums = &mut bytemuck::cast_slice_mut(sums)[index * at_once..];
            match panels.split_at(depth) {
                (first, second) if at_once == 2 && !second.is_empty() => {
                    add(simd, tile, [first, second], sums, stride)
                }
                (only, _) => add(simd, tile, [only], sums, stride),
            }
        }
    }
}

#[inline(always)]
fn add<S: Simd, const PANELS: usize>(
    simd: S,
    tile: &[[f32; TILE_ROWS]],
    panels: [&[[S::f32s; 2]]; PANELS],
    sums: &mut [[S::f32s; 2]],
    stride: usize,
) {
    let panels = panels.map(|panel| &panel[..tile.len()]);
    let mut parts = [[[simd.splat_f32s(0.0); 2]; PANELS]; TILE_ROWS];
    for (column, values) in tile.iter().enumerate() {
        for (parts, value) in parts.iter_mut().zip(values) {
            let value = simd.splat_f32s(*value);
            for (part, panel) in parts.iter_mut().zip(panels) {
                *part = [
                    simd.mul_add_e_f32s(value, panel[column][0], part[0]),
                    simd.mul_add_e_f32s(value, panel[column][1], part[1]),
                ];
            }
        }
    }
    for (row, parts) in parts.into_iter().enumerate() {
        for (sum, part) in sums[row * stride..].iter_mut().zip(parts) {
            *sum = [simd.add_f32s(sum[0], part[0]), simd.add_f32s(sum[1], part[1])];
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Small whole numbers, so that every order of summing is exact.
    pub fn matrix(rows: usize, columns: usize, seed: usize) -> Matrix {
        Matrix { values: (0..rows * columns).map(|at| (at * seed % 23) as f32 - 11.0).collect(), columns }
    }

    fn dot(a: &[f32], b: &[f32]) -> f32 {
        a.iter().zip(b).map(|(a, b)| a * b).sum()
    }

    #[test]
    fn sizes_around_every_edge_give_the_plain_product() {
        // With one thread, the last size is large enough for tasks of two blocks.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        for rows in [1, TILE_ROWS, 2 * TILE_ROWS + 1] {
            for columns in [1, 7, DEPTH, 2 * DEPTH + 3] {
                for outputs in
                    [1, 17, BLOCK_ROWS, 3 * BLOCK_ROWS + 33, (2 * TASKS_OF_THREAD + 1) * BLOCK_ROWS + 17]
                {
                    let (x, w) = (matrix(rows, columns, 5), matrix(outputs, columns, 7));
                    let plain = (0..rows * outputs).map(|at| dot(x.row(at / outputs), w.row(at % outputs)));
                    assert_eq!(pool.install(|| product_with(&x, &w)).values, plain.collect::<Vec<_>>());
                }
            }
        }
    }

    /// The test above meets only this processor's width.
    #[test]
    fn every_vector_width_gives_the_same_sums() {
        fn sums(simd: impl Simd) -> Vec<f32> {
            let x = Tiled::new(&matrix(8, DEPTH + 5, 5));
            let mut scratch =
                Scratch { block: matrix(BLOCK_ROWS, x.columns, 7).values, ..Scratch::default() };
            Task { x: &x, rows: BLOCK_ROWS, scratch: &mut scratch }.with_simd(simd);
            scratch.sums
        }
        let (x, w) = (matrix(8, DEPTH + 5, 5), matrix(BLOCK_ROWS, DEPTH + 5, 7));
        let expected = product_with(&x, &w).values;
        for found in [sums(pulp::Scalar), sums(pulp::Scalar128b), sums(pulp::Scalar512b)] {
            assert_eq!(found[..expected.len()], expected);
        }
    }
}
