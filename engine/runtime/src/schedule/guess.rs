//! Speculation. A guess counts only where the token that is sampled equals it, so replies keep their distribution.
//! No clock is read: a request that runs alone always takes the same steps.

use crate::Tuning;

pub const MAX_GUESSES: usize = 15;
/// How far back a lookup goes, and the longest match that it tells apart.
const REACH: usize = 1 << 15;
const LONGEST: usize = 12;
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

/// What followed the latest of the longest matches with the text's end.
pub fn look_up(tokens: &[u32], count: usize) -> Vec<Guess> {
    let (mut length, mut end) = (0, 0);
    for at in (tokens.len().saturating_sub(REACH).max(1)..tokens.len()).rev() {
        let pairs = tokens[..at].iter().rev().zip(tokens.iter().rev());
        let matched = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
        if matched > length {
            (length, end) = (matched, at);
        }
        if length == LONGEST {
            break;
        }
    }
    let kind = |matched| [2, 3, 6, LONGEST].iter().filter(|least| matched >= **least).count();
    let following = tokens[end..].iter().cycle().zip(length..).take(if length > 0 { count } else { 0 });
    following.map(|(token, matched)| Guess { token: *token, kind: Some(kind(matched)) }).collect()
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
