//! Settings that change single logits, in the order of `transformers`. OpenAI's presence and frequency
//! penalties count only the reply's tokens.

use crate::Generation;

pub fn apply(settings: &Generation, prompt: &[u32], reply: &[u32], scores: &mut [f32]) {
    for (id, bias) in settings.biases() {
        scores[id] += bias;
    }
    if let Some(penalty) = settings.repetition_penalty
        && penalty != 1.0
    {
        penalize_repeats([prompt, reply].concat(), penalty, scores);
    }
    let presence_penalty = settings.presence_penalty.unwrap_or(0.0);
    let frequency_penalty = settings.frequency_penalty.unwrap_or(0.0);
    if presence_penalty != 0.0 || frequency_penalty != 0.0 {
        for (id, count) in count_tokens(reply.to_vec()) {
            scores[id] -= presence_penalty + frequency_penalty * count as f32;
        }
    }
    let ngram_size = settings.no_repeat_ngram_size.unwrap_or(0) as usize;
    if (1..=prompt.len() + reply.len()).contains(&ngram_size) {
        let text = [prompt, reply].concat();
        ban_ngrams(&text, ngram_size, &text, scores);
    }
}

/// Applies the penalty once to each of the tokens, however often it is listed. Above 1, it makes them less likely.
pub fn penalize_repeats(tokens: Vec<u32>, penalty: f32, scores: &mut [f32]) {
    for (id, _) in count_tokens(tokens) {
        scores[id] = if scores[id] < 0.0 { scores[id] * penalty } else { scores[id] / penalty };
    }
}

/// Bans each token with which `text` would end in an n-gram of `size` tokens that occurs in `source`.
pub fn ban_ngrams(source: &[u32], size: usize, text: &[u32], scores: &mut [f32]) {
    for ngram in source.windows(size) {
        if text.ends_with(&ngram[..size - 1]) {
            scores[ngram[size - 1] as usize] = f32::NEG_INFINITY;
        }
    }
}

/// Each distinct id, and how often it occurs.
fn count_tokens(mut tokens: Vec<u32>) -> Vec<(usize, usize)> {
    tokens.sort_unstable();
    tokens.chunk_by(u32::eq).map(|repeats| (repeats[0] as usize, repeats.len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scores_with(settings: serde_json::Value) -> [f32; 4] {
        let mut scores = [2.0, -2.0, 4.0, 1.0];
        apply(&serde_json::from_value(settings).unwrap(), &[0, 2, 1], &[2, 2], &mut scores);
        scores
    }

    #[test]
    fn each_penalty_changes_only_its_own_tokens() {
        use serde_json::json;
        let banned = f32::NEG_INFINITY;
        assert_eq!(scores_with(json!({ "repetition_penalty": 2 })), [1.0, -4.0, 2.0, 1.0]);
        assert_eq!(
            scores_with(json!({ "presence_penalty": 1, "frequency_penalty": 0.25 })),
            [2.0, -2.0, 2.5, 1.0]
        );
        assert_eq!(
            scores_with(json!({ "logit_bias": { "1": 4 }, "repetition_penalty": 2 })),
            [1.0, 1.0, 2.0, 1.0]
        );
        assert_eq!(scores_with(json!({ "no_repeat_ngram_size": 2 })), [2.0, banned, banned, 1.0]);
        assert_eq!(scores_with(json!({ "no_repeat_ngram_size": 1 })), [banned, banned, banned, 1.0]);
    }
}
