//! The `.npz` files of NVIDIA's AMMO and ModelOpt, one for each tensor-parallel rank.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::nvidia_module::{NvidiaMatrix, QuantizedInput, take_weights};
use super::ranks::{RankShard, join_shards};
use super::{Form, Leftovers, TensorError, take_float};
use crate::family::{Locate, TensorLocation};
use crate::quantizer::{ActivationPoint, Levels, Quantizer, Quantizers, Scaling, StaticScales};
use crate::tensor::{RowRun, RowSelection, SharedTensor, StoredTensor, TensorTable, rows_and_columns};
use crate::{Description, Part, Role, WeightsMetadata};

/// With AWQ, the vocabulary is padded to a multiple of this on each rank.
const VOCABULARY_PADDING: usize = 64;
const CACHE_SCALE: &str = "kv_cache_scaling_factor";

pub struct NvidiaForm {
    ranks: Vec<Rank>,
    /// For each matrix that quantizes its input, how each rank does.
    inputs: HashMap<Role, Vec<QuantizedInput>>,
}

struct Rank {
    table: TensorTable,
    /// What was already taken out of `table`, by name. Several roles may lie in one module.
    taken: HashMap<String, NvidiaMatrix>,
}

/// The rows that one role has in a module that holds several roles.
struct FusedRows {
    rows: Range<usize>,
    /// How many rows the whole module must have.
    total: usize,
}

impl NvidiaForm {
    pub fn new(checkpoint: &WeightsMetadata) -> Self {
        let ranks = checkpoint.headers.iter().map(|header| Rank::new(&header.tensors)).collect();
        Self { ranks, inputs: HashMap::new() }
    }

    /// The quantizer of a layer's keys and values, which every rank has alike.
    fn cache_quantizer(&self, layer: usize) -> Result<Option<Quantizer>, TensorError> {
        let name = format!("layers:{layer}:attention:{CACHE_SCALE}");
        let Some(scales) = self.ranks[0].table.get(&name).cloned() else { return Ok(None) };
        if scales.count() != 1 || !scales.is_float() {
            return Err(TensorError::wrong_shape(&name, &scales.shape, &[1]));
        }
        // The file does not name the cache's type. Of the two, int8 has the narrower range, so it hides no fault.
        let has_fp8_inputs = self.inputs.values().flatten().any(|input| input.levels == Levels::Fp8);
        let levels = if has_fp8_inputs { Levels::Fp8 } else { Levels::Integers { bits: 8 } };
        let scaling = Scaling::Static(StaticScales { scales, zero_points: None, input_factors: Vec::new() });
        Ok(Some(Quantizer { name, levels, scaling }))
    }
}

impl Form for NvidiaForm {
    fn has_module(&self, location: &TensorLocation) -> bool {
        !location.tensor.starts_with("lm_head") || self.ranks.iter().any(|rank| rank.has_module("lm_head"))
    }

    fn take(
        &mut self,
        model: &Description,
        role: Role,
        location: &TensorLocation,
    ) -> Result<SharedTensor, TensorError> {
        require_plain_location(model, role, location)?;
        let rank_count = self.ranks.len();
        let mut shards = Vec::new();
        for rank in &mut self.ranks {
            let matrix = rank.take_role(model, role, rank_count)?;
            if let Some(input) = matrix.input {
                self.inputs.entry(role).or_default().push(input);
            }
            shards.push(RankShard { tensor: matrix.tensor, shape: vec![matrix.rows, matrix.columns] });
        }
        let mut shape = location.shape.clone();
        if matches!(role, Role::Embedding | Role::Head) {
            shape[0] = padded_vocabulary(shape[0], shards[0].shape[0], rank_count);
        }
        join_shards(&location.tensor, shards, &shape)
    }

