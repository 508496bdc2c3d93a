//! How much of the KV cache a request takes if all its replies get as long as they may.

use crate::{Abilities, Load};

/// One request's claim on a server's KV cache. Each of its replies or beams is a lane.
pub struct Quota {
    pub load: Load,
    pub abilities: Abilities,
    pub use_cache: bool,
    /// The prompt's length.
    pub prompt: usize,
    pub beams: usize,
}

/// The most cells that a request holds in one pool.
struct Demand {
    /// The pool's size.
    pool: usize,
    /// Cells that all lanes have in common.
    shared: usize,
    per_lane: usize,
}

impl Quota {
    /// How many lanes the whole cache holds, with replies of this length.
    pub fn most_lanes(&self, reply: usize) -> usize {
        if !self.abilities.cuts {
            return self.load.batch_size;
        }
        let lanes = |demand: Demand| (demand.pool - demand.shared).checked_div(demand.per_lane);
        self.demands(reply).into_iter().filter_map(lanes).min().unwrap_or(1)
    }

    /// The longest reply with which so many lanes fit, given a length with which they do not. 0 if there is none.
    pub fn longest_reply(&self, lanes: usize, mut too_long: usize) -> usize {
        let mut longest = 0;
        while longest + 1 < too_long {
            let middle = longest.midpoint(too_long);
            if self.most_lanes(middle) >= lanes {
                longest = middle;
            } else {
                too_long = middle;
            }
        }
        longest
    }

    /// How many of the `batch_size` shares the lanes take, in the pool where that is the most.
    pub fn seats(&self, lanes: usize, reply: usize) -> usize {
        if !self.abilities.cuts {
            return lanes;
        }
        let seats = |demand: Demand| {
            (demand.shared + lanes * demand.per_lane).div_ceil(demand.pool / self.load.batch_size)
        };
        self.demands(reply).into_iter().map(seats).max().unwrap_or(1)
    }

    /// With LongRoPE, a text that starts within the original length and ends past it is in one pool after the other.
    fn demands(&self, reply: usize) -> Vec<Demand> {
        // Lanes hold the prompt once only if none of them may have to read it again.
        let shares = self.use_cache && (self.beams > 1 || self.prompt + reply <= self.abilities.savable);
        let Some(short_length) = self.abilities.short_rope_length.filter(|short| self.prompt <= *short)
        else {
            return vec![self.demand(self.load, reply, shares)];
        };
        let short = Load { sequence_length: short_length, ..self.load };
        let room = short_length - self.prompt;
        if reply <= room {
            return vec![self.demand(short, reply, shares)];
        }
        // Each lane that crosses reads its text again. So does one that then starts another reply, as no beam does.
        vec![self.demand(short, room, shares && self.beams > 1), self.demand(self.load, reply, false)]
    }

    fn demand(&self, pool: Load, reply: usize, shares_prompt: bool) -> Demand {
        let shared = if shares_prompt { self.prompt } else { 0 };
        Demand { pool: pool.cells(), shared, per_lane: self.prompt - shared + reply }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KvCache;

    /// The pool has 4 shares of 2,048 cells.
    fn quota(short_rope_length: Option<usize>, prompt: usize, beams: usize) -> Quota {
        let abilities = Abilities {
            slots: 16,
            positions: 2048,
            savable: usize::MAX,
            cuts: true,
            shifts: false,
            short_rope_length,
        };
        Quota { load: Load::new(4, 2048, KvCache::Float16), abilities, use_cache: true, prompt, beams }
    }

    #[test]
    fn lanes_hold_their_prompt_once() {
        let quota = quota(None, 1192, 16);
        assert_eq!(quota.most_lanes(700), 10);
        assert_eq!(quota.seats(2, 700), 2);
        assert_eq!(quota.longest_reply(16, 700), 7000 / 16);
    }

    #[test]
    fn short_texts_are_held_to_the_smaller_pool_of_long_rope() {
        let short = quota(Some(512), 48, 1);
        assert_eq!(short.most_lanes(400), 5);
        assert_eq!(short.seats(2, 400), 2);
        assert_eq!(quota(Some(512), 513, 1).seats(2, 400), 1);
    }

    #[test]
    fn lanes_that_cross_the_original_length_each_hold_the_prompt() {
        assert_eq!(quota(Some(512), 500, 1).most_lanes(13), 4);
        let beams = quota(Some(512), 500, 16);
        assert_eq!(beams.most_lanes(524), 8);
        assert_eq!(beams.longest_reply(16, 524), 12);
        assert_eq!(beams.longest_reply(10, 524), 8192 / 10 - 500);
        assert_eq!(quota(Some(512), 512, 16).most_lanes(512), 8);
    }
}
