//! The role of each matrix and vector in a model, and which roles a description calls for. A role names a tensor by
//! what it does, such as the query projection of layer 3, whatever a file calls it.

use crate::op::TensorSpec;
use crate::{BlockId, Description, Norm, Part, PooledPart, Shape, TensorKind};

/// What a matrix or a vector does in the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// The token embedding.
    Embedding,
    /// The learned position embedding.
    Positions,
    /// The token type embedding. A text has its first row, and a reranker's document may have the second.
    TokenTypes,
    SoftPrompt,
    /// A second embedding, with some columns for each layer. See [`crate::PerLayerInput`].
    PerLayerEmbedding,
    /// The norm that all layers apply to their [`Part::EmbeddingProjection`].
    PerLayerNorm,
    EmbeddingNorm,
    EmbeddingNormBias,
    FinalNorm,
    FinalNormBias,
    /// The matrix that turns hidden states into logits.
    Head,
    /// A tensor that is applied to the pooled vector of an embedding model or a reranker.
    Pooled(PooledPart),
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
    ExpertBias {
        layer: usize,
        part: Part,
        expert: usize,
    },
}

impl Role {
    /// For a bias, the role that it belongs to. Any other role is returned as it is.
    pub fn weight(self) -> Self {
        match self {
            Self::EmbeddingNormBias => Self::EmbeddingNorm,
            Self::FinalNormBias => Self::FinalNorm,
            Self::Pooled(part) => Self::Pooled(part.weight()),
            Self::Bias { layer, part } => Self::Weight { layer, part },
            Self::ExpertBias { layer, part, expert } => Self::Expert { layer, part, expert },
            _ => self,
        }
    }

    pub fn layer(self) -> Option<usize> {
        match self.weight() {
            Self::Weight { layer, .. } | Self::Expert { layer, .. } => Some(layer),
            _ => None,
        }
    }

    /// The role's part of its layer. For a bias, it is the part that the bias belongs to.
    pub fn part(self) -> Option<Part> {
        match self.weight() {
            Self::Weight { part, .. } | Self::Expert { part, .. } => Some(part),
            _ => None,
        }
    }

    /// The role of another part in the same layer, and in the same expert. A role outside the layers stays as it is.
    pub fn with_part(mut self, new_part: Part) -> Self {
        if let Self::Weight { part, .. }
        | Self::Bias { part, .. }
        | Self::Expert { part, .. }
        | Self::ExpertBias { part, .. } = &mut self
        {
            *part = new_part;
        }
        self
    }

    pub fn is_bias(self) -> bool {
        self.weight() != self
    }

    pub fn kind(self) -> TensorKind {
        match self {
            Self::Embedding | Self::PerLayerEmbedding | Self::SoftPrompt | Self::Head => TensorKind::Matrix,
            Self::Positions | Self::TokenTypes => TensorKind::FloatMatrix,
            Self::EmbeddingNorm | Self::PerLayerNorm | Self::FinalNorm => TensorKind::Norm,
            Self::EmbeddingNormBias | Self::FinalNormBias => TensorKind::Vector,
            Self::Pooled(part) => part.kind(),
            Self::Bias { .. } | Self::ExpertBias { .. } => TensorKind::Vector,
            Self::Weight { part, .. } | Self::Expert { part, .. } => part.kind(),
        }
    }

    pub fn is_norm(self) -> bool {
        self.kind() == TensorKind::Norm
    }

    pub fn is_vector(self) -> bool {
        matches!(self.kind(), TensorKind::Norm | TensorKind::Vector)
    }

    pub fn is_quantizable(self) -> bool {
        self.kind() == TensorKind::Matrix
    }
}

impl TensorSpec {
    /// The tensor's role in a layer, or that of each expert.
    pub fn roles(self, layer: usize) -> Vec<Role> {
        let part = self.part;
        match self.experts {
            Some(count) => (0..count).map(|expert| Role::Expert { layer, part, expert }).collect(),
            None => vec![Role::Weight { layer, part }],
        }
    }
}

