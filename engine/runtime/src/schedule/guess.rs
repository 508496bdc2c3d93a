//! Speculation. A guess counts only where the token that is sampled equals it, so replies keep their distribution.
//! No clock is read: a request that runs alone always takes the same steps.

use std::ops::Range;

use crate::Tuning;

pub const MAX_GUESSES: usize = 15;
/// How far back a lookup goes, and the longest match that it tells apart.
const REACH: usize = 1 << 15;
const LONGEST: usize = 12;
/// A match of so many tokens is a copy, which is followed across an edit of up to so many.
const COPY: usize = 6;
const EDIT: usize = 8;
/// How often a guess is right at first: after matches of 1, 2, 3 to 5, 6 to 11 and more tokens, and from a draft.
const PRIORS: [f32; 6] = [0.1, 0.25, 0.5, 0.75, 0.9, 0.65];
pub const DRAFTED: usize = 5;
/// The weight of the latest outcome.
const LEARNING: f32 = 0.1;

#[derive(Debug, Clone, Copy)]
pub struct Guess {
    pub token: u32,
    /// An index of [`PRIORS`]. `None` only fills a step up to a size that is quicker.
    pub kind: Option<usize>,
}

/// How often each kind of guess has lately been right for one request.
pub struct Odds([f32; 6]);

impl Default for Odds {
    fn default() -> Self {
        Self(PRIORS)
    }
}

impl Odds {
    pub fn of(&self, kind: Option<usize>) -> f32 {
        kind.map_or(0.0, |kind| self.0[kind])
    }

    pub fn learn(&mut self, guess: Guess, token: u32) {
        if let Some(kind) = guess.kind {
            self.0[kind] += LEARNING * (f32::from(guess.token == token) - self.0[kind]);
        }
    }

    /// For each guess, the chance that it and all before it are right.
    pub fn chances(&self, guesses: &[Guess]) -> Vec<f32> {
        let chances = guesses.iter().scan(1.0, |chance, guess| {
            *chance *= self.of(guess.kind);
            Some(*chance)
        });
        chances.collect()
    }
}

/// What followed the latest of the longest matches with the text's end, or where a copy goes on after an edit.
pub fn look_up(tokens: &[u32], count: usize) -> Vec<Guess> {
    let mut found = longest_match(tokens, 0..tokens.len());
    if (1..COPY).contains(&found.0) {
        found = resumed_match(tokens).unwrap_or(found);
    }
    let (length, end) = found;
    let kind = |matched| [2, 3, COPY, LONGEST].iter().filter(|least| matched >= **least).count();
    let following = tokens[end..].iter().cycle().zip(length..).take(if length > 0 { count } else { 0 });
    following.map(|(token, matched)| Guess { token: *token, kind: Some(kind(matched)) }).collect()
}

/// Its length, and the one of `ends` at which it ends.
fn longest_match(tokens: &[u32], ends: Range<usize>) -> (usize, usize) {
    let mut best = (0, 0);
    for end in ends.rev().take(REACH) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
        best = if length > best.0 { (length, end) } else { best };
        if length == LONGEST {
            break;
        }
    }
    best
}

/// A match just behind the place where a copy broke off. It counts as part of that copy, however short it is.
fn resumed_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let mut earlier = (0..tokens.len()).rev().take(EDIT).map(|end| longest_match(&tokens[..end], 0..end));
    let (_, left) = earlier.find(|(length, _)| *length >= COPY)?;
    let (length, end) = longest_match(tokens, left + 1..tokens.len().min(left + 1 + EDIT));
    (length > 0).then_some((COPY + length, end))
}

/// How many of each lane's guesses give the most tokens in the least time. The step has `certain` tokens without them.
pub fn worthwhile(chances: &[Vec<f32>], certain: usize, room: usize, tuning: &Tuning) -> Vec<usize> {
    let lanes = chances.iter().enumerate();
    let mut all: Vec<_> =
        lanes.flat_map(|(lane, own)| own.iter().map(move |chance| (*chance, lane))).collect();
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    // A gain within the tuning's noise is none.
    let (mut tokens, mut best) = (certain as f32, (1.03 * certain as f32 / tuning.cost(certain), 0));
    for ((chance, _), count) in all.iter().zip(1..=room) {
        tokens += chance;
        let rate = tokens / tuning.cost(certain + count);
        best = if rate > best.0 { (rate, count) } else { best };
    }
    let mut counts = vec![0; chances.len()];
    all[..best.1].iter().for_each(|(_, lane)| counts[*lane] += 1);
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tuning(step_costs: &[f64]) -> Tuning {
        Tuning { step_costs: step_costs.into(), ..Tuning::usual(1) }
    }

    #[test]
    fn a_lookup_follows_the_longest_match_and_goes_round() {
        let tokens = |text: &[u32]| look_up(text, 4).iter().map(|guess| guess.token).collect::<Vec<_>>();
        assert_eq!(tokens(&[1, 2, 3, 4, 9, 2, 8, 1, 2]), [3, 4, 9, 2]);
        assert_eq!(tokens(&[5, 6, 5]), [6, 5, 6, 5]);
        assert!(tokens(&[1, 2, 3]).is_empty() && tokens(&[1]).is_empty());
    }

    #[test]
    fn a_copy_is_followed_across_an_edit() {
        // The text has its 9 twice, and the later one would mislead.
        let text = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 9, 19];
        for edited in [&[50, 8, 9][..], &[50, 51, 52, 9], &[9], &[7, 50, 8, 9]] {
            let guesses = look_up(&[&text[..], &text[..6], edited].concat(), 2);
            assert_eq!((guesses[0].token, guesses[0].kind), (10, Some(3)), "{edited:?}");
        }
        assert_eq!(look_up(&[&text[..], &text[..3], &[50, 9]].concat(), 1)[0].token, 19);
    }

    #[test]
    fn guesses_are_made_only_while_they_pay() {
        let (mut odds, guesses) = (Odds::default(), [Guess { token: 1, kind: Some(4) }; 3]);
        let count = |odds: &Odds, costs| worthwhile(&[odds.chances(&guesses)], 1, 99, &tuning(costs))[0];
        assert_eq!(count(&odds, &[1.0, 1.3, 1.6, 1.9]), 3);
        assert_eq!(count(&odds, &[1.0, 2.0, 3.0, 4.0]), 0);
        (0..12).for_each(|_| odds.learn(guesses[0], 2));
        assert_eq!(count(&odds, &[1.0, 1.3, 1.6, 1.9]), 0);
    }

    #[test]
    fn a_step_is_filled_up_to_a_quicker_size() {
        assert_eq!(worthwhile(&[vec![0.0; 3]], 3, 99, &tuning(&[1.0, 1.6, 2.2, 1.5, 2.1, 2.7])), [1]);
    }
}
