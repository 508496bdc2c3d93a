use std::ops::Range;

use enginery_model::Problem;

/// One token of one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub token: u32,
    pub position: usize,
    pub slot: usize,
    pub wants_logits: bool,
}

/// What a backend's KV cache can do.
#[derive(Debug, Clone, Copy)]
pub struct Abilities {
    pub slots: usize,
    /// The most tokens that the model can attend to.
    pub positions: usize,
    /// The longest slot that can be saved: a sliding window loses what it has passed.
    pub savable: usize,
    /// The slots draw on one pool, and a part of one can be dropped, saved and restored.
    /// A recurrent model's state has no parts.
    pub cuts: bool,
    pub shifts: bool,
    /// The longest text that gets LongRoPE's short factors, if longer ones are served too. Such texts have a KV cache of
    /// their own, with this length for each of the `batch_size` sequences.
    pub short_rope_length: Option<usize>,
}

impl Abilities {
    /// Whether a text of this length is past [`Self::short_rope_length`].
    pub fn has_long_factors(&self, text_length: usize) -> bool {
        self.short_rope_length.is_some_and(|short| text_length > short)
    }

    /// How many tokens a text of this length can grow by before all its keys must be computed again.
    pub fn room_with_same_factors(&self, text_length: usize) -> usize {
        self.short_rope_length.and_then(|short| short.checked_sub(text_length)).unwrap_or(usize::MAX)
    }
}

/// A model with a KV cache of several slots.
pub trait Backend: Send {
    /// The most entries that one `decode` takes.
    fn max_entries(&self) -> usize;

    /// Tells how long the text is of which a slot is about to get more. True if the slot has lost what it held, and must
    /// be filled again: with LongRoPE, every key depends on whether the text is past the original length.
    fn prepare(&mut self, _slot: usize, _text_length: usize) -> bool {
        false
    }

    fn decode(&mut self, entries: &[Entry]) -> Result<(), Problem>;

    /// The logits after the entry with this index in the last `decode`, which must have wanted them.
    fn logits(&mut self, index: usize) -> Result<&[f32], Problem>;

    /// Empties a slot.
    fn forget(&mut self, slot: usize);

    fn abilities(&self) -> Abilities;

    /// Makes `to` hold what `from` holds. With `cuts`, that takes no room.
    fn share(&mut self, from: usize, to: usize);

    /// Keeps a slot's first positions. Needs `cuts`.
    fn truncate(&mut self, slot: usize, length: usize);

    /// A copy of these positions. Needs `cuts`.
    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>>;

    /// Adds what was saved to a slot that ends where it starts, and is prepared for the same factors. False if there is no room.
    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool;

    /// Drops these positions, and moves the later ones up. Needs `shifts`, and a slot that shares nothing.
    fn shift(&mut self, slot: usize, dropped: Range<usize>);

    /// Decodes with this LoRA adapter from now on.
    fn adapt(&mut self, adapter: Option<usize>) -> Result<(), Problem>;
}
