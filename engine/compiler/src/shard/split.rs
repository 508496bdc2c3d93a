//! A split of a model over ranks, and the share of each tensor that a rank gets.

use std::ops::Range;

use enginery_model::{Description, Part, Role, Shape};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::cut::{Cut, cut_of};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Split {
    pub tensor: usize,
    pub pipeline: usize,
    pub expert: usize,
    /// The number of virtual stages, each a run of layers, that each stage has.
    pub virtual_pipeline: usize,
    /// If empty, the first stages take what an even split leaves over.
    pub layers_per_stage: Vec<usize>,
    /// Places in the stack that hold no layer.
    pub noop_layers: Vec<usize>,
    /// If true, each group of experts has tensor ranks of its own. If false, the experts are divided among the tensor ranks.
    pub experts_apart: bool,
    /// The axis along which the embedding is split. Null if each rank of the first stage has all of the embedding.
    pub embedding: Option<Axis>,
    /// A stage that has the embedding uses it as the head.
    pub shares_head: bool,
    /// Each rank's part of the vocabulary is padded to a multiple of this.
    pub vocabulary_multiple: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    Vocabulary,
    Hidden,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rank {
    pub stage: usize,
    pub tensor: usize,
    pub expert: usize,
}

/// A layer of a virtual stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PlacedLayer {
    /// Its index within the virtual stage, where no-op layers count too.
    pub place: usize,
    /// Its index in the model.
    pub layer: usize,
}

