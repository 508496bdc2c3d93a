//! The interface between the scheduler and the library that runs the model.
//!
//! A backend's KV cache has numbered slots, each of which holds one sequence. A cell is the space for one token.

use std::ops::Range;

use enginery_model::Problem;

/// One token of a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchEntry {
    pub token: u32,
    pub position: usize,
    pub slot: usize,
    pub wants_logits: bool,
}

/// What a backend's KV cache can do.
#[derive(Debug, Clone, Copy)]
pub struct Capabilities {
    pub slots: usize,
    /// The most tokens that the model can attend to.
    pub max_positions: usize,
    /// The longest sequence that can be saved. A sliding window loses the tokens that it has passed.
    pub max_savable_length: usize,
    /// Whether all slots take their cells from one pool, so that a part of a sequence can be dropped, saved and
    /// restored. This is false for a recurrent model, whose state has no parts.
    pub is_pooled: bool,
    /// Whether [`Backend::shift`] works.
    pub can_shift: bool,
    /// The longest text that gets LongRoPE's short factors, if longer ones are served too. Such texts have a KV cache
    /// of their own, with this length for each of the `batch_size` sequences.
    pub short_rope_length: Option<usize>,
}

impl Capabilities {
    /// Whether a text of this length is past [`Self::short_rope_length`].
    pub fn has_long_factors(&self, text_length: usize) -> bool {
        self.short_rope_length.is_some_and(|short_length| text_length > short_length)
    }

    /// How many tokens a text of this length can grow by before all its keys must be computed again.
    pub fn tokens_until_rope_switch(&self, text_length: usize) -> usize {
        match self.short_rope_length {
            Some(short_length) if text_length <= short_length => short_length - text_length,
            _ => usize::MAX,
        }
    }
}

/// A model with a KV cache of several slots.
pub trait Backend: Send {
    /// The most entries that one `decode` takes.
    fn max_entries(&self) -> usize;

    /// Announces the full length of the text that is about to be decoded in a slot. Returns true if that has emptied
    /// the slot: with LongRoPE, every key depends on whether the text is past the original length.
    fn prepare(&mut self, _slot: usize, _text_length: usize) -> bool {
        false
    }

    /// Runs the model on one batch, and adds the batch's tokens to their slots.
    fn decode(&mut self, entries: &[BatchEntry]) -> Result<(), Problem>;

    /// The logits after the entry with this index in the last `decode`. The entry must have asked for them.
    fn logits(&mut self, index: usize) -> Result<&[f32], Problem>;

    /// Empties a slot.
    fn clear_slot(&mut self, slot: usize);

    fn capabilities(&self) -> Capabilities;

    /// Replaces the sequence in `to` by the one in `from`. In a pooled cache, the two share their cells.
    fn copy_slot(&mut self, from: usize, to: usize);

    /// Keeps only a slot's first `length` positions. The cache must be pooled.
    fn truncate(&mut self, slot: usize, length: usize);

    /// Serializes the keys and values at these positions. The cache must be pooled.
    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>>;

    /// Appends saved positions to a slot, and returns false if the cache is too full. The slot must end where they
    /// start, and be prepared for the same LongRoPE factors.
    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool;

    /// Drops these positions, and moves the later ones into the gap. It needs [`Capabilities::can_shift`], and a slot
    /// that shares no cells.
    fn shift(&mut self, slot: usize, dropped: Range<usize>);

    /// Selects the LoRA adapter for the following batches.
    fn set_adapter(&mut self, adapter: Option<usize>) -> Result<(), Problem>;
}
