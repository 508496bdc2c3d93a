//! The interface between the scheduler and the library that runs the model.
//!
//! A backend's KV cache has numbered slots, each of which holds one sequence. A cell is the space for one token.
//!
//! Some models also have a *state* for each sequence: the contents of their recurrent layers and of their sliding
//! windows. A cell never changes, but the state is overwritten as the text grows. So such a sequence can go on only from
//! a length at which its state was saved.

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
    /// Whether all slots take their cells from one pool, so that a sequence can be saved and restored in parts.
    pub is_pooled: bool,
    /// The size of the model's sliding window, if a text can outgrow it.
    pub window: Option<usize>,
    pub is_recurrent: bool,
    /// How many of a step's last tokens the recurrent layers can drop without a rewind point. This needs a step in which
    /// all slots have the same number of tokens.
    pub recurrent_rewind: usize,
    /// Whether [`Backend::shift`] works.
    pub can_shift: bool,
    /// The longest text that gets LongRoPE's short factors, if longer ones are served too. Such texts have a KV cache
    /// of their own, with this length for each of the `batch_size` sequences.
    pub short_rope_length: Option<usize>,
}

impl Capabilities {
    /// Whether a sequence has a state beside its cells.
    pub fn has_state(&self) -> bool {
        self.is_recurrent || self.window.is_some()
    }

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

    /// Drafts up to `length` tokens with the model's own prediction layer, if the backend runs one. The slot must hold
    /// all of `text` but its last token.
    fn predict(&mut self, _slot: usize, _text: &[u32], _length: usize) -> Vec<u32> {
        Vec::new()
    }

    /// Empties a slot.
    fn clear_slot(&mut self, slot: usize);

    fn capabilities(&self) -> Capabilities;

    /// Replaces the sequence in `to` by the one in `from`. In a pooled cache, the two share their cells.
    fn copy_slot(&mut self, from: usize, to: usize);

    /// Drops all but a slot's first `length` positions, and returns how many are left. If the state cannot go back to
    /// `length`, the slot goes back to its rewind point, or else to 0. The caller must then decode the rest again.
    #[must_use]
    fn truncate(&mut self, slot: usize, length: usize) -> usize;

    /// Copies a slot's state, so that one later `truncate` can go back to the slot's present length.
    fn set_rewind_point(&mut self, slot: usize);

    /// Serializes the cells at these positions, without the state. The cache must be pooled.
    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>>;

    /// Serializes a slot's state as it is now.
    fn save_state(&mut self, slot: usize) -> Option<Vec<u8>>;

    /// Gives a slot the state that was saved at this length, and returns false if that fails. The slot must have the
    /// cells up to there, and loses any later ones.
    fn restore_state(&mut self, slot: usize, length: usize, saved: &[u8]) -> bool;

    /// About how many bytes all of a slot's cells and its state take once they are saved.
    fn saved_bytes(&mut self, slot: usize) -> u64;

    /// Appends saved positions to a slot, and returns false if the cache is too full. The slot must end where they
    /// start, and be prepared for the same LongRoPE factors.
    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool;

    /// Drops these positions, and moves the later ones into the gap. It needs [`Capabilities::can_shift`], and a slot
    /// that shares no cells.
    fn shift(&mut self, slot: usize, dropped: Range<usize>);

    /// Selects the LoRA adapter for the following batches.
    fn set_adapter(&mut self, adapter: Option<usize>) -> Result<(), Problem>;
}
