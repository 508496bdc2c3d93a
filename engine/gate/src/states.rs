//! The reference's last hidden states, cached. They are a twentieth of the size of its logits,
//! which one product with the head gives back.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use enginery_model::{Error, Result, digest};
use enginery_reference::Reference;

use crate::stored::ReadBack;
use crate::{Corpus, Gate, Observer, Skip};

/// Raise it when the reference's results change.
const CACHE_VERSION: u32 = 1;
/// Tokens in one pass over the weights. This bounds the activations' memory.
const PASS_TOKENS: usize = 2048;

#[derive(Default)]
pub struct Expected {
    /// For each window, from the reference.
    pub original: Vec<Vec<f32>>,
    /// For the conversion check's tokens, from the engine's rounded weights.
    pub rounded: Option<Vec<f32>>,
}

impl Expected {
    pub fn compute(
        gate: &Gate,
        stored: Option<&ReadBack>,
        corpus: &Corpus,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let Some(known) = gate.reference() else { return Ok(Self::default()) };
        let model = known.weights.description();
        let path = |ids: &[u32]| -> PathBuf {
            gate.cache.join(digest::of_value(&(CACHE_VERSION, known.id, model, ids)))
        };
        let windows: Vec<&[u32]> = corpus.windows.iter().map(|window| &window.ids[..]).collect();
        let mut original: Vec<_> = windows.iter().map(|ids| recall(&path(ids))).collect();
        let missing: Vec<usize> = (0..windows.len()).filter(|index| original[*index].is_none()).collect();
        let converted = stored.filter(|_| gate.trial.limits.applies(Skip::Conversion));
        let conversion = converted.map(|_| corpus.conversion());

        let tokens = missing.iter().map(|index| windows[*index].len()).chain(conversion.map(<[u32]>::len));
        let (mut done, total) = (0, (tokens.sum::<usize>() * model.layers) as u64);
        let mut pass = |reference: Reference, windows: &[&[u32]]| {
            let tokens = windows.iter().map(|ids| ids.len() as u64).sum::<u64>();
            reference.states(windows, &mut |_| {
                done += tokens;
                observer.progress(done, total);
            })
        };
        for group in missing.chunks(per_pass(&windows)) {
            let ids: Vec<&[u32]> = group.iter().map(|index| windows[*index]).collect();
            for (&index, states) in group.iter().zip(pass(Reference::new(known.weights), &ids)?) {
                remember(gate.cache, &path(windows[index]), &states).map_err(Error::io(gate.cache))?;
                original[index] = Some(states);
            }
        }
        let rounded =
            converted.zip(conversion).map(|(stored, ids)| pass(Reference::simulating(stored), &[ids]));
        let rounded = rounded.transpose()?;
        Ok(Self {
            original: original.into_iter().flatten().collect(),
            rounded: rounded.map(|one| one.concat()),
        })
    }
}

/// How many of these windows go through the weights together.
pub fn per_pass(windows: &[&[u32]]) -> usize {
    (PASS_TOKENS / windows.iter().map(|ids| ids.len()).max().unwrap_or(1)).max(1)
}

/// An entry starts with the digest of the rest, so a damaged one is computed again.
fn recall(path: &Path) -> Option<Vec<f32>> {
    let entry = fs::read(path).ok()?;
    let (expected, bytes) = entry.split_at_checked(64)?;
    let values = bytes.as_chunks().0.iter().map(|bytes| f32::from_ne_bytes(*bytes));
    (digest::of_bytes(bytes).as_bytes() == expected).then(|| values.collect())
}

fn remember(folder: &Path, path: &Path, states: &[f32]) -> std::io::Result<()> {
    let bytes = bytemuck::cast_slice(states);
    fs::create_dir_all(folder)?;
    let mut file = fs::File::create(path)?;
    file.write_all(digest::of_bytes(bytes).as_bytes())?;
    file.write_all(bytes)
}
