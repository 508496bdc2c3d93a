//! The reference's last hidden states for the corpus, and their cache on disk.
//!
//! The states are cached in place of the logits because they are a twentieth of the size. One product with the head
//! turns them into the logits.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use enginery_model::{Error, Result, digest};
use enginery_reference::Reference;

use crate::corpus::Corpus;
use crate::gate::{Gate, ReferenceWeights};
use crate::limits::Skip;
use crate::observer::ProgressObserver;
use crate::weights::gguf::GgufWeights;

/// Raise this when the reference's results change.
const CACHE_VERSION: u32 = 1;
/// A cache entry starts with the hexadecimal digest of the rest, so that a damaged one is computed again.
const DIGEST_LENGTH: usize = 64;
/// The most tokens in one pass over the weights. This bounds the activations' memory.
const TOKENS_PER_PASS: usize = 2048;

#[derive(Default)]
pub struct ReferenceStates {
    /// The states of each window of the corpus. It is empty if there is no reference.
    pub windows: Vec<Vec<f32>>,
    /// The states of the `conversion` check's tokens, computed with the engine's rounded weights.
    pub rounded: Option<Vec<f32>>,
}

impl ReferenceStates {
    /// Reads each window's states from the cache, or computes and caches them. With `engine_weights` it also
    /// computes the states for the check `conversion`, which are not cached.
    pub fn compute(
        gate: &Gate,
        engine_weights: Option<&GgufWeights>,
        corpus: &Corpus,
        observer: &mut dyn ProgressObserver,
    ) -> Result<Self> {
        let Some(reference) = gate.reference() else { return Ok(Self::default()) };
        let cache = StateCache { folder: gate.cache, reference };
        let windows = corpus.window_ids();
        let mut states: Vec<Option<Vec<f32>>> = windows.iter().map(|ids| cache.read(ids)).collect();
        let missing: Vec<usize> = (0..windows.len()).filter(|&index| states[index].is_none()).collect();
        let rounded_weights = if gate.setup.limits.applies(Skip::Conversion) { engine_weights } else { None };

        let mut tokens: usize = missing.iter().map(|&index| windows[index].len()).sum();
        if rounded_weights.is_some() {
            tokens += corpus.conversion_ids().len();
        }
        let total = (tokens * reference.weights.description().layers.len()) as u64;
        let mut passes = ForwardPasses { done: 0, total, observer };

        for indices in missing.chunks(windows_per_pass(&windows)) {
            let batch: Vec<&[u32]> = indices.iter().map(|&index| windows[index]).collect();
            let batch_states = passes.run(Reference::new(reference.weights), &batch)?;
            for (&index, window_states) in indices.iter().zip(batch_states) {
                cache.write(windows[index], &window_states).map_err(Error::io(gate.cache))?;
                states[index] = Some(window_states);
            }
        }
        let rounded = match rounded_weights {
            Some(weights) => {
                Some(passes.run(Reference::simulating(weights), &[corpus.conversion_ids()])?.concat())
            }
            None => None,
        };
        Ok(Self { windows: states.into_iter().flatten().collect(), rounded })
    }
}

/// Returns how many of these windows go through the weights together.
pub fn windows_per_pass(windows: &[&[u32]]) -> usize {
    let longest = windows.iter().map(|ids| ids.len()).max().unwrap_or(1);
    (TOKENS_PER_PASS / longest).max(1)
}

/// Runs forward passes and reports their joint progress, counted in tokens times layers.
struct ForwardPasses<'a> {
    done: u64,
    total: u64,
    observer: &'a mut dyn ProgressObserver,
}

impl ForwardPasses<'_> {
    fn run(&mut self, reference: Reference, windows: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let tokens: u64 = windows.iter().map(|ids| ids.len() as u64).sum();
        reference.states(windows, &mut |_| {
            self.done += tokens;
            self.observer.progress(self.done, self.total);
        })
    }
}

/// The cached states of one reference, with a file for each window.
struct StateCache<'a> {
    folder: &'a Path,
    reference: ReferenceWeights<'a>,
}

impl StateCache<'_> {
    fn path(&self, ids: &[u32]) -> PathBuf {
        let key = (CACHE_VERSION, self.reference.id, self.reference.weights.description(), ids);
        self.folder.join(digest::of_value(&key))
    }

    /// Returns `None` for an entry that is missing or damaged.
    fn read(&self, ids: &[u32]) -> Option<Vec<f32>> {
        let entry = fs::read(self.path(ids)).ok()?;
        let (stored_digest, bytes) = entry.split_at_checked(DIGEST_LENGTH)?;
        if digest::of_bytes(bytes).as_bytes() != stored_digest {
            return None;
        }
        let (floats, _) = bytes.as_chunks();
        Some(floats.iter().map(|float| f32::from_ne_bytes(*float)).collect())
    }

    fn write(&self, ids: &[u32], states: &[f32]) -> std::io::Result<()> {
        let bytes = bytemuck::cast_slice(states);
        fs::create_dir_all(self.folder)?;
        let mut file = fs::File::create(self.path(ids))?;
        file.write_all(digest::of_bytes(bytes).as_bytes())?;
        file.write_all(bytes)
    }
}
