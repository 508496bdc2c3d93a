//! How much of one request's work another may reuse.
//!
//! If reuse could end at any token, a client could read another's prompt by guessing one token at a time, and
//! watching the count of cached tokens or the time. So it ends only at a boundary that both requests have: with the
//! earlier one's alone, a client could leave guesses in the cache and see which of them another's request uses.

use super::prefix::common;
use crate::{Abilities, CacheSalt, Request};

/// Within a message, reuse ends at a multiple of this many tokens.
pub const BLOCK: usize = 64;

/// Requests share nothing unless this is equal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    adapter: Option<usize>,
    salt: Option<CacheSalt>,
    /// With LongRoPE, the same tokens have other keys in a text that is past the original length.
    has_long_factors: bool,
}

/// A request's prompt, perhaps with its reply.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    request: &'a Request,
    pub tokens: &'a [u32],
}

impl<'a> Sequence<'a> {
    pub fn prompt(request: &'a Request) -> Self {
        Self { request, tokens: &request.prompt }
    }

    /// `tokens` are the prompt and a whole reply.
    pub fn with_reply(request: &'a Request, tokens: &'a [u32]) -> Self {
        Self { request, tokens }
    }

    pub fn scope(&self, abilities: Abilities) -> Scope {
        Scope {
            adapter: self.request.adapter,
            salt: self.request.cache_salt.clone(),
            has_long_factors: abilities.has_long_factors(self.tokens.len()),
        }
    }

    /// Whether reuse may end after this many tokens.
    pub fn is_boundary(&self, length: usize) -> bool {
        length.is_multiple_of(BLOCK)
            || length == self.tokens.len()
            || length == self.request.prompt.len()
            || self.request.boundaries.binary_search(&length).is_ok()
    }

    /// How many tokens one of the two can take over from the other.
    pub fn shared_with(&self, other: Self, abilities: Abilities) -> usize {
        if self.scope(abilities) != other.scope(abilities) {
            return 0;
        }
        let mut lengths = (0..=common(self.tokens, other.tokens)).rev();
        lengths.find(|length| self.is_boundary(*length) && other.is_boundary(*length)).unwrap_or(0)
    }
}
