//! Matches a config with the tensors on offer. Needs no weights.

mod assembly;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use self::assembly::Assembly;
use crate::adapter::{self, Lora};
use crate::config::Config;
use crate::embedding;
use crate::family::{self, Family, Locate, Place};
use crate::files::MODULES;
use crate::form::{self, Form};
use crate::tensor::{Shared, Stored};
use crate::{Changes, Description, Embedding, Error, Files, Header, Problem, Quantizers, Role, Storage};

const SOFT_PROMPT: &str = "prompt_embeddings";
/// Far more than any real model has, and few enough to list.
const MAX_ROLES: usize = 1 << 17;

/// A checkpoint or an adapter, as far as a plan knows it.
#[derive(Clone, Default)]
pub struct Parts {
    /// At least those that are not weights.
    pub files: Files,
    pub headers: Vec<Header>,
}

pub struct Layout {
    pub description: Description,
    /// What the engine will do otherwise than the checkpoint asks.
    pub warnings: Vec<String>,
    /// The contents of `config.json` or of what stands for it, with the overrides.
    pub config: Map<String, Value>,
    locate: Locate,
    tensors: HashMap<String, Shared>,
    /// Tensors that are left out, and so must be zero.
    pub(crate) zeros: Vec<(String, Stored)>,
    /// A stored head that is left out, and so must equal the embedding.
    pub(crate) idle_head: Option<Shared>,
    pub(crate) quantizers: Quantizers,
}

impl From<Error> for Vec<Problem> {
    fn from(error: Error) -> Self {
        match error {
            Error::Problem(problem) => vec![problem],
            Error::Io { .. } => vec![Problem::new(error.to_string(), "check the file and its permissions")],
        }
    }
}

impl Layout {
    pub fn of(parts: &Parts, changes: &Changes<&Parts>) -> Result<Self, Vec<Problem>> {
        let mut values = form::config(parts)?;
        let config = Config::new(values.clone(), &changes.overrides, changes.long_context);
        values.extend(changes.overrides.clone());
        let source = config.name();
        let (family, mut description, mut problems) = describe(config)?;
        if description.embedding.is_none() && embedding::has_pooling(&parts.files)? {
            let message = format!(
                "{MODULES}: this is an embedding model, but a {} model is compiled only to generate text",
                family.model_type
            );
            return Err(vec![Problem::new(message, "name a ready GGUF of it in `model.file`")]);
        }
        let form = form::of(parts, family).map_err(|error| problems.extend(Vec::from(error)));
        let (Ok(form), true) = (form, problems.is_empty()) else { return Err(problems) };
        let mut warnings = Vec::new();
        if description.embedding.is_some() {
            description.embedding = Some(Embedding::load(&parts.files)?);
        }
        match (description.embedding.is_some(), parts.files.0.contains_key(MODULES)) {
            (true, false) => {
                warnings.push(format!("there is no {MODULES}, so a text's vector is the mean of its tokens'"))
            }
            (false, true) => warnings
                .push(format!("{MODULES} is not applied: a {} model generates text", family.model_type)),
            _ => {}
        }

        let adapters = changes.lora.iter().map(|(parts, scale)| Lora::new(parts, *scale, family));
        let (adapters, locate) = (adapters.collect::<Result<_, _>>()?, naming(family, &description, &*form));
        let mut layout = Self {
            description,
            warnings,
            config: values,
            locate,
            tensors: HashMap::new(),
            zeros: Vec::new(),
            idle_head: None,
            quantizers: Quantizers::new(),
        };
        Assembly::new(form, adapters).run(&mut layout, &source)?;
        if layout.description.gguf.ties_head && !layout.description.tied_head {
            return Err(vec![layout.untied()]);
        }
        if let Some(parts) = changes.prompt_tuning {
            layout.add_soft_prompt(adapter::soft_prompt(parts, layout.description.hidden)?)?;
        }
        Ok(layout)
    }

