//! Keys and values of earlier texts, in a tree of pieces. They lie outside the KV cache, where attention would
//! have to pass over them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::Backend;

/// The tokens of a piece that others can follow.
pub const PIECE: usize = 128;
const MAX_PIECES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Adapter(Option<usize>),
    Piece(u64),
}

type Key = (Parent, u64);

struct Piece {
    tokens: Vec<u32>,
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

    /// The piece that has the most of these tokens, and how many.
    fn nearest(&self, parent: Parent, tokens: &[u32]) -> Option<(Key, usize)> {
        let children = self.pieces.range((parent, 0)..=(parent, u64::MAX));
        let ranked =
            children.map(|(key, piece)| (common(&piece.tokens, tokens), piece.tokens == tokens, *key));
        ranked.max().filter(|(count, ..)| *count > 0).map(|(count, _, key)| (key, count))
    }

    /// Fills an empty slot. Gives how many tokens it then holds and, if that is all of them, their logits.
    pub fn restore(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        adapter: Option<usize>,
        prompt: &[u32],
    ) -> (usize, Option<Vec<f32>>) {
        let (mut parent, mut held, now) = (Parent::Adapter(adapter), 0, self.tick());
        for (depth, tokens) in prompt.chunks(PIECE).enumerate() {
            let Some((key, count)) = self.nearest(parent, tokens) else { break };
            let piece = self.pieces.get_mut(&key).expect("it was just found");
            // A first token that all prompts share is quicker to compute than its piece is to copy.
            if count * 16 < piece.tokens.len() || !backend.restore(slot, &piece.saved) {
                break;
            }
            (piece.used, parent, held) = ((now, Reverse(depth)), Parent::Piece(key.1), held + count);
            if held == prompt.len() && piece.tokens == tokens && !piece.logits.is_empty() {
                return (held, Some(piece.logits.clone()));
            }
            if count < PIECE {
                break;
            }
        }
        let held = held.min(prompt.len() - 1);
        backend.truncate(slot, held);
        (held, None)
    }

    /// Keeps what a slot holds, as far as there is room.
    pub fn keep(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        adapter: Option<usize>,
        held: &[u32],
        logits: &[f32],
    ) {
        if !self.is_on() || held.len() > backend.abilities().savable {
            return;
        }
        let (mut parent, now) = (Parent::Adapter(adapter), self.tick());
        for (depth, tokens) in held.chunks(PIECE).enumerate() {
            let (positions, used) = (depth * PIECE..depth * PIECE + tokens.len(), (now, Reverse(depth)));
            let logits = if positions.end == held.len() { logits } else { &[] };
            let known = self.nearest(parent, tokens).filter(|(key, count)| {
                *count == tokens.len() && (logits.is_empty() || self.pieces[key].tokens == tokens)
            });
            let key = known.map_or_else(|| (parent, self.tick()), |(key, _)| key);
            let piece = self.pieces.remove(&key).or_else(|| {
                Some(Piece {
                    tokens: tokens.into(),
                    saved: backend.save(slot, positions)?,
                    logits: Vec::new(),
                    used,
                })
            });
            let Some(piece) = piece else { return };
            let logits = if piece.logits.is_empty() { logits.into() } else { piece.logits };
            self.pieces.insert(key, Piece { logits, used, ..piece });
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
            let oldest = self.pieces.iter().min_by_key(|(_, piece)| piece.used).map(|(key, _)| *key);
            bytes -= oldest.and_then(|key| self.pieces.remove(&key)).map_or(bytes, |piece| piece.bytes());
        }
    }
}
