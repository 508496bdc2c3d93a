use std::f64::consts::TAU;

use enginery_model::{Description, Part, Result, RopeScaling};
use rayon::prelude::*;

use crate::Reference;
use crate::matrix::Matrix;
use crate::product::product_with;

/// Causal self-attention. The rows of `x` are windows of these `lengths`, one after another.
pub fn forward(reference: &Reference, layer: usize, x: &Matrix, lengths: &[usize]) -> Result<Matrix> {
    let model = reference.weights.description();
    let size = model.head_size;
    let scale = model.scales.attention.unwrap_or((size as f64).powf(-0.5));
    let queries = reference.linear(x, layer, Part::Query)?.scaled(scale);
    let keys = reference.linear(x, layer, Part::Key)?;
    let values = reference.linear(x, layer, Part::Value)?;
    let turns = turns(model, lengths.iter().copied().max().unwrap_or(0));

    let mut output = Matrix { values: Vec::with_capacity(queries.values.len()), columns: queries.columns };
    for &length in lengths {
        let tokens = output.rows()..output.rows() + length;
        let head = |all: &Matrix, head: usize| {
            Matrix::of_rows(size, tokens.clone().map(|token| &all.row(token)[head * size..][..size]))
        };
        let rotated = |x: Matrix| x.change_rows(|position, row| rotate(row, &turns[position]));
        let heads = (0..model.heads).into_par_iter().map(|index| {
            let shared = index / (model.heads / model.kv_heads);
            let scores = product_with(&rotated(head(&queries, index)), &rotated(head(&keys, shared)))?;
            product_with(&scores.change_rows(causal_softmax), &head(&values, shared).transposed())
        });
        let heads = heads.collect::<Result<Vec<_>>>()?;
        for position in 0..length {
            heads.iter().for_each(|head| output.values.extend(head.row(position)));
        }
    }
    reference.linear(&output, layer, Part::Output)
}

fn causal_softmax(position: usize, scores: &mut [f32]) {
    let (seen, ahead) = scores.split_at_mut(position + 1);
    let peak = seen.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    seen.iter_mut().for_each(|score| *score = (*score - peak).exp());
    let total = seen.iter().copied().map(f64::from).sum::<f64>() as f32;
    seen.iter_mut().for_each(|score| *score /= total);
    ahead.fill(0.0);
}

/// Pairs feature i with feature i + size/2, as transformers does.
fn rotate(head: &mut [f32], turns: &[(f32, f32)]) {
    let (first, second) = head.split_at_mut(turns.len());
    for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(turns) {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    }
}

/// For each position and each pair of features, the sine and the cosine of its angle.
fn turns(model: &Description, positions: usize) -> Vec<Vec<(f32, f32)>> {
    let frequencies: Vec<f32> = (0..model.head_size / 2).map(|pair| frequency(model, pair) as f32).collect();
    (0..positions)
        .map(|position| frequencies.iter().map(|f| (position as f32 * f).sin_cos()).collect())
        .collect()
}

fn frequency(model: &Description, pair: usize) -> f64 {
    let plain = model.rope.base.powf(-2.0 * pair as f64 / model.head_size as f64);
    match model.rope.scaling {
        RopeScaling::None => plain,
        RopeScaling::Linear { factor } => plain / factor,
        RopeScaling::Llama3 { factor, low, high, original_positions } => {
            let turns = original_positions * plain / TAU;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            kept * plain + (1.0 - kept) * plain / factor
        }
    }
}
