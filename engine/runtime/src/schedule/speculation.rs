//! Speculative decoding: prompt lookup, and the choice of how many draft tokens to check.
//!
//! A draft token is accepted only if the sampled token equals it, so replies keep their distribution. No clock is read,
//! so a request that runs alone always takes the same steps.

use std::ops::Range;

use crate::Tuning;

/// The longest draft that a lookup makes.
pub const MAX_LOOKUP_TOKENS: usize = 15;
/// How many tokens back a lookup searches.
const LOOKUP_WINDOW: usize = 1 << 15;
/// A lookup treats all matches of this length or more as equally good.
const MAX_MATCH_LENGTH: usize = 12;
/// After a match of this length, the model is taken to be copying earlier text.
const MIN_COPY_LENGTH: usize = 6;
/// A copy is followed across an edit of up to this many tokens.
const MAX_EDIT_LENGTH: usize = 8;
/// The weight of the latest outcome in an acceptance rate.
const LEARNING_RATE: f32 = 0.1;
/// Drafting must promise to be quicker by this factor, since a smaller gain is within the noise of the tuning.
const MIN_GAIN: f32 = 1.03;
const MAX_MODEL_DRAFT_LENGTH: usize = 7;
/// A model's longer draft is chosen only if it is expected to be quicker by this factor.
const MIN_LENGTH_GAIN: f32 = 1.02;
/// Saving or restoring a recurrent state is taken to cost this share of a step with one token.
const STATE_COPY_COST: f32 = 0.1;

/// Where a draft token comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftSource {
    /// It followed an earlier occurrence of the text's last `match_length` tokens.
    Lookup { match_length: usize },
    /// It comes from a draft model, or from the engine's own prediction layer.
    Model,
    /// It only pads the batch to a size that is quicker.
    Padding,
}

#[derive(Debug, Clone, Copy)]
pub struct DraftToken {
    pub token: u32,
    pub source: DraftSource,
}

impl DraftToken {
    pub fn is_padding(self) -> bool {
        self.source == DraftSource::Padding
    }
}

/// How often each source's draft tokens have lately been accepted in one request, as moving averages.
pub struct AcceptanceRates {
    /// The rates after matches of 1, 2, 3 to 5, 6 to 11, and more tokens.
    lookup: [f32; 5],
    model: f32,
}

impl Default for AcceptanceRates {
    fn default() -> Self {
        // These are the rates that are assumed before any of the request's draft tokens has been checked.
        Self { lookup: [0.1, 0.25, 0.5, 0.75, 0.9], model: 0.65 }
    }
}

/// The index in [`AcceptanceRates::lookup`] for a match of this length.
fn lookup_bucket(match_length: usize) -> usize {
    match match_length {
        ..2 => 0,
        2 => 1,
        3..MIN_COPY_LENGTH => 2,
        MIN_COPY_LENGTH..MAX_MATCH_LENGTH => 3,
        _ => 4,
    }
}

impl AcceptanceRates {
    pub fn get(&self, source: DraftSource) -> f32 {
        match source {
            DraftSource::Lookup { match_length } => self.lookup[lookup_bucket(match_length)],
            DraftSource::Model => self.model,
            DraftSource::Padding => 0.0,
        }
    }

    pub fn update(&mut self, drafted: DraftToken, sampled_token: u32) {
        let rate = match drafted.source {
            DraftSource::Lookup { match_length } => &mut self.lookup[lookup_bucket(match_length)],
            DraftSource::Model => &mut self.model,
            DraftSource::Padding => return,
        };
        let outcome = if drafted.token == sampled_token { 1.0 } else { 0.0 };
        *rate += LEARNING_RATE * (outcome - *rate);
    }

    /// For each draft token, the chance that it and all before it are accepted.
    pub fn cumulative_chances(&self, draft: &[DraftToken]) -> Vec<f32> {
        let mut chances = Vec::with_capacity(draft.len());
        let mut chance = 1.0;
        for drafted in draft {
            chance *= self.get(drafted.source);
            chances.push(chance);
        }
        chances
    }
}

/// An earlier occurrence of the text's last tokens.
#[derive(Clone, Copy, Default)]
struct SuffixMatch {
    length: usize,
    /// The index of the token that follows the occurrence.
    end: usize,
}

