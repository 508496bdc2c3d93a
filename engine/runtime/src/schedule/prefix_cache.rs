//! The keys and values of earlier texts, in a tree of chunks. They are kept outside the KV cache, because inside it
//! attention would have to pass over them.
//!
//! If the model has a state, a text can go on only from the end of a chunk at which the state was saved too. A saved
//! state is a leaf of the tree, so it counts towards the same capacity, and is evicted before the chunks that it needs.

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
/// Each saved chunk has headers, which are taken to add at most one byte to this many.
const BYTES_PER_HEADER_BYTE: u64 = 64;

/// What comes before a chunk in its text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Root(CacheScope),
    Chunk(u64),
    /// The only child of this kind has no tokens, and holds the state at the end of that chunk.
    StateAfter(u64),
}

/// The parent is compared first, so siblings lie next to each other in the map.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ChunkKey {
    parent: Parent,
    id: u64,
}

impl ChunkKey {
    fn state_key(&self) -> Self {
        Self { parent: Parent::StateAfter(self.id), id: 0 }
    }
}

/// A chunk of which a prompt may reuse some tokens.
struct ChunkMatch {
    key: ChunkKey,
    reusable: usize,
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
    /// The keys and values, or the state, as the backend saved them.
    saved: Vec<u8>,
    /// The logits after the last token if a prompt ended there, or else empty. With them, the same prompt gets the very
    /// same reply.
    logits: Vec<f32>,
    last_use: LastUse,
}

impl Chunk {
    fn new(tokens: &[u32], saved: Vec<u8>, last_use: LastUse) -> Self {
        Self { tokens: tokens.into(), boundaries: BTreeSet::new(), saved, logits: Vec::new(), last_use }
    }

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
    /// How many tokens the slot would hold if the model's state had been saved at every boundary.
    pub shared_length: usize,
}

pub struct PrefixCache {
    capacity_bytes: u64,
    chunks: BTreeMap<ChunkKey, Chunk>,
    /// A counter that gives both the times of use and the ids of chunks.
    clock: u64,
    /// The full chunks of the prompt that was inserted last, and the slot that it came from.
    last_prompt: SlotContents,
    /// What a slot still holds from a request that has ended; see [`Self::keep_in_slot`].
    kept: Option<SlotContents>,
}

/// The ids of the full chunks with which a slot's text starts.
#[derive(Default)]
struct SlotContents {
    slot: usize,
    chunk_ids: Vec<u64>,
}

