//! The core of every attention op: each head weighs the values by how well their keys match its query.

use std::ops::Range;

use enginery_model::{Attention, Description};
use rayon::prelude::*;

use crate::matmul::matmul_transposed;
use crate::matrix::Matrix;
use crate::reference::soft_cap;
use crate::token_rows::TokenRows;

/// This many queries are taken together, so that the keys after the last of them can be skipped.
const BAND: usize = 96;

/// The rows of the matrices are tokens, with their heads side by side. The values may have another head size than the
/// queries and the keys.
pub struct Heads<'a> {
    pub model: &'a Description,
    /// This gives the numbers of heads, and how the scores are masked and changed.
    pub op: Attention,
    pub rows: TokenRows,
    /// The queries are scaled and rotated already.
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
    /// One score for each head.
    pub sinks: Option<Vec<f32>>,
}

impl Heads<'_> {
    /// One head's part of these rows of the queries, or of a matrix that has as many heads.
    fn query_head(&self, matrix: &Matrix, tokens: Range<usize>, head: usize) -> Matrix {
        matrix.head(self.op.heads, tokens, head)
    }

    /// One head's part of these rows of the keys or the values.
    fn kv_head(&self, matrix: &Matrix, tokens: Range<usize>, head: usize) -> Matrix {
        matrix.head(self.op.kv_heads, tokens, head)
    }

    /// Calls `compute` in parallel with every window's rows, every query head, and the KV head that it reads.
    fn map_heads<T: Send>(&self, compute: impl Fn(&Range<usize>, usize, usize) -> T + Sync) -> Vec<T> {
        let heads = self.op.heads;
        let heads_per_kv_head = heads / self.op.kv_heads;
        let tasks = (0..self.rows.windows.len() * heads).into_par_iter();
        tasks
            .map(|task| {
                compute(&self.rows.windows[task / heads], task % heads, task % heads / heads_per_kv_head)
            })
            .collect()
    }

    /// Puts the results of [`Self::map_heads`] side by side as `output_heads` heads. Those that share a head are added.
    fn join_heads<'b>(
        &self,
        output_heads: usize,
        head_size: usize,
        results: impl Iterator<Item = &'b Matrix>,
    ) -> Matrix {
        let heads = self.op.heads;
        let mut joined = Matrix::zeros(self.queries.rows(), output_heads * head_size);
        for (task, result) in results.enumerate() {
            let output_head = task % heads / (heads / output_heads);
            joined.add_head(self.rows.windows[task / heads].start, output_head, result);
        }
        joined
    }

    /// Masks the scores and takes their softmax. Their rows are the window's queries, from its token `first` on.
    fn probabilities(&self, scores: Matrix, tokens: &Range<usize>, first: usize, head: usize) -> Matrix {
        let window = if self.op.is_windowed { self.model.window.as_ref() } else { None };
        let sink = self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let positions = &self.rows.positions[tokens.clone()];
        // A bridge follows a gap in the positions. It sees only itself, and only the next token sees it.
        let is_bridge = |token: usize| token > 0 && positions[token - 1] + 1 < positions[token];
        let bridges: Vec<usize> = (0..positions.len()).filter(|token| is_bridge(*token)).collect();
        scores.map_rows(|row, scores| {
            let token = first + row;
            let query_position = positions[token];
            let end = match window {
                _ if !self.model.is_bidirectional() => token + 1,
                Some(window) => positions
                    .partition_point(|key_position| *key_position <= query_position + window.size / 2),
                None => scores.len(),
            };
            let start = match window {
                _ if is_bridge(token) => token,
                Some(window) if self.model.is_bidirectional() => {
                    positions.partition_point(|key_position| key_position + window.size / 2 < query_position)
                }
                Some(window) => {
                    positions.partition_point(|key_position| key_position + window.size <= query_position)
                }
                None => 0,
            };
            soft_cap(&mut scores[start..end], self.op.score_cap);
            if self.op.alibi {
                let slope = alibi_slope(self.op.heads, head);
                for (score, key_position) in scores[..end].iter_mut().zip(positions) {
                    *score -= slope * query_position.abs_diff(*key_position) as f32;
                }
            }
            for bridge in bridges.iter().filter(|bridge| **bridge + 1 < token) {
                scores[*bridge] = f32::NEG_INFINITY;
            }
            softmax(&mut scores[start..end], sink);
            scores[..start].fill(0.0);
            scores[end..].fill(0.0);
        })
    }

    /// Gives each query the weighted sum of the values that it attends to.
    pub fn attend(&self) -> Matrix {
        let value_size = self.values.columns / self.op.kv_heads;
        let heads = self.map_heads(|tokens, head, kv_head| {
            let values = self.kv_head(&self.values, tokens.clone(), kv_head).transposed();
            let mut attended = Matrix::zeros(0, value_size);
            for first in tokens.clone().step_by(BAND) {
                let band = first..tokens.end.min(first + BAND);
                let visible = tokens.start..if self.model.is_bidirectional() { tokens.end } else { band.end };
                let queries = self.query_head(&self.queries, band, head);
                let keys = self.kv_head(&self.keys, visible.clone(), kv_head);
                let probabilities = self.probabilities(
                    matmul_transposed(&queries, &keys),
                    tokens,
                    first - tokens.start,
                    head,
                );
                let value_rows = values.values.chunks(tokens.len()).map(|row| &row[..visible.len()]);
                let visible_values = Matrix::from_rows(visible.len(), value_rows);
                attended.values.extend(matmul_transposed(&probabilities, &visible_values).values);
            }
            attended
        });
        self.join_heads(self.op.heads, value_size, heads.iter())
    }

    /// The gradients of the queries, keys and values, from that of [`Self::attend`].
    pub fn attend_backward(&self, gradient: &Matrix) -> [Matrix; 3] {
        let heads = self.map_heads(|tokens, head, kv_head| {
            let queries = self.query_head(&self.queries, tokens.clone(), head);
            let keys = self.kv_head(&self.keys, tokens.clone(), kv_head);
            let values = self.kv_head(&self.values, tokens.clone(), kv_head);
            let gradient = self.query_head(gradient, tokens.clone(), head);
            let scores = matmul_transposed(&queries, &keys);
            let probabilities = self.probabilities(scores.clone(), tokens, 0, head);
            let mut score_gradient = matmul_transposed(&gradient, &values).map_rows(|index, row| {
                let probabilities = probabilities.row(index);
                let mean: f32 = row.iter().zip(probabilities).map(|(x, probability)| x * probability).sum();
                for (x, probability) in row.iter_mut().zip(probabilities) {
                    *x = probability * (*x - mean);
                }
            });
            if let Some(cap) = self.op.score_cap {
                score_gradient = score_gradient
                    .zip_with(&scores, |x, score| x * (1.0 - (score / cap as f32).tanh().powi(2)));
            }
            let query_gradient = matmul_transposed(&score_gradient, &keys.transposed());
            let key_gradient = matmul_transposed(&score_gradient.transposed(), &queries.transposed());
            let value_gradient = matmul_transposed(&probabilities.transposed(), &gradient.transposed());
            [query_gradient, key_gradient, value_gradient]
        });
        let head_counts = [self.op.heads, self.op.kv_heads, self.op.kv_heads];
        let widths = [self.queries.columns, self.keys.columns, self.values.columns];
        std::array::from_fn(|part| {
            let count = head_counts[part];
            self.join_heads(count, widths[part] / count, heads.iter().map(|head| &head[part]))
        })
    }
}

/// The `sink` is one more score, whose share is dropped.
fn softmax(scores: &mut [f32], sink: f32) {
    let peak = scores.iter().copied().fold(sink, f32::max);
    for score in scores.iter_mut() {
        *score = (*score - peak).exp();
    }
    let total = scores.iter().copied().map(f64::from).sum::<f64>() as f32 + (sink - peak).exp();
    for score in scores {
        *score /= total;
    }
}

/// Returns a head's ALiBi slope. The first heads, as many as the largest power of two that fits, get a geometric
/// series. The remaining heads get the slopes that lie halfway between its terms.
fn alibi_slope(heads: usize, head: usize) -> f32 {
    let power_of_two = 1usize << heads.ilog2();
    let step = if head < power_of_two { head as f32 + 1.0 } else { (head - power_of_two) as f32 + 0.5 };
    (-8.0 * step / power_of_two as f32).exp2()
}
