//! The keys and values of earlier texts, in a tree of chunks. They are kept outside the KV cache, because inside it
//! attention would have to pass over them.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::sequence::{BLOCK_TOKENS, CacheScope, Sequence, common_prefix_length};
use crate::Backend;

/// The length of a full chunk. Only a full chunk can have children.
pub const CHUNK_TOKENS: usize = 2 * BLOCK_TOKENS;
const MAX_CHUNKS: usize = 4096;
/// Computing one token takes about as long as restoring this many.
const RESTORED_PER_COMPUTED_TOKEN: usize = 16;

/// What comes before a chunk in its text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Root(CacheScope),
    Chunk(u64),
}

/// The parent is compared first, so siblings lie next to each other in the map.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ChunkKey {
    parent: Parent,
    id: u64,
}

/// The order of eviction. A parent is used whenever its child is, and among chunks that were used together the deepest
/// goes first, so the lowest value never belongs to a parent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LastUse {
    time: u64,
    depth: Reverse<usize>,
}

struct Chunk {
    tokens: Vec<u32>,
    /// The lengths, counted from the start of the whole text, at which reuse of this chunk may end.
    boundaries: BTreeSet<usize>,
    /// The keys and values, as the backend saved them.
    saved: Vec<u8>,
    /// The logits after the last token if a prompt ended there, or else empty. With them, the same prompt gets the very
    /// same reply.
    logits: Vec<f32>,
    last_use: LastUse,
}

impl Chunk {
    fn bytes(&self) -> u64 {
        (self.saved.len() + size_of_val(&self.logits[..])) as u64
    }
}

/// What a slot got from the cache.
#[derive(Default)]
pub struct RestoredPrefix {
    /// How many of the prompt's tokens the slot now holds.
    pub length: usize,
    /// The logits after the prompt, if the slot holds all of it.
    pub logits: Option<Vec<f32>>,
}

pub struct PrefixCache {
    capacity_bytes: u64,
    chunks: BTreeMap<ChunkKey, Chunk>,
    /// A counter that gives both the times of use and the ids of chunks.
    clock: u64,
}

impl PrefixCache {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes, chunks: BTreeMap::new(), clock: 0 }
    }

    pub fn is_enabled(&self) -> bool {
        self.capacity_bytes > 0
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn children(&self, parent: &Parent) -> impl Iterator<Item = (&ChunkKey, &Chunk)> {
        let first = ChunkKey { parent: parent.clone(), id: 0 };
        let last = ChunkKey { parent: parent.clone(), id: u64::MAX };
        self.chunks.range(first..=last)
    }

    /// Finds the child from which the prompt can reuse the most of these positions, and returns it with that count.
    /// Ties go to an exact match, and then to the newest chunk.
    ///
    /// Tokens that match beyond that count must not sway the choice. The chosen chunk stays in the cache longer, so a
    /// client could observe the choice, and learn from it about another client's text.
    fn best_child(
        &self,
        parent: &Parent,
        prompt: Sequence,
        positions: Range<usize>,
    ) -> Option<(ChunkKey, usize)> {
        let tokens = &prompt.tokens[positions.clone()];
        let candidates = self.children(parent).filter_map(|(key, chunk)| {
            let match_end = positions.start + common_prefix_length(&chunk.tokens, tokens);
            let reuse_end =
                chunk.boundaries.range(..=match_end).rfind(|length| prompt.is_boundary(**length))?;
            let is_exact = chunk.tokens == tokens;
            Some((reuse_end - positions.start, is_exact, key))
        });
        let (reusable, _, key) = candidates.max()?;
        Some((key.clone(), reusable))
    }

    /// Fills an empty slot with as much of the prompt as may be reused.
    pub fn restore(&mut self, backend: &mut dyn Backend, slot: usize, prompt: Sequence) -> RestoredPrefix {
        // The prompt's length decides which of LongRoPE's KV caches the chunks go into.
        backend.prepare(slot, prompt.tokens.len());
        let mut parent = Parent::Root(prompt.scope(backend.capabilities()));
        let mut length = 0;
        let now = self.tick();
        for (depth, tokens) in prompt.tokens.chunks(CHUNK_TOKENS).enumerate() {
            let Some((key, reusable)) = self.best_child(&parent, prompt, length..length + tokens.len())
            else {
                break;
            };
            let chunk = self.chunks.get_mut(&key).expect("the chunk was just found");
            let is_worth_restoring = reusable * RESTORED_PER_COMPUTED_TOKEN >= chunk.tokens.len();
            if !is_worth_restoring || !backend.restore(slot, &chunk.saved) {
                break;
            }
            chunk.last_use = LastUse { time: now, depth: Reverse(depth) };
            parent = Parent::Chunk(key.id);
            length += reusable;
            if length == prompt.tokens.len() && chunk.tokens == tokens && !chunk.logits.is_empty() {
                return RestoredPrefix { length, logits: Some(chunk.logits.clone()) };
            }
            if reusable < CHUNK_TOKENS {
                break;
            }
        }
        // Without cached logits, the model must decode at least the last token.
        let length = length.min(prompt.tokens.len() - 1);
        backend.truncate(slot, length);
        RestoredPrefix { length, logits: None }
    }

    /// Saves the sequence that a slot holds, as far as it fits. `logits` are those after its last token, or empty.
    pub fn insert(&mut self, backend: &mut dyn Backend, slot: usize, sequence: Sequence, logits: &[f32]) {
        if !self.is_enabled() || sequence.tokens.len() > backend.capabilities().max_savable_length {
            return;
        }
        let mut parent = Parent::Root(sequence.scope(backend.capabilities()));
        let now = self.tick();
        for (depth, tokens) in sequence.tokens.chunks(CHUNK_TOKENS).enumerate() {
            let start = depth * CHUNK_TOKENS;
            let end = start + tokens.len();
            let last_use = LastUse { time: now, depth: Reverse(depth) };
            let key = self.key_for(parent, tokens);
            let chunk = match self.chunks.entry(key.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let Some(saved) = backend.save(slot, start..end) else { return };
                    let boundaries = BTreeSet::new();
                    entry.insert(Chunk {
                        tokens: tokens.into(),
                        boundaries,
                        saved,
                        logits: Vec::new(),
                        last_use,
                    })
                }
            };
            chunk.last_use = last_use;
            chunk.boundaries.extend((start + 1..=end).filter(|length| sequence.is_boundary(*length)));
            if chunk.logits.is_empty() && end == sequence.tokens.len() {
                chunk.logits = logits.into();
            }
            self.evict_to_capacity();
            if !self.chunks.contains_key(&key) {
                return;
            }
            parent = Parent::Chunk(key.id);
        }
    }

    /// The key of the child that has exactly these tokens, or else a new key.
    ///
    /// A chunk that only starts with the tokens does not count. The time and the memory that it would save would tell a
    /// client that it has guessed the start of another client's text.
    fn key_for(&mut self, parent: Parent, tokens: &[u32]) -> ChunkKey {
        if let Some((key, _)) = self.children(&parent).find(|(_, chunk)| chunk.tokens == tokens) {
            return key.clone();
        }
        ChunkKey { parent, id: self.tick() }
    }

    fn evict_to_capacity(&mut self) {
        let mut bytes: u64 = self.chunks.values().map(Chunk::bytes).sum();
        while bytes > self.capacity_bytes || self.chunks.len() > MAX_CHUNKS {
            let Some((key, oldest)) = self.chunks.iter().min_by_key(|(_, chunk)| chunk.last_use) else {
                return;
            };
            bytes -= oldest.bytes();
            let key = key.clone();
            self.chunks.remove(&key);
        }
    }
}
