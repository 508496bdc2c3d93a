//! The matrices and vectors that a description calls for.

use crate::{Description, Norm, NormPlace};

/// What a matrix or a vector does in the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    Positions,
    /// Only the first is used: a text is one segment.
    TokenTypes,
    SoftPrompt,
    EmbeddingNorm,
    EmbeddingNormBias,
    FinalNorm,
    FinalNormBias,
    Head,
    Weight {
        layer: usize,
        part: Part,
    },
    Bias {
        layer: usize,
        part: Part,
    },
    Expert {
        layer: usize,
        part: Part,
        expert: usize,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    Output,
    PostAttentionNorm,
    FeedForwardNorm,
    Router,
    Gate,
    Up,
    Down,
    PostFeedForwardNorm,
}

impl Part {
    pub const PROJECTIONS: [Self; 3] = [Self::Query, Self::Key, Self::Value];
    pub const FEED_FORWARD: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

impl Role {
    /// The role whose bias this is, or else itself.
    pub fn weight(self) -> Self {
        match self {
            Self::EmbeddingNormBias => Self::EmbeddingNorm,
            Self::FinalNormBias => Self::FinalNorm,
            Self::Bias { layer, part } => Self::Weight { layer, part },
            _ => self,
        }
    }

    pub fn layer(self) -> Option<usize> {
        match self {
            Self::Weight { layer, .. } | Self::Bias { layer, .. } | Self::Expert { layer, .. } => Some(layer),
            _ => None,
        }
    }

    /// What it is within its layer; for a bias, what it is added to.
    pub fn part(self) -> Option<Part> {
        match self {
            Self::Weight { part, .. } | Self::Bias { part, .. } | Self::Expert { part, .. } => Some(part),
            _ => None,
        }
    }

    pub fn is_bias(self) -> bool {
        self.weight() != self
    }

    pub fn is_norm(self) -> bool {
        use Part::*;
        match self {
            Self::Weight { part, .. } => {
                !matches!(part, Query | Key | Value | Output | Router | Gate | Up | Down)
            }
            _ => matches!(self, Self::EmbeddingNorm | Self::FinalNorm),
        }
    }

    pub fn is_vector(self) -> bool {
        self.is_bias() || self.is_norm()
    }
}

impl Description {
    /// Every role, in the order of the forward pass. The experts of one part are neighbours.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        let first = present([
            (Role::Embedding, true),
            (Role::Positions, self.learned_positions),
            (Role::TokenTypes, self.token_types > 0),
            (Role::SoftPrompt, self.soft_prompt > 0),
            (Role::EmbeddingNorm, self.embedding_norm),
        ]);
        let last = present([
            (Role::FinalNorm, self.norm_place != NormPlace::After),
            (Role::Head, !self.tied_head && self.embedding.is_none()),
        ]);
        let layers = (0..self.layers).flat_map(|layer| self.layer_weights(layer));
        first.chain(layers).chain(last).flat_map(|role| [role].into_iter().chain(self.bias(role)))
    }

    /// All roles of a layer but its biases.
    pub fn layer_weights(&self, layer: usize) -> impl Iterator<Item = Role> {
        let (before, after) = (self.norm_place != NormPlace::After, self.norm_place != NormPlace::Before);
        let parts = present([
            (Part::AttentionNorm, before),
            (Part::Query, true),
            (Part::Key, true),
            (Part::Value, true),
            (Part::QueryNorm, self.head_norms),
            (Part::KeyNorm, self.head_norms),
            (Part::Output, true),
            (Part::PostAttentionNorm, after),
            (Part::FeedForwardNorm, before),
            (Part::Router, self.experts.is_some()),
            (Part::Gate, self.gated),
            (Part::Up, true),
            (Part::Down, true),
            (Part::PostFeedForwardNorm, after),
        ]);
        parts.flat_map(move |part| match self.experts.filter(|_| Part::FEED_FORWARD.contains(&part)) {
            Some(experts) => (0..experts.count).map(|expert| Role::Expert { layer, part, expert }).collect(),
            None => vec![Role::Weight { layer, part }],
        })
    }

    /// The bias that is added to what this role gives.
    pub fn bias(&self, role: Role) -> Option<Role> {
        let of_norm = self.norm == Norm::Layer;
        match role {
            Role::EmbeddingNorm => of_norm.then_some(Role::EmbeddingNormBias),
            Role::FinalNorm => of_norm.then_some(Role::FinalNormBias),
            Role::Weight { layer, part } => {
                let present = match part {
                    Part::Query | Part::Key | Part::Value => self.attention_bias,
                    Part::Output => self.output_bias,
                    Part::Gate | Part::Up | Part::Down => self.feed_forward_bias,
                    Part::Router => false,
                    _ => of_norm,
                };
                present.then_some(Role::Bias { layer, part })
            }
            _ => None,
        }
    }

    /// The role that turns hidden states into logits.
    pub fn head(&self) -> Role {
        if self.tied_head { Role::Embedding } else { Role::Head }
    }

    /// Rows and columns: outputs and inputs. A vector is one row.
    pub fn shape(&self, role: Role) -> (usize, usize) {
        match role {
            Role::Embedding | Role::Head => (self.vocabulary, self.hidden),
            Role::Positions => (self.positions, self.hidden),
            Role::TokenTypes => (self.token_types, self.hidden),
            Role::SoftPrompt => (self.soft_prompt, self.hidden),
            Role::Bias { .. } if !role.weight().is_norm() => (1, self.shape(role.weight()).0),
            Role::Weight { part, .. } | Role::Bias { part, .. } | Role::Expert { part, .. } => match part {
                Part::Query => (self.heads * self.head_size, self.hidden),
                Part::Key | Part::Value => (self.kv_heads * self.head_size, self.hidden),
                Part::QueryNorm | Part::KeyNorm => (1, self.head_size),
                Part::Output => (self.hidden, self.heads * self.head_size),
                Part::Router => (self.experts.map_or(0, |experts| experts.count), self.hidden),
                Part::Gate | Part::Up => (self.feed_forward, self.hidden),
                Part::Down => (self.hidden, self.feed_forward),
                _ => (1, self.hidden),
            },
            _ => (1, self.hidden),
        }
    }

    pub fn parameters(&self) -> u64 {
        self.roles().map(|role| self.shape(role)).map(|(rows, columns)| (rows * columns) as u64).sum()
    }
}

fn present<T, const N: usize>(all: [(T, bool); N]) -> impl Iterator<Item = T> {
    all.into_iter().filter(|(_, is_present)| *is_present).map(|(item, _)| item)
}
