//! Gives every role its tensor, from the checkpoint and the adapters, and accounts for every tensor that they have.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::errors::{TensorOwner, summarize};
use crate::adapter::{Lora, SavedTensor};
use crate::config::MAX_WIDTH;
use crate::family::{Locate, TensorLocation};
use crate::form::{ExtraBias, Form, TensorError, stored_shape, with_outputs_first};
use crate::tensor::SharedTensor;
use crate::{Description, Part, Problem, Quantizers, Role};

/// The fields are those of `ModelLayout` and `Leftovers`.
pub struct Assembled {
    pub tensors: HashMap<String, SharedTensor>,
    pub extra_biases: Vec<ExtraBias>,
    pub redundant_head: Option<SharedTensor>,
    pub quantizers: Quantizers,
}

/// Finds the tensor for each role. It goes on after an error, so that all errors can be reported. A method that returns
/// no tensor has recorded why.
pub struct Assembler {
    form: Box<dyn Form>,
    adapters: Vec<Lora>,
    locate: Locate,
    tensors: HashMap<String, SharedTensor>,
    redundant_head: Option<SharedTensor>,
    checkpoint_errors: Vec<TensorError>,
    adapter_errors: Vec<TensorError>,
}

/// The embedding and the head, before any LoRA is merged into them. They may be the same tensor.
struct EmbeddingAndHead {
    embedding: Option<SharedTensor>,
    head: Option<SharedTensor>,
}

/// An adapter's replacement for the embedding or the head, if it has one.
#[derive(Default)]
struct Replacement {
    tensor: Option<SharedTensor>,
    /// See [`SavedTensor::is_copy`].
    is_copy: bool,
}

impl Assembler {
    pub fn new(form: Box<dyn Form>, adapters: Vec<Lora>, locate: Locate) -> Self {
        Self {
            form,
            adapters,
            locate,
            tensors: HashMap::new(),
            redundant_head: None,
            checkpoint_errors: Vec::new(),
            adapter_errors: Vec::new(),
        }
    }

    /// Adapters may change the model's vocabulary and whether its head is tied. `config_name` is for messages.
    pub fn assemble(mut self, model: &mut Description, config_name: &str) -> Result<Assembled, Vec<Problem>> {
        self.add_embedding_and_head(model);
        self.add_other_roles(model);

        let mut quantizers = Quantizers::new();
        // A module that could not be read would seem to have float weights, and cause misleading errors here.
        if self.checkpoint_errors.is_empty() {
            match self.form.quantizers(model, self.locate) {
                Ok(configured) => quantizers = configured,
                Err(error) => self.checkpoint_errors.push(error),
            }
        }
        let mut leftovers = self.form.into_leftovers();
        let idle_modules = idle_modules(model, self.locate);
        let is_unexplained = |name: &String| !idle_modules.iter().any(|module| name.starts_with(module));
        leftovers.unused.retain(is_unexplained);
        let problems =
            summarize(TensorOwner::Checkpoint { config_name }, self.checkpoint_errors, leftovers.unused);
        if !problems.is_empty() {
            return Err(problems);
        }
        let unused =
            self.adapters.into_iter().flat_map(Lora::into_unused_names).filter(is_unexplained).collect();
        let problems = summarize(TensorOwner::Adapter, self.adapter_errors, unused);
        if !problems.is_empty() {
            return Err(problems);
        }
        Ok(Assembled {
            tensors: self.tensors,
            extra_biases: leftovers.extra_biases,
            redundant_head: self.redundant_head,
            quantizers,
        })
    }

    fn add_other_roles(&mut self, model: &Description) {
        let mut visited_tensors = HashSet::new();
        let comes_from_vocabulary = |role: &Role| match role {
            Role::Embedding | Role::Head => true,
            Role::Pooled(_) => model.scores_by_logits(),
            _ => false,
        };
        for role in model.roles().filter(|role| !comes_from_vocabulary(role)) {
            let location = (self.locate)(model, role);
            // Several roles may lie in one fused tensor.
            if !visited_tensors.insert(location.tensor.clone()) {
                continue;
            }
            let base = self.take_base(model, role, &location);
            let saved = self.take_saved(&location);
            let tensor = self.check_saved(saved, &location).tensor.or(base);
            if let Some(merged) = self.merge_loras(model, role, &location, tensor) {
                self.tensors.insert(location.tensor, merged);
            }
        }
    }

