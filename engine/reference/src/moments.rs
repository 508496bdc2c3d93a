//! `aᵀ · b` over many tokens, with the kernel of the CPU's product. Each sum has one order at any thread count.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::cpu_matmul::{BLOCK_ROWS as BLOCK, CACHE_LINE, DEPTH, TILE_ROWS, accumulate};
use crate::device;
use crate::matmul::matmul_transposed;
use crate::matrix::Matrix;

const TILES_PER_TASK: usize = 8;

/// Computes `aᵀ · diag(row_weights) · b`. Given the same matrix twice, it computes only one triangle.
pub fn second_moments(a: &Matrix, b: &Matrix, row_weights: &[f32]) -> Matrix {
    if device::for_sizes([a.rows(), a.columns, b.columns]).is_some() {
        return moments_by_matmul(a, b, row_weights);
    }
    let is_symmetric = std::ptr::eq(a, b);
    let tile_count = a.columns.div_ceil(TILE_ROWS);
    // Each block holds the result for a few columns of `b`.
    let mut blocks = vec![vec![0.0; tile_count * TILE_ROWS * BLOCK]; b.columns.div_ceil(BLOCK)];
    let mut tiles = Vec::new();
    for first in (0..a.rows()).step_by(DEPTH) {
        let depth = DEPTH.min(a.rows() - first);
        tiles.resize(tile_count * depth, [0.0; TILE_ROWS]);
        fill_tiles(&mut tiles, a, first, &row_weights[first..][..depth]);
        let tasks = blocks.par_iter_mut().enumerate().with_max_len(1);
        tasks.for_each_init(Vec::new, |panels, (index, sums)| {
            let skipped = if is_symmetric { index * BLOCK / TILE_ROWS } else { 0 };
            let tiles = &tiles[skipped * depth..];
            let sums = &mut sums[skipped * TILE_ROWS * BLOCK..];
            let rows = &b.values[first * b.columns..][..depth * b.columns];
            Arch::new().dispatch(Task { tiles, rows, depth, first_column: index * BLOCK, panels, sums });
        });
    }
    Matrix::zeros(a.columns, b.columns).map_rows(|row, out| {
        for (column, value) in out.iter_mut().enumerate() {
            let (i, j) = if is_symmetric && column > row { (column, row) } else { (row, column) };
            *value = blocks[j / BLOCK][i * BLOCK + j % BLOCK];
        }
    })
}

/// Lays out the weighted rows of `a`, from `first_row` on, as tiles of its columns.
fn fill_tiles(tiles: &mut [[f32; TILE_ROWS]], a: &Matrix, first_row: usize, row_weights: &[f32]) {
    let depth = row_weights.len();
    tiles.par_chunks_mut(TILES_PER_TASK * depth).enumerate().for_each(|(task, tiles)| {
        for (token, weight) in row_weights.iter().enumerate() {
            let parts = a.row(first_row + token)[TILES_PER_TASK * TILE_ROWS * task..].chunks(TILE_ROWS);
            for (tile, part) in tiles.chunks_mut(depth).zip(parts) {
                for (weighted, value) in tile[token].iter_mut().zip(part) {
                    *weighted = value * weight;
                }
            }
        }
    });
}

fn moments_by_matmul(a: &Matrix, b: &Matrix, row_weights: &[f32]) -> Matrix {
    let weighted = a.transposed().map_rows(|_, column| {
        for (value, weight) in column.iter_mut().zip(row_weights) {
            *value *= weight;
        }
    });
    matmul_transposed(&weighted, &b.transposed())
}

/// Adds the product of `tiles` and one block of the columns of `rows` to `sums`.
struct Task<'a> {
    tiles: &'a [[f32; TILE_ROWS]],
    rows: &'a [f32],
    depth: usize,
    first_column: usize,
    panels: &'a mut Vec<f32>,
    sums: &'a mut [f32],
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { tiles, rows, depth, first_column, panels, sums } = self;
        let width = size_of::<[S::f32s; 2]>() / size_of::<f32>();
        let columns = rows.len() / depth;
        let count = BLOCK.min(columns - first_column);
        panels.resize(BLOCK * depth + CACHE_LINE, 0.0);
        let aligned = panels.as_ptr().align_offset(CACHE_LINE).min(CACHE_LINE);
        let panels = &mut panels[aligned..][..count.next_multiple_of(width) * depth];
        for (token, row) in rows.chunks(columns).enumerate() {
            for (index, part) in row[first_column..][..count].chunks(width).enumerate() {
                panels[(index * depth + token) * width..][..part.len()].copy_from_slice(part);
            }
        }
        accumulate(simd, tiles, panels, depth, sums, BLOCK);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu_matmul::tests::matrix;

    #[test]
    fn sizes_around_every_edge_give_the_product_of_the_transposes() {
        for rows in [1, 7, DEPTH + 3] {
            let row_weights: Vec<f32> = (0..rows).map(|row| (row % 3) as f32).collect();
            for columns in [1, 17, BLOCK, 2 * BLOCK + 33] {
                let (a, b) = (matrix(rows, columns, 5), matrix(rows, 70, 7));
                for other in [&a, &b] {
                    assert_eq!(
                        second_moments(&a, other, &row_weights).values,
                        moments_by_matmul(&a, other, &row_weights).values
                    );
                }
            }
        }
    }
}
