//! The forward and the backward pass of each op.

mod attention;
mod delta_net;
mod delta_rule;
mod latent_attention;
mod mamba2;
mod mlp;
mod moe;
mod output_gate;
mod parallel_moe;
mod per_layer_input;
mod routing;
mod short_conv;

use enginery_model::{Op, Result};

use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::op_input::OpInput;
use crate::shared_kv::SharedKv;

/// `shared` is [`crate::Stream::shared`].
pub fn forward(op: &Op, input: OpInput, shared: &mut Vec<Matrix>) -> Result<Matrix> {
    match op {
        Op::Attention(op) => attention::forward(op, input, shared),
        Op::DeltaNet(op) => delta_net::forward(op, input),
        Op::Mamba2(op) => mamba2::forward(op, input),
        Op::LatentAttention(op) => latent_attention::forward(op, input),
        Op::Mlp(op) => mlp::forward(op, input),
        Op::Moe(op) => moe::forward(op, input),
        Op::ParallelMoe(op) => parallel_moe::forward(op, input),
        Op::PerLayerInput(op) => per_layer_input::forward(op, input),
        Op::ShortConv(_) => short_conv::forward(input),
    }
}

/// The gradient of the op's input, from that of its output.
pub fn backward(
    op: &Op,
    input: OpInput,
    shared: SharedKv,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    match op {
        Op::Attention(op) => attention::backward(op, input, shared, gradient, on_gradients),
        Op::DeltaNet(op) => delta_net::backward(op, input, gradient, on_gradients),
        Op::Mamba2(op) => mamba2::backward(op, input, gradient, on_gradients),
        Op::LatentAttention(op) => latent_attention::backward(op, input, gradient, on_gradients),
        Op::Mlp(op) => mlp::backward(op, input, gradient, on_gradients),
        Op::Moe(op) => moe::backward(op, input, gradient, on_gradients),
        Op::ParallelMoe(op) => parallel_moe::backward(op, input, gradient, on_gradients),
        Op::PerLayerInput(op) => per_layer_input::backward(op, input, gradient, on_gradients),
        Op::ShortConv(_) => short_conv::backward(input, gradient, on_gradients),
    }
}
