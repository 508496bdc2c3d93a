//! The CPU's `x · wᵀ` in f32, which is nearly all of the reference's time.
//!
//! A matrix library would need all of `w` converted to f32 in memory first. Here each thread reads a block of `w`, and
//! multiplies while that block is in its cache. Each sum is added up in the same order at any thread count.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::matrix::Matrix;

/// A tile of the result stays in registers: this many rows of `x` by a panel, which is two vectors of rows of `w`.
pub const TILE_ROWS: usize = 6;
/// The columns are taken in steps of this many, so that a tile's part of `x` stays in the L1 cache.
pub const DEPTH: usize = 512;
/// A block has this many rows of `w`, so that one step of two blocks stays in the L2 cache.
pub const BLOCK_ROWS: usize = 64;
/// Each task streams all of `x`, so larger tasks are cheaper. A task takes two blocks in place of one if every thread
/// then still gets this many tasks.
const MIN_TASKS_PER_THREAD: usize = 4;
pub const CACHE_LINE: usize = 64;

/// `x` in the order in which the kernel reads it: by step, then by tile, then by column.
struct TiledInput {
    steps: Vec<Vec<[f32; TILE_ROWS]>>,
    rows: usize,
    columns: usize,
}

/// A thread's buffers: rows of `w`, one step of those rows as panels, and the result.
#[derive(Default)]
struct Scratch {
    block: Vec<f32>,
    panels: Vec<f32>,
    sums: Vec<f32>,
}

/// `w` has `outputs` rows as long as those of `x`. `read` fills a buffer with them, from the given one on.
pub fn matmul<E: Send>(
    x: &Matrix,
    outputs: usize,
    read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
) -> Result<Matrix, E> {
    let x = TiledInput::new(x);
    let mut result = Matrix::zeros(x.rows, outputs);
    let is_large = outputs / (2 * BLOCK_ROWS) >= MIN_TASKS_PER_THREAD * rayon::current_num_threads();
    let task_rows = if is_large { 2 * BLOCK_ROWS } else { BLOCK_ROWS };
    // A task's outputs are a few columns of the result, so it gets a slice of every row.
    let mut task_outputs: Vec<Vec<&mut [f32]>> =
        (0..outputs.div_ceil(task_rows)).map(|_| Vec::new()).collect();
    for row in result.values.chunks_mut(outputs) {
        for (slices, slice) in task_outputs.iter_mut().zip(row.chunks_mut(task_rows)) {
            slices.push(slice);
        }
    }
    let tasks = task_outputs.into_par_iter().enumerate();
    tasks.try_for_each_init(Scratch::default, |scratch, (index, slices)| -> Result<(), E> {
        let first_row = index * task_rows;
        scratch.block.resize(task_rows.min(outputs - first_row) * x.columns, 0.0);
        read(first_row, &mut scratch.block)?;
        Arch::new().dispatch(Task { x: &x, rows: task_rows, scratch });
        for (slice, sums) in slices.into_iter().zip(scratch.sums.chunks(task_rows)) {
            slice.copy_from_slice(&sums[..slice.len()]);
        }
        Ok(())
    })?;
    Ok(result)
}

impl TiledInput {
    fn new(x: &Matrix) -> Self {
        let rows = x.rows();
        let columns = x.columns;
        let steps = (0..columns).into_par_iter().step_by(DEPTH).map(|first| {
            let depth = DEPTH.min(columns - first);
            let mut step = vec![[0.0; TILE_ROWS]; rows.div_ceil(TILE_ROWS) * depth];
            for row in 0..rows {
                let tile = step[row / TILE_ROWS * depth..].iter_mut();
                for (column, value) in tile.zip(&x.row(row)[first..][..depth]) {
                    column[row % TILE_ROWS] = *value;
                }
            }
            step
        });
        Self { steps: steps.collect(), rows, columns }
    }
}

/// Multiplies `x` with the scratch's block, into its sums.
struct Task<'a> {
    x: &'a TiledInput,
    /// The rows of `w` in a full task. The last task may have fewer.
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
                    for (lanes, value) in panel.chunks_exact_mut(width).zip(&row[first..]) {
                        lanes[lane] = *value;
                    }
                }
            }
            accumulate(simd, step, panels, depth, sums, rows);
        }
    }
}

