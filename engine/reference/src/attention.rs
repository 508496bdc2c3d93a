use std::ops::Range;

use enginery_model::{Description, Part, Result, Role, Window};
use rayon::prelude::*;

use crate::rope::Turns;
use crate::{Hear, Matrix, Reference, cap, product_with};

/// Queries that are taken together. They need no key after their last.
const BAND: usize = 96;

/// One layer's self-attention. The rows of its matrices are windows, one after another.
struct Attention<'a> {
    model: &'a Description,
    layer: usize,
    windows: Vec<Range<usize>>,
    /// Of each row, within its window.
    positions: Vec<usize>,
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
}

pub fn forward(reference: &Reference, layer: usize, x: &Matrix, windows: &[&[u32]]) -> Result<Matrix> {
    let mixed = Attention::new(reference, layer, x, windows)?.mix();
    reference.linear(&mixed, layer, Part::Output)
}

/// The gradient of `x`, from that of what [`forward`] gives.
pub fn backward(
    reference: &Reference,
    layer: usize,
    (x, windows): (&Matrix, &[&[u32]]),
    gradient: &Matrix,
    hear: Hear,
) -> Result<Matrix> {
    let role = |part| Role::Weight { layer, part };
    let attention = Attention::new(reference, layer, x, windows)?;
    let of_mixed = reference.back(&[(role(Part::Output), gradient)], &attention.mix(), hear)?;
    let [queries, keys, values] = attention.unmix(&of_mixed);
    let turns: Vec<Turns> = attention.turns().into_iter().map(Turns::reversed).collect();
    let unnormed = |gradient: Matrix, part, norm| match attention.model.head_norms {
        true => reference.norm_back(&reference.linear(x, layer, part)?, role(norm), gradient),
        false => Ok(gradient),
    };
    let queries = attention.rotated(queries, &turns).scaled(query_scale(attention.model));
    let queries = unnormed(queries, Part::Query, Part::QueryNorm)?;
    let keys = unnormed(attention.rotated(keys, &turns), Part::Key, Part::KeyNorm)?;
    reference.back(
        &[(role(Part::Query), &queries), (role(Part::Key), &keys), (role(Part::Value), &values)],
        x,
        hear,
    )
}

impl<'a> Attention<'a> {
    fn new(reference: &Reference<'a>, layer: usize, x: &Matrix, windows: &[&[u32]]) -> Result<Self> {
        let model = reference.weights.description();
        let normed = |part, norm| {
            let y = reference.linear(x, layer, part)?;
            if model.head_norms { reference.norm(y, Role::Weight { layer, part: norm }) } else { Ok(y) }
        };
        let queries = normed(Part::Query, Part::QueryNorm)?.scaled(query_scale(model));
        let (keys, values) = (normed(Part::Key, Part::KeyNorm)?, reference.linear(x, layer, Part::Value)?);
        let positions = windows.iter().flat_map(|ids| reference.row_positions(ids.len())).collect();
        let windows = windows
            .iter()
            .scan(0, |end, ids| Some(std::mem::replace(end, *end + model.soft_prompt + ids.len())..*end));
        let cached = |part, values| {
            reference.probe.into_iter().fold(values, |values, probe| probe.cached(layer, part, values))
        };
        let none = || Matrix::zeros(0, 1);
        let this = Self {
            model,
            layer,
            windows: windows.collect(),
            positions,
            queries: none(),
            keys: none(),
            values: none(),
        };
        let turns = this.turns();
        let (queries, keys) = (this.rotated(queries, &turns), cached(Part::Key, this.rotated(keys, &turns)));
        Ok(Self { queries, keys, values: cached(Part::Value, values), ..this })
    }

    fn sliding_window(&self) -> Option<&Window> {
        self.model.window.as_ref().filter(|window| window.layers[self.layer])
    }

    /// For each window. LongRoPE's depend on the window's length.
    fn turns(&self) -> Vec<Turns> {
        let own_base = self.sliding_window().and_then(|window| window.rope_base);
        let turns = |tokens: &Range<usize>| Turns::new(self.model, own_base, &self.positions[tokens.clone()]);
        self.windows.par_iter().map(turns).collect()
    }

    fn rotated(&self, x: Matrix, turns: &[Turns]) -> Matrix {
        x.change_rows(|index, row| {
            let window = self.windows.partition_point(|tokens| tokens.end <= index);
            let token = index - self.windows[window].start;
            row.chunks_mut(self.model.head_size).for_each(|head| turns[window].rotate(token, head))
        })
    }

    fn head(&self, all: &Matrix, tokens: Range<usize>, head: usize) -> Matrix {
        let size = self.model.head_size;
        Matrix::of_rows(size, tokens.map(|token| &all.row(token)[head * size..][..size]))
    }

    /// Runs `each` on every head of every window, with the KV head that it shares.
    fn heads<T: Send>(&self, each: impl Fn(&Range<usize>, usize, usize) -> T + Sync) -> Vec<T> {
        let (heads, sharers) = (self.model.heads, self.model.heads / self.model.kv_heads);
        let all = (0..self.windows.len() * heads).into_par_iter();
        all.map(|at| each(&self.windows[at / heads], at % heads, at % heads / sharers)).collect()
    }

