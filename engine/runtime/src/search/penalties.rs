//! Settings that change single logits, in the order of `transformers`. OpenAI's two count the reply alone.

use crate::Generation;

pub fn apply(settings: &Generation, prompt: &[u32], reply: &[u32], scores: &mut [f32]) {
    settings.biases().for_each(|(id, bias)| scores[id] += bias);
    if let Some(penalty) = settings.repetition_penalty.filter(|penalty| *penalty != 1.0) {
        penalize([prompt, reply].concat(), penalty, scores);
    }
    let penalties = [settings.presence_penalty, settings.frequency_penalty].map(Option::unwrap_or_default);
    if penalties != [0.0; 2] {
        for (id, count) in counts(reply.to_vec()) {
            scores[id] -= penalties[0] + penalties[1] * count as f32;
        }
    }
    let size = settings.no_repeat_ngram_size.unwrap_or(0) as usize;
    if (1..=prompt.len() + reply.len()).contains(&size) {
        let all = [prompt, reply].concat();
        ban_runs(&all, size, &all, scores);
    }
}

/// A penalty above 1 makes each of the tokens less likely, however often it is listed.
pub fn penalize(tokens: Vec<u32>, penalty: f32, scores: &mut [f32]) {
    for (id, _) in counts(tokens) {
        scores[id] = if scores[id] < 0.0 { scores[id] * penalty } else { scores[id] / penalty };
    }
}

/// Bans each token with which `text` would end in a run of `size` tokens that `source` has.
pub fn ban_runs(source: &[u32], size: usize, text: &[u32], scores: &mut [f32]) {
    for run in source.windows(size).filter(|run| text.ends_with(&run[..size - 1])) {
        scores[run[size - 1] as usize] = f32::NEG_INFINITY;
    }
}

fn counts(mut tokens: Vec<u32>) -> Vec<(usize, usize)> {
    tokens.sort_unstable();
    tokens.chunk_by(u32::eq).map(|same| (same[0] as usize, same.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(settings: serde_json::Value) -> [f32; 4] {
        let mut scores = [2.0, -2.0, 4.0, 1.0];
        apply(&serde_json::from_value(settings).unwrap(), &[0, 2, 1], &[2, 2], &mut scores);
        scores
    }

    #[test]
    fn each_penalty_meets_its_own_tokens() {
        use serde_json::json;
        let banned = f32::NEG_INFINITY;
        assert_eq!(after(json!({ "repetition_penalty": 2 })), [1.0, -4.0, 2.0, 1.0]);
        assert_eq!(after(json!({ "presence_penalty": 1, "frequency_penalty": 0.25 })), [2.0, -2.0, 2.5, 1.0]);
        assert_eq!(after(json!({ "logit_bias": { "1": 4 }, "repetition_penalty": 2 })), [1.0, 1.0, 2.0, 1.0]);
        assert_eq!(after(json!({ "no_repeat_ngram_size": 2 })), [2.0, banned, banned, 1.0]);
        assert_eq!(after(json!({ "no_repeat_ngram_size": 1 })), [banned, banned, banned, 1.0]);
    }
}
