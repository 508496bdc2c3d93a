//! Chooses each token's experts, and their weights.

use enginery_model::{ExpertGroups, Moe, Scoring};

use crate::activation::sigmoid;
use crate::matrix::Matrix;
use crate::probe::ExpertRoute;

/// Returns each expert's routes. `logits` has the router's outputs for each token.
pub fn route(op: &Moe, logits: &Matrix, selection_bias: Option<&[f32]>) -> Vec<Vec<ExpertRoute>> {
    let mut routes = vec![Vec::new(); op.count];
    for (token, logits) in logits.values.chunks(op.count).enumerate() {
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mut scores: Vec<f32> = match op.routing.scoring {
            Scoring::Softmax => logits.iter().map(|logit| (logit - peak).exp()).collect(),
            Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        };
        // Normalizing the chosen weights would cancel the softmax's divisor, but a bias is added to the true scores.
        if op.routing.scoring == Scoring::Softmax && (!op.routing.normalizes || selection_bias.is_some()) {
            let total: f32 = scores.iter().sum();
            scores.iter_mut().for_each(|score| *score /= total);
        }
        let chosen = match (selection_bias, op.routing.groups) {
            // Scores rise with the logits, which keep their order even where a score underflows.
            (None, None) => best_indices(logits, op.used),
            _ => choose_by_scores(op, &scores, selection_bias),
        };
        let mut total = 1.0;
        if op.routing.normalizes {
            total = chosen.iter().map(|expert| scores[*expert]).sum::<f32>().max(f32::MIN_POSITIVE);
        }
        for expert in chosen {
            let weight = scores[expert] / total * op.routing.scale as f32;
            routes[expert].push(ExpertRoute { token, weight });
        }
    }
    routes
}

fn choose_by_scores(op: &Moe, scores: &[f32], selection_bias: Option<&[f32]>) -> Vec<usize> {
    let mut scores = scores.to_vec();
    for (score, bias) in scores.iter_mut().zip(selection_bias.unwrap_or_default()) {
        *score += bias;
    }
    if let Some(groups) = op.routing.groups {
        keep_best_groups(&mut scores, groups);
    }
    best_indices(&scores, op.used)
}

fn keep_best_groups(scores: &mut [f32], groups: ExpertGroups) {
    let group_size = scores.len() / groups.count;
    let sum_of_best_two = |group: &[f32]| best_indices(group, 2).into_iter().map(|index| group[index]).sum();
    let group_scores: Vec<f32> = scores.chunks(group_size).map(sum_of_best_two).collect();
    let kept = best_indices(&group_scores, groups.used);
    for (index, group) in scores.chunks_mut(group_size).enumerate() {
        if !kept.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// The indices of the `count` highest values, from the highest.
fn best_indices(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_by(|a, b| values[*b].total_cmp(&values[*a]));
    indices.truncate(count);
    indices
}