    /// An adapter may resize the embedding and the head, and may untie them.
    fn add_embedding_and_head(&mut self, model: &mut Description) {
        let has_head = model.embedding.is_none() || model.scores_by_logits();
        let embedding_location = (self.locate)(model, Role::Embedding);
        let head_location = (self.locate)(model, Role::Head);

        if model.tied_head {
            self.form.drop_alias(&head_location, &embedding_location);
        }
        let mut base = EmbeddingAndHead {
            embedding: self.take_base(model, Role::Embedding, &embedding_location),
            head: None,
        };
        // A stored head wins over tying, as in transformers. Where the two are equal, that changes nothing.
        let mut has_separate_head = has_head && (!model.tied_head || self.form.has_module(&head_location));
        if has_separate_head {
            base.head = self.take_base(model, Role::Head, &head_location);
        }
        if model.tied_head && model.gguf.ties_head {
            self.redundant_head = base.head.take();
            has_separate_head = false;
        }

        let embedding_adapters: Vec<&Lora> =
            self.adapters.iter().filter(|lora| lora.changes_module_of(&embedding_location.tensor)).collect();
        let adapters_keep_tied = embedding_adapters.iter().all(|lora| lora.keeps_tied());
        let adapters_change_both = adapters_keep_tied && !embedding_adapters.is_empty();

        let saved_embedding = self.take_saved(&embedding_location);
        let saved_head = if has_head { self.take_saved(&head_location) } else { None };
        let saved_rows =
            saved_embedding.iter().chain(&saved_head).find_map(|saved| saved.stored.shape.first().copied());
        let is_resized = saved_rows.is_some_and(|rows| rows != model.vocabulary);
        if is_resized {
            base = EmbeddingAndHead { embedding: None, head: None };
        }
        model.vocabulary = saved_rows.unwrap_or(model.vocabulary).clamp(1, MAX_WIDTH);
        // The locations' shapes follow the new vocabulary.
        let embedding_location = (self.locate)(model, Role::Embedding);
        let head_location = (self.locate)(model, Role::Head);
        let new_embedding = self.check_saved(saved_embedding, &embedding_location);
        let new_head = self.check_saved(saved_head, &head_location);
        let EmbeddingAndHead { embedding, mut head } = if has_separate_head {
            EmbeddingAndHead {
                embedding: new_embedding.tensor.or(base.embedding),
                head: new_head.tensor.or(base.head),
            }
        } else {
            replace_tied(base.embedding, new_embedding, new_head, adapters_keep_tied)
        };

        let starts_tied = is_same_tensor(&embedding, &head);
        let embedding = self.replace_token_rows(&embedding_location, embedding);
        if !has_head {
            head = None;
        } else if starts_tied {
            head = embedding.clone();
        }
        let head = self.merge_loras(model, Role::Head, &head_location, head);
        let head = self.replace_token_rows(&head_location, head);
        let merged_embedding =
            self.merge_loras(model, Role::Embedding, &embedding_location, embedding.clone());

        let is_still_shared = is_same_tensor(&merged_embedding, &head);
        model.tied_head = is_still_shared || (starts_tied && adapters_change_both);
        // peft saves the embedding's change once more for the head. The two are compared when the weights are read.
        if model.tied_head && !is_still_shared && !is_same_tensor(&embedding, &head) {
            self.redundant_head = head.clone();
        }
        self.add_vocabulary_tensor(embedding_location, merged_embedding, is_resized);
        if has_head && !model.tied_head {
            self.add_vocabulary_tensor(head_location, head, is_resized);
        }
    }

    /// Adds the embedding or the head. An adapter that resizes the vocabulary must bring both.
    fn add_vocabulary_tensor(
        &mut self,
        location: TensorLocation,
        tensor: Option<SharedTensor>,
        is_resized: bool,
    ) {
        if let Some(tensor) = tensor {
            self.tensors.insert(location.tensor, tensor);
        } else if is_resized {
            self.adapter_errors
                .push(TensorError::Missing(format!("`{}` of {:?}", location.tensor, location.shape)));
        }
    }