/// A rank's *share* of a role: a range of the rows and of the columns of that tensor. A vector's values count as its
/// rows. Rows past the tensor's end are padding.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorShard {
    pub role: Role,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl TensorShard {
    pub fn whole(model: &Description, role: Role) -> Self {
        let Shape { rows, columns } = model.shape(role);
        let (rows, columns) = if role.is_vector() { (columns, 1) } else { (rows, columns) };
        Self { role, rows: 0..rows, columns: 0..columns }
    }

    pub fn weights(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// One of `count` equal runs of its rows.
    pub fn row_slice(&self, index: usize, count: usize) -> Self {
        Self { rows: nth_slice(&self.rows, index, count), ..self.clone() }
    }
}

fn nth_slice(range: &Range<usize>, index: usize, count: usize) -> Range<usize> {
    let size = range.len() / count;
    range.start + index * size..range.start + (index + 1) * size
}

impl Default for Split {
    fn default() -> Self {
        Self {
            tensor: 1,
            pipeline: 1,
            expert: 1,
            virtual_pipeline: 1,
            layers_per_stage: Vec::new(),
            noop_layers: Vec::new(),
            experts_apart: false,
            embedding: None,
            shares_head: false,
            vocabulary_multiple: 1,
        }
    }
}

impl Split {
    /// Checks the sizes of a split that was read from a file.
    pub fn is_in_range(&self) -> bool {
        [self.tensor, self.pipeline, self.expert, self.virtual_pipeline]
            .iter()
            .all(|size| (1..=256).contains(size))
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.tensor * self.pipeline * if self.experts_apart { self.expert } else { 1 }
    }

    /// Lists the ranks stage by stage, with the tensor ranks as neighbours.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        let per_stage = self.world_size() / self.pipeline;
        (0..self.world_size()).map(move |index| {
            let stage = index / per_stage;
            let tensor = index % self.tensor;
            let expert =
                if self.experts_apart { index % per_stage / self.tensor } else { tensor % self.expert };
            Rank { stage, tensor, expert }
        })
    }

    /// How many places of the stack each stage has.
    pub fn stage_sizes(&self, layers: usize) -> Vec<usize> {
        if !self.layers_per_stage.is_empty() {
            return self.layers_per_stage.clone();
        }
        let places = layers + self.noop_layers.len();
        (0..self.pipeline)
            .map(|stage| places / self.pipeline + usize::from(stage < places % self.pipeline))
            .collect()
    }

    /// The layers of each of a stage's virtual stages.
    pub fn virtual_stages(&self, layers: usize, stage: usize) -> Vec<Vec<PlacedLayer>> {
        let sizes = self.stage_sizes(layers);
        let size = sizes[stage] / self.virtual_pipeline;
        let run = |index: usize| {
            let first = match self.virtual_pipeline {
                1 => sizes[..stage].iter().sum(),
                _ => (index * self.pipeline + stage) * size,
            };
            let places = (first..first + size).filter(|place| !self.noop_layers.contains(place));
            let noops_before = |place: usize| self.noop_layers.iter().filter(|noop| **noop < place).count();
            places
                .map(|place| PlacedLayer { place: place - first, layer: place - noops_before(place) })
                .collect()
        };
        (0..self.virtual_pipeline).map(run).collect()
    }

    pub fn layers(&self, layers: usize, stage: usize) -> impl Iterator<Item = usize> {
        self.virtual_stages(layers, stage).into_iter().flatten().map(|placed| placed.layer)
    }

    pub fn experts(&self, model: &Description, rank: Rank) -> Range<usize> {
        nth_slice(&(0..model.experts().map_or(0, |experts| experts.count)), rank.expert, self.expert)
    }

    /// Over how many ranks one expert is split.
    pub fn expert_tensor(&self) -> usize {
        if self.experts_apart { self.tensor } else { self.tensor / self.expert }
    }

    /// The number of KV heads on all tensor ranks together. They are repeated until each rank has one.
    pub fn kv_heads(&self, model: &Description) -> usize {
        model.attention().kv_heads.max(self.tensor)
    }

    pub fn padded_vocabulary(&self, model: &Description) -> usize {
        model.vocabulary.next_multiple_of(self.tensor * self.vocabulary_multiple)
    }

    /// Whether the last stage has a head apart from the embedding.
    pub fn has_own_head(&self) -> bool {
        !self.shares_head || self.pipeline > 1
    }

    /// The rank's part of a role. [`Role::Head`] stands for a copy of the embedding where the model ties the two.
    pub fn share(&self, model: &Description, role: Role, rank: Rank) -> TensorShard {
        let whole = TensorShard::whole(model, role);
        let (index, count) = match role {
            Role::Expert { .. } if !self.experts_apart => (rank.tensor / self.expert, self.expert_tensor()),
            _ => (rank.tensor, self.tensor),
        };
        let by_columns = || TensorShard { columns: nth_slice(&whole.columns, index, count), ..whole.clone() };
        match role {
            Role::Embedding if self.embedding.is_none() => return whole,
            Role::Embedding if self.embedding == Some(Axis::Hidden) => return by_columns(),
            Role::Embedding | Role::Head => {
                return TensorShard { rows: 0..self.padded_vocabulary(model), ..whole }
                    .row_slice(index, count);
            }
            _ => {}
        }
        if let (Some(Part::Key | Part::Value), Some(layer)) = (role.part(), role.layer())
            && let Some(attention) = model.layers[layer].attention()
            && attention.kv_heads < count
        {
            return whole.row_slice(index * attention.kv_heads / count, attention.kv_heads);
        }
        match role.part().and_then(cut_of) {
            Some(Cut::Rows) => whole.row_slice(index, count),
            Some(Cut::Columns) if !role.is_bias() => by_columns(),
            Some(Cut::Columns) | None => whole,
        }
    }

    /// The shares of all roles that a rank holds.
    pub fn shares(&self, model: &Description, rank: Rank) -> Vec<TensorShard> {
        let layers: Vec<usize> = self.layers(model.layers.len(), rank.stage).collect();
        let experts = self.experts(model, rank);
        let is_held = |role: &Role| match (role, role.layer()) {
            (Role::Expert { expert, .. }, _) if !experts.contains(expert) => false,
            (_, Some(layer)) => layers.contains(&layer),
            (Role::FinalNorm | Role::FinalNormBias | Role::Head, _) => rank.stage + 1 == self.pipeline,
            _ => rank.stage == 0,
        };
        let tied_head_copy = (model.tied_head && self.has_own_head()).then_some(Role::Head);
        model
            .roles()
            .chain(tied_head_copy)
            .filter(is_held)
            .map(|role| self.share(model, role, rank))
            .collect()
    }
}
