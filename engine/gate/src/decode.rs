//! Runs a given text through the engine, without sampling.

use enginery_model::Problem;
use enginery_runtime::{Backend, BatchEntry};

/// Decodes `ids` as a new sequence. `on_logits` is called for each position from `first_output` on, with its logits.
pub fn decode_sequence(
    backend: &mut dyn Backend,
    ids: &[u32],
    first_output: usize,
    on_logits: &mut dyn FnMut(usize, &[f32]),
) -> Result<(), Problem> {
    // There is only one sequence, so it always takes slot 0.
    let entries: Vec<BatchEntry> = ids
        .iter()
        .enumerate()
        .map(|(position, &token)| BatchEntry {
            token,
            position,
            slot: 0,
            wants_logits: position >= first_output,
        })
        .collect();
    backend.clear_slot(0);
    backend.prepare(0, ids.len());
    for batch in entries.chunks(backend.max_entries()) {
        backend.decode(batch)?;
        for (index, entry) in batch.iter().enumerate() {
            if entry.wants_logits {
                on_logits(entry.position, backend.logits(index)?);
            }
        }
    }
    Ok(())
}
