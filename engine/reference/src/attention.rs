use enginery_model::{Description, Part, Result, Role};
use rayon::prelude::*;

use crate::matrix::Matrix;
use crate::product::product_with;
use crate::rope::Turns;
use crate::{Reference, cap};

/// Self-attention. The rows of `x` are windows of these `lengths`, one after another.
pub fn forward(reference: &Reference, layer: usize, x: &Matrix, lengths: &[usize]) -> Result<Matrix> {
    let model = reference.weights.description();
    let size = model.head_size;
    let normed = |part, norm| {
        let y = reference.linear(x, layer, part)?;
        if model.head_norms { reference.norm(y, Role::Weight { layer, part: norm }) } else { Ok(y) }
    };
    let queries = normed(Part::Query, Part::QueryNorm)?
        .scaled(model.scales.attention.unwrap_or((size as f64).powf(-0.5)));
    let keys = normed(Part::Key, Part::KeyNorm)?;
    let values = reference.linear(x, layer, Part::Value)?;
    let window = model.window.as_ref().filter(|window| window.layers[layer]);
    let turns = Turns::new(
        model,
        window.and_then(|window| window.rope_base),
        lengths.iter().copied().max().unwrap_or(0),
    );

    let mut output = Matrix { values: Vec::with_capacity(queries.values.len()), columns: queries.columns };
    for &length in lengths {
        let tokens = output.rows()..output.rows() + length;
        let head = |all: &Matrix, head: usize| {
            Matrix::of_rows(size, tokens.clone().map(|token| &all.row(token)[head * size..][..size]))
        };
        let rotated = |x: Matrix| x.change_rows(|position, row| turns.rotate(position, row));
        let heads = (0..model.heads).into_par_iter().map(|index| {
            let shared = index / (model.heads / model.kv_heads);
            let scores = product_with(&rotated(head(&queries, index)), &rotated(head(&keys, shared)))?;
            let shares = scores.change_rows(|position, scores| {
                let end = if model.embedding.is_some() { length } else { position + 1 };
                let start = window.map_or(0, |window| end.saturating_sub(window.size));
                cap(&mut scores[start..end], model.caps.attention);
                if model.alibi {
                    let slope = slope(model, index);
                    scores[..end]
                        .iter_mut()
                        .rev()
                        .zip(0..)
                        .for_each(|(score, back)| *score -= slope * back as f32);
                }
                softmax(&mut scores[start..end]);
                scores[..start].fill(0.0);
                scores[end..].fill(0.0);
            });
            product_with(&shares, &head(&values, shared).transposed())
        });
        let heads = heads.collect::<Result<Vec<_>>>()?;
        for position in 0..length {
            heads.iter().for_each(|head| output.values.extend(head.row(position)));
        }
    }
    reference.linear(&output, layer, Part::Output)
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