impl Description {
    /// Every role, in the order of the forward pass. All experts of one part, such as a layer's up projections, follow
    /// each other. The prediction layer comes last.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        use Role::*;
        let inputs =
            [Embedding, Positions, TokenTypes, SoftPrompt, EmbeddingNorm, PerLayerEmbedding, PerLayerNorm];
        let layers = (0..self.layers.len()).flat_map(|layer| self.layer_weights(layer));
        let weights =
            inputs.into_iter().chain(layers).chain([FinalNorm, Head]).filter(|role| self.has_role(*role));
        let weights = weights.chain(self.prediction_weights());
        let pooled = self.pooled_head().into_iter().flat_map(|head| head.parts()).map(|part| Pooled(*part));
        weights.flat_map(|role| std::iter::once(role).chain(self.bias(role))).chain(pooled)
    }

    /// Whether the model has a role that lies outside its layers. For any other role this is true.
    fn has_role(&self, role: Role) -> bool {
        match role {
            Role::Positions => self.learned_positions,
            Role::TokenTypes => self.token_types > 0,
            Role::SoftPrompt => self.soft_prompt > 0,
            Role::EmbeddingNorm => self.embedding_norm,
            Role::PerLayerEmbedding | Role::PerLayerNorm => self.per_layer_width() > 0,
            Role::FinalNorm => self.final_norm,
            Role::Head => !self.tied_head && self.embedding.is_none(),
            _ => true,
        }
    }

    /// All roles of a layer but its biases.
    pub fn layer_weights(&self, layer: usize) -> impl Iterator<Item = Role> {
        self.blocks_of_layer(layer).flat_map(|id| self.block_weights(id))
    }

    /// All roles of a block but its biases.
    pub fn block_weights(&self, id: BlockId) -> impl Iterator<Item = Role> + use<> {
        self.block(id).tensors(self.hidden).into_iter().flat_map(move |tensor| tensor.roles(id.layer))
    }

    /// What its op states about a role, or about the role that a bias belongs to. It is `None` if no layer has the role.
    pub fn tensor_spec(&self, role: Role) -> Option<TensorSpec> {
        let part = role.part()?;
        let is_expert = matches!(role.weight(), Role::Expert { .. });
        let blocks = &self.find_layer(role.layer()?)?.blocks;
        let outside_blocks =
            if self.is_in_prediction_layer(role) { self.prediction_tensors() } else { Vec::new() };
        // Most roles of a large model are experts, which are in a layer's last block.
        let in_blocks = blocks.iter().rev().flat_map(|block| block.tensors(self.hidden));
        let mut tensors = in_blocks.chain(outside_blocks);
        tensors.find(|tensor| tensor.part == part && tensor.experts.is_some() == is_expert)
    }

    /// Returns the *owner* of this role's input: the one role that stands for all matrices that read the same rows. For
    /// example, the query matrix stands for the keys and values.
    pub fn input_owner(&self, role: Role) -> Role {
        self.tensor_spec(role).map_or(role, |tensor| role.with_part(tensor.input_owner))
    }

    /// See [`TensorSpec::ends_block`].
    pub fn ends_block(&self, role: Role) -> bool {
        self.tensor_spec(role).is_some_and(|tensor| tensor.ends_block)
    }

    /// The bias that is added to this role's output, if the model has one.
    pub fn bias(&self, role: Role) -> Option<Role> {
        if let Role::Pooled(part) = role {
            return self.pooled_head()?.bias(part).map(Role::Pooled);
        }
        let has_bias = if role.is_norm() {
            self.norm == Norm::Layer && self.has_norm_bias
        } else {
            self.tensor_spec(role).is_some_and(|tensor| tensor.has_bias)
        };
        match role {
            _ if !has_bias => None,
            Role::EmbeddingNorm => Some(Role::EmbeddingNormBias),
            Role::FinalNorm => Some(Role::FinalNormBias),
            Role::Weight { layer, part } => Some(Role::Bias { layer, part }),
            Role::Expert { layer, part, expert } => Some(Role::ExpertBias { layer, part, expert }),
            _ => None,
        }
    }

    /// The role that turns hidden states into logits.
    pub fn head(&self) -> Role {
        if self.tied_head { Role::Embedding } else { Role::Head }
    }

    /// The rows and columns of a role, which are its outputs and inputs. A vector is one row. A part that its
    /// layer lacks has no rows.
    pub fn shape(&self, role: Role) -> Shape {
        let absent = Shape { rows: 0, columns: self.hidden };
        match role {
            Role::Embedding | Role::Head => Shape { rows: self.vocabulary, columns: self.hidden },
            Role::Positions => Shape { rows: self.positions, columns: self.hidden },
            Role::TokenTypes => Shape { rows: self.token_types, columns: self.hidden },
            Role::SoftPrompt => Shape { rows: self.soft_prompt, columns: self.hidden },
            Role::PerLayerEmbedding => {
                Shape { rows: self.vocabulary, columns: self.layers.len() * self.per_layer_width() }
            }
            Role::PerLayerNorm => Shape { rows: 1, columns: self.per_layer_width() },
            Role::EmbeddingNorm | Role::EmbeddingNormBias => Shape { rows: 1, columns: self.hidden },
            Role::FinalNorm | Role::FinalNormBias => Shape { rows: 1, columns: self.hidden },
            Role::Pooled(part) => self.pooled_head().map_or(absent, |head| head.shape(part, self.hidden)),
            Role::Weight { .. } | Role::Expert { .. } => self
                .tensor_spec(role)
                .map_or(absent, |tensor| Shape { rows: tensor.rows, columns: tensor.columns }),
            Role::Bias { .. } | Role::ExpertBias { .. } => {
                let weight = self.shape(role.weight());
                let length = if role.weight().is_norm() { weight.columns } else { weight.rows };
                Shape { rows: 1, columns: length }
            }
        }
    }

    /// The number of values in all roles.
    pub fn parameters(&self) -> u64 {
        self.roles().map(|role| self.shape(role).count() as u64).sum()
    }
}