/// Drafts the `count` tokens that followed the longest earlier occurrence of the text's end, or those with which a copy
/// goes on after an edit. A draft that reaches the end of the text repeats itself.
pub fn look_up(text: &[u32], count: usize) -> Vec<DraftToken> {
    let mut best = longest_match(text, 0..text.len());
    if best.length == 0 {
        return Vec::new();
    }
    if best.length < MIN_COPY_LENGTH {
        best = match_after_edit(text).unwrap_or(best);
    }
    // Each accepted token makes the match one longer.
    let following = text[best.end..].iter().cycle().zip(best.length..).take(count);
    following
        .map(|(token, match_length)| DraftToken {
            token: *token,
            source: DraftSource::Lookup { match_length },
        })
        .collect()
}

/// The longest match that ends at one of `ends`. Of several, it is the latest.
fn longest_match(text: &[u32], ends: Range<usize>) -> SuffixMatch {
    let mut best = SuffixMatch::default();
    for end in ends.rev().take(LOOKUP_WINDOW) {
        let pairs = text[..end].iter().rev().zip(text.iter().rev());
        let length = pairs.take(MAX_MATCH_LENGTH).take_while(|(earlier, latest)| earlier == latest).count();
        if length > best.length {
            best = SuffixMatch { length, end };
        }
        if length == MAX_MATCH_LENGTH {
            break;
        }
    }
    best
}

/// Finds a match just past the place where a recent copy broke off. However short the match is, it counts as part of
/// that copy, so its length is raised by [`MIN_COPY_LENGTH`].
fn match_after_edit(text: &[u32]) -> Option<SuffixMatch> {
    let recent_lengths = (0..text.len()).rev().take(MAX_EDIT_LENGTH);
    let copy = recent_lengths
        .map(|length| longest_match(&text[..length], 0..length))
        .find(|earlier| earlier.length >= MIN_COPY_LENGTH)?;
    let first_end = copy.end + 1;
    let resumed = longest_match(text, first_end..text.len().min(first_end + MAX_EDIT_LENGTH));
    if resumed.length == 0 {
        return None;
    }
    Some(SuffixMatch { length: MIN_COPY_LENGTH + resumed.length, end: resumed.end })
}

/// The length of a model's draft that gives the most tokens per time, if each of the batch's `lanes` drafts that many.
/// `relative_cost` is the time to draft a token, as a share of the time that the engine takes for one.
pub fn best_model_draft_length(
    acceptance_rate: f32,
    relative_cost: f32,
    lanes: usize,
    tuning: &Tuning,
) -> usize {
    let throughput = |length: usize| {
        let expected_tokens: f32 = (0..=length).map(|power| acceptance_rate.powi(power as i32)).sum();
        let draft_cost = (lanes * length) as f32 * relative_cost;
        expected_tokens / (tuning.step_cost(lanes * (1 + length)) + draft_cost)
    };
    let mut best = 0;
    for length in 1..=MAX_MODEL_DRAFT_LENGTH {
        if throughput(length) > MIN_LENGTH_GAIN * throughput(best) {
            best = length;
        }
    }
    best
}

/// How many of each lane's draft tokens to decode, for the most accepted tokens per time. `chances` has each lane's
/// cumulative chances, and the batch has `base_tokens` without any draft.
pub fn best_draft_counts(
    chances: &[Vec<f32>],
    base_tokens: usize,
    max_draft_tokens: usize,
    tuning: &Tuning,
) -> Vec<usize> {
    struct RankedToken {
        chance: f32,
        lane: usize,
    }
    let mut ranked = Vec::new();
    for (lane, lane_chances) in chances.iter().enumerate() {
        ranked.extend(lane_chances.iter().map(|chance| RankedToken { chance: *chance, lane }));
    }
    ranked.sort_by(|a, b| b.chance.total_cmp(&a.chance));

    let mut expected_tokens = base_tokens as f32;
    let mut best_throughput = MIN_GAIN * base_tokens as f32 / tuning.step_cost(base_tokens);
    let mut best_count = 0;
    for (token, count) in ranked.iter().zip(1..=max_draft_tokens) {
        expected_tokens += token.chance;
        let throughput = expected_tokens / tuning.step_cost(base_tokens + count);
        if throughput > best_throughput {
            best_throughput = throughput;
            best_count = count;
        }
    }
    let mut counts = vec![0; chances.len()];
    for token in &ranked[..best_count] {
        counts[token.lane] += 1;
    }
    counts
}

