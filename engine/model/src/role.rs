//! The role of each matrix and vector in a model, and which roles a description calls for. A role names a tensor by
//! what it does, such as the query projection of layer 3, whatever a file calls it.

use crate::{Description, Norm, NormPlace};

/// What a matrix or a vector does in the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// The token embedding.
    Embedding,
    /// The learned position embedding.
    Positions,
    /// The token type embedding. Only its first row is used, since a text is one segment.
    TokenTypes,
    SoftPrompt,
    EmbeddingNorm,
    EmbeddingNormBias,
    FinalNorm,
    FinalNormBias,
    /// The matrix that turns hidden states into logits.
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

/// What a matrix or a norm does within its layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    /// The norm that is applied to each head's query.
    QueryNorm,
    KeyNorm,
    /// The attention's output projection.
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
    const IN_FORWARD_ORDER: [Self; 14] = [
        Self::AttentionNorm,
        Self::Query,
        Self::Key,
        Self::Value,
        Self::QueryNorm,
        Self::KeyNorm,
        Self::Output,
        Self::PostAttentionNorm,
        Self::FeedForwardNorm,
        Self::Router,
        Self::Gate,
        Self::Up,
        Self::Down,
        Self::PostFeedForwardNorm,
    ];
    /// The attention's input projections, in the order in which fused tensors hold them.
    pub const PROJECTIONS: [Self; 3] = [Self::Query, Self::Key, Self::Value];
    pub const FEED_FORWARD: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

impl Role {
    /// For a bias, the role that it belongs to. Any other role is returned as it is.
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

    /// The role's part of its layer. For a bias, it is the part that the bias belongs to.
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
    /// Every role, in the order of the forward pass. All experts of one part, such as a layer's up projections, follow
    /// each other.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        use Role::*;
        let inputs = [Embedding, Positions, TokenTypes, SoftPrompt, EmbeddingNorm];
        let layers = (0..self.layers).flat_map(|layer| self.layer_weights(layer));
        let weights =
            inputs.into_iter().chain(layers).chain([FinalNorm, Head]).filter(|role| self.has_role(*role));
        weights.flat_map(|role| std::iter::once(role).chain(self.bias(role)))
    }

    /// Whether the model has a role that lies outside its layers. For any other role this is true.
    fn has_role(&self, role: Role) -> bool {
        match role {
            Role::Positions => self.learned_positions,
            Role::TokenTypes => self.token_types > 0,
            Role::SoftPrompt => self.soft_prompt > 0,
            Role::EmbeddingNorm => self.embedding_norm,
            Role::FinalNorm => self.norm_place != NormPlace::After,
            Role::Head => !self.tied_head && self.embedding.is_none(),
            _ => true,
        }
    }

    /// All roles of a layer but its biases.
    pub fn layer_weights(&self, layer: usize) -> impl Iterator<Item = Role> {
        let parts = Part::IN_FORWARD_ORDER.into_iter().filter(|part| self.has_part(*part));
        parts.flat_map(move |part| match self.experts {
            Some(experts) if Part::FEED_FORWARD.contains(&part) => {
                (0..experts.count).map(|expert| Role::Expert { layer, part, expert }).collect()
            }
            _ => vec![Role::Weight { layer, part }],
        })
    }

    fn has_part(&self, part: Part) -> bool {
        match part {
            Part::Query | Part::Key | Part::Value | Part::Output | Part::Up | Part::Down => true,
            Part::AttentionNorm | Part::FeedForwardNorm => self.norm_place != NormPlace::After,
            Part::PostAttentionNorm | Part::PostFeedForwardNorm => self.norm_place != NormPlace::Before,
            Part::QueryNorm | Part::KeyNorm => self.head_norms,
            Part::Router => self.experts.is_some(),
            Part::Gate => self.gated,
        }
    }

    /// The bias that is added to this role's output, if the model has one.
    pub fn bias(&self, role: Role) -> Option<Role> {
        let norms_have_bias = self.norm == Norm::Layer;
        match role {
            Role::EmbeddingNorm => norms_have_bias.then_some(Role::EmbeddingNormBias),
            Role::FinalNorm => norms_have_bias.then_some(Role::FinalNormBias),
            Role::Weight { layer, part } => {
                let has_bias = match part {
                    Part::Query | Part::Key | Part::Value => self.attention_bias,
                    Part::Output => self.output_bias,
                    Part::Gate | Part::Up | Part::Down => self.feed_forward_bias,
                    Part::Router => false,
                    _ => norms_have_bias,
                };
                has_bias.then_some(Role::Bias { layer, part })
            }
            _ => None,
        }
    }

    /// The role that turns hidden states into logits.
    pub fn head(&self) -> Role {
        if self.tied_head { Role::Embedding } else { Role::Head }
    }

    /// The rows and columns of a role, which are its outputs and inputs. A vector is one row.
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

    /// The number of values in all roles.
    pub fn parameters(&self) -> u64 {
        self.roles().map(|role| self.shape(role)).map(|(rows, columns)| (rows * columns) as u64).sum()
    }
}