    /// Whether the adapter fits, and is no more than a product beside some of the layers' matrices.
    pub fn check_unmerged(
        parts: &Parts,
        changes: Changes<&Parts>,
        adapter: &Parts,
    ) -> Result<(), Vec<Problem>> {
        let refuse = |name: &str| {
            let message = format!(
                "`{name:.200}` cannot stay unmerged: only plain LoRA on the layers' own matrices can"
            );
            Err(vec![Problem::new(message, "merge it with `model.lora`, in a job of its own")])
        };
        let layout = Self::of(parts, &Changes { lora: vec![(adapter, 1.0)], ..changes })?;
        let mut names = adapter.headers.iter().flat_map(|header| &header.tensors).map(|(name, _)| name);
        if let Some(name) =
            names.find(|name| !name.ends_with(".lora_A.weight") && !name.ends_with(".lora_B.weight"))
        {
            return refuse(name);
        }
        let mut others = layout.description.roles().filter(|role| !matches!(role, Role::Weight { .. }));
        others
            .find(|role| layout.tensor(*role).1.low_rank().is_some())
            .map_or(Ok(()), |role| refuse(&layout.name(role)))
    }

    fn add_soft_prompt(&mut self, vectors: Stored) -> Result<(), Vec<Problem>> {
        let (model, count) = (&mut self.description, vectors.shape[0]);
        let cause = if model.embedding.is_some() {
            "an embedding model takes no soft prompt".into()
        } else if count > (model.ignored_window().unwrap_or(model.positions) / 2).min(1024) {
            format!("{count} vectors are more than 1024, or than half of the model's positions")
        } else {
            model.soft_prompt = count;
            self.tensors.insert(SOFT_PROMPT.into(), Arc::new(vectors));
            return Ok(());
        };
        Err(vec![Problem::new(format!("`model.prompt_tuning`: {cause}"), "remove the key")])
    }

    /// The name under which a user finds the role's tensor.
    pub fn name(&self, role: Role) -> String {
        self.tensor(role).0.tensor
    }

    pub fn storage(&self, role: Role) -> Storage {
        self.tensor(role).1.storage()
    }

    /// The columns that share a scale, if the role is stored as [`Storage::Integers`].
    pub fn group(&self, role: Role) -> Option<usize> {
        self.tensor(role).1.group()
    }

    /// For one of the description's roles.
    pub(crate) fn tensor(&self, role: Role) -> (Place, &Shared) {
        let place = match role {
            Role::SoftPrompt => {
                Place { tensor: SOFT_PROMPT.into(), ..Place::whole(&self.description, role, "") }
            }
            _ => (self.locate)(&self.description, role),
        };
        let tensor = &self.tensors[&place.tensor];
        (place, tensor)
    }

    pub(crate) fn untied(&self) -> Problem {
        let family = self.description.family;
        Problem::new(
            format!(
                "the head differs from the embedding, but the runtime uses the embedding as the head of a {family} model"
            ),
            "train with the two tied, or leave them out of the adapter",
        )
    }
}

impl Description {
    /// Where `save_pretrained` of this family puts the role.
    pub fn place(&self, role: Role) -> Place {
        family::named(self.family).expect("a description comes from a family").namings[0](self, role)
    }

    /// For an engine, which has a config but no checkpoint.
    pub fn of_config(config: Map<String, Value>) -> Result<Self, Vec<Problem>> {
        let (_, description, problems) = describe(Config::new(config, &Map::new(), false))?;
        if problems.is_empty() { Ok(description) } else { Err(problems) }
    }
}

fn describe(mut config: Config) -> Result<(Family, Description, Vec<Problem>), Vec<Problem>> {
    let family = family::of(&config).map_err(|problem| vec![problem])?;
    let model = Description { family: family.model_type, ..(family.describe)(&mut config) };
    family::generic::check(&mut config, &model);
    config.refuse_unread(family.model_type);
    let hint = "correct it";
    if !model.heads.is_multiple_of(model.kv_heads) {
        config.refuse(format!("{} heads do not divide into {} KV heads", model.heads, model.kv_heads), hint);
    }
    if let Some(experts) = model.experts.filter(|experts| experts.used > experts.count) {
        config.refuse(format!("{} of {} experts cannot be used", experts.used, experts.count), hint);
    }
    if model.roles().nth(MAX_ROLES).is_some() {
        config.refuse(format!("the model has more than the limit of {MAX_ROLES} tensors"), hint);
    }
    Ok((family, model, config.problems))
}

/// The one under which the checkpoint lacks least.
fn naming(family: Family, model: &Description, form: &dyn Form) -> Locate {
    let lacking =
        |locate: &Locate| model.roles().take(64).filter(|role| !form.offers(&locate(model, *role))).count();
    family.namings.iter().copied().min_by_key(lacking).expect("a family has a naming")
}
