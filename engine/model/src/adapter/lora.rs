//! The tensors of one LoRA adapter, and how each is applied to a tensor of the checkpoint.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::experts::{ExpertsMerged, FactorA, Stack, StackFactors};
use super::merged::{LoraMerged, ReplacedRows};
use super::settings::LoraSettings;
use super::targets::layer_of;
use crate::family::{Family, TensorLocation};
use crate::form::{TensorError, take_float};
use crate::tensor::{LoraUpdate, SharedTensor, StoredTensor, TensorTable, rows_and_columns};
use crate::{Description, Moe, Part, Problem, Result, Role, Shape, WeightsMetadata};

/// `peft` wraps a module once for each of its parameters. The factors of the inner wrapper have this in their names.
const INNER_WRAPPER: &str = ".base_layer";

/// A LoRA adapter. Its tensors are taken out as they are applied, so that unused ones can be reported.
pub struct Lora {
    settings: LoraSettings,
    /// The scale that the spec gives it.
    scale: f64,
    /// The tensors that were not applied yet, by their canonical names.
    table: TensorTable,
    /// Maps each module's canonical name to its name in the adapter, which the adapter's patterns are written for.
    adapter_names: BTreeMap<String, String>,
    /// The factors that were taken for each layer's stacks. They are `None` if the adapter has none that fit.
    stacks: BTreeMap<(usize, Stack), Option<Arc<StackFactors>>>,
}

/// A whole tensor that an adapter brings in place of the checkpoint's.
pub struct SavedTensor {
    pub stored: StoredTensor,
    /// Whether `modules_to_save` made it a separate copy, which its module has alone even if embedding and head were tied.
    pub is_copy: bool,
}

impl Lora {
    pub fn new(adapter: &WeightsMetadata, scale: f64, family: Family) -> Result<Self> {
        let mut table = TensorTable::new();
        let mut adapter_names = BTreeMap::new();
        for (stored_name, stored) in adapter.tensors() {
            let name = without_peft_wrappers(stored_name);
            let Some(canonical_name) = (family.canonical_name)(&name) else { continue };
            if let Some((canonical_module, _)) = canonical_name.split_once(".lora_")
                && let Some((module, _)) = name.split_once(".lora_")
            {
                adapter_names.insert(canonical_module.to_owned(), module.to_owned());
            }
            table.insert(canonical_name, stored.clone());
        }
        if table.is_empty() {
            let message = "the adapter has no tensor that the model would use";
            return Err(Problem::new(message, "check how it was saved").into());
        }
        let settings = LoraSettings::load(&adapter.files)?;
        for module in adapter_names.values() {
            if !is_experts_module(module) && !settings.targets_parameter(&format!("{module}.weight")) {
                settings.require_target(module)?;
            }
        }
        Ok(Self { settings, scale, table, adapter_names, stacks: BTreeMap::new() })
    }

    /// Whether it was trained with the embedding and the head staying tied.
    pub fn keeps_tied(&self) -> bool {
        self.settings.ensure_weight_tying
    }

    /// Whether it has any tensor left for the module of this tensor.
    pub fn changes_module_of(&self, tensor: &str) -> bool {
        let prefix = format!("{}.", module_of(tensor));
        let next_in_order = self.table.range(prefix.clone()..).next();
        next_in_order.is_some_and(|(name, _)| name.starts_with(&prefix))
    }

    /// Takes the adapter's replacement for a tensor: a trained one, or else the base weights that it saved.
    pub fn take_saved(&mut self, tensor: &str) -> Option<SavedTensor> {
        let (module, field) = tensor.rsplit_once('.')?;
        let saved_base = self.table.remove(&format!("{module}.base_layer.{field}"));
        match self.table.remove(tensor) {
            Some(stored) => Some(SavedTensor { stored, is_copy: self.settings.is_module_to_save(module) }),
            None => Some(SavedTensor { stored: saved_base?, is_copy: false }),
        }
    }

