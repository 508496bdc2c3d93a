use enginery_model::{Experts, Part, Result, Role};

use crate::Reference;
use crate::matrix::Matrix;

pub fn forward(reference: &Reference, layer: usize, x: &Matrix) -> Result<Matrix> {
    match reference.weights.description().experts {
        None => gated(x, |x, part| reference.linear(x, layer, part)),
        Some(experts) => mixture(reference, layer, x, experts),
    }
}

/// `down(silu(gate(x)) * up(x))`
fn gated(x: &Matrix, linear: impl Fn(&Matrix, Part) -> Result<Matrix>) -> Result<Matrix> {
    let inner =
        linear(x, Part::Gate)?.join(&linear(x, Part::Up)?, |gate, up| gate * up / (1.0 + (-gate).exp()));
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
        let output = gated(&input, |x, part| reference.product(x, Role::Expert { layer, part, expert }))?;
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