    fn take_base(
        &mut self,
        model: &Description,
        role: Role,
        location: &TensorLocation,
    ) -> Option<SharedTensor> {
        record_error(self.form.take(model, role, location), &mut self.checkpoint_errors)
    }

    /// Takes the whole tensor that an adapter brings for this location. At most one adapter may.
    fn take_saved(&mut self, location: &TensorLocation) -> Option<SavedTensor> {
        let name = &location.tensor;
        let mut saved: Vec<SavedTensor> =
            self.adapters.iter_mut().filter_map(|lora| lora.take_saved(name)).collect();
        if saved.len() > 1 {
            self.adapter_errors
                .push(TensorError::Unreadable(format!("`{name}`, which two adapters would replace")));
        }
        saved.pop()
    }

    /// Checks that an adapter's tensor is of floats and has the location's shape.
    fn check_saved(&mut self, saved: Option<SavedTensor>, location: &TensorLocation) -> Replacement {
        let Some(SavedTensor { stored, is_copy }) = saved else { return Replacement::default() };
        let shape = stored_shape(location);
        if stored.shape != shape || !stored.is_float() {
            self.adapter_errors.push(TensorError::wrong_shape(&location.tensor, &stored.shape, &shape));
            return Replacement { tensor: None, is_copy };
        }
        Replacement { tensor: Some(with_outputs_first(stored, location)), is_copy }
    }

    fn merge_loras(
        &mut self,
        model: &Description,
        role: Role,
        location: &TensorLocation,
        base: Option<SharedTensor>,
    ) -> Option<SharedTensor> {
        let mut tensor = base?;
        for lora in &mut self.adapters {
            tensor = record_error(lora.merge(model, role, location, tensor), &mut self.adapter_errors)?;
        }
        Some(tensor)
    }

    fn replace_token_rows(
        &mut self,
        location: &TensorLocation,
        base: Option<SharedTensor>,
    ) -> Option<SharedTensor> {
        let mut tensor = base?;
        for lora in &mut self.adapters {
            tensor = record_error(lora.replace_token_rows(location, tensor), &mut self.adapter_errors)?;
        }
        Some(tensor)
    }
}

/// A layer that reads another's keys and values may still be stored with modules for its own, which `transformers`
/// ignores. This gives the start of the names of their tensors.
fn idle_modules(model: &Description, locate: Locate) -> Vec<String> {
    let mut modules = Vec::new();
    for (layer, blocks) in model.layers.iter().enumerate() {
        if blocks.attention().is_some_and(|attention| attention.kv_source.is_some()) {
            for part in [Part::Key, Part::Value, Part::KeyNorm] {
                modules.push(format!("{}.", locate(model, Role::Weight { layer, part }).module()));
            }
        }
    }
    modules
}

/// Applies replacements to a tied pair. One tensor serves both, unless an adapter has a separate copy for one of them.
fn replace_tied(
    base: Option<SharedTensor>,
    embedding: Replacement,
    head: Replacement,
    adapters_keep_tied: bool,
) -> EmbeddingAndHead {
    let mut shared = base;
    if head.tensor.is_some() && !head.is_copy {
        shared = head.tensor.clone();
    }
    if embedding.tensor.is_some() && (!embedding.is_copy || adapters_keep_tied) {
        shared = embedding.tensor.clone();
    }
    let head_is_separate = head.is_copy && !(embedding.is_copy && adapters_keep_tied);
    EmbeddingAndHead {
        embedding: if embedding.is_copy { embedding.tensor.or(shared.clone()) } else { shared.clone() },
        head: if head_is_separate { head.tensor.or(shared) } else { shared },
    }
}

fn is_same_tensor(first: &Option<SharedTensor>, second: &Option<SharedTensor>) -> bool {
    matches!((first, second), (Some(first), Some(second)) if Arc::ptr_eq(first, second))
}

fn record_error(
    result: Result<SharedTensor, TensorError>,
    errors: &mut Vec<TensorError>,
) -> Option<SharedTensor> {
    result.map_err(|error| errors.push(error)).ok()
}
