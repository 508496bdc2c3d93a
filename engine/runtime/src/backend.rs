use enginery_model::Problem;

/// One token of one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub token: u32,
    pub position: usize,
    pub slot: usize,
    pub wants_logits: bool,
}

/// A model with a KV cache of several slots.
pub trait Backend: Send {
    /// The most entries that one `decode` takes.
    fn max_entries(&self) -> usize;

    fn decode(&mut self, entries: &[Entry]) -> Result<(), Problem>;

    /// The logits after the entry with this index in the last `decode`, which must have wanted them.
    fn logits(&mut self, index: usize) -> Result<&[f32], Problem>;

    /// Empties a slot.
    fn forget(&mut self, slot: usize);
}
