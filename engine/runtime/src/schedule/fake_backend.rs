//! A backend for tests. It keeps the tokens themselves in place of keys and values, and checks how it is called.
//!
//! The state of its recurrent kind is a copy of the text, which must equal the cells whenever a token is decoded.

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
    /// How many states have been saved for the prefix cache.
    pub saved_states: usize,
    /// How many chunks have been copied back into slots.
    pub restored_chunks: usize,
    /// All batches so far, except the empty ones.
    pub batches: Vec<Vec<BatchEntry>>,
}

pub struct FakeBackend {
    pub state: Arc<Mutex<FakeState>>,
    model: FakeModel,
    logits: Vec<Option<Vec<f32>>>,
    is_recurrent: bool,
    /// For each slot, the text that its recurrent state sums up.
    summed_texts: Vec<Vec<u32>>,
    rewind_points: Vec<Option<Vec<u32>>>,
}

impl FakeBackend {
    pub fn new(model: FakeModel, slots: usize) -> Self {
        let state = FakeState { slots: vec![Vec::new(); slots], ..FakeState::default() };
        Self {
            state: Arc::new(Mutex::new(state)),
            model,
            logits: Vec::new(),
            is_recurrent: false,
            summed_texts: vec![Vec::new(); slots],
            rewind_points: vec![None; slots],
        }
    }

    pub fn recurrent(model: FakeModel, slots: usize) -> Self {
        Self { is_recurrent: true, ..Self::new(model, slots) }
    }
}

fn to_bytes(tokens: &[u32]) -> Vec<u8> {
    tokens.iter().map(|token| *token as u8).collect()
}

fn to_tokens(saved: &[u8]) -> Vec<u32> {
    saved.iter().map(|token| u32::from(*token)).collect()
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
            if self.is_recurrent {
                self.summed_texts[entry.slot].push(entry.token);
                assert_eq!(self.summed_texts[entry.slot], *text, "the state must belong to the cells");
            }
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

    /// The prediction is wrong at every seventh position.
    fn predict(&mut self, slot: usize, text: &[u32], length: usize) -> Vec<u32> {
        assert_eq!(self.state.lock().unwrap().slots[slot], text[..text.len() - 1]);
        let mut continued = text.to_vec();
        for _ in 0..length {
            continued.push((self.model)(&continued) + u32::from(continued.len().is_multiple_of(7)));
        }
        continued.split_off(text.len())
    }

    fn clear_slot(&mut self, slot: usize) {
        self.state.lock().unwrap().slots[slot].clear();
        self.summed_texts[slot].clear();
        self.rewind_points[slot] = None;
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            slots: self.state.lock().unwrap().slots.len(),
            max_positions: usize::MAX,
            is_pooled: true,
            window: None,
            is_recurrent: self.is_recurrent,
            recurrent_rewind: 0,
            can_shift: true,
            short_rope_length: None,
        }
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        let slots = &mut self.state.lock().unwrap().slots;
        slots[to] = slots[from].clone();
        self.summed_texts[to] = self.summed_texts[from].clone();
        self.rewind_points[to] = None;
    }

    fn truncate(&mut self, slot: usize, length: usize) -> usize {
        let mut kept = length;
        if length < self.summed_texts[slot].len() {
            let point = self.rewind_points[slot].take().filter(|text| text.len() <= length);
            self.summed_texts[slot] = point.unwrap_or_default();
            kept = self.summed_texts[slot].len();
        }
        self.state.lock().unwrap().slots[slot].truncate(kept);
        kept
    }

    fn set_rewind_point(&mut self, slot: usize) {
        self.rewind_points[slot] = Some(self.summed_texts[slot].clone());
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        Some(to_bytes(&self.state.lock().unwrap().slots[slot][positions]))
    }

    fn save_state(&mut self, slot: usize) -> Option<Vec<u8>> {
        self.state.lock().unwrap().saved_states += 1;
        Some(to_bytes(&self.summed_texts[slot]))
    }

    fn restore_state(&mut self, slot: usize, length: usize, saved: &[u8]) -> bool {
        self.summed_texts[slot] = to_tokens(saved);
        self.state.lock().unwrap().slots[slot].truncate(length);
        true
    }

    fn saved_bytes(&mut self, slot: usize) -> u64 {
        (self.state.lock().unwrap().slots[slot].len() + self.summed_texts[slot].len()) as u64
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        self.state.lock().unwrap().restored_chunks += 1;
        self.state.lock().unwrap().slots[slot].extend(to_tokens(saved));
        true
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        self.state.lock().unwrap().slots[slot].drain(dropped);
    }

    fn set_adapter(&mut self, _adapter: Option<usize>) -> Result<(), Problem> {
        Ok(())
    }
}
