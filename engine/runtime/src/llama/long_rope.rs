//! LongRoPE as `transformers` has it: a text gets the short factors while it fits the original length, and the long ones
//! at every position once it does not.
//!
//! llama.cpp picks one set for each context, by the number of cells that a slot can use, which in a pool is all of them.
//! So there is a context for each set, and a text that outgrows the first is read again in the second.

use std::ops::Range;
use std::sync::Arc;

use enginery_model::Problem;

use super::context::LlamaContext;
use super::model::LlamaModel;
use crate::{Backend, BatchEntry, Capabilities, Load};

/// Creates the backend for texts of any length up to the load's. It is a single context unless texts can get either set
/// of LongRoPE's factors.
pub fn create_backend(
    model: &Arc<LlamaModel>,
    load: Load,
    threads: usize,
) -> Result<Box<dyn Backend>, Problem> {
    let full_length = LlamaContext::new(model, load, threads)?;
    let short_positions = model.long_rope.map_or(0, |threshold| threshold.positions);
    let short_length = short_positions.saturating_sub(model.soft_prompt_length());
    if !(1..load.sequence_length).contains(&short_length) {
        return Ok(Box::new(full_length));
    }
    let short = LlamaContext::new(model, Load { sequence_length: short_length, ..load }, threads)?;
    let slot_factors = vec![Factors::Short; full_length.capabilities().slots];
    Ok(Box::new(LongRopeBackend {
        short,
        long: full_length,
        short_length,
        slot_factors,
        entry_locations: Vec::new(),
    }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Factors {
    Short,
    Long,
}

struct LongRopeBackend {
    short: LlamaContext,
    long: LlamaContext,
    /// The most tokens of a text that gets the short factors.
    short_length: usize,
    /// Which context holds each slot's text.
    slot_factors: Vec<Factors>,
    /// For each entry of the last batch, this has its context and its index in that context's batch.
    entry_locations: Vec<(Factors, usize)>,
}

impl LongRopeBackend {
    fn context(&mut self, factors: Factors) -> &mut LlamaContext {
        match factors {
            Factors::Short => &mut self.short,
            Factors::Long => &mut self.long,
        }
    }

    fn context_of_slot(&mut self, slot: usize) -> &mut LlamaContext {
        self.context(self.slot_factors[slot])
    }

    /// Moves a slot to the context with these factors. Returns true if it was in the other one, and so is now empty.
    fn assign(&mut self, slot: usize, factors: Factors) -> bool {
        let changes = self.slot_factors[slot] != factors;
        if changes {
            self.clear_slot(slot);
            self.slot_factors[slot] = factors;
        }
        changes
    }
}

impl Backend for LongRopeBackend {
    fn max_entries(&self) -> usize {
        self.short.max_entries().min(self.long.max_entries())
    }

    fn prepare(&mut self, slot: usize, text_length: usize) -> bool {
        self.assign(slot, if text_length > self.short_length { Factors::Long } else { Factors::Short })
    }

    fn decode(&mut self, entries: &[BatchEntry]) -> Result<(), Problem> {
        let mut short_batch = Vec::new();
        let mut long_batch = Vec::new();
        self.entry_locations.clear();
        for entry in entries {
            let factors = self.slot_factors[entry.slot];
            let is_short = factors == Factors::Short;
            assert!(!is_short || entry.position < self.short_length, "the slot was not prepared");
            let batch = if is_short { &mut short_batch } else { &mut long_batch };
            self.entry_locations.push((factors, batch.len()));
            batch.push(*entry);
        }
        self.short.decode(&short_batch)?;
        self.long.decode(&long_batch)
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        let (factors, index) = self.entry_locations[index];
        self.context(factors).logits(index)
    }

    fn clear_slot(&mut self, slot: usize) {
        self.context_of_slot(slot).clear_slot(slot);
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { short_rope_length: Some(self.short_length), ..self.long.capabilities() }
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        self.assign(to, self.slot_factors[from]);
        self.context_of_slot(from).copy_slot(from, to);
    }

    fn truncate(&mut self, slot: usize, length: usize) -> usize {
        self.context_of_slot(slot).truncate(slot, length)
    }

    fn set_rewind_point(&mut self, slot: usize) {
        self.context_of_slot(slot).set_rewind_point(slot);
    }

    fn save_state(&mut self, slot: usize) -> Option<Vec<u8>> {
        self.context_of_slot(slot).save_state(slot)
    }

    fn restore_state(&mut self, slot: usize, length: usize, saved: &[u8]) -> bool {
        self.context_of_slot(slot).restore_state(slot, length, saved)
    }

    fn saved_bytes(&mut self, slot: usize) -> u64 {
        self.context_of_slot(slot).saved_bytes(slot)
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        self.context_of_slot(slot).save(slot, positions)
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        self.context_of_slot(slot).restore(slot, saved)
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        self.context_of_slot(slot).shift(slot, dropped);
    }

    fn set_adapter(&mut self, adapter: Option<usize>) -> Result<(), Problem> {
        self.short.set_adapter(adapter)?;
        self.long.set_adapter(adapter)
    }
}
