//! Makes llama.cpp choose the right set of LongRoPE's factors. llama.cpp compares the model's original length with the
//! number of cells that a slot can use, which in a pooled cache is all cells. So the model is loaded with a number of
//! cells in place of its original length.

use std::ffi::c_char;
use std::path::Path;

use enginery_model::header::gguf::GgufMetadata;
use enginery_model::{Problem, Summary};
use llama_cpp_sys_2 as sys;

use crate::Load;

/// The point at which a model changes from its short factors to its long ones.
#[derive(Clone, Copy)]
pub(super) struct RopeThreshold {
    /// The longest text that gets the short factors.
    pub positions: usize,
    /// The cells that a slot can use in the context for such texts. llama.cpp gets this in place of the original length,
    /// so it picks the long factors for any larger context.
    cells: usize,
    /// This list passes `cells` to llama.cpp. Its second item has an empty key, which ends it.
    pub overrides: [sys::llama_model_kv_override; 2],
}

impl RopeThreshold {
    pub fn read(gguf: &Path, batch_size: usize) -> Result<Self, Problem> {
        let table = GgufMetadata::open(gguf).map_err(|error| Vec::from(error).swap_remove(0))?;
        let summary = Summary::from_gguf("the engine", &[&table])?;
        let positions = summary.short_rope_positions.unwrap_or(summary.positions);
        let slots = if summary.has_own_caches { 1 } else { batch_size };
        let cells = slots.saturating_mul(positions.next_multiple_of(Load::CELL_STEP)).min(Load::MAX_CELLS);
        // SAFETY: The type holds only numbers, for which zeros are valid.
        let mut overrides: [sys::llama_model_kv_override; 2] = unsafe { std::mem::zeroed() };
        let key = format!("{}.rope.scaling.original_context_length", summary.family);
        let [length_override, _] = &mut overrides;
        let [key_buffer @ .., _terminator] = &mut length_override.key;
        for (character, byte) in key_buffer.iter_mut().zip(key.bytes()) {
            *character = byte as c_char;
        }
        length_override.tag = sys::LLAMA_KV_OVERRIDE_TYPE_INT;
        length_override.__bindgen_anon_1.val_i64 = cells as i64;
        Ok(Self { positions, cells, overrides })
    }

    /// How many cells a slot must be able to use, at least `min_cells`, to get the factors for a text of this length.
    pub fn cells_for(&self, text_length: usize, min_cells: usize) -> Result<usize, Problem> {
        if text_length > self.positions {
            return Ok(min_cells.max(self.cells + Load::CELL_STEP));
        }
        if min_cells > self.cells {
            return Err(Problem::new(
                format!(
                    "LongRoPE's short factors hold for up to {} cells of KV cache, not {min_cells}",
                    self.cells
                ),
                "lower `target.batch_size`",
            ));
        }
        Ok(min_cells)
    }
}