impl PrefixCache {
    pub fn new(capacity_bytes: u64) -> Self {
        Self {
            capacity_bytes,
            chunks: BTreeMap::new(),
            clock: 0,
            last_prompt: SlotContents::default(),
            kept: None,
        }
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
    fn best_child(&self, parent: &Parent, prompt: Sequence, positions: Range<usize>) -> Option<ChunkMatch> {
        let tokens = &prompt.tokens[positions.clone()];
        let candidates = self.children(parent).filter_map(|(key, chunk)| {
            let match_end = positions.start + common_prefix_length(&chunk.tokens, tokens);
            let reuse_end =
                chunk.boundaries.range(..=match_end).rfind(|length| prompt.is_boundary(**length))?;
            let is_exact = chunk.tokens == tokens;
            Some((reuse_end - positions.start, is_exact, key))
        });
        let (reusable, _, key) = candidates.max()?;
        Some(ChunkMatch { key: key.clone(), reusable })
    }

    /// The chunks that the prompt starts with. All but the last are full, and are reused whole.
    fn matching_chunks(&self, scope: CacheScope, prompt: Sequence) -> Vec<ChunkMatch> {
        let mut parent = Parent::Root(scope);
        let mut matches = Vec::new();
        for (depth, tokens) in prompt.tokens.chunks(CHUNK_TOKENS).enumerate() {
            let start = depth * CHUNK_TOKENS;
            let Some(found) = self.best_child(&parent, prompt, start..start + tokens.len()) else { break };
            let is_last = found.reusable < CHUNK_TOKENS;
            parent = Parent::Chunk(found.key.id);
            matches.push(found);
            if is_last {
                break;
            }
        }
        matches
    }

    /// Shortens the matching chunks, so that they end at the last saved state from which the prompt can go on.
    fn end_at_saved_state(&self, matches: &mut Vec<ChunkMatch>, prompt: Sequence) {
        while let Some(last) = matches.pop() {
            let start = matches.len() * CHUNK_TOKENS;
            let can_resume = |(key, chunk): &(&ChunkKey, &Chunk)| {
                let end = start + chunk.tokens.len();
                // A state cannot go back by a token, so the prompt's last logits must be cached if it ends here.
                prompt.tokens[start..].starts_with(&chunk.tokens)
                    && prompt.is_boundary(end)
                    && (end < prompt.tokens.len() || !chunk.logits.is_empty())
                    && self.chunks.contains_key(&key.state_key())
            };
            let siblings = self.children(&last.key.parent);
            if let Some((key, chunk)) =
                siblings.filter(can_resume).max_by_key(|(_, chunk)| chunk.tokens.len())
            {
                matches.push(ChunkMatch { key: key.clone(), reusable: chunk.tokens.len() });
                return;
            }
        }
    }

    /// Leaves the last prompt in its slot while the server is idle, as the next request is likely to start with it and
    /// then need not copy it back. The caller must know that the slot still holds the prompt.
    pub fn keep_in_slot(&mut self, backend: &mut dyn Backend, slot: usize) {
        let contents = std::mem::take(&mut self.last_prompt);
        if contents.slot == slot && !contents.chunk_ids.is_empty() {
            self.kept = Some(contents);
        } else {
            backend.clear_slot(slot);
        }
    }

    /// Empties the slot that was kept, for a request that will not call [`Self::restore`].
    pub fn release_slot(&mut self, backend: &mut dyn Backend) {
        self.reuse_kept_chunks(backend, 0, &[]);
    }

    /// Cuts the kept slot down to the chunks that a prompt in `slot` would restore, and returns how many those are.
    fn reuse_kept_chunks(&mut self, backend: &mut dyn Backend, slot: usize, matches: &[ChunkMatch]) -> usize {
        self.last_prompt = SlotContents::default();
        let Some(kept) = self.kept.take() else { return 0 };
        let is_held = |(found, id): &(&ChunkMatch, &u64)| {
            kept.slot == slot && found.key.id == **id && found.reusable == CHUNK_TOKENS
        };
        let count = matches.iter().zip(&kept.chunk_ids).take_while(is_held).count();
        backend.truncate(kept.slot, count * CHUNK_TOKENS) / CHUNK_TOKENS
    }

    /// Fills an empty or kept slot with as much of the prompt as may be reused.
    pub fn restore(&mut self, backend: &mut dyn Backend, slot: usize, prompt: Sequence) -> RestoredPrefix {
        // The prompt's length decides which of LongRoPE's KV caches the chunks go into.
        backend.prepare(slot, prompt.tokens.len());
        let capabilities = backend.capabilities();
        let mut matches = self.matching_chunks(prompt.scope(capabilities), prompt);
        let shared_length = matches.iter().map(|found| found.reusable).sum();
        if capabilities.has_state() {
            self.end_at_saved_state(&mut matches, prompt);
        }

        let held_count = self.reuse_kept_chunks(backend, slot, &matches);
        let now = self.tick();
        let mut length = 0;
        let mut logits = None;
        for (depth, ChunkMatch { key, reusable }) in matches.iter().enumerate() {
            let chunk = self.chunks.get_mut(key).expect("the chunk was just found");
            let is_worth_restoring = reusable * RESTORED_PER_COMPUTED_TOKEN >= chunk.tokens.len();
            let is_in_slot =
                depth < held_count || (is_worth_restoring && backend.restore(slot, &chunk.saved));
            if !is_in_slot {
                break;
            }
            chunk.last_use = LastUse { time: now, depth: Reverse(depth) };
            length += reusable;
            if length == prompt.tokens.len() && *reusable == chunk.tokens.len() && !chunk.logits.is_empty() {
                logits = Some(chunk.logits.clone());
            }
        }

        if capabilities.has_state() {
            if !self.restore_state(backend, slot, &matches, length, now) {
                backend.clear_slot(slot);
                return RestoredPrefix { length: 0, logits: None, shared_length };
            }
        } else if logits.is_none() {
            // Without cached logits, the model must decode at least the last token.
            length = backend.truncate(slot, length.min(prompt.tokens.len() - 1));
        }
        RestoredPrefix { length, logits, shared_length }
    }

    /// Restores the state after the `matches`, of which the slot holds `length` tokens. Returns false if that fails.
    fn restore_state(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        matches: &[ChunkMatch],
        length: usize,
        now: u64,
    ) -> bool {
        let Some(last) = matches.last() else { return false };
        if length < (matches.len() - 1) * CHUNK_TOKENS + last.reusable {
            return false;
        }
        let state = self.chunks.get_mut(&last.key.state_key()).expect("the matches end at a saved state");
        state.last_use = LastUse { time: now, depth: Reverse(matches.len()) };
        backend.restore_state(slot, length, &state.saved)
    }

    /// Saves the sequence that a slot holds, as far as it fits, so that a later prompt can go on from its end. `logits`
    /// are those after its last token, or empty.
    pub fn insert(&mut self, backend: &mut dyn Backend, slot: usize, sequence: Sequence, logits: &[f32]) {
        let Some(last_key) = self.insert_chunks(backend, slot, sequence, logits) else { return };
        if !backend.capabilities().has_state() {
            return;
        }
        let LastUse { time, depth: Reverse(depth) } = self.chunks[&last_key].last_use;
        let last_use = LastUse { time, depth: Reverse(depth + 1) };
        match self.chunks.entry(last_key.state_key()) {
            Entry::Occupied(entry) => entry.into_mut().last_use = last_use,
            Entry::Vacant(entry) => {
                let Some(state) = backend.save_state(slot) else { return };
                entry.insert(Chunk::new(&[], state, last_use));
                self.evict_to_capacity();
            }
        }
    }

    /// Saves a sequence without its state. No prompt can go on from that, but it shows where a later one branches off.
    pub fn insert_without_state(&mut self, backend: &mut dyn Backend, slot: usize, sequence: Sequence) {
        if !self.is_enabled() {
            return;
        }
        // The text's last saved state ends in a partial chunk of its own. Without room for that too, the state would be
        // evicted for chunks that are of less use.
        let bytes = backend.saved_bytes(slot);
        let chunk_bytes = bytes * CHUNK_TOKENS as u64 / sequence.tokens.len().max(CHUNK_TOKENS) as u64;
        if bytes + chunk_bytes <= self.capacity_bytes {
            self.insert_chunks(backend, slot, sequence, &[]);
        }
    }

    /// Saves a sequence's chunks, and returns the key of the last one if they all fit.
    fn insert_chunks(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        sequence: Sequence,
        logits: &[f32],
    ) -> Option<ChunkKey> {
        if !self.is_enabled() {
            return None;
        }
        // Chunks that leave no room for their state would only evict an earlier state of the same text, which still helps.
        if backend.capabilities().has_state() {
            let bytes = backend.saved_bytes(slot);
            if bytes + bytes / BYTES_PER_HEADER_BYTE + size_of_val(logits) as u64 > self.capacity_bytes {
                return None;
            }
        }
        let mut parent = Parent::Root(sequence.scope(backend.capabilities()));
        let mut last_key = None;
        self.last_prompt = SlotContents { slot, chunk_ids: Vec::new() };
        let now = self.tick();
        for (depth, tokens) in sequence.tokens.chunks(CHUNK_TOKENS).enumerate() {
            let start = depth * CHUNK_TOKENS;
            let end = start + tokens.len();
            let last_use = LastUse { time: now, depth: Reverse(depth) };
            let key = self.key_for(parent, tokens);
            let is_new = !self.chunks.contains_key(&key);
            let chunk = match self.chunks.entry(key.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(Chunk::new(tokens, backend.save(slot, start..end)?, last_use))
                }
            };
            chunk.last_use = last_use;
            chunk.boundaries.extend(sequence.boundaries_within(start + 1..=end));
            let is_last = end == sequence.tokens.len();
            if chunk.logits.is_empty() && is_last {
                chunk.logits = logits.into();
            }
            if is_new || is_last {
                self.evict_to_capacity();
            }
            if !self.chunks.contains_key(&key) {
                return None;
            }
            if tokens.len() == CHUNK_TOKENS && end <= sequence.prompt_length() {
                self.last_prompt.chunk_ids.push(key.id);
            }
            parent = Parent::Chunk(key.id);
            last_key = Some(key);
        }
        last_key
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
