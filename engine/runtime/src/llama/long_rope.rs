//! LongRoPE as `transformers` has it: a text gets the short factors while it fits the original length, and the long ones
//! at every position once it does not.
//!
//! llama.cpp picks one set for each context, by the number of cells that a slot can use, which in a pool is all of them.
//! So there is a context for each set, and a text that outgrows the first is read again in the second.

use std::ffi::c_char;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use enginery_model::header::gguf::Table;
use enginery_model::{Problem, Summary};
use llama_cpp_sys_2 as sys;

use super::{Context, Model};
use crate::{Abilities, Backend, Entry, Load};

/// Where a file's factors change.
#[derive(Clone, Copy)]
pub(super) struct Threshold {
    /// The longest text that gets the short factors.
    pub positions: usize,
    /// The cells that a slot can use in the context for such texts. llama.cpp gets this in place of the original length,
    /// so it picks the long factors for any larger context.
    cells: usize,
    /// The override that says so. An empty key ends the list.
    pub overrides: [sys::llama_model_kv_override; 2],
}

impl Threshold {
    pub fn of(gguf: &Path, batch_size: usize) -> Result<Self, Problem> {
        let table = Table::open(gguf).map_err(|error| Vec::from(error).swap_remove(0))?;
        let summary = Summary::of_gguf("the engine", &[&table])?;
        let positions = summary.short_rope_positions.unwrap_or(summary.positions);
        let slots = if summary.has_own_caches { 1 } else { batch_size };
        let cells = slots.saturating_mul(positions.next_multiple_of(Load::CELL_STEP)).min(Load::MAX_CELLS);
        // SAFETY: the type holds only numbers, for which zeros are valid.
        let mut overrides: [sys::llama_model_kv_override; 2] = unsafe { std::mem::zeroed() };
        let key = format!("{}.rope.scaling.original_context_length", summary.family);
        let [own, _] = &mut overrides;
        let [letters @ .., _terminator] = &mut own.key;
        letters.iter_mut().zip(key.bytes()).for_each(|(letter, byte)| *letter = byte as c_char);
        own.tag = sys::LLAMA_KV_OVERRIDE_TYPE_INT;
        own.__bindgen_anon_1.val_i64 = cells as i64;
        Ok(Self { positions, cells, overrides })
    }

    /// How many cells a slot must be able to use, at least `wanted`, to get the factors for a text of this length.
    pub fn cells_for(&self, text_length: usize, wanted: usize) -> Result<usize, Problem> {
        if text_length > self.positions {
            return Ok(wanted.max(self.cells + Load::CELL_STEP));
        }
        if wanted > self.cells {
            return Err(Problem::new(
                format!(
                    "LongRoPE's short factors hold for up to {} cells of KV cache, not {wanted}",
                    self.cells
                ),
                "lower `target.batch_size`",
            ));
        }
        Ok(wanted)
    }
}

/// What decodes texts of any length up to the load's.
pub fn backend(model: &Arc<Model>, load: Load, threads: usize) -> Result<Box<dyn Backend>, Problem> {
    let whole = Context::new(model, load, threads)?;
    let short_positions = model.long_rope.map_or(0, |threshold| threshold.positions);
    let short_length = short_positions.saturating_sub(model.reserved());
    if !(1..load.sequence_length).contains(&short_length) {
        return Ok(Box::new(whole));
    }
    let short = Context::new(model, Load { sequence_length: short_length, ..load }, threads)?;
    let sets = vec![Factors::Short; whole.abilities().slots];
    Ok(Box::new(TwoContexts { short, long: whole, short_length, sets, places: Vec::new() }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Factors {
    Short,
    Long,
}

struct TwoContexts {
    short: Context,
    long: Context,
    /// The most tokens of a text that gets the short factors.
    short_length: usize,
    /// Which context holds each slot's text.
    sets: Vec<Factors>,
    /// For each entry of the last step, its context and its index there.
    places: Vec<(Factors, usize)>,
}

impl TwoContexts {
    fn context(&mut self, factors: Factors) -> &mut Context {
        match factors {
            Factors::Short => &mut self.short,
            Factors::Long => &mut self.long,
        }
    }

    fn holder(&mut self, slot: usize) -> &mut Context {
        self.context(self.sets[slot])
    }

    /// True if that has emptied the slot.
    fn assign(&mut self, slot: usize, factors: Factors) -> bool {
        let changes = self.sets[slot] != factors;
        if changes {
            self.forget(slot);
            self.sets[slot] = factors;
        }
        changes
    }
}

impl Backend for TwoContexts {
    fn max_entries(&self) -> usize {
        self.short.max_entries().min(self.long.max_entries())
    }

    fn prepare(&mut self, slot: usize, text_length: usize) -> bool {
        self.assign(slot, if text_length > self.short_length { Factors::Long } else { Factors::Short })
    }

    fn decode(&mut self, entries: &[Entry]) -> Result<(), Problem> {
        let (mut short, mut long) = (Vec::new(), Vec::new());
        self.places.clear();
        for entry in entries {
            let factors = self.sets[entry.slot];
            let is_short = factors == Factors::Short;
            assert!(!is_short || entry.position < self.short_length, "the slot was not prepared");
            let step = if is_short { &mut short } else { &mut long };
            self.places.push((factors, step.len()));
            step.push(*entry);
        }
        self.short.decode(&short)?;
        self.long.decode(&long)
    }

    fn logits(&mut self, index: usize) -> Result<&[f32], Problem> {
        let (factors, index) = self.places[index];
        self.context(factors).logits(index)
    }

    fn forget(&mut self, slot: usize) {
        self.holder(slot).forget(slot);
    }

    fn abilities(&self) -> Abilities {
        Abilities { short_rope_length: Some(self.short_length), ..self.long.abilities() }
    }

    fn share(&mut self, from: usize, to: usize) {
        self.assign(to, self.sets[from]);
        self.holder(from).share(from, to);
    }

    fn truncate(&mut self, slot: usize, length: usize) {
        self.holder(slot).truncate(slot, length);
    }

    fn save(&mut self, slot: usize, positions: Range<usize>) -> Option<Vec<u8>> {
        self.holder(slot).save(slot, positions)
    }

    fn restore(&mut self, slot: usize, saved: &[u8]) -> bool {
        self.holder(slot).restore(slot, saved)
    }

    fn shift(&mut self, slot: usize, dropped: Range<usize>) {
        self.holder(slot).shift(slot, dropped);
    }

    fn adapt(&mut self, adapter: Option<usize>) -> Result<(), Problem> {
        self.short.adapt(adapter)?;
        self.long.adapt(adapter)
    }
}
