//! Guesses from a smaller model with the same vocabulary.

use enginery_model::Problem;

use super::guess::{DRAFTED, Guess};
use super::prefix::common;
use crate::search::scored;
use crate::{Backend, Entry, Tuning};

/// A draft that does not pay is still asked once in this many steps, as the text may have become easier.
const PROBE_STEPS: usize = 48;
/// The draft stops after a token that it finds less likely.
const SURE: f32 = 0.35;

pub struct Draft {
    backend: Box<dyn Backend>,
    vocabulary: usize,
    /// The longest text that it follows.
    length: usize,
    /// The time of one of its tokens, as a share of the engine's.
    cost: f32,
    /// For each slot, its tokens, and for how many steps it has been idle.
    slots: Vec<(Vec<u32>, usize)>,
}

impl Draft {
    pub fn new(backend: Box<dyn Backend>, vocabulary: usize, length: usize, cost: f32) -> Self {
        let abilities = backend.abilities();
        let slots = vec![Default::default(); if abilities.cuts { abilities.slots } else { 0 }];
        Self { backend, vocabulary, length, cost, slots }
    }

    pub(super) fn forget(&mut self, slot: usize) {
        if let Some(own) = self.slots.get_mut(slot) {
            *own = Default::default();
            self.backend.forget(slot);
        }
    }

    /// How many guesses pay at these odds, if each of so many lanes makes them.
    pub(super) fn depth(&self, odds: f32, lanes: usize, tuning: &Tuning) -> usize {
        let rate = |depth: usize| {
            let tokens: f32 = (0..=depth).map(|power| odds.powi(power as i32)).sum();
            tokens / (tuning.cost(lanes * (1 + depth)) + (lanes * depth) as f32 * self.cost)
        };
        (1..8).fold(0, |best, depth| if rate(depth) > 1.02 * rate(best) { depth } else { best })
    }

    /// Up to `depth` tokens after these. A draft that fails only makes no guess.
    pub(super) fn guess(&mut self, slot: usize, tokens: &[u32], depth: usize) -> Vec<Guess> {
        let Some((_, idle)) = self.slots.get_mut(slot) else { return Vec::new() };
        *idle += 1;
        let fits = tokens.len() + depth < self.length;
        if !fits || (depth == 0 && *idle < PROBE_STEPS) {
            return Vec::new();
        }
        self.run(slot, tokens, depth.max(1)).unwrap_or_else(|_| {
            self.forget(slot);
            Vec::new()
        })
    }

    fn run(&mut self, slot: usize, tokens: &[u32], depth: usize) -> Result<Vec<Guess>, Problem> {
        let (held, idle) = &mut self.slots[slot];
        let kept = common(held, tokens).min(tokens.len() - 1);
        // A sliding window cannot go back far.
        let is_lost = held.len() > self.backend.abilities().savable && held.len() - kept > 8;
        held.truncate(if is_lost { 0 } else { kept });
        self.backend.truncate(slot, held.len());
        // A long prompt is read over several steps, so that it stalls no other reply.
        let mut next: Vec<u32> =
            tokens[held.len()..].iter().copied().take(self.backend.max_entries().min(256)).collect();
        let mut guesses = Vec::new();
        loop {
            let end = held.len() + next.len();
            let entries = next.iter().zip(held.len()..).map(|(token, position)| Entry {
                token: if (*token as usize) < self.vocabulary { *token } else { 0 },
                position,
                slot,
                wants_logits: position + 1 == end && end >= tokens.len(),
            });
            self.backend.decode(&entries.collect::<Vec<_>>())?;
            held.extend(&next);
            if end < tokens.len() {
                return Ok(guesses);
            }
            let (token, logprob) = scored(self.backend.logits(next.len() - 1)?, 0, 1)?.likeliest[0];
            guesses.push(Guess { token, kind: Some(DRAFTED) });
            (next, *idle) = (vec![token], 0);
            if guesses.len() == depth || logprob.exp() < SURE {
                return Ok(guesses);
            }
        }
    }
}