    fn quantizers(&self, model: &Description, _: Locate) -> Result<Quantizers, TensorError> {
        let mut quantizers = Quantizers::new();
        for (role, inputs) in &self.inputs {
            quantizers
                .insert(ActivationPoint::Input(*role), input_quantizer(inputs, model.shape(*role).columns)?);
        }
        for layer in 0..model.layers.len() {
            for part in [Part::Key, Part::Value] {
                if let Some(quantizer) = self.cache_quantizer(layer)? {
                    quantizers.insert(ActivationPoint::Cache { layer, part }, quantizer);
                }
            }
        }
        Ok(quantizers)
    }

    fn into_leftovers(self: Box<Self>) -> Leftovers {
        let names = self.ranks.into_iter().flat_map(|rank| rank.table.into_keys());
        Leftovers {
            unused: names.filter(|name| !name.ends_with(CACHE_SCALE)).collect(),
            ..Leftovers::default()
        }
    }
}

/// Joins what the ranks have for an input of this many columns. They share the scale, and each has either all factors or
/// an equal share of them.
fn input_quantizer(ranks: &[QuantizedInput], columns: usize) -> Result<Quantizer, TensorError> {
    let QuantizedInput { name, scale, levels, .. } = ranks[0].clone();
    let mut input_factors: Vec<StoredTensor> = ranks.iter().filter_map(|rank| rank.factors.clone()).collect();
    if input_factors.first().is_some_and(|factors| factors.count() == columns) {
        input_factors.truncate(1);
    }
    let factor_count: usize = input_factors.iter().map(StoredTensor::count).sum();
    if factor_count != 0 && factor_count != columns {
        return Err(TensorError::WrongShape(format!(
            "`{name}` goes with {factor_count} factors, not {columns}"
        )));
    }
    let scaling = Scaling::Static(StaticScales { scales: scale, zero_points: None, input_factors });
    Ok(Quantizer { name, levels, scaling })
}

/// This form finds tensors by their roles, so it cannot serve a family that fuses, shifts or transposes them.
fn require_plain_location(
    model: &Description,
    role: Role,
    location: &TensorLocation,
) -> Result<(), TensorError> {
    let fills_tensor = model.shape(role).count() == rows_and_columns(&location.shape).count();
    if fills_tensor && location.offset == 0.0 && !location.transposed {
        return Ok(());
    }
    Err(TensorError::Unreadable(format!("`{}` of a {} model, in this form", location.tensor, model.family)))
}

/// The number of rows with padding. Each rank has either all rows or an equal share of them.
fn padded_vocabulary(vocabulary: usize, rows_per_rank: usize, rank_count: usize) -> usize {
    let plausible = vocabulary..vocabulary + VOCABULARY_PADDING * rank_count;
    [rows_per_rank, rows_per_rank * rank_count]
        .into_iter()
        .find(|rows| plausible.contains(rows))
        .unwrap_or(vocabulary)
}

impl Rank {
    fn new(tensors: &TensorTable) -> Self {
        let mut table = TensorTable::new();
        for (name, stored) in tensors {
            // Releases differ in whether the names of experts and of the embedding have an extra level.
            let name = name
                .trim_start_matches("_np:")
                .replace(":experts:", ":")
                .replace("vocab_embedding:weight", "vocab_embedding");
            table.insert(name, stored.clone());
        }
        Self { table, taken: HashMap::new() }
    }

