//! A model, in terms that no file format owns.

use std::fmt;

use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Description {
    /// The config's `model_type`.
    pub family: &'static str,
    /// The name of the same architecture in GGUF.
    #[serde(skip)]
    pub gguf_architecture: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The width of the feed-forward block, or of one expert.
    pub feed_forward: usize,
    pub positions: usize,
    pub norm_epsilon: f64,
    pub rope: Rope,
    pub experts: Option<Experts>,
    /// The output head is the embedding.
    pub tied_head: bool,
    pub attention_bias: bool,
    pub feed_forward_bias: bool,
    pub scales: Scales,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Rope {
    pub base: f64,
    pub scaling: RopeScaling,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum RopeScaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low: f64, high: f64, original_positions: f64 },
}

/// The router takes a softmax over the `used` best experts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
}

/// Constants that some families put into the forward pass. `None` is Llama's behaviour.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Scales {
    pub embedding: Option<f64>,
    /// Stands in for `1 / sqrt(head_size)`.
    pub attention: Option<f64>,
    pub residual: Option<f64>,
    /// The logits are divided by it.
    pub logits: Option<f64>,
}

/// What a matrix or a vector does in the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    FinalNorm,
    Head,
    Weight { layer: usize, part: Part },
    Bias { layer: usize, part: Part },
    Expert { layer: usize, part: Part, expert: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    Output,
    FeedForwardNorm,
    Router,
    Gate,
    Up,
    Down,
}

impl Part {
    pub const ATTENTION: [Self; 4] = [Self::Query, Self::Key, Self::Value, Self::Output];
    pub const FEED_FORWARD: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

impl Description {
    /// Every role, in the order of the forward pass. The experts of one part are neighbours.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        let layers = (0..self.layers).flat_map(|layer| self.layer_roles(layer));
        let head = (!self.tied_head).then_some(Role::Head);
        [Role::Embedding].into_iter().chain(layers).chain([Role::FinalNorm]).chain(head)
    }

    fn layer_roles(&self, layer: usize) -> Vec<Role> {
        let weight = |part| Role::Weight { layer, part };
        let linear = |part| [weight(part)].into_iter().chain(self.bias(layer, part));
        let mut roles = vec![weight(Part::AttentionNorm)];
        roles.extend(Part::ATTENTION.into_iter().flat_map(linear));
        roles.push(weight(Part::FeedForwardNorm));
        match self.experts {
            None => roles.extend(Part::FEED_FORWARD.into_iter().flat_map(linear)),
            Some(experts) => {
                roles.push(weight(Part::Router));
                for part in Part::FEED_FORWARD {
                    roles.extend((0..experts.count).map(|expert| Role::Expert { layer, part, expert }));
                }
            }
        }
        roles
    }

    pub fn bias(&self, layer: usize, part: Part) -> Option<Role> {
        let present = (self.attention_bias && Part::ATTENTION.contains(&part))
            || (self.feed_forward_bias && Part::FEED_FORWARD.contains(&part));
        present.then_some(Role::Bias { layer, part })
    }

    /// The role that turns hidden states into logits.
    pub fn head(&self) -> Role {
        if self.tied_head { Role::Embedding } else { Role::Head }
    }

    /// Rows and columns: outputs and inputs. A vector is one row.
    pub fn shape(&self, role: Role) -> (usize, usize) {
        match role {
            Role::Embedding | Role::Head => (self.vocabulary, self.hidden),
            Role::FinalNorm => (1, self.hidden),
            Role::Bias { layer, part } => (1, self.shape(Role::Weight { layer, part }).0),
            Role::Weight { part, .. } | Role::Expert { part, .. } => match part {
                Part::AttentionNorm | Part::FeedForwardNorm => (1, self.hidden),
                Part::Query => (self.heads * self.head_size, self.hidden),
                Part::Key | Part::Value => (self.kv_heads * self.head_size, self.hidden),
                Part::Output => (self.hidden, self.heads * self.head_size),
                Part::Router => (self.experts.map_or(0, |experts| experts.count), self.hidden),
                Part::Gate | Part::Up => (self.feed_forward, self.hidden),
                Part::Down => (self.hidden, self.feed_forward),
            },
        }
    }

    pub fn parameters(&self) -> u64 {
        self.roles().map(|role| self.shape(role)).map(|(rows, columns)| (rows * columns) as u64).sum()
    }
}

impl Role {
    pub fn is_vector(self) -> bool {
        matches!(
            self,
            Self::FinalNorm
                | Self::Bias { .. }
                | Self::Weight { part: Part::AttentionNorm | Part::FeedForwardNorm, .. }
        )
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} layers of width {}, {} heads ({} KV), vocabulary {}",
            self.family, self.layers, self.hidden, self.heads, self.kv_heads, self.vocabulary
        )?;
        match self.experts {
            Some(experts) => write!(f, ", {} experts ({} used)", experts.count, experts.used),
            None => Ok(()),
        }
    }
}
