//! `aᵀ · b` over many tokens, with the product's kernel. Each sum has one order, whatever the threads.

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::product::{BLOCK_ROWS as BLOCK, CACHE_LINE, DEPTH, TILE_ROWS, accumulate};
use crate::{Matrix, device, product_with};

/// For each column of `a` and each of `b`: the sum of their products over the rows, each row counted by its share.
/// Given one matrix twice, it does half of the work.
pub fn moments(a: &Matrix, b: &Matrix, shares: &[f32]) -> Matrix {
    if device::for_sizes([a.rows(), a.columns, b.columns]).is_some() {
        return as_product(a, b, shares);
    }
    let (is_symmetric, tile_count) = (std::ptr::eq(a, b), a.columns.div_ceil(TILE_ROWS));
    let mut blocks = vec![vec![0.0; tile_count * TILE_ROWS * BLOCK]; b.columns.div_ceil(BLOCK)];
    let mut tiles = Vec::new();
    for first in (0..a.rows()).step_by(DEPTH) {
        let depth = DEPTH.min(a.rows() - first);
        tiles.resize(tile_count * depth, [0.0; TILE_ROWS]);
        tiles.par_chunks_mut(8 * depth).enumerate().for_each(|(index, tiles)| {
            for (token, share) in shares[first..][..depth].iter().enumerate() {
                let parts = a.row(first + token)[8 * TILE_ROWS * index..].chunks(TILE_ROWS);
                for (tile, part) in tiles.chunks_mut(depth).zip(parts) {
                    tile[token].iter_mut().zip(part).for_each(|(to, value)| *to = value * share);
                }
            }
        });
        let tasks = blocks.par_iter_mut().enumerate().with_max_len(1);
        tasks.for_each_init(Vec::new, |panels, (index, sums)| {
            let skipped = if is_symmetric { index * BLOCK / TILE_ROWS } else { 0 };
            let (tiles, sums) = (&tiles[skipped * depth..], &mut sums[skipped * TILE_ROWS * BLOCK..]);
            let rows = &b.values[first * b.columns..][..depth * b.columns];
            Arch::new().dispatch(Task { tiles, rows, depth, first_column: index * BLOCK, panels, sums });
        });
    }
    Matrix::zeros(a.columns, b.columns).change_rows(|row, out| {
        for (column, value) in out.iter_mut().enumerate() {
            let (i, j) = if is_symmetric && column > row { (column, row) } else { (row, column) };
            *value = blocks[j / BLOCK][i * BLOCK + j % BLOCK];
        }
    })
}

fn as_product(a: &Matrix, b: &Matrix, shares: &[f32]) -> Matrix {
    let shared =
        a.transposed().change_rows(|_, row| row.iter_mut().zip(shares).for_each(|(x, share)| *x *= share));
    product_with(&shared, &b.transposed())
}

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
        let (width, columns) = (size_of::<[S::f32s; 2]>() / size_of::<f32>(), rows.len() / depth);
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
    use crate::product::tests::matrix;

    #[test]
    fn sizes_around_every_edge_give_the_product_of_the_transposes() {
        for rows in [1, 7, DEPTH + 3] {
            let shares: Vec<f32> = (0..rows).map(|row| (row % 3) as f32).collect();
            for columns in [1, 17, BLOCK, 2 * BLOCK + 33] {
                let (a, b) = (matrix(rows, columns, 5), matrix(rows, 70, 7));
                for other in [&a, &b] {
                    assert_eq!(moments(&a, other, &shares).values, as_product(&a, other, &shares).values);
                }
            }
        }
    }
}
