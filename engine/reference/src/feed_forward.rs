use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use enginery_model::{Activation, Description, Experts, Part, Result, Role};

use crate::Reference;
use crate::matrix::Matrix;

pub fn forward(reference: &Reference, layer: usize, x: &Matrix) -> Result<Matrix> {
    let model = reference.weights.description();
    match model.experts {
        None => dense(model, x, |x, part| reference.linear(x, layer, part)),
        Some(experts) => mixture(reference, layer, x, experts),
    }
}

/// `down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`.
fn dense(
    model: &Description,
    x: &Matrix,
    linear: impl Fn(&Matrix, Part) -> Result<Matrix>,
) -> Result<Matrix> {
    let activate = |x: f32| match model.activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
        Activation::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
    };
    let up = linear(x, Part::Up)?;
    let inner = match model.gated {
        true => up.join(&linear(x, Part::Gate)?, |up, gate| activate(gate) * up),
        false => up.change_rows(|_, row| row.iter_mut().for_each(|value| *value = activate(*value))),
    };
    linear(&inner, Part::Down)
}

fn mixture(reference: &Reference, layer: usize, x: &Matrix, experts: Experts) -> Result<Matrix> {
    let scores = reference.linear(x, layer, Part::Router)?;
    let mut sum = Matrix::zeros(x.rows(), x.columns);
    for (expert, routed) in route(&scores, experts).into_iter().enumerate() {
        if routed.is_empty() {
            continue;
        }
        let input = Matrix::of_rows(x.columns, routed.iter().map(|(token, _)| x.row(*token)));
        let output = dense(reference.weights.description(), &input, |x, part| {
            reference.product(x, Role::Expert { layer, part, expert })
        })?;
        for ((token, share), row) in routed.into_iter().zip(output.values.chunks(x.columns)) {
            for (sum, value) in sum.values[token * x.columns..].iter_mut().zip(row) {
                *sum += share * value;
            }
        }
    }
    Ok(sum)
}

/// For each expert, its tokens and its share of each.
fn route(scores: &Matrix, experts: Experts) -> Vec<Vec<(usize, f32)>> {
    let mut routed = vec![Vec::new(); experts.count];
    for (token, scores) in scores.values.chunks(experts.count).enumerate() {
        let mut best: Vec<usize> = (0..experts.count).collect();
        best.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
        best.truncate(experts.used);
        let weight = |expert: usize| (scores[expert] - scores[best[0]]).exp();
        let total: f32 = best.iter().map(|expert| weight(*expert)).sum();
        for &expert in &best {
            routed[expert].push((token, weight(expert) / total));
        }
    }
    routed
}