    /// Puts the results of [`Self::heads`] side by side. Those that share a place are added.
    fn gather<'b>(&self, places: usize, results: impl Iterator<Item = &'b Matrix>) -> Matrix {
        let (heads, size) = (self.model.heads, self.model.head_size);
        let mut all = Matrix::zeros(self.queries.rows(), places * size);
        for (at, result) in results.enumerate() {
            let rows = all.values.chunks_mut(places * size).skip(self.windows[at / heads].start);
            for (row, part) in rows.zip(result.values.chunks(size)) {
                row[at % heads / (heads / places) * size..]
                    .iter_mut()
                    .zip(part)
                    .for_each(|(sum, x)| *sum += x);
            }
        }
        all
    }

    /// From the scores of the queries of a window, from its token `first` on: each key's share.
    fn shares(&self, scores: Matrix, tokens: &Range<usize>, first: usize, head: usize) -> Matrix {
        let (model, window, positions) = (self.model, self.sliding_window(), &self.positions[tokens.clone()]);
        let is_bridge = |token: usize| token > 0 && positions[token - 1] + 1 < positions[token];
        let bridges: Vec<usize> = (0..positions.len()).filter(|token| is_bridge(*token)).collect();
        scores.change_rows(|row, scores| {
            let (token, own) = (first + row, positions[first + row]);
            let end = if model.embedding.is_some() { scores.len() } else { token + 1 };
            let start = match window {
                _ if is_bridge(token) => token,
                Some(window) => positions.partition_point(|other| other + window.size <= own),
                None => 0,
            };
            cap(&mut scores[start..end], model.caps.attention);
            if model.alibi {
                let slope = slope(model, head);
                for (score, other) in scores[..end].iter_mut().zip(positions) {
                    *score -= slope * own.abs_diff(*other) as f32;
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

    fn mix(&self) -> Matrix {
        let heads = self.heads(|tokens, head, shared| {
            let values = self.head(&self.values, tokens.clone(), shared).transposed();
            let mut mixed = Matrix::zeros(0, self.model.head_size);
            for first in tokens.clone().step_by(BAND) {
                let band = first..tokens.end.min(first + BAND);
                let seen = tokens.start..if self.model.embedding.is_some() { tokens.end } else { band.end };
                let scores = product_with(
                    &self.head(&self.queries, band, head),
                    &self.head(&self.keys, seen.clone(), shared),
                );
                let values = Matrix::of_rows(
                    seen.len(),
                    values.values.chunks(tokens.len()).map(|row| &row[..seen.len()]),
                );
                mixed.values.extend(
                    product_with(&self.shares(scores, tokens, first - tokens.start, head), &values).values,
                );
            }
            mixed
        });
        self.gather(self.model.heads, heads.iter())
    }

    /// The gradients of the queries, keys and values, from that of [`Self::mix`].
    fn unmix(&self, gradient: &Matrix) -> [Matrix; 3] {
        let heads = self.heads(|tokens, head, shared| {
            let [queries, keys, values, gradient] =
                [(&self.queries, head), (&self.keys, shared), (&self.values, shared), (gradient, head)]
                    .map(|(all, head)| self.head(all, tokens.clone(), head));
            let scores = product_with(&queries, &keys);
            let shares = self.shares(scores.clone(), tokens, 0, head);
            let mut of_scores = product_with(&gradient, &values).change_rows(|index, row| {
                let mean: f32 = row.iter().zip(shares.row(index)).map(|(x, share)| x * share).sum();
                row.iter_mut().zip(shares.row(index)).for_each(|(x, share)| *x = share * (*x - mean));
            });
            if let Some(cap) = self.model.caps.attention {
                of_scores =
                    of_scores.join(&scores, |x, score| x * (1.0 - (score / cap as f32).tanh().powi(2)));
            }
            [
                product_with(&of_scores, &keys.transposed()),
                product_with(&of_scores.transposed(), &queries.transposed()),
                product_with(&shares.transposed(), &gradient.transposed()),
            ]
        });
        let places = [self.model.heads, self.model.kv_heads, self.model.kv_heads];
        std::array::from_fn(|part| self.gather(places[part], heads.iter().map(|head| &head[part])))
    }
}

fn query_scale(model: &Description) -> f64 {
    model.scales.attention.unwrap_or((model.head_size as f64).powf(-0.5))
}

fn softmax(scores: &mut [f32]) {
    let peak = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - peak).exp());
    let total = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|score| *score /= total);
}

/// ALiBi's: a geometric series over a power of two of the heads, whose gaps the other heads fill.
fn slope(model: &Description, head: usize) -> f32 {
    let even = 1usize << model.heads.ilog2();
    let step = if head < even { head as f32 + 1.0 } else { (head - even) as f32 + 0.5 };
    (-8.0 * step / even as f32).exp2()
}
