//! How much of one request's work another may reuse.
//!
//! If reuse could end at any token, a client could read another's prompt by guessing one token at a time, and watching
//! the count of cached tokens or the time. So reuse ends only at a boundary that both requests have. If a boundary of
//! the earlier request were enough, a client could leave guesses in the cache and see which of them another's request
//! uses.

use std::ops::RangeInclusive;

use crate::{CacheSalt, Capabilities, Request};

/// Within a message, reuse ends at a multiple of this many tokens.
pub const BLOCK_TOKENS: usize = 64;

/// Two requests share cached prefixes only if their scopes are equal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CacheScope {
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

    /// The start of a request's prompt, up to one of its boundaries.
    pub fn prompt_start(request: &'a Request, length: usize) -> Self {
        Self { request, tokens: &request.prompt[..length] }
    }

    /// The `tokens` are the request's prompt, followed by a whole reply.
    pub fn with_reply(request: &'a Request, tokens: &'a [u32]) -> Self {
        Self { request, tokens }
    }

    pub fn scope(&self, capabilities: Capabilities) -> CacheScope {
        CacheScope {
            adapter: self.request.adapter,
            salt: self.request.cache_salt.clone(),
            has_long_factors: capabilities.has_long_factors(self.tokens.len().max(self.request.prompt.len())),
        }
    }

    /// Whether reuse may end after this many tokens.
    pub fn is_boundary(&self, length: usize) -> bool {
        length.is_multiple_of(BLOCK_TOKENS)
            || length == self.tokens.len()
            || length == self.request.prompt.len()
            || self.request.boundaries.binary_search(&length).is_ok()
    }

    /// The lengths in this range for which [`Self::is_boundary`] holds, in no order.
    pub fn boundaries_within(&self, lengths: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
        let of_messages = &self.request.boundaries;
        let first = of_messages.partition_point(|length| length < lengths.start());
        let count = of_messages[first..].partition_point(|length| length <= lengths.end());
        let of_blocks =
            (lengths.start().next_multiple_of(BLOCK_TOKENS)..=*lengths.end()).step_by(BLOCK_TOKENS);
        let ends =
            [self.tokens.len(), self.prompt_length()].into_iter().filter(move |end| lengths.contains(end));
        of_messages[first..first + count].iter().copied().chain(of_blocks).chain(ends)
    }

    pub fn prompt_length(&self) -> usize {
        self.request.prompt.len()
    }

    /// The boundaries from which later requests are likely to go on. A saved state is large, so only these get one.
    pub fn likely_resume_lengths(&self) -> Vec<usize> {
        let length = self.tokens.len();
        let mut lengths = Vec::from_iter(self.request.next_turn_start);
        // A chat's next turn usually departs within the last few tokens. Some templates instead rewrite all replies since
        // the user's last message, but not while tools are being called, so the end is still worth a state.
        if self.request.next_turn_start.is_none_or(|start| start + BLOCK_TOKENS < length) {
            lengths.extend((1..length).rfind(|shorter| self.is_boundary(*shorter)));
        }
        lengths
    }

    /// How many tokens either of the two sequences may reuse from the other.
    pub fn reusable_length(&self, other: Self, capabilities: Capabilities) -> usize {
        if self.scope(capabilities) != other.scope(capabilities) {
            return 0;
        }
        let common_length = common_prefix_length(self.tokens, other.tokens);
        (0..=common_length)
            .rfind(|length| self.is_boundary(*length) && other.is_boundary(*length))
            .unwrap_or(0)
    }
}

pub fn common_prefix_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
