//! The feed-forward block, dense or as a mixture of experts, forward and backward.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use enginery_model::{Activation, Experts, Part, Result, Role};

use crate::gradient::OnGradients;
use crate::matrix::{Matrix, add_into};
use crate::probe::{ExpertRoute, Routed};
use crate::reference::Reference;

/// `down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`.
struct Mlp<'a> {
    reference: &'a Reference<'a>,
    layer: usize,
    expert: Option<usize>,
    routed: Routed<'a>,
}

pub fn forward(reference: &Reference, layer: usize, x: &Matrix) -> Result<Matrix> {
    let dense = Mlp { reference, layer, expert: None, routed: None };
    let Some(experts) = reference.weights.description().experts else { return dense.forward(x) };
    let mut sum = Matrix::zeros(x.rows(), x.columns);
    for (expert, routed) in route(&reference.linear(x, layer, Part::Router)?, experts).iter().enumerate() {
        if !routed.is_empty() {
            let output = Mlp { expert: Some(expert), routed: Some(routed), ..dense }
                .forward(&gather_routed(x, routed))?;
            scatter_add(&weight_by_routes(output, routed), routed, &mut sum);
        }
    }
    Ok(sum)
}

/// The gradient of `x`, from that of what [`forward`] gives.
pub fn backward(
    reference: &Reference,
    layer: usize,
    x: &Matrix,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let dense = Mlp { reference, layer, expert: None, routed: None };
    let Some(experts) = reference.weights.description().experts else {
        return Ok(dense.backward(x, gradient, on_gradients)?.0);
    };
    let routes = route(&reference.linear(x, layer, Part::Router)?, experts);
    let mut x_gradient = Matrix::zeros(x.rows(), x.columns);
    let mut score_gradient = Matrix::zeros(x.rows(), experts.count);
    for (expert, routed) in routes.iter().enumerate().filter(|(_, routed)| !routed.is_empty()) {
        let dense = Mlp { expert: Some(expert), routed: Some(routed), ..dense };
        let output_gradient = weight_by_routes(gather_routed(gradient, routed), routed);
        let (input_gradient, gains) =
            dense.backward(&gather_routed(x, routed), &output_gradient, on_gradients)?;
        scatter_add(&input_gradient, routed, &mut x_gradient);
        for (route, gain) in routed.iter().zip(gains) {
            score_gradient.values[route.token * experts.count + expert] = gain;
        }
    }
    // This is the gradient of the router's softmax. The experts' weights add up to one, so each expert's score loses
    // its share of the token's total gain.
    let totals: Vec<f32> =
        score_gradient.values.chunks(experts.count).map(|gains| gains.iter().sum()).collect();
    for (expert, routed) in routes.iter().enumerate() {
        for ExpertRoute { token, weight } in routed {
            score_gradient.values[token * experts.count + expert] -= weight * totals[*token];
        }
    }
    let router = Role::Weight { layer, part: Part::Router };
    Ok(x_gradient.plus(&reference.linear_backward(&[(router, &score_gradient)], x, on_gradients)?))
}

impl Mlp<'_> {
    fn role(&self, part: Part) -> Role {
        let layer = self.layer;
        self.expert.map_or(Role::Weight { layer, part }, |expert| Role::Expert { layer, part, expert })
    }

    fn linear(&self, x: &Matrix, part: Part) -> Result<Matrix> {
        let role = self.role(part);
        self.reference.add_bias(self.reference.matmul(x, role, self.routed)?, role)
    }

    fn activation(&self) -> impl Fn(f32) -> f32 + Sync + use<> {
        let activation = self.reference.weights.description().activation;
        move |x| match activation {
            Activation::Silu => x / (1.0 + (-x).exp()),
            Activation::Gelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
            Activation::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
        }
    }

    fn gate(&self, x: &Matrix) -> Result<Option<Matrix>> {
        if self.reference.weights.description().gated {
            self.linear(x, Part::Gate).map(Some)
        } else {
            Ok(None)
        }
    }

    /// The input of the down projection.
    fn hidden(&self, up: Matrix, gate: Option<&Matrix>) -> Matrix {
        let activate = self.activation();
        match gate {
            Some(gate) => up.zip_with(gate, |up, gate| activate(gate) * up),
            None => up.map_rows(|_, row| row.iter_mut().for_each(|value| *value = activate(*value))),
        }
    }

    fn forward(&self, x: &Matrix) -> Result<Matrix> {
        let hidden = self.hidden(self.linear(x, Part::Up)?, self.gate(x)?.as_ref());
        self.linear(&hidden, Part::Down)
    }

    /// Returns the gradient of `x`, and for each token the dot product of the output and its gradient.
    fn backward(
        &self,
        x: &Matrix,
        gradient: &Matrix,
        on_gradients: OnGradients,
    ) -> Result<(Matrix, Vec<f32>)> {
        // The activation's derivative is taken as a central difference with this step.
        const STEP: f32 = 1.0 / 64.0;
        let activate = self.activation();
        let through_activation = |gradient: Matrix, input: &Matrix| {
            gradient.zip_with(input, |gradient, x| {
                gradient * (activate(x + STEP) - activate(x - STEP)) / (2.0 * STEP)
            })
        };
        let up = self.linear(x, Part::Up)?;
        let gate = self.gate(x)?;
        let hidden = self.hidden(up.clone(), gate.as_ref());
        let hidden_gradient =
            self.reference.linear_backward(&[(self.role(Part::Down), gradient)], &hidden, on_gradients)?;
        let gain = |token| hidden.row(token).iter().zip(hidden_gradient.row(token)).map(|(a, b)| a * b).sum();
        let gains = (0..x.rows()).map(gain).collect();
        let x_gradient = match &gate {
            None => self.reference.linear_backward(
                &[(self.role(Part::Up), &through_activation(hidden_gradient, &up))],
                x,
                on_gradients,
            ),
            Some(gate) => {
                let gate_gradient = through_activation(up.zip_with(&hidden_gradient, |a, b| a * b), gate);
                let up_gradient = self.hidden(hidden_gradient, Some(gate));
                self.reference.linear_backward(
                    &[(self.role(Part::Up), &up_gradient), (self.role(Part::Gate), &gate_gradient)],
                    x,
                    on_gradients,
                )
            }
        };
        Ok((x_gradient?, gains))
    }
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

/// Sends each token to its top experts, with a softmax over their scores. Returns each expert's routes.
fn route(scores: &Matrix, experts: Experts) -> Vec<Vec<ExpertRoute>> {
    let mut routed = vec![Vec::new(); experts.count];
    for (token, scores) in scores.values.chunks(experts.count).enumerate() {
        let mut chosen: Vec<usize> = (0..experts.count).collect();
        chosen.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
        chosen.truncate(experts.used);
        let weight = |expert: usize| (scores[expert] - scores[chosen[0]]).exp();
        let total: f32 = chosen.iter().map(|expert| weight(*expert)).sum();
        for &expert in &chosen {
            routed[expert].push(ExpertRoute { token, weight: weight(expert) / total });
        }
    }
    routed
}
