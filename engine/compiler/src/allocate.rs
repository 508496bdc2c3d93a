//! Picks a type for each tensor under `weights: auto`: for the least estimated KL divergence from the original within a
//! size, or for the smallest size within a KL divergence.

use crate::Format;
use crate::calibrate::QuantizationLosses;
use crate::gguf::QuantizableTensor;

/// The types that `weights: auto` chooses from. Each has a handicap by which its loss is multiplied, so that a slower
/// type wins only if it is clearly better. Most handicaps are for slower decoding (`bench/run kernels`). Those of q3_k
/// and iq4_xs are for slower prompts, as ggml cannot repack these types.
const TYPES: [(Format, f64); 10] = [
    (Format::Q3K, 1.05),
    (Format::Iq4Xs, 1.05),
    (Format::Q4_0, 1.0),
    (Format::Q4K, 1.0),
    (Format::Iq4Nl, 1.03),
    (Format::Q5_0, 1.05),
    (Format::Q5K, 1.03),
    (Format::Q6K, 1.03),
    (Format::Q8_0, 1.0),
    (Format::F16, 1.0),
];

pub fn candidate_formats() -> Vec<Format> {
    TYPES.map(|(format, _)| format).into()
}

/// Returns the smallest of the candidate types that can hold rows of this length.
pub fn smallest_format(columns: usize) -> Format {
    Format::Q3K.fallback_for_row(columns)
}

#[derive(Debug, Clone, Copy)]
struct Choice {
    format: Format,
    bytes: u64,
    loss: f64,
    /// The loss times the type's handicap.
    cost: f64,
}

/// Picks a type for each of `tensors`, within `budget` bytes for them all. It stops once their losses add up to at most
/// `target_loss`.
pub fn allocate(
    tensors: &[&QuantizableTensor],
    losses: &QuantizationLosses,
    budget: u64,
    target_loss: f64,
) -> Vec<Format> {
    let choices: Vec<Vec<Choice>> = tensors.iter().map(|tensor| choices_for(tensor, losses)).collect();
    pick(&choices, budget, target_loss).into_iter().map(|choice| choice.format).collect()
}

fn choices_for(tensor: &QuantizableTensor, losses: &QuantizationLosses) -> Vec<Choice> {
    let mut choices = Vec::new();
    for (format, handicap) in TYPES {
        if tensor.columns.is_multiple_of(format.block_weights()) {
            let loss = tensor.loss(losses, format);
            choices.push(Choice { format, bytes: tensor.bytes(format), loss, cost: loss * handicap });
        }
    }
    choices
}

/// Starts from the smallest types, and repeatedly takes the upgrade that gains most per byte.
fn pick(choices: &[Vec<Choice>], budget: u64, target_loss: f64) -> Vec<Choice> {
    let smallest = |choices: &Vec<Choice>| {
        choices.iter().copied().min_by(|a, b| a.bytes.cmp(&b.bytes).then(a.cost.total_cmp(&b.cost)))
    };
    let mut picked: Vec<Choice> = choices.iter().filter_map(smallest).collect();
    while picked.iter().map(|choice| choice.loss).sum::<f64>() > target_loss {
        let spare_bytes = budget.saturating_sub(picked.iter().map(|choice| choice.bytes).sum());
        let mut best_gain = f64::NEG_INFINITY;
        let mut best_upgrade = None;
        for (index, (candidates, current)) in choices.iter().zip(&picked).enumerate() {
            for next in candidates {
                if next.cost < current.cost
                    && next.bytes > current.bytes
                    && next.bytes - current.bytes <= spare_bytes
                {
                    let gain = (current.cost - next.cost) / (next.bytes - current.bytes) as f64;
                    if gain >= best_gain {
                        best_gain = gain;
                        best_upgrade = Some((index, *next));
                    }
                }
            }
        }
        let Some((index, next)) = best_upgrade else { break };
        picked[index] = next;
    }
    picked
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes the choices for a tensor of 256 weights. As in real rounding, each further bit per weight divides its loss by four.
    fn tensor(sensitivity: f64) -> Vec<Choice> {
        let choices = TYPES.map(|(format, handicap)| {
            let bytes = size_of_tensor(format);
            let bits_per_weight = 8.0 * bytes as f64 / 256.0;
            let loss = sensitivity / 4f64.powf(bits_per_weight);
            Choice { format, bytes, loss, cost: loss * handicap }
        });
        choices.into()
    }

    fn size_of_tensor(format: Format) -> u64 {
        format.bytes(256) as u64
    }

    fn formats(budget: u64, enough: f64) -> Vec<Format> {
        pick(&[tensor(1.0), tensor(20.0)], budget, enough).iter().map(|choice| choice.format).collect()
    }

    #[test]
    fn the_sensitive_tensor_gets_the_bits_and_the_faster_of_equal_types_wins() {
        assert_eq!(formats(0, 0.0), [Format::Q3K; 2]);
        assert_eq!(
            formats(size_of_tensor(Format::Q3K) + size_of_tensor(Format::Q5K), 0.0),
            [Format::Q3K, Format::Q5K]
        );
        assert_eq!(
            formats(size_of_tensor(Format::Q4K) + size_of_tensor(Format::Q6K), 0.0),
            [Format::Q4K, Format::Q6K]
        );
        assert_eq!(formats(u64::MAX, 0.0), [Format::F16; 2]);
    }

    #[test]
    fn it_stops_at_the_first_engine_that_is_close_enough() {
        assert_eq!(formats(u64::MAX, 0.02), [Format::Q3K, Format::Q5K]);
    }
}