/// Adds the product of each tile with each panel to `sums`, which has `columns` values in a row.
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
        let panels_at_once = if S::REGISTER_COUNT >= 32 { 2 } else { 1 };
        for (index, panels) in panels.chunks(panels_at_once * depth).enumerate() {
            let sums = &mut bytemuck::cast_slice_mut(sums)[index * panels_at_once..];
            match panels.split_at(depth) {
                (first, second) if panels_at_once == 2 && !second.is_empty() => {
                    add_tile_product(simd, tile, [first, second], sums, stride)
                }
                (only, _) => add_tile_product(simd, tile, [only], sums, stride),
            }
        }
    }
}

/// The inner kernel: multiplies one tile by one or two panels in registers, and adds the result to `sums`.
#[inline(always)]
fn add_tile_product<S: Simd, const PANELS: usize>(
    simd: S,
    tile: &[[f32; TILE_ROWS]],
    panels: [&[[S::f32s; 2]]; PANELS],
    sums: &mut [[S::f32s; 2]],
    stride: usize,
) {
    let panels = panels.map(|panel| &panel[..tile.len()]);
    let mut accumulators = [[[simd.splat_f32s(0.0); 2]; PANELS]; TILE_ROWS];
    for (column, values) in tile.iter().enumerate() {
        for (accumulators, value) in accumulators.iter_mut().zip(values) {
            let value = simd.splat_f32s(*value);
            for (part, panel) in accumulators.iter_mut().zip(panels) {
                *part = [
                    simd.mul_add_e_f32s(value, panel[column][0], part[0]),
                    simd.mul_add_e_f32s(value, panel[column][1], part[1]),
                ];
            }
        }
    }
    for (row, accumulators) in accumulators.into_iter().enumerate() {
        for (sum, part) in sums[row * stride..].iter_mut().zip(accumulators) {
            *sum = [simd.add_f32s(sum[0], part[0]), simd.add_f32s(sum[1], part[1])];
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Small whole numbers, so that every order of summing is exact.
    pub fn matrix(rows: usize, columns: usize, seed: usize) -> Matrix {
        Matrix {
            values: (0..rows * columns).map(|index| (index * seed % 23) as f32 - 11.0).collect(),
            columns,
        }
    }

    fn matmul_transposed(x: &Matrix, w: &Matrix) -> Matrix {
        let Ok(result) = matmul(x, w.rows(), w.row_reader());
        result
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
                    [1, 17, BLOCK_ROWS, 3 * BLOCK_ROWS + 33, (2 * MIN_TASKS_PER_THREAD + 1) * BLOCK_ROWS + 17]
                {
                    let (x, w) = (matrix(rows, columns, 5), matrix(outputs, columns, 7));
                    let plain =
                        (0..rows * outputs).map(|index| dot(x.row(index / outputs), w.row(index % outputs)));
                    assert_eq!(pool.install(|| matmul_transposed(&x, &w)).values, plain.collect::<Vec<_>>());
                }
            }
        }
    }

    /// The test above runs only with this processor's vector width, so this one tries others.
    #[test]
    fn every_vector_width_gives_the_same_sums() {
        fn sums(simd: impl Simd) -> Vec<f32> {
            let x = TiledInput::new(&matrix(8, DEPTH + 5, 5));
            let mut scratch =
                Scratch { block: matrix(BLOCK_ROWS, x.columns, 7).values, ..Scratch::default() };
            Task { x: &x, rows: BLOCK_ROWS, scratch: &mut scratch }.with_simd(simd);
            scratch.sums
        }
        let (x, w) = (matrix(8, DEPTH + 5, 5), matrix(BLOCK_ROWS, DEPTH + 5, 7));
        let expected = matmul_transposed(&x, &w).values;
        for actual in [sums(pulp::Scalar), sums(pulp::Scalar128b), sums(pulp::Scalar512b)] {
            assert_eq!(actual[..expected.len()], expected);
        }
    }
}