    /// Replaces the rows of the tokens that the adapter trained, if it has any for this tensor.
    pub fn replace_token_rows(
        &mut self,
        location: &TensorLocation,
        base: SharedTensor,
    ) -> Result<SharedTensor, TensorError> {
        let module = module_of(&location.tensor);
        let name = format!("{module}.trainable_tokens_delta");
        if !self.table.contains_key(&name) {
            return Ok(base);
        }
        let Shape { rows: vocabulary, columns } = rows_and_columns(&location.shape);
        let token_ids = self.settings.trained_token_ids(module);
        if let Some(id) = token_ids.iter().find(|id| **id >= vocabulary) {
            return Err(TensorError::WrongShape(format!(
                "`{name}` is for the token {id}, and the model has {vocabulary}"
            )));
        }
        let rows = take_float(&mut self.table, &name, Some(&[token_ids.len(), columns]))?;
        Ok(Arc::new(ReplacedRows { base, token_ids, rows }))
    }

    /// Merges the adapter's low-rank updates into the tensor that holds a role, if it has any for it.
    pub fn merge(
        &mut self,
        model: &Description,
        role: Role,
        location: &TensorLocation,
        base: SharedTensor,
    ) -> Result<SharedTensor, TensorError> {
        let module = self.module_for(role, location);
        let merged = self.merge_into_matrix(&module, location, base)?;
        let (Role::Expert { layer, part, expert }, Some(experts)) = (role, model.experts()) else {
            return Ok(merged);
        };

        let stack = Stack::of(part);
        let Shape { rows, columns } = model.shape(role);
        let expert_shape = Shape { rows: stack.matrices(&experts) * rows, columns };
        if let Entry::Vacant(entry) = self.stacks.entry((layer, stack)) {
            // An error is then reported for the first expert only.
            entry.insert(None);
            let factors = self.take_stack(layer, stack, &experts, expert_shape, location.transposed)?;
            self.stacks.insert((layer, stack), factors.map(Arc::new));
        }
        let Some(factors) = self.stacks[&(layer, stack)].clone() else { return Ok(merged) };
        let is_whole_stack = location.shape.len() == 3;
        let first_stack_row = match part {
            _ if is_whole_stack => 0,
            Part::Up => (expert + 1) * expert_shape.rows - rows,
            _ => expert * expert_shape.rows,
        };
        Ok(Arc::new(ExpertsMerged { base: merged, factors, first_stack_row }))
    }

    /// The canonical name under which the adapter would have the module of a role. In memory, `transformers` calls the
    /// routers of Mixtral and Granite otherwise than their checkpoints do.
    fn module_for(&self, role: Role, location: &TensorLocation) -> String {
        if let Role::Weight { layer, part: Part::Router } = role
            && let Some(module) = self.find_in_layer(layer, is_router_module)
        {
            return module;
        }
        module_of(&location.tensor).to_owned()
    }

    fn find_in_layer(&self, layer: usize, matches: impl Fn(&str) -> bool) -> Option<String> {
        self.adapter_names.keys().find(|module| matches(module) && layer_of(module) == Some(layer)).cloned()
    }

