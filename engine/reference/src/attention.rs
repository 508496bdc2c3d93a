//! Self-attention, forward and backward.

use std::ops::Range;

use enginery_model::{Description, Part, Result, Role, SlidingWindow};
use rayon::prelude::*;

use crate::gradient::OnGradients;
use crate::matmul::matmul_transposed;
use crate::matrix::{Matrix, add_into};
use crate::reference::{Reference, soft_cap};
use crate::rope::Rotations;

/// This many queries are taken together, so that the keys after the last of them can be skipped.
const BAND: usize = 96;

/// One layer's self-attention. The rows of its matrices are windows, one after another.
struct Attention<'a> {
    model: &'a Description,
    layer: usize,
    windows: Vec<Range<usize>>,
    /// The position of each row within its window.
    positions: Vec<usize>,
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
}

pub fn forward(reference: &Reference, layer: usize, x: &Matrix, windows: &[&[u32]]) -> Result<Matrix> {
    let attended = Attention::new(reference, layer, x, windows)?.attend();
    reference.linear(&attended, layer, Part::Output)
}

/// The gradient of `x`, from that of what [`forward`] gives.
pub fn backward(
    reference: &Reference,
    layer: usize,
    x: &Matrix,
    windows: &[&[u32]],
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let role = |part| Role::Weight { layer, part };
    let attention = Attention::new(reference, layer, x, windows)?;
    let attended_gradient =
        reference.linear_backward(&[(role(Part::Output), gradient)], &attention.attend(), on_gradients)?;
    let [queries, keys, values] = attention.attend_backward(&attended_gradient);
    let reversed: Vec<Rotations> = attention.rotations().into_iter().map(Rotations::reversed).collect();
    let mut queries = attention.rotated(queries, &reversed).scaled(query_scale(attention.model));
    let mut keys = attention.rotated(keys, &reversed);
    if attention.model.head_norms {
        queries = reference.norm_backward(
            &reference.linear(x, layer, Part::Query)?,
            role(Part::QueryNorm),
            queries,
        )?;
        keys = reference.norm_backward(&reference.linear(x, layer, Part::Key)?, role(Part::KeyNorm), keys)?;
    }
    let outputs = [(role(Part::Query), &queries), (role(Part::Key), &keys), (role(Part::Value), &values)];
    reference.linear_backward(&outputs, x, on_gradients)
}

impl<'a> Attention<'a> {
    fn new(reference: &Reference<'a>, layer: usize, x: &Matrix, windows: &[&[u32]]) -> Result<Self> {
        let model = reference.weights.description();
        let project = |part, norm| {
            let y = reference.linear(x, layer, part)?;
            if model.head_norms { reference.norm(y, Role::Weight { layer, part: norm }) } else { Ok(y) }
        };
        let queries = project(Part::Query, Part::QueryNorm)?.scaled(query_scale(model));
        let keys = project(Part::Key, Part::KeyNorm)?;
        let values = reference.linear(x, layer, Part::Value)?;

        let mut positions = Vec::new();
        let mut window_rows = Vec::new();
        for ids in windows {
            let first_row = positions.len();
            positions.extend(reference.row_positions(ids.len()));
            window_rows.push(first_row..positions.len());
        }
        let empty = Matrix::zeros(0, 1);
        let mut attention = Self {
            model,
            layer,
            windows: window_rows,
            positions,
            queries: empty.clone(),
            keys: empty,
            values,
        };
        let rotations = attention.rotations();
        attention.queries = attention.rotated(queries, &rotations);
        attention.keys = attention.rotated(keys, &rotations);
        if let Some(probe) = reference.probe {
            attention.keys = probe.cached(layer, Part::Key, attention.keys);
            attention.values = probe.cached(layer, Part::Value, attention.values);
        }
        Ok(attention)
    }

    fn sliding_window(&self) -> Option<&SlidingWindow> {
        self.model.window.as_ref().filter(|window| window.layers[self.layer])
    }

    /// Each window has its rotations, because LongRoPE's depend on the window's length.
    fn rotations(&self) -> Vec<Rotations> {
        let local_base = self.sliding_window().and_then(|window| window.rope_base);
        let rotations =
            |tokens: &Range<usize>| Rotations::new(self.model, local_base, &self.positions[tokens.clone()]);
        self.windows.par_iter().map(rotations).collect()
    }

    fn rotated(&self, x: Matrix, rotations: &[Rotations]) -> Matrix {
        x.map_rows(|index, row| {
            let window = self.windows.partition_point(|tokens| tokens.end <= index);
            let token = index - self.windows[window].start;
            for head in row.chunks_mut(self.model.head_size) {
                rotations[window].rotate(token, head);
            }
        })
    }

    /// One head's part of these rows of `matrix`.
    fn head(&self, matrix: &Matrix, tokens: Range<usize>, head: usize) -> Matrix {
        let size = self.model.head_size;
        Matrix::from_rows(size, tokens.map(|token| &matrix.row(token)[head * size..][..size]))
    }

    /// Calls `compute` in parallel with every window's rows, every query head, and the KV head that it reads.
    fn map_heads<T: Send>(&self, compute: impl Fn(&Range<usize>, usize, usize) -> T + Sync) -> Vec<T> {
        let heads = self.model.heads;
        let heads_per_kv_head = heads / self.model.kv_heads;
        let tasks = (0..self.windows.len() * heads).into_par_iter();
        tasks
            .map(|task| compute(&self.windows[task / heads], task % heads, task % heads / heads_per_kv_head))
            .collect()
    }

