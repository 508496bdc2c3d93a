//! How much of the KV cache a request takes if all its replies get as long as they may.

use crate::{Capabilities, Load};

/// What a request holds while it runs.
#[derive(Clone, Copy)]
pub struct KvReservation {
    pub slots: usize,
    /// The KV cache is divided into `batch_size` equal shares. The request holds this many of them.
    pub kv_shares: usize,
}

/// Computes one request's use of the KV cache. Each reply or beam that runs at the same time is a lane.
pub struct KvQuota {
    pub load: Load,
    pub capabilities: Capabilities,
    pub use_cache: bool,
    pub prompt_length: usize,
    pub beams: usize,
}

/// The most cells that a request holds in one pool.
struct PoolDemand {
    pool_cells: usize,
    /// The cells that all lanes have in common.
    shared_cells: usize,
    cells_per_lane: usize,
}

impl KvQuota {
    /// How many lanes the whole cache holds, with replies of this length.
    pub fn max_lanes(&self, reply_length: usize) -> usize {
        if !self.capabilities.is_pooled {
            return self.load.batch_size;
        }
        let lanes_in_pool =
            |demand: PoolDemand| (demand.pool_cells - demand.shared_cells).checked_div(demand.cells_per_lane);
        self.demands(reply_length).into_iter().filter_map(lanes_in_pool).min().unwrap_or(1)
    }

    /// Bisects for the longest reply with which this many lanes fit, below a length that is known to be `too_long`.
    /// The result is 0 if there is none.
    pub fn longest_reply(&self, lanes: usize, mut too_long: usize) -> usize {
        let mut longest = 0;
        while longest + 1 < too_long {
            let middle = longest.midpoint(too_long);
            if self.max_lanes(middle) >= lanes {
                longest = middle;
            } else {
                too_long = middle;
            }
        }
        longest
    }

    /// How many of the `batch_size` shares the lanes take, in the pool where they take the most.
    pub fn shares(&self, lanes: usize, reply_length: usize) -> usize {
        if !self.capabilities.is_pooled {
            return lanes;
        }
        let shares_in_pool = |demand: PoolDemand| {
            let cells = demand.shared_cells + lanes * demand.cells_per_lane;
            cells.div_ceil(demand.pool_cells / self.load.batch_size)
        };
        self.demands(reply_length).into_iter().map(shares_in_pool).max().unwrap_or(1)
    }

    /// The demand on each pool that the request uses.
    fn demands(&self, reply_length: usize) -> Vec<PoolDemand> {
        let mut demands = self.cell_demands(reply_length);
        if let Some(window) = self.capabilities.window {
            // Lanes never share a window, and the windows have at most as many cells as the other layers.
            let cells_per_lane = window.min(self.prompt_length + reply_length);
            demands.push(PoolDemand { pool_cells: self.load.cells(), shared_cells: 0, cells_per_lane });
        }
        demands
    }

    /// With LongRoPE, a text that starts within the original length and ends past it moves from the short pool to the
    /// long one.
    fn cell_demands(&self, reply_length: usize) -> Vec<PoolDemand> {
        // Lanes share the prompt's cells only if none of them may have to read the prompt again.
        let shares_prompt = self.use_cache && (self.beams > 1 || !self.capabilities.has_state());
        let short_length = match self.capabilities.short_rope_length {
            Some(short_length) if self.prompt_length <= short_length => short_length,
            _ => return vec![self.demand(self.load, reply_length, shares_prompt)],
        };
        let short_pool = Load { sequence_length: short_length, ..self.load };
        let longest_short_reply = short_length - self.prompt_length;
        if reply_length <= longest_short_reply {
            return vec![self.demand(short_pool, reply_length, shares_prompt)];
        }
        // Each lane that crosses into the long pool reads its text again. A lane that then starts another reply reads
        // the prompt again in the short pool, which beams never do.
        let short_demand = self.demand(short_pool, longest_short_reply, shares_prompt && self.beams > 1);
        let long_demand = self.demand(self.load, reply_length, false);
        vec![short_demand, long_demand]
    }

    fn demand(&self, pool: Load, reply_length: usize, shares_prompt: bool) -> PoolDemand {
        let shared_cells = if shares_prompt { self.prompt_length } else { 0 };
        let cells_per_lane = self.prompt_length - shared_cells + reply_length;
        PoolDemand { pool_cells: pool.cells(), shared_cells, cells_per_lane }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KvCache;

    /// The pool has 4 shares of 2,048 cells.
    fn quota(short_rope_length: Option<usize>, prompt_length: usize, beams: usize) -> KvQuota {
        let capabilities = Capabilities {
            slots: 16,
            max_positions: 2048,
            is_pooled: true,
            window: None,
            is_recurrent: false,
            recurrent_rewind: 0,
            can_shift: false,
            short_rope_length,
        };
        let load = Load::new(4, 2048, KvCache::Float16);
        KvQuota { load, capabilities, use_cache: true, prompt_length, beams }
    }

    #[test]
    fn lanes_hold_their_prompt_once() {
        let quota = quota(None, 1192, 16);
        assert_eq!(quota.max_lanes(700), 10);
        assert_eq!(quota.shares(2, 700), 2);
        assert_eq!(quota.longest_reply(16, 700), 7000 / 16);
    }

    #[test]
    fn beams_share_their_prompt_but_not_its_window() {
        let mut quota = quota(None, 1500, 16);
        quota.capabilities.window = Some(1024);
        assert_eq!(quota.max_lanes(10), 8);
        assert_eq!(quota.shares(4, 10), 2);
    }

    #[test]
    fn short_texts_are_held_to_the_smaller_pool_of_long_rope() {
        let short = quota(Some(512), 48, 1);
        assert_eq!(short.max_lanes(400), 5);
        assert_eq!(short.shares(2, 400), 2);
        assert_eq!(quota(Some(512), 513, 1).shares(2, 400), 1);
    }

    #[test]
    fn lanes_that_cross_the_original_length_each_hold_the_prompt() {
        assert_eq!(quota(Some(512), 500, 1).max_lanes(13), 4);
        let beams = quota(Some(512), 500, 16);
        assert_eq!(beams.max_lanes(524), 8);
        assert_eq!(beams.longest_reply(16, 524), 12);
        assert_eq!(beams.longest_reply(10, 524), 8192 / 10 - 500);
        assert_eq!(quota(Some(512), 512, 16).max_lanes(512), 8);
    }
}
