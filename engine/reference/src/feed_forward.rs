use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use enginery_model::{Activation, Experts, Part, Result, Role};

use crate::{Hear, Matrix, Reference, Routed};

/// `down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`.
struct Dense<'a> {
    reference: &'a Reference<'a>,
    layer: usize,
    expert: Option<usize>,
    routed: Routed<'a>,
}

pub fn forward(reference: &Reference, layer: usize, x: &Matrix) -> Result<Matrix> {
    let dense = Dense { reference, layer, expert: None, routed: None };
    let Some(experts) = reference.weights.description().experts else { return dense.forward(x) };
    let mut sum = Matrix::zeros(x.rows(), x.columns);
    for (expert, routed) in route(&reference.linear(x, layer, Part::Router)?, experts).iter().enumerate() {
        if !routed.is_empty() {
            let output =
                Dense { expert: Some(expert), routed: Some(routed), ..dense }.forward(&rows(x, routed))?;
            scatter(&shared(output, routed), routed, &mut sum);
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
    hear: Hear,
) -> Result<Matrix> {
    let dense = Dense { reference, layer, expert: None, routed: None };
    let Some(experts) = reference.weights.description().experts else {
        return Ok(dense.backward(x, gradient, hear)?.0);
    };
    let routes = route(&reference.linear(x, layer, Part::Router)?, experts);
    let (mut sum, mut of_scores) =
        (Matrix::zeros(x.rows(), x.columns), Matrix::zeros(x.rows(), experts.count));
    for (expert, routed) in routes.iter().enumerate().filter(|(_, routed)| !routed.is_empty()) {
        let dense = Dense { expert: Some(expert), routed: Some(routed), ..dense };
        let (part, gains) =
            dense.backward(&rows(x, routed), &shared(rows(gradient, routed), routed), hear)?;
        scatter(&part, routed, &mut sum);
        routed
            .iter()
            .zip(gains)
            .for_each(|((token, _), gain)| of_scores.values[token * experts.count + expert] = gain);
    }
    // What one expert's share gains, the others lose.
    let totals: Vec<f32> = of_scores.values.chunks(experts.count).map(|gains| gains.iter().sum()).collect();
    for (expert, routed) in routes.iter().enumerate() {
        routed.iter().for_each(|(token, share)| {
            of_scores.values[token * experts.count + expert] -= share * totals[*token]
        });
    }
    Ok(sum.plus(&reference.back(&[(Role::Weight { layer, part: Part::Router }, &of_scores)], x, hear)?))
}

impl Dense<'_> {
    fn role(&self, part: Part) -> Role {
        let layer = self.layer;
        self.expert.map_or(Role::Weight { layer, part }, |expert| Role::Expert { layer, part, expert })
    }

    fn linear(&self, x: &Matrix, part: Part) -> Result<Matrix> {
        self.reference.with_bias(self.reference.product(x, self.role(part), self.routed)?, self.role(part))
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
        self.reference.weights.description().gated.then(|| self.linear(x, Part::Gate)).transpose()
    }

    fn inner(&self, up: Matrix, gate: Option<&Matrix>) -> Matrix {
        let activate = self.activation();
        match gate {
            Some(gate) => up.join(gate, |up, gate| activate(gate) * up),
            None => up.change_rows(|_, row| row.iter_mut().for_each(|value| *value = activate(*value))),
        }
    }

    fn forward(&self, x: &Matrix) -> Result<Matrix> {
        let inner = self.inner(self.linear(x, Part::Up)?, self.gate(x)?.as_ref());
        self.linear(&inner, Part::Down)
    }

    /// Also gives, for each token, the product of the output and its gradient.
    fn backward(&self, x: &Matrix, gradient: &Matrix, hear: Hear) -> Result<(Matrix, Vec<f32>)> {
        const STEP: f32 = 1.0 / 64.0;
        let activate = self.activation();
        let sloped = |gradient: Matrix, at: &Matrix| {
            gradient
                .join(at, |gradient, x| gradient * (activate(x + STEP) - activate(x - STEP)) / (2.0 * STEP))
        };
        let (up, gate) = (self.linear(x, Part::Up)?, self.gate(x)?);
        let inner = self.inner(up.clone(), gate.as_ref());
        let of_inner = self.reference.back(&[(self.role(Part::Down), gradient)], &inner, hear)?;
        let gain = |token| inner.row(token).iter().zip(of_inner.row(token)).map(|(a, b)| a * b).sum();
        let gains = (0..x.rows()).map(gain).collect();
        let of_x = match &gate {
            None => self.reference.back(&[(self.role(Part::Up), &sloped(of_inner, &up))], x, hear),
            Some(gate) => {
                let of_gate = sloped(up.join(&of_inner, |a, b| a * b), gate);
                let of_up = self.inner(of_inner, Some(gate));
                self.reference.back(
                    &[(self.role(Part::Up), &of_up), (self.role(Part::Gate), &of_gate)],
                    x,
                    hear,
                )
            }
        };
        Ok((of_x?, gains))
    }
}

fn rows(x: &Matrix, routed: &[(usize, f32)]) -> Matrix {
    Matrix::of_rows(x.columns, routed.iter().map(|(token, _)| x.row(*token)))
}

fn shared(x: Matrix, routed: &[(usize, f32)]) -> Matrix {
    x.change_rows(|index, row| row.iter_mut().for_each(|value| *value *= routed[index].1))
}

fn scatter(part: &Matrix, routed: &[(usize, f32)], sum: &mut Matrix) {
    for ((token, _), row) in routed.iter().zip(part.values.chunks(part.columns)) {
        sum.values[token * part.columns..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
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
