//! A backend for tests. It keeps the tokens themselves in place of keys and values, and checks how it is called.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use enginery_model::Problem;

use crate::{Backend, BatchEntry, Capabilities};

pub const VOCABULARY_SIZE: usize = 200;
pub const MAX_ENTRIES: usize = 100;
/// A batch with this token fails.
pub const FAILING_TOKEN: u32 = 199;

/// Gives the token that follows a text.
pub type FakeModel = fn(&[u32]) -> u32;

/// What a test can inspect after the scheduler has taken the backend.
#[derive(Default)]
pub struct FakeState {
    pub slots: Vec<Vec<u32>>,
    /// All batches so far, except the empty ones.
    pub batches: Vec<Vec<BatchEntry>>,
}

pub struct FakeBackend {
    pub state: Arc<Mutex<FakeState>>,
    model: FakeModel,
    logits: Vec<Option<Vec<f32>>>,
}

impl FakeBackend {
    pub fn new(model: FakeModel, slots: usize) -> Self {
        let state = FakeState { slots: vec![Vec::new(); slots], batches: Vec::new() };
        Self { state: Arc::new(Mutex::new(state)), model, logits: Vec::new() }
    }
}

impl Backend for FakeBackend {
    fn max_entries(&self) -> usize {
        MAX_ENTRIES
    }

    fn decode(&mut self, entries: &[BatchEntry]) -> Result<(), Problem> {
        assert!(entries.len() <= MAX_ENTRIES);
        assert!(entries.is_sorted_by_key(|entry| entry.slot));
        if entries.iter().any(|entry| entry.token == FAILING_TOKEN) {
            return Err(Problem::new("the batch failed", "leave the token out"));
        }
        let mut state = self.state.lock().unwrap();
        self.logits.clear();
        for entry in entries {
            let text = &mut state.slots[entry.slot];
            assert_eq!(entry.position, text.len(), "a token must follow the last one in its slot");
            text.push(entry.token);
            let mut logits = vec![0.0; VOCABULARY_SIZE];
            logits[(self.model)(text) as usize] = 20.0;
            self.logits.push(entry.wants_logits.then_some(logits));
        }
        if !entries.is_empty() {
            state.batches.push(entries.to_vec());
        }
        Ok(())
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        Ok(self.logits[index].as_ref().expect("the entry asked for logits"))
    }

    fn clear_slot(&mut self, slot: usize) {
        self.truncate(slot, 0);
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            slots: self.state.lock().unwrap().slots.len(),
            max_positions: usize::MAX,
            max_savable_length: usize::MAX,
            is_pooled: true,
            can_shift: true,
            short_rope_length: None,
        }
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        let slots = &mut self.state.lock().unwrap().slots;
        slots[to] = slots[from].clone();
    }

    fn truncate(&mut self, slot: usize, length: usize) {
        self.state.lock().unwrap().slots[slot].truncate(length);
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        Some(self.state.lock().unwrap().slots[slot][positions].iter().map(|token| *token as u8).collect())
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        self.state.lock().unwrap().slots[slot].extend(saved.iter().map(|token| u32::from(*token)));
        true
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        self.state.lock().unwrap().slots[slot].drain(dropped);
    }

    fn set_adapter(&mut self, _adapter: Option<usize>) -> Result<(), Problem> {
        Ok(())
    }
}