    /// This rank's shard of a role.
    fn take_role(
        &mut self,
        model: &Description,
        role: Role,
        rank_count: usize,
    ) -> Result<NvidiaMatrix, TensorError> {
        let (layer, part) = match role.weight() {
            Role::Weight { layer, part } | Role::Expert { layer, part, .. } => (layer, part),
            Role::Embedding => return self.take_float("vocab_embedding"),
            Role::FinalNorm => return self.take_float("final_layernorm:weight"),
            _ => return self.take_weights("lm_head"),
        };
        let mut module = format!("layers:{layer}:{}", module_name(model, part)?);
        let is_fused_qkv = Part::PROJECTIONS.contains(&part) && !self.has_module(&module);
        if is_fused_qkv {
            module = format!("layers:{layer}:attention:qkv");
        }
        let matrix = if role.is_bias() {
            self.take_float(&format!("{module}:bias"))?
        } else {
            self.take_weights(&module)?
        };

        let FusedRows { rows, total } = match (role, model.experts()) {
            (Role::Expert { expert, .. }, Some(experts)) => {
                expert_rows(matrix.rows, experts.count, expert, part)
            }
            _ if is_fused_qkv => projection_rows(model, layer, part, rank_count),
            _ => return Ok(matrix),
        };
        if matrix.rows != total {
            return Err(TensorError::WrongShape(format!("`{module}` has {} rows, not {total}", matrix.rows)));
        }
        let first_row = rows.start;
        let source_rows = Box::new(move |row| RowRun::starting_at(first_row + row));
        let selection = RowSelection { source: matrix.tensor, columns: matrix.columns, source_rows };
        let input = match role {
            Role::Expert { expert, .. } => matrix.input.map(|input| input.of_expert(expert, matrix.columns)),
            _ => matrix.input,
        };
        Ok(NvidiaMatrix { tensor: Arc::new(selection), rows: rows.len(), columns: matrix.columns, input })
    }

    fn has_module(&self, module: &str) -> bool {
        self.taken.contains_key(module) || self.table.contains_key(&format!("{module}:weight"))
    }

    fn take_float(&mut self, name: &str) -> Result<NvidiaMatrix, TensorError> {
        self.take_once(name, |table| take_float(table, name, None).map(NvidiaMatrix::from))
    }

    fn take_weights(&mut self, module: &str) -> Result<NvidiaMatrix, TensorError> {
        self.take_once(module, |table| take_weights(table, module))
    }

    /// Calls `take` the first time that a name is asked for, and returns the same matrix afterwards.
    fn take_once(
        &mut self,
        name: &str,
        take: impl FnOnce(&mut TensorTable) -> Result<NvidiaMatrix, TensorError>,
    ) -> Result<NvidiaMatrix, TensorError> {
        if !self.taken.contains_key(name) {
            self.taken.insert(name.into(), take(&mut self.table)?);
        }
        Ok(self.taken[name].clone())
    }
}

fn module_name(model: &Description, part: Part) -> Result<&'static str, TensorError> {
    Ok(match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Query => "attention:qkv:q",
        Part::Key => "attention:qkv:k",
        Part::Value => "attention:qkv:v",
        Part::Output => "attention:dense",
        Part::FeedForwardNorm => "post_layernorm",
        Part::Router => "mlp:router",
        // What NVIDIA calls the gate is the up projection.
        Part::Up if model.experts().is_none() => "mlp:gate",
        Part::Gate | Part::Up => "mlp:fc",
        Part::Down => "mlp:proj",
        _ => {
            return Err(TensorError::Unreadable(format!(
                "the norms of a {} model, in this form",
                model.family
            )));
        }
    })
}

/// One module holds all experts. In `mlp:fc`, each expert has its up rows before its gate rows.
fn expert_rows(module_rows: usize, expert_count: usize, expert: usize, part: Part) -> FusedRows {
    let rows_per_expert = module_rows / expert_count;
    let parts_per_expert = if part == Part::Down { 1 } else { 2 };
    let rows = rows_per_expert / parts_per_expert;
    let first = expert * rows_per_expert + if part == Part::Gate { rows } else { 0 };
    FusedRows { rows: first..first + rows, total: expert_count * parts_per_expert * rows }
}

/// A fused `attention:qkv` has this rank's queries, keys and values, in that order.
fn projection_rows(model: &Description, layer: usize, part: Part, rank_count: usize) -> FusedRows {
    let rows_of = |part: Part| model.shape(Role::Weight { layer, part }).rows / rank_count;
    let first: usize =
        Part::PROJECTIONS.into_iter().take_while(|earlier| *earlier != part).map(rows_of).sum();
    FusedRows { rows: first..first + rows_of(part), total: Part::PROJECTIONS.into_iter().map(rows_of).sum() }
}