    /// Puts the results of [`Self::map_heads`] side by side as `output_heads` heads. Those that share a head are added.
    fn join_heads<'b>(&self, output_heads: usize, results: impl Iterator<Item = &'b Matrix>) -> Matrix {
        let Description { heads, head_size, .. } = *self.model;
        let mut joined = Matrix::zeros(self.queries.rows(), output_heads * head_size);
        for (task, result) in results.enumerate() {
            let output_head = task % heads / (heads / output_heads);
            let rows = joined.values.chunks_mut(joined.columns).skip(self.windows[task / heads].start);
            for (row, head_values) in rows.zip(result.values.chunks(head_size)) {
                add_into(&mut row[output_head * head_size..], head_values);
            }
        }
        joined
    }

    /// Masks the scores and takes their softmax. Their rows are the window's queries, from its token `first` on.
    fn probabilities(&self, scores: Matrix, tokens: &Range<usize>, first: usize, head: usize) -> Matrix {
        let model = self.model;
        let window = self.sliding_window();
        let positions = &self.positions[tokens.clone()];
        // A bridge follows a gap in the positions. It sees only itself, and only the next token sees it.
        let is_bridge = |token: usize| token > 0 && positions[token - 1] + 1 < positions[token];
        let bridges: Vec<usize> = (0..positions.len()).filter(|token| is_bridge(*token)).collect();
        scores.map_rows(|row, scores| {
            let token = first + row;
            let query_position = positions[token];
            let end = if model.embedding.is_some() { scores.len() } else { token + 1 };
            let start = match window {
                _ if is_bridge(token) => token,
                Some(window) => {
                    positions.partition_point(|key_position| key_position + window.size <= query_position)
                }
                None => 0,
            };
            soft_cap(&mut scores[start..end], model.caps.attention);
            if model.alibi {
                let slope = alibi_slope(model, head);
                for (score, key_position) in scores[..end].iter_mut().zip(positions) {
                    *score -= slope * query_position.abs_diff(*key_position) as f32;
                }
            }
            for bridge in bridges.iter().filter(|bridge| **bridge + 1 < token) {
                scores[*bridge] = f32::NEG_INFINITY;
            }
            softmax(&mut scores[start..end]);
            scores[..start].fill(0.0);
            scores[end..].fill(0.0);
        })
    }

    /// Gives each query the weighted sum of the values that it attends to.
    fn attend(&self) -> Matrix {
        let heads = self.map_heads(|tokens, head, kv_head| {
            let values = self.head(&self.values, tokens.clone(), kv_head).transposed();
            let mut attended = Matrix::zeros(0, self.model.head_size);
            for first in tokens.clone().step_by(BAND) {
                let band = first..tokens.end.min(first + BAND);
                let is_bidirectional = self.model.embedding.is_some();
                let visible = tokens.start..if is_bidirectional { tokens.end } else { band.end };
                let queries = self.head(&self.queries, band, head);
                let keys = self.head(&self.keys, visible.clone(), kv_head);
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
        self.join_heads(self.model.heads, heads.iter())
    }

    /// The gradients of the queries, keys and values, from that of [`Self::attend`].
    fn attend_backward(&self, gradient: &Matrix) -> [Matrix; 3] {
        let heads = self.map_heads(|tokens, head, kv_head| {
            let queries = self.head(&self.queries, tokens.clone(), head);
            let keys = self.head(&self.keys, tokens.clone(), kv_head);
            let values = self.head(&self.values, tokens.clone(), kv_head);
            let gradient = self.head(gradient, tokens.clone(), head);
            let scores = matmul_transposed(&queries, &keys);
            let probabilities = self.probabilities(scores.clone(), tokens, 0, head);
            let mut score_gradient = matmul_transposed(&gradient, &values).map_rows(|index, row| {
                let probabilities = probabilities.row(index);
                let mean: f32 = row.iter().zip(probabilities).map(|(x, probability)| x * probability).sum();
                for (x, probability) in row.iter_mut().zip(probabilities) {
                    *x = probability * (*x - mean);
                }
            });
            if let Some(cap) = self.model.caps.attention {
                score_gradient = score_gradient
                    .zip_with(&scores, |x, score| x * (1.0 - (score / cap as f32).tanh().powi(2)));
            }
            let query_gradient = matmul_transposed(&score_gradient, &keys.transposed());
            let key_gradient = matmul_transposed(&score_gradient.transposed(), &queries.transposed());
            let value_gradient = matmul_transposed(&probabilities.transposed(), &gradient.transposed());
            [query_gradient, key_gradient, value_gradient]
        });
        let head_counts = [self.model.heads, self.model.kv_heads, self.model.kv_heads];
        std::array::from_fn(|part| self.join_heads(head_counts[part], heads.iter().map(|head| &head[part])))
    }
}

fn query_scale(model: &Description) -> f64 {
    model.scales.attention.unwrap_or((model.head_size as f64).powf(-0.5))
}

fn softmax(scores: &mut [f32]) {
    let peak = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for score in scores.iter_mut() {
        *score = (*score - peak).exp();
    }
    let total = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    for score in scores {
        *score /= total;
    }
}

/// Returns a head's ALiBi slope. The first heads, as many as the largest power of two that fits, get a geometric
/// series. The remaining heads get the slopes that lie halfway between its terms.
fn alibi_slope(model: &Description, head: usize) -> f32 {
    let power_of_two = 1usize << model.heads.ilog2();
    let step = if head < power_of_two { head as f32 + 1.0 } else { (head - power_of_two) as f32 + 0.5 };
    (-8.0 * step / power_of_two as f32).exp2()
}
