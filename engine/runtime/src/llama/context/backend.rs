//! A context as the scheduler's [`Backend`], whose slots can be copied, cut, saved and restored.

use std::ops::Range;
use std::ptr::NonNull;

use enginery_model::Problem;
use llama_cpp_sys_2 as sys;

use super::{ALL, Inputs, LlamaContext};
use crate::llama::log::last_failure;
use crate::llama::state::{Contents, SlotData};
use crate::{Backend, BatchEntry, Capabilities};

/// How far back a slot with a state can go.
#[derive(Clone, Default)]
pub(super) struct Rewind {
    /// How many of its last tokens llama.cpp can drop by itself. llama.cpp does not check this, and would go on from a
    /// wrong state.
    droppable_tokens: usize,
    point: Option<RewindPoint>,
}

#[derive(Clone)]
struct RewindPoint {
    length: usize,
    state: Vec<u8>,
}

impl Backend for LlamaContext {
    fn max_entries(&self) -> usize {
        self.max_entries
    }

    fn decode(&mut self, entries: &[BatchEntry]) -> Result<(), Problem> {
        self.forget_droppable_tokens();
        self.run(entries, Inputs::Tokens)?;
        self.record_droppable_tokens(entries);
        Ok(())
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        assert_eq!(self.with_logits.get(index), Some(&1), "logits were not asked for");
        // SAFETY: The entry has logits.
        let logits = NonNull::new(unsafe { sys::llama_get_logits_ith(self.context.as_ptr(), index as i32) });
        let logits = logits.ok_or_else(|| last_failure("give logits", "check the free memory"))?;
        // SAFETY: A row has one float per token, and lasts until the next decode, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(logits.as_ptr(), self.model.vocabulary_size()) })
    }

    fn clear_slot(&mut self, slot: usize) {
        self.rewinds[slot] = Rewind::default();
        self.remove(slot, self.soft_prompt_length..ALL.end);
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        self.remove(to, ALL);
        self.copy(from, to, ALL);
        self.rewinds[to] = Rewind::default();
        if self.capabilities.is_pooled && self.capabilities.window.is_some() {
            // llama.cpp never reuses a window's cell that two slots share, so each slot gets a window of its own.
            let length = self.length(from);
            let has_window =
                self.save_state(from).is_some_and(|state| self.restore_state(to, length, &state));
            assert!(has_window, "the quota leaves room for each slot's window");
        }
    }

    fn truncate(&mut self, slot: usize, length: usize) -> usize {
        if length == 0 || !self.capabilities.is_pooled {
            self.clear_slot(slot);
            return 0;
        }
        if !self.capabilities.has_state() || self.can_drop_from(slot, length) {
            self.remove(slot, self.soft_prompt_length + length..ALL.end);
            self.rewinds[slot].droppable_tokens = 0;
            return length;
        }
        if let Some(point) = self.rewinds[slot].point.take()
            && (1..=length).contains(&point.length)
            && self.restore_state(slot, point.length, &point.state)
        {
            return point.length;
        }
        self.clear_slot(slot);
        0
    }

    fn set_rewind_point(&mut self, slot: usize) {
        // The old point is freed first, so that a slot never holds two.
        self.rewinds[slot].point = None;
        let length = self.length(slot);
        self.rewinds[slot].point = self.save_state(slot).map(|state| RewindPoint { length, state });
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        let spare = self.capabilities.slots;
        self.copy(
            slot,
            spare,
            self.soft_prompt_length + positions.start..self.soft_prompt_length + positions.end,
        );
        let data = self.data(spare);
        let saved = match &self.empty_state {
            Some(empty_state) => data.save_cells(empty_state),
            None => data.save(Contents::CellsAndState),
        };
        self.remove(spare, ALL);
        saved
    }

    fn save_state(&mut self, slot: usize) -> Option<Vec<u8>> {
        self.data(slot).save(Contents::State)
    }

