//! Matches a config with the tensors that a checkpoint has. This needs only headers, and no weights.

mod assembly;
mod describe;
mod errors;
mod search;
mod text_config;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use self::assembly::{Assembled, Assembler};
use self::describe::describe;
pub use self::text_config::text_model_config;
use crate::adapter::{Lora, SOFT_PROMPT_TENSOR, is_stack_factor, read_soft_prompt};
use crate::config::Config;
use crate::family::{Family, Locate, TensorLocation};
use crate::files::MODULES;
use crate::form::{self, ExtraBias, Form};
use crate::tensor::{RowRun, RowSelection, SharedTensor, StoredTensor};
use crate::{
    Description, Files, ModelChanges, ModelKind, Part, PooledHead, Problem, Quantizers, Role, ScaledLora,
    Storage, WeightsMetadata,
};

const MERGE_HINT: &str = "merge it with `model.lora`, in a job of its own";
const MAX_SOFT_PROMPT_VECTORS: usize = 1024;
/// This many roles are enough to tell a family's naming schemes apart.
const NAMING_SAMPLE_ROLES: usize = 64;
/// The name of the rows that a [`PooledHead::TokenLogits`] takes from the model's head.
const SCORED_ROWS_TENSOR: &str = "lm_head.scored_rows";

/// A model's description, with the tensor for each of its roles.
pub struct ModelLayout {
    pub description: Description,
    /// The ways in which the engine will differ from what the checkpoint asks for.
    pub warnings: Vec<String>,
    /// The contents of `config.json` or of its equivalent, with the spec's overrides.
    pub config: Map<String, Value>,
    locate: Locate,
    /// The tensors by their names in [`TensorLocation::tensor`].
    tensors: HashMap<String, SharedTensor>,
    /// Stored biases that the architecture has no place for. The engine leaves them out, so they must be zero.
    pub(crate) extra_biases: Vec<ExtraBias>,
    /// A stored head that is left out, and so must equal the embedding.
    pub(crate) redundant_head: Option<SharedTensor>,
    pub(crate) quantizers: Quantizers,
}

/// A stored tensor, and where in it a role lies.
pub(crate) struct LocatedTensor<'a> {
    pub location: TensorLocation,
    pub tensor: &'a SharedTensor,
}

impl ModelLayout {
    /// Reads the config, finds every role's tensor and applies the changes. On failure it lists all problems it found.
    pub fn resolve(
        checkpoint: &WeightsMetadata,
        changes: &ModelChanges<&WeightsMetadata>,
    ) -> Result<Self, Vec<Problem>> {
        let mut config_values = form::read_config(checkpoint)?;
        let mut config = Config::new(config_values.clone(), &changes.overrides, changes.long_context);
        config_values.extend(changes.overrides.clone());
        if let Some(Value::Object(text_config)) = config_values.get_mut("text_config") {
            text_config.extend(changes.overrides.clone());
        }
        let config_name = config.display_name();

        let (family, mut description) = describe(&mut config)?;
        let mut problems = config.problems;
        if problems.is_empty() {
            description.embedding = search::load_settings(&description, &checkpoint.files)?;
        }
        let family = search::with_stored_names(family, &description);
        let form = match form::detect(checkpoint, family) {
            Ok(form) if problems.is_empty() => form,
            Ok(_) => return Err(problems),
            Err(error) => {
                problems.extend(Vec::from(error));
                return Err(problems);
            }
        };
        let mut adapters = Vec::new();
        for ScaledLora { adapter, scale } in &changes.lora {
            adapters.push(Lora::new(adapter, *scale, family)?);
        }

        if !changes.prediction_layer {
            description.prediction_layer = None;
        }
        let locate = best_naming(family, &description, &*form);
        if changes.prediction_layer {
            require_prediction_layer(&description, locate, &*form)?;
        }
        let assembled = Assembler::new(form, adapters, locate).assemble(&mut description, &config_name)?;
        let mut layout = Self {
            warnings: warnings(&description, &checkpoint.files, &assembled),
            description,
            config: config_values,
            locate,
            tensors: assembled.tensors,
            extra_biases: assembled.extra_biases,
            redundant_head: assembled.redundant_head,
            quantizers: assembled.quantizers,
        };
        if layout.description.gguf.ties_head && !layout.description.tied_head {
            return Err(vec![layout.untied_head_problem()]);
        }
        if let Some(PooledHead::TokenLogits { true_token, false_token }) = layout.description.pooled_head() {
            layout.add_scored_rows([true_token as usize, false_token as usize])?;
        }
        if let Some(adapter) = changes.prompt_tuning {
            layout.add_soft_prompt(read_soft_prompt(adapter, layout.description.hidden)?)?;
        }
        Ok(layout)
    }

