//! The two halves of a layer.

use std::fmt;

use enginery_model::{Part, Role};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Block {
    Attention,
    FeedForward,
}

impl Block {
    pub const BOTH: [Self; 2] = [Self::Attention, Self::FeedForward];

    /// Returns the norms before and after this block, of which a model has one or both.
    pub fn norms(self, layer: usize) -> [Role; 2] {
        match self {
            Self::Attention => [Part::AttentionNorm, Part::PostAttentionNorm],
            Self::FeedForward => [Part::FeedForwardNorm, Part::PostFeedForwardNorm],
        }
        .map(|part| Role::Weight { layer, part })
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Attention => "attention",
            Self::FeedForward => "feed-forward block",
        })
    }
}
