use std::f64::consts::TAU;

use candle_core::{Device, Tensor};
use enginery_model::{Description, Part, RopeScaling};
use rayon::prelude::*;

use crate::{Reference, Result};

/// Causal self-attention. The rows of `x` are windows of these `lengths`, one after another.
pub fn forward(reference: &Reference, layer: usize, x: &Tensor, lengths: &[usize]) -> Result<Tensor> {
    let model = reference.weights.description();
    let size = model.head_size;
    let scale = model.scales.attention.unwrap_or((size as f64).powf(-0.5));
    let queries = (reference.linear(x, layer, Part::Query)? * scale)?;
    let keys = reference.linear(x, layer, Part::Key)?;
    let values = reference.linear(x, layer, Part::Value)?;

    let mut outputs = Vec::new();
    let mut start = 0;
    for &length in lengths {
        let (cos, sin) = angles(model, length)?;
        let mask = causal_mask(length)?;
        let head = |all: &Tensor, head: usize| {
            all.narrow(0, start, length)?.narrow(1, head * size, size)?.contiguous()
        };
        // Pairs feature i with feature i + size/2, as transformers does.
        let rotate = |x: Tensor| {
            candle_nn::rotary_emb::rope(&x.reshape((1, 1, length, size))?, &cos, &sin)?
                .reshape((length, size))
        };
        let heads = (0..model.heads).into_par_iter().map(|index| {
            let shared = index / (model.heads / model.kv_heads);
            let scores = rotate(head(&queries, index)?)?.matmul(&rotate(head(&keys, shared)?)?.t()?)?;
            candle_nn::ops::softmax_last_dim(&(scores + &mask)?)?.matmul(&head(&values, shared)?)
        });
        outputs.push(Tensor::cat(&heads.collect::<candle_core::Result<Vec<_>>>()?, 1)?);
        start += length;
    }
    reference.linear(&Tensor::cat(&outputs, 0)?, layer, Part::Output)
}

fn causal_mask(length: usize) -> Result<Tensor> {
    let row = |row| (0..length).map(move |column| if column > row { f32::NEG_INFINITY } else { 0.0 });
    Ok(Tensor::from_vec((0..length).flat_map(row).collect(), (length, length), &Device::Cpu)?)
}

fn angles(model: &Description, length: usize) -> Result<(Tensor, Tensor)> {
    let pairs = model.head_size / 2;
    let frequencies: Vec<f32> = (0..pairs).map(|pair| frequency(model, pair) as f32).collect();
    let angles = (0..length).flat_map(|position| frequencies.iter().map(move |f| position as f32 * f));
    let angles = Tensor::from_vec(angles.collect(), (length, pairs), &Device::Cpu)?;
    Ok((angles.cos()?, angles.sin()?))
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