/// Like [`best_draft_counts`], for a recurrent model. All lanes get the same count, because llama.cpp would run lanes of
/// different lengths one after the other. A lane with more than `free_rewind` draft tokens needs a rewind point, and
/// after a rejection it decodes its accepted tokens again.
pub fn best_even_draft_count(
    chances: &[Vec<f32>],
    max_draft_tokens: usize,
    free_rewind: usize,
    tuning: &Tuning,
) -> usize {
    let lanes = chances.len();
    let shortest_draft = chances.iter().map(Vec::len).min().unwrap_or(0);
    // Beside other lanes, the repeated tokens need a pass of their own. Alone, they only lengthen the next step.
    let shared_cost = if lanes == 1 { 1.0 } else { 0.0 };
    let mut best_throughput = MIN_GAIN * lanes as f32 / tuning.step_cost(lanes);
    let mut best_count = 0;
    for count in 1..=shortest_draft.min(max_draft_tokens / lanes) {
        let mut expected_tokens = lanes as f32;
        let mut cost = tuning.step_cost(lanes * (1 + count));
        for lane_chances in chances {
            let accepted: f32 = lane_chances[..count].iter().sum();
            expected_tokens += accepted;
            if count > free_rewind {
                let rejection_chance = 1.0 - lane_chances[count - 1];
                let repeat_cost = tuning.step_cost(2 + accepted as usize) - shared_cost;
                cost += STATE_COPY_COST + rejection_chance * (STATE_COPY_COST + repeat_cost);
            }
        }
        if expected_tokens / cost > best_throughput {
            best_throughput = expected_tokens / cost;
            best_count = count;
        }
    }
    best_count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tuning(step_costs: &[f64]) -> Tuning {
        Tuning { step_costs: step_costs.into(), ..Tuning::unmeasured(1) }
    }

    #[test]
    fn a_lookup_follows_the_longest_match_and_wraps_around() {
        let draft = |text: &[u32]| look_up(text, 4).iter().map(|drafted| drafted.token).collect::<Vec<_>>();
        assert_eq!(draft(&[1, 2, 3, 4, 9, 2, 8, 1, 2]), [3, 4, 9, 2]);
        assert_eq!(draft(&[5, 6, 5]), [6, 5, 6, 5]);
        assert!(draft(&[1, 2, 3]).is_empty());
        assert!(draft(&[1]).is_empty());
    }

    #[test]
    fn a_copy_is_followed_across_an_edit() {
        // The text has its 9 twice, and the later one would mislead.
        let text = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 9, 19];
        for edited in [&[50, 8, 9][..], &[50, 51, 52, 9], &[9], &[7, 50, 8, 9]] {
            let first = look_up(&[&text[..], &text[..6], edited].concat(), 2)[0];
            assert_eq!(first.token, 10, "{edited:?}");
            assert!(matches!(first.source, DraftSource::Lookup { match_length: 6..12 }), "{edited:?}");
        }
        assert_eq!(look_up(&[&text[..], &text[..3], &[50, 9]].concat(), 1)[0].token, 19);
    }

    #[test]
    fn draft_tokens_are_decoded_only_while_they_pay() {
        let draft = [DraftToken { token: 1, source: DraftSource::Lookup { match_length: 12 } }; 3];
        let count = |rates: &AcceptanceRates, costs| {
            best_draft_counts(&[rates.cumulative_chances(&draft)], 1, 99, &tuning(costs))[0]
        };
        let mut rates = AcceptanceRates::default();
        assert_eq!(count(&rates, &[1.0, 1.3, 1.6, 1.9]), 3);
        assert_eq!(count(&rates, &[1.0, 2.0, 3.0, 4.0]), 0);
        for _ in 0..12 {
            rates.update(draft[0], 2);
        }
        assert_eq!(count(&rates, &[1.0, 1.3, 1.6, 1.9]), 0);
    }

    #[test]
    fn a_recurrent_model_drafts_less_if_a_rejection_repeats_tokens() {
        let tuning = tuning(&[1.0, 1.3, 1.6, 1.9]);
        let count =
            |chances: &[f32], free_rewind| best_even_draft_count(&[chances.into()], 99, free_rewind, &tuning);
        assert_eq!(count(&[0.5, 0.25, 0.12], 3), 1);
        assert_eq!(count(&[0.5, 0.25, 0.12], 0), 0);
        assert_eq!(count(&[0.95, 0.9, 0.85], 0), 3);
    }

    #[test]
    fn a_batch_is_padded_to_a_quicker_size() {
        let tuning = tuning(&[1.0, 1.6, 2.2, 1.5, 2.1, 2.7]);
        assert_eq!(best_draft_counts(&[vec![0.0; 3]], 3, 99, &tuning), [1]);
    }
}