    /// Checks that an adapter can be served without merging: it fits, and has only plain LoRA on the layers' matrices.
    pub fn check_unmerged(
        checkpoint: &WeightsMetadata,
        changes: ModelChanges<&WeightsMetadata>,
        adapter: &WeightsMetadata,
    ) -> Result<(), Vec<Problem>> {
        let cannot_stay_unmerged = |name: &str| {
            let message = format!(
                "`{name:.200}` cannot stay unmerged: only plain LoRA on the layers' own matrices can"
            );
            vec![Problem::new(message, MERGE_HINT)]
        };
        let layout = Self::resolve(
            checkpoint,
            &ModelChanges { lora: vec![ScaledLora { adapter, scale: 1.0 }], ..changes },
        )?;
        for (name, _) in adapter.tensors() {
            let is_factor = name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight");
            if !is_factor || is_stack_factor(name) {
                return Err(cannot_stay_unmerged(name));
            }
        }
        for role in layout.description.roles() {
            let LocatedTensor { location, tensor } = layout.find(role);
            if tensor.lora_update().is_none() {
                continue;
            }
            let Role::Weight { part, .. } = role else { return Err(cannot_stay_unmerged(&location.tensor)) };
            if layout.description.gguf.ignores_adapters_on.contains(&part) {
                let message =
                    format!("`{}` cannot stay unmerged: llama.cpp would ignore its LoRA", location.tensor);
                return Err(vec![Problem::new(message, MERGE_HINT)]);
            }
        }
        Ok(())
    }

    fn add_scored_rows(&mut self, tokens: [usize; 2]) -> Result<(), Vec<Problem>> {
        let model = &self.description;
        if tokens.iter().any(|token| *token >= model.vocabulary) {
            let message = "the adapter's vocabulary lacks the tokens whose logits make the score";
            return Err(vec![Problem::new(message, "check that it was trained on this model")]);
        }
        let head = self.find(model.head()).tensor;
        let rows = RowSelection {
            source: head.clone(),
            columns: model.hidden,
            source_rows: Box::new(move |row| RowRun { first: tokens[row], count: 1 }),
        };
        self.tensors.insert(SCORED_ROWS_TENSOR.into(), Arc::new(rows));
        Ok(())
    }

    fn add_soft_prompt(&mut self, vectors: StoredTensor) -> Result<(), Vec<Problem>> {
        let refusal =
            |cause: &str| vec![Problem::new(format!("`model.prompt_tuning`: {cause}"), "remove the key")];
        let model = &mut self.description;
        if model.embedding.is_some() {
            return Err(refusal(&format!(
                "{} takes no soft prompt",
                ModelKind::of(model.embedding.as_ref())
            )));
        }
        if model.gguf.refuses_vectors {
            return Err(refusal(&format!("the runtime takes no soft prompt for a {} model", model.family)));
        }
        // The runtime computes a soft prompt once, and could not take a recurrent state back to its end.
        if model.is_recurrent() {
            return Err(refusal("a model with recurrent layers takes no soft prompt"));
        }
        if model.per_layer_width() > 0 {
            return Err(refusal("each layer of this model looks up a token's id, which a soft prompt lacks"));
        }
        let count = vectors.shape[0];
        let usable_positions = model.ignored_window().unwrap_or(model.positions);
        if count > MAX_SOFT_PROMPT_VECTORS || count > usable_positions / 2 {
            return Err(refusal(&format!(
                "{count} vectors are more than {MAX_SOFT_PROMPT_VECTORS}, or than half of the model's positions"
            )));
        }
        model.soft_prompt = count;
        self.tensors.insert(SOFT_PROMPT_TENSOR.into(), Arc::new(vectors));
        Ok(())
    }

