//! A mixture of experts, forward and backward.

use enginery_model::{MlpParts, Moe, Part, Result, Role, Scoring, SharedExpert};

use super::mlp::{MlpGradient, MlpPass};
use super::routing::route;
use crate::activation::sigmoid;
use crate::gradient::OnGradients;
use crate::matrix::{Matrix, add_into};
use crate::op_input::OpInput;
use crate::probe::ExpertRoute;

pub fn forward(op: &Moe, input: OpInput) -> Result<Matrix> {
    let routes = route_tokens(op, input)?;
    let sum = if op.latent_size.is_some() {
        let latent = input.linear(input.x, Part::LatentDown)?;
        input.linear(&run_experts(op, OpInput { x: &latent, ..input }, &routes)?, Part::LatentUp)?
    } else {
        run_experts(op, input, &routes)?
    };
    let Some(shared) = op.shared else { return Ok(sum) };
    let output = MlpPass::dense(shared.mlp, MlpParts::SHARED_EXPERT, input).forward(input.x)?;
    Ok(sum.plus(&apply_shared_gate(shared, input, output)?))
}

/// The weighted sum of each token's experts. `routes` has those of each expert.
pub fn run_experts(op: &Moe, input: OpInput, routes: &[Vec<ExpertRoute>]) -> Result<Matrix> {
    let mut sum = Matrix::zeros(input.x.rows(), input.x.columns);
    for (expert, routed) in routes.iter().enumerate().filter(|(_, routed)| !routed.is_empty()) {
        let output = expert_pass(op, input, expert, routed).forward(&gather_routed(input.x, routed))?;
        scatter_add(&weight_by_routes(output, routed), routed, &mut sum);
    }
    Ok(sum)
}

/// The gradient of the input, from that of what [`forward`] gives. The small part that passes through the weights of
/// the experts is included only for a softmax over the chosen ones.
pub fn backward(op: &Moe, input: OpInput, gradient: &Matrix, on_gradients: OnGradients) -> Result<Matrix> {
    let x = input.x;
    let routes = route_tokens(op, input)?;
    let ExpertsGradient { input: mut x_gradient, gains } = if op.latent_size.is_some() {
        latent_experts_backward(op, input, &routes, gradient, on_gradients)?
    } else {
        experts_backward(op, input, &routes, gradient, on_gradients)?
    };
    if let Some(shared) = op.shared {
        let output_gradient = apply_shared_gate(shared, input, gradient.clone())?;
        let pass = MlpPass::dense(shared.mlp, MlpParts::SHARED_EXPERT, input);
        x_gradient = x_gradient.plus(&pass.backward(x, &output_gradient, on_gradients)?.input);
    }
    if op.routing.scoring != Scoring::Softmax || !op.routing.normalizes {
        return Ok(x_gradient);
    }
    let logit_gradient = softmax_backward(op, gains, &routes);
    let outputs = [(input.role(Part::Router), &logit_gradient)];
    Ok(x_gradient.plus(&input.reference.linear_backward(&outputs, x, on_gradients)?))
}

pub struct ExpertsGradient {
    pub input: Matrix,
    /// For each token and expert, the dot product of the expert's weighted output and its gradient.
    pub gains: Matrix,
}

/// The backward pass of [`run_experts`].
pub fn experts_backward(
    op: &Moe,
    input: OpInput,
    routes: &[Vec<ExpertRoute>],
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<ExpertsGradient> {
    let x = input.x;
    let mut x_gradient = Matrix::zeros(x.rows(), x.columns);
    let mut gains = Matrix::zeros(x.rows(), op.count);
    for (expert, routed) in routes.iter().enumerate().filter(|(_, routed)| !routed.is_empty()) {
        let output_gradient = weight_by_routes(gather_routed(gradient, routed), routed);
        let pass = expert_pass(op, input, expert, routed);
        let MlpGradient { input: input_gradient, gains: token_gains } =
            pass.backward(&gather_routed(x, routed), &output_gradient, on_gradients)?;
        scatter_add(&input_gradient, routed, &mut x_gradient);
        for (route, gain) in routed.iter().zip(token_gains) {
            gains.values[route.token * op.count + expert] = gain;
        }
    }
    Ok(ExpertsGradient { input: x_gradient, gains })
}

/// Like [`experts_backward`], and also through the matrices into and out of the latent space.
fn latent_experts_backward(
    op: &Moe,
    input: OpInput,
    routes: &[Vec<ExpertRoute>],
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<ExpertsGradient> {
    let reference = input.reference;
    let latent = input.linear(input.x, Part::LatentDown)?;
    let latent_input = OpInput { x: &latent, ..input };
    let sum = run_experts(op, latent_input, routes)?;
    let sum_gradient =
        reference.linear_backward(&[(input.role(Part::LatentUp), gradient)], &sum, on_gradients)?;
    let experts = experts_backward(op, latent_input, routes, &sum_gradient, on_gradients)?;
    let outputs = [(input.role(Part::LatentDown), &experts.input)];
    Ok(ExpertsGradient {
        input: reference.linear_backward(&outputs, input.x, on_gradients)?,
        gains: experts.gains,
    })
}

/// The sum of the experts' weights is fixed, so each expert's logit loses its share of the token's total gain.
pub fn softmax_backward(op: &Moe, mut gains: Matrix, routes: &[Vec<ExpertRoute>]) -> Matrix {
    let totals: Vec<f32> = gains.values.chunks(op.count).map(|gains| gains.iter().sum()).collect();
    for (expert, routed) in routes.iter().enumerate() {
        for ExpertRoute { token, weight } in routed {
            gains.values[token * op.count + expert] -= weight / op.routing.scale as f32 * totals[*token];
        }
    }
    gains
}

pub fn route_tokens(op: &Moe, input: OpInput) -> Result<Vec<Vec<ExpertRoute>>> {
    let logits = input.linear(input.x, Part::Router)?;
    let bias = if op.routing.has_selection_bias { Some(input.read(Part::SelectionBias)?) } else { None };
    Ok(route(op, &logits, bias.as_deref()))
}

fn expert_pass<'a>(op: &Moe, input: OpInput<'a>, expert: usize, routed: &'a [ExpertRoute]) -> MlpPass<'a> {
    MlpPass {
        reference: input.reference,
        op: op.expert,
        parts: MlpParts::STANDARD,
        up_role: Role::Expert { layer: input.layer, part: Part::Up, expert },
        routed: Some(routed),
    }
}

/// Multiplies each token's row by the shared expert's gate, if it has one.
fn apply_shared_gate(shared: SharedExpert, input: OpInput, rows: Matrix) -> Result<Matrix> {
    if !shared.has_gate {
        return Ok(rows);
    }
    let gate = input.linear(input.x, Part::SharedExpertGate)?;
    Ok(rows.scale_rows(|token| sigmoid(gate.values[token])))
}

fn gather_routed(x: &Matrix, routed: &[ExpertRoute]) -> Matrix {
    Matrix::from_rows(x.columns, routed.iter().map(|route| x.row(route.token)))
}

fn weight_by_routes(x: Matrix, routed: &[ExpertRoute]) -> Matrix {
    x.scale_rows(|row| routed[row].weight)
}

/// Adds each of an expert's rows to its token's row of `sum`.
fn scatter_add(expert_rows: &Matrix, routed: &[ExpertRoute], sum: &mut Matrix) {
    for (route, row) in routed.iter().zip(expert_rows.values.chunks(expert_rows.columns)) {
        add_into(&mut sum.values[route.token * expert_rows.columns..], row);
    }
}
