use candle_core::{Device, Tensor};
use enginery_model::{Experts, Part, Role};
use rayon::prelude::*;

use crate::{Reference, Result};

pub fn forward(reference: &Reference, layer: usize, x: &Tensor) -> Result<Tensor> {
    match reference.weights.description().experts {
        None => gated(x, |x, part| reference.linear(x, layer, part)),
        Some(experts) => mixture(reference, layer, x, experts),
    }
}

/// `down(silu(gate(x)) * up(x))`
fn gated(x: &Tensor, linear: impl Fn(&Tensor, Part) -> Result<Tensor>) -> Result<Tensor> {
    // candle's own element-wise operations use one thread.
    let gate = linear(x, Part::Gate)?;
    let shape = gate.shape().clone();
    let mut product = gate.flatten_all()?.to_vec1::<f32>()?;
    drop(gate);
    let up = linear(x, Part::Up)?.flatten_all()?.to_vec1::<f32>()?;
    product.par_iter_mut().zip(up).with_min_len(1 << 14).for_each(|(g, up)| *g *= up / (1.0 + (-*g).exp()));
    linear(&Tensor::from_vec(product, shape, &Device::Cpu)?, Part::Down)
}

fn mixture(reference: &Reference, layer: usize, x: &Tensor, experts: Experts) -> Result<Tensor> {
    let scores = reference.linear(x, layer, Part::Router)?.to_vec2::<f32>()?;
    let (tokens, hidden) = x.dims2()?;
    let mut sum = vec![0.0f32; tokens * hidden];
    for (expert, routed) in route(&scores, experts).into_iter().enumerate() {
        if routed.is_empty() {
            continue;
        }
        let rows = Tensor::from_iter(routed.iter().map(|(token, _)| *token as u32), &Device::Cpu)?;
        let output = gated(&x.index_select(&rows, 0)?, |x, part| {
            reference.product(x, Role::Expert { layer, part, expert })
        })?;
        for ((token, share), row) in routed.into_iter().zip(output.to_vec2::<f32>()?) {
            for (sum, value) in sum[token * hidden..].iter_mut().zip(row) {
                *sum += share * value;
            }
        }
    }
    Ok(Tensor::from_vec(sum, (tokens, hidden), &Device::Cpu)?)
}

/// For each expert, its tokens and its share of each.
fn route(scores: &[Vec<f32>], experts: Experts) -> Vec<Vec<(usize, f32)>> {
    let mut routed = vec![Vec::new(); experts.count];
    for (token, scores) in scores.iter().enumerate() {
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