    /// The name under which a user finds the role's tensor.
    pub fn name(&self, role: Role) -> String {
        self.find(role).location.tensor
    }

    pub fn storage(&self, role: Role) -> Storage {
        self.find(role).tensor.storage()
    }

    /// How many columns share a scale, if the role is stored as [`Storage::Integers`].
    pub fn group_size(&self, role: Role) -> Option<usize> {
        self.find(role).tensor.group_size()
    }

    /// The location and the tensor of a role, which must be one of the description's.
    pub(crate) fn find(&self, role: Role) -> LocatedTensor<'_> {
        let location = match role {
            // The module's name is empty because the tensor's name is replaced.
            Role::SoftPrompt => TensorLocation {
                tensor: SOFT_PROMPT_TENSOR.into(),
                ..TensorLocation::whole(&self.description, role, "")
            },
            Role::Pooled(_) if self.description.scores_by_logits() => {
                TensorLocation::named(&self.description, role, SCORED_ROWS_TENSOR.into())
            }
            _ => (self.locate)(&self.description, role),
        };
        let tensor = &self.tensors[&location.tensor];
        LocatedTensor { location, tensor }
    }

    pub(crate) fn untied_head_problem(&self) -> Problem {
        let family = self.description.family;
        Problem::new(
            format!(
                "the head differs from the embedding, but the runtime uses the embedding as the head of a {family} model"
            ),
            "train with the two tied, or leave them out of the adapter",
        )
    }
}

fn require_prediction_layer(
    model: &Description,
    locate: Locate,
    form: &dyn Form,
) -> Result<(), Vec<Problem>> {
    let cause = if model.prediction_layer.is_none() {
        format!("no prediction layer is read for this {} model", model.family)
    } else {
        let input = locate(model, Role::Weight { layer: model.layers.len(), part: Part::PredictionInput });
        if form.has_module(&input) {
            return Ok(());
        }
        format!("the checkpoint has no prediction layer: it lacks `{}`", input.tensor)
    };
    let hint = "remove the key, or name a draft model in it";
    Err(vec![Problem::new(format!("`serve.draft` is mtp, but {cause}"), hint)])
}

/// The family's naming scheme under which the checkpoint lacks the fewest tensors.
fn best_naming(family: Family, model: &Description, form: &dyn Form) -> Locate {
    let count_missing = |locate: &Locate| {
        let in_prediction_layer = model.prediction_weights().into_iter().take(NAMING_SAMPLE_ROLES);
        let sample = model.roles().take(NAMING_SAMPLE_ROLES).chain(in_prediction_layer);
        sample.filter(|role| !form.has_module(&locate(model, *role))).count()
    };
    family.namings.iter().copied().min_by_key(count_missing).expect("a family has a naming")
}

fn warnings(model: &Description, files: &Files, assembled: &Assembled) -> Vec<String> {
    let mut warnings = Vec::new();
    if ModelKind::of(model.embedding.as_ref()) == ModelKind::Embedder && !files.has(MODULES) {
        warnings.push(format!("there is no {MODULES}, so a text's vector is the mean of its tokens'"));
    }
    if model.embedding.is_none() && files.has(MODULES) {
        warnings.push(format!("{MODULES} is not applied: a {} model generates text", model.family));
    }
    if !assembled.quantizers.is_empty() {
        let warning = "the engine leaves out the checkpoint's rounding of activations; the gate measures what that changes";
        warnings.push(warning.into());
    }
    warnings
}