    fn restore_state(&mut self, slot: usize, length: usize, saved: &[u8]) -> bool {
        self.forget_droppable_tokens();
        if !self.data(slot).restore(Contents::State, saved) {
            return false;
        }
        self.remove(slot, length..ALL.end);
        true
    }

    fn saved_bytes(&mut self, slot: usize) -> u64 {
        self.data(slot).size(Contents::CellsAndState) as u64
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        let spare = self.capabilities.slots;
        let fits = self.data(spare).restore(Contents::CellsAndState, saved);
        if fits {
            self.copy(spare, slot, ALL);
        }
        self.remove(spare, ALL);
        fits
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        assert!(self.capabilities.can_shift && slot < self.capabilities.slots);
        let end = self.soft_prompt_length + dropped.end;
        self.remove(slot, self.soft_prompt_length + dropped.start..end);
        // SAFETY: The slot exists, and the cache can shift.
        unsafe {
            sys::llama_memory_seq_add(self.memory(), slot as i32, end as i32, -1, -(dropped.len() as i32))
        }
    }

    fn set_adapter(&mut self, adapter: Option<usize>) -> Result<(), Problem> {
        if adapter == self.adapter {
            return Ok(());
        }
        let mut chosen: Vec<_> = adapter.iter().map(|index| self.model.adapters[*index].as_ptr()).collect();
        // SAFETY: The adapters belong to the model, and there is a scale for each.
        let status = unsafe {
            sys::llama_set_adapters_lora(self.context.as_ptr(), chosen.as_mut_ptr(), chosen.len(), &mut 1.0)
        };
        if status != 0 {
            return Err(last_failure("apply the adapter", "check the free memory"));
        }
        self.adapter = adapter;
        Ok(())
    }
}

impl LlamaContext {
    fn data(&mut self, slot: usize) -> SlotData {
        assert!(slot < self.capabilities.slots + usize::from(self.capabilities.is_pooled));
        // SAFETY: The slot exists, and no caller keeps the result beyond its own call.
        unsafe { SlotData::new(self.context, slot) }
    }

    /// How many tokens a slot of a pooled cache with a state holds. Such a cache has no soft prompt.
    fn length(&self, slot: usize) -> usize {
        // SAFETY: The slot exists. The result is -1 if it is empty.
        (unsafe { sys::llama_memory_seq_pos_max(self.memory(), slot as i32) } + 1) as usize
    }

    /// Whether removing the positions from `length` on leaves a slot with the state that it had there.
    fn can_drop_from(&self, slot: usize, length: usize) -> bool {
        if self.length(slot).saturating_sub(length) <= self.rewinds[slot].droppable_tokens {
            return true;
        }
        match self.capabilities.window {
            Some(window) if !self.capabilities.is_recurrent => {
                // A window's old cells stay until their space is needed.
                // SAFETY: The slot exists, and is not empty.
                let oldest = unsafe { sys::llama_memory_seq_pos_min(self.memory(), slot as i32) } as usize;
                oldest <= (length + 1).saturating_sub(window)
            }
            _ => false,
        }
    }

    /// Records how many tokens each slot can drop after this batch. A step never overwrites the window that its first
    /// token sees. The recurrent layers' snapshots are valid only if llama.cpp has run the batch in one piece, which
    /// needs equal lengths.
    fn record_droppable_tokens(&mut self, entries: &[BatchEntry]) {
        let runs: Vec<&[BatchEntry]> = entries.chunk_by(|a, b| a.slot == b.slot).collect();
        let limit = if !self.capabilities.is_recurrent {
            usize::MAX
        } else if runs.iter().all(|run| run.len() == runs[0].len()) {
            self.capabilities.recurrent_rewind
        } else {
            0
        };
        for run in runs {
            self.rewinds[run[0].slot].droppable_tokens = limit.min(run.len() - 1);
        }
    }

    /// Whatever writes to the cache may overwrite what any slot would need in order to drop tokens.
    fn forget_droppable_tokens(&mut self) {
        for rewind in &mut self.rewinds {
            rewind.droppable_tokens = 0;
        }
    }
}
