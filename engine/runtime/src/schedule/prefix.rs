//! Keys and values of earlier texts, in a tree of pieces. They lie outside the KV cache, where attention would
//! have to pass over them.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::sequence::{BLOCK, Scope, Sequence};
use crate::Backend;

/// The tokens of a piece that others can follow.
pub const PIECE: usize = 2 * BLOCK;
const MAX_PIECES: usize = 4096;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Root(Scope),
    Piece(u64),
}

type Key = (Parent, u64);

struct Piece {
    tokens: Vec<u32>,
    /// Where its reuse may end, counted from the start of the whole text.
    boundaries: BTreeSet<usize>,
    saved: Vec<u8>,
    /// Where a prompt ended here. With them, the same prompt gets the very same reply.
    logits: Vec<f32>,
    /// The least is never a parent.
    used: (u64, Reverse<usize>),
}

impl Piece {
    fn bytes(&self) -> u64 {
        (self.saved.len() + 4 * self.logits.len()) as u64
    }
}

pub struct Prefixes {
    room: u64,
    pieces: BTreeMap<Key, Piece>,
    clock: u64,
}

pub fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Prefixes {
    pub fn new(room: u64) -> Self {
        Self { room, pieces: BTreeMap::new(), clock: 0 }
    }

    pub fn is_on(&self) -> bool {
        self.room > 0
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn children(&self, parent: &Parent) -> impl Iterator<Item = (&Key, &Piece)> {
        self.pieces.range((parent.clone(), 0)..=(parent.clone(), u64::MAX))
    }

    /// The piece that spares the most of a prompt's `part`, and how many tokens. Nothing past that count may sway
    /// the choice, since the piece that is used stays in the cache longer, and a client can observe that.
    fn nearest(&self, parent: &Parent, prompt: Sequence, part: Range<usize>) -> Option<(Key, usize)> {
        let tokens = &prompt.tokens[part.clone()];
        let ranked = self.children(parent).filter_map(|(key, piece)| {
            let equal = common(&piece.tokens, tokens);
            let mut ends = piece.boundaries.range(..=part.start + equal).rev();
            let end = ends.find(|end| prompt.is_boundary(**end))?;
            Some((end - part.start, piece.tokens == tokens, key))
        });
        ranked.max().map(|(count, _, key)| (key.clone(), count))
    }

    /// Fills an empty slot. Gives how many tokens it then holds and, if that is all of them, their logits.
    pub fn restore(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        prompt: Sequence,
    ) -> (usize, Option<Vec<f32>>) {
        // The prompt's length decides which of LongRoPE's KV caches the pieces go into.
        backend.prepare(slot, prompt.tokens.len());
        let mut parent = Parent::Root(prompt.scope(backend.abilities()));
        let (mut held, now) = (0, self.tick());
        for (depth, tokens) in prompt.tokens.chunks(PIECE).enumerate() {
            let Some((key, count)) = self.nearest(&parent, prompt, held..held + tokens.len()) else { break };
            let piece = self.pieces.get_mut(&key).expect("it was just found");
            // A few tokens are quicker to compute than their piece is to copy.
            if count * 16 < piece.tokens.len() || !backend.restore(slot, &piece.saved) {
                break;
            }
            (piece.used, parent, held) = ((now, Reverse(depth)), Parent::Piece(key.1), held + count);
            if held == prompt.tokens.len() && piece.tokens == tokens && !piece.logits.is_empty() {
                return (held, Some(piece.logits.clone()));
            }
            if count < PIECE {
                break;
            }
        }
        let held = held.min(prompt.tokens.len() - 1);
        backend.truncate(slot, held);
        (held, None)
    }

    /// Keeps what a slot holds, as far as there is room.
    pub fn keep(&mut self, backend: &mut dyn Backend, slot: usize, held: Sequence, logits: &[f32]) {
        if !self.is_on() || held.tokens.len() > backend.abilities().savable {
            return;
        }
        let (mut parent, now) = (Parent::Root(held.scope(backend.abilities())), self.tick());
        for (depth, tokens) in held.tokens.chunks(PIECE).enumerate() {
            let (positions, used) = (depth * PIECE..depth * PIECE + tokens.len(), (now, Reverse(depth)));
            // A piece that only starts with these tokens does not count. The time and the room that it would save
            // would tell a client that it has guessed the start of another's text.
            let known = self.children(&parent).find(|(_, piece)| piece.tokens == tokens);
            let key = match known.map(|(key, _)| key.clone()) {
                Some(key) => key,
                None => (parent, self.tick()),
            };
            let piece = match self.pieces.entry(key.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let Some(saved) = backend.save(slot, positions.clone()) else { return };
                    let (boundaries, logits) = Default::default();
                    place.insert(Piece { tokens: tokens.into(), boundaries, saved, logits, used })
                }
            };
            piece.used = used;
            piece
                .boundaries
                .extend((positions.start + 1..=positions.end).filter(|end| held.is_boundary(*end)));
            if piece.logits.is_empty() && positions.end == held.tokens.len() {
                piece.logits = logits.into();
            }
            self.evict();
            if !self.pieces.contains_key(&key) {
                return;
            }
            parent = Parent::Piece(key.1);
        }
    }

    fn evict(&mut self) {
        let mut bytes: u64 = self.pieces.values().map(Piece::bytes).sum();
        while bytes > self.room || self.pieces.len() > MAX_PIECES {
            let oldest = self.pieces.iter().min_by_key(|(_, piece)| piece.used).map(|(key, _)| key.clone());
            bytes -= oldest.and_then(|key| self.pieces.remove(&key)).map_or(bytes, |piece| piece.bytes());
        }
    }
}