    /// Takes the factors for one of a layer's stacks. `is_transposed` says that the stack is inputs by outputs.
    fn take_stack(
        &mut self,
        layer: usize,
        stack: Stack,
        experts: &Moe,
        expert_shape: Shape,
        is_transposed: bool,
    ) -> Result<Option<StackFactors>, TensorError> {
        let Some(mut module) = self.find_in_layer(layer, |module| module.ends_with(".experts")) else {
            return Ok(None);
        };
        let adapter_name = self.adapter_names[&module].clone();
        let parameter_of = |stack: Stack| format!("{adapter_name}.{}", stack.parameter(experts));
        let parameter = parameter_of(stack);
        if !self.settings.targets_parameter(&parameter) {
            return Ok(None);
        }
        if self.settings.use_dora {
            return Err(TensorError::Unreadable(format!("DoRA on the experts `{module}`")));
        }
        if stack == Stack::Input && self.settings.targets_parameter(&parameter_of(Stack::Down)) {
            module += INNER_WRAPPER;
        }

        let a_spans = if is_transposed || self.settings.knows_stack_orientation() {
            FactorA::Inputs
        } else {
            FactorA::Outputs
        };
        let (a_columns, b_rows) = match a_spans {
            FactorA::Inputs => (expert_shape.columns, expert_shape.rows),
            FactorA::Outputs => (expert_shape.rows, expert_shape.columns),
        };
        let rank = self.settings.rank(&parameter);
        let all_ranks = rank.saturating_mul(experts.count);
        let a =
            take_float(&mut self.table, &format!("{module}.lora_A.weight"), Some(&[all_ranks, a_columns]));
        let b = take_float(&mut self.table, &format!("{module}.lora_B.weight"), Some(&[b_rows, all_ranks]));
        let scale = (self.settings.scale(&parameter) * self.scale) as f32;
        Ok(Some(StackFactors { a: a?, b: b?, a_spans, experts: experts.count, rank, scale, expert_shape }))
    }

    fn merge_into_matrix(
        &mut self,
        module: &str,
        location: &TensorLocation,
        base: SharedTensor,
    ) -> Result<SharedTensor, TensorError> {
        let [rows, columns] = location.shape[..] else { return Ok(base) };
        let Some(adapter_name) = self.adapter_names.get(module) else { return Ok(base) };
        // The patterns for ranks and alphas are matched with the name of whatever was targeted.
        let parameter = format!("{adapter_name}.weight");
        let target = if self.settings.targets_parameter(&parameter) { &parameter } else { adapter_name };
        let rank = self.settings.rank(target);
        let scale = (self.settings.scale(target) * self.scale) as f32;

        let is_embedding = self.table.contains_key(&format!("{module}.lora_embedding_A"));
        let mut take =
            |field, shape: &[usize]| take_float(&mut self.table, &format!("{module}.{field}"), Some(shape));
        // Both factors are taken before either can fail, so that the second is not also reported as unused.
        let update = if is_embedding {
            let left = take("lora_embedding_A", &[rank, rows]);
            let right = take("lora_embedding_B", &[columns, rank]);
            LoraUpdate { left: left?.transpose(), right: right?.transpose(), scale }
        } else {
            let left = take("lora_B.weight", &[rows, rank]);
            let right = take("lora_A.weight", &[rank, columns]);
            LoraUpdate { left: left?, right: right?, scale }
        };
        let mut magnitudes = None;
        if self.settings.use_dora {
            if is_embedding {
                return Err(TensorError::Unreadable(format!("DoRA on the embedding `{module}`")));
            }
            magnitudes = Some(take("lora_magnitude_vector", &[rows])?);
        }
        Ok(Arc::new(LoraMerged { base, update, magnitudes }))
    }

    pub fn into_unused_names(self) -> impl Iterator<Item = String> {
        self.table.into_keys()
    }
}

/// Whether an adapter's tensor is a factor for a stack of experts.
pub fn is_stack_factor(tensor: &str) -> bool {
    tensor.split_once(".lora_").is_some_and(|(module, _)| is_experts_module(module))
}

fn is_experts_module(module: &str) -> bool {
    module.trim_end_matches(INNER_WRAPPER).ends_with(".experts")
}

fn is_router_module(module: &str) -> bool {
    module.ends_with(".gate") || module.ends_with(".router")
}

fn module_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or(tensor, |(module, _)| module)
}

/// Takes the wrappers that `peft` puts around a module out of a tensor's name.
fn without_peft_wrappers(name: &str) -> String {
    name.strip_prefix("base_model.model.")
        .unwrap_or(name)
        .replace(".token_adapter.", ".")
        .replace(".original_module.", ".base_layer.")
        .replace(".modules_to_save.", ".")
        .replace("magnitude_vector.weight", "magnitude_vector")
}
