//! A mixture of experts beside an MLP, forward and backward.

use enginery_model::{MlpParts, ParallelMoe, Part, Result};

use super::mlp::MlpPass;
use super::moe::{experts_backward, route_tokens, run_experts, softmax_backward};
use crate::gradient::OnGradients;
use crate::matrix::Matrix;
use crate::op_input::OpInput;
use crate::probe::ExpertRoute;

pub fn forward(op: &ParallelMoe, input: OpInput) -> Result<Matrix> {
    let mlp_input = input.norm(input.x.clone(), Part::FeedForwardNorm)?;
    let mlp_output = MlpPass::dense(op.mlp, MlpParts::SHARED_EXPERT, input).forward(&mlp_input)?;
    drop(mlp_input);

    let routes = route_tokens(&op.moe, OpInput { x: &router_input(input)?, ..input })?;
    let experts_input = input.norm(input.x.clone(), Part::ExpertsNorm)?;
    let routes = with_expert_scales(routes, input)?;
    let experts_output = run_experts(&op.moe, OpInput { x: &experts_input, ..input }, &routes)?;
    Ok(input
        .norm(mlp_output, Part::PostSharedNorm)?
        .plus(&input.norm(experts_output, Part::PostExpertsNorm)?))
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(
    op: &ParallelMoe,
    input: OpInput,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let through_mlp = mlp_backward(op, input, gradient, on_gradients)?;
    Ok(through_mlp.plus(&mixture_backward(op, input, gradient, on_gradients)?))
}

fn mlp_backward(
    op: &ParallelMoe,
    input: OpInput,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let pass = MlpPass::dense(op.mlp, MlpParts::SHARED_EXPERT, input);
    let x = input.norm(input.x.clone(), Part::FeedForwardNorm)?;
    let output_gradient = input.norm_backward(&pass.forward(&x)?, Part::PostSharedNorm, gradient.clone())?;
    let x_gradient = pass.backward(&x, &output_gradient, on_gradients)?.input;
    input.norm_backward(input.x, Part::FeedForwardNorm, x_gradient)
}

fn mixture_backward(
    op: &ParallelMoe,
    input: OpInput,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let router_x = router_input(input)?;
    let routes = route_tokens(&op.moe, OpInput { x: &router_x, ..input })?;
    let scaled_routes = with_expert_scales(routes.clone(), input)?;
    let experts_x = input.norm(input.x.clone(), Part::ExpertsNorm)?;
    let experts_input = OpInput { x: &experts_x, ..input };
    let output = run_experts(&op.moe, experts_input, &scaled_routes)?;

    let output_gradient = input.norm_backward(&output, Part::PostExpertsNorm, gradient.clone())?;
    let experts = experts_backward(&op.moe, experts_input, &scaled_routes, &output_gradient, on_gradients)?;
    let through_experts = input.norm_backward(input.x, Part::ExpertsNorm, experts.input)?;

    let logit_gradient = softmax_backward(&op.moe, experts.gains, &routes);
    let outputs = [(input.role(Part::Router), &logit_gradient)];
    let router_gradient = input.reference.linear_backward(&outputs, &router_x, on_gradients)?;
    let router_gradient = router_gradient.scaled(router_scale(input));
    Ok(through_experts.plus(&input.norm_backward(input.x, Part::RouterNorm, router_gradient)?))
}

fn router_input(input: OpInput) -> Result<Matrix> {
    Ok(input.norm(input.x.clone(), Part::RouterNorm)?.scaled(router_scale(input)))
}

fn router_scale(input: OpInput) -> f64 {
    (input.model().hidden as f64).powf(-0.5)
}

fn with_expert_scales(mut routes: Vec<Vec<ExpertRoute>>, input: OpInput) -> Result<Vec<Vec<ExpertRoute>>> {
    for (routed, scale) in routes.iter_mut().zip(input.read(Part::ExpertScales)?) {
        for route in routed {
            route.weight *= scale;
        }
    }
    Ok(routes)
}
