//! Serializes the sequences of a llama.cpp context. llama.cpp can save a whole sequence, or only its state (which it
//! calls "partial"). The prefix cache also needs the cells without the state, and this derives them from the two.

use std::ptr::NonNull;

use llama_cpp_sys_2 as sys;

/// Saved data starts with a magic number and a sequence's id.
const HEADER_BYTES: usize = 8;
/// llama.h's `LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY`. The bindings leave macros out.
const PARTIAL_ONLY: sys::llama_state_seq_flags = 1;

/// What is saved of a sequence.
#[derive(Clone, Copy)]
pub(super) enum Contents {
    CellsAndState,
    State,
}

impl Contents {
    fn flags(self) -> sys::llama_state_seq_flags {
        match self {
            Self::CellsAndState => 0,
            Self::State => PARTIAL_ONLY,
        }
    }
}

/// One slot of a context.
#[derive(Clone, Copy)]
pub(super) struct SlotData {
    context: NonNull<sys::llama_context>,
    slot: i32,
}

impl SlotData {
    /// # Safety
    /// The context must have this slot, and must stay alive and on this thread while the result is used.
    pub unsafe fn new(context: NonNull<sys::llama_context>, slot: usize) -> Self {
        Self { context, slot: slot as i32 }
    }

    pub fn size(self, contents: Contents) -> usize {
        // SAFETY: The context is alive, and has the slot.
        unsafe { sys::llama_state_seq_get_size_ext(self.context.as_ptr(), self.slot, contents.flags()) }
    }

    pub fn save(self, contents: Contents) -> Option<Vec<u8>> {
        let mut saved = vec![0; self.size(contents)];
        let context = self.context.as_ptr();
        // SAFETY: The context has the slot, and the buffer has the length that is passed.
        let written = unsafe {
            sys::llama_state_seq_get_data_ext(
                context,
                saved.as_mut_ptr(),
                saved.len(),
                self.slot,
                contents.flags(),
            )
        };
        if written > 0 && written == saved.len() { Some(saved) } else { None }
    }

    /// Replaces these contents of the slot. Returns false if the cache is too full.
    pub fn restore(self, contents: Contents, saved: &[u8]) -> bool {
        let context = self.context.as_ptr();
        // SAFETY: The context has the slot, and llama.cpp reads no more than the length that is passed.
        let read = unsafe {
            sys::llama_state_seq_set_data_ext(
                context,
                saved.as_ptr(),
                saved.len(),
                self.slot,
                contents.flags(),
            )
        };
        read > 0
    }

    /// Saves the slot as if it had `empty_state`, the saved state of an empty slot. The slot loses its recurrent state.
    pub fn save_cells(self, empty_state: &[u8]) -> Option<Vec<u8>> {
        // This drops a recurrent state, which would be slow to copy. It leaves a window's cells in place.
        if !self.restore(Contents::State, empty_state) {
            return None;
        }
        // The state comes after the cells.
        let mut saved = self.save(Contents::CellsAndState)?;
        let state_bytes = self.size(Contents::State) - HEADER_BYTES;
        saved.truncate(saved.len() - state_bytes);
        Some([&saved, &empty_state[HEADER_BYTES..]].concat())
    }
}
