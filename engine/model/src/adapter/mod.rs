//! Adapters as `peft` saves them: LoRA, which is merged into the weights, and soft prompts.

mod keys;
mod merged;
mod settings;
mod targets;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::merged::{LowRank, Patched};
use self::settings::Settings;
use crate::family::{Family, Place};
use crate::files::ADAPTER_CONFIG;
use crate::form::{Flaw, float};
use crate::header::Table;
use crate::tensor::{Shared, Stored, flat};
use crate::{Parts, Problem, Result};

/// The GGUF key that holds a soft prompt's vectors, as the runtime takes them.
pub const SOFT_PROMPT_KEY: &str = "enginery.soft_prompt";

pub struct Lora {
    settings: Settings,
    scale: f64,
    /// By usual names. The wrappers that `peft` puts around a module are taken out of them.
    table: Table,
    /// Each module's name in the adapter, which its patterns are written for.
    modules: BTreeMap<String, String>,
}

/// A whole tensor that an adapter brings.
#[derive(Clone)]
pub struct Saved {
    pub stored: Stored,
    /// It belongs to its module alone, even where embedding and head were one.
    pub is_copy: bool,
}

fn module(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or(tensor, |(module, _)| module)
}

impl Lora {
    pub fn new(parts: &Parts, scale: f64, family: Family) -> Result<Self> {
        let (mut table, mut modules) = (Table::new(), BTreeMap::new());
        for (name, stored) in parts.headers.iter().flat_map(|header| &header.tensors) {
            let name = name.strip_prefix("base_model.model.").unwrap_or(name);
            let name = name.replace(".token_adapter.", ".").replace(".original_module.", ".base_layer.");
            let name =
                name.replace(".modules_to_save.", ".").replace("magnitude_vector.weight", "magnitude_vector");
            let Some(usual) = (family.usual_name)(&name) else { continue };
            let stem = |name: &str| name.split_once(".lora_").map(|(module, _)| module.to_owned());
            modules.extend(stem(&usual).zip(stem(&name)));
            table.insert(usual, stored.clone());
        }
        if table.is_empty() {
            return Err(Problem::new(
                "the adapter has no tensor that the model would use",
                "check how it was saved",
            )
            .into());
        }
        let settings = Settings::load(&parts.files)?;
        modules.values().try_for_each(|module| settings.require_target(module))?;
        Ok(Self { settings, scale, table, modules })
    }

    pub fn keeps_tied(&self) -> bool {
        self.settings.ensure_weight_tying
    }

    /// Whether it has anything for the module of this tensor.
    pub fn touches(&self, tensor: &str) -> bool {
        let start = format!("{}.", module(tensor));
        self.table.range(start.clone()..).next().is_some_and(|(name, _)| name.starts_with(&start))
    }

    pub fn take_saved(&mut self, tensor: &str) -> Option<Saved> {
        let (module, field) = tensor.rsplit_once('.')?;
        let base = self.table.remove(&format!("{module}.base_layer.{field}"));
        let own =
            self.table.remove(tensor).map(|stored| Saved { stored, is_copy: self.settings.saves(module) });
        own.or(base.map(|stored| Saved { stored, is_copy: false }))
    }

    /// Single tokens' rows that were trained, with their ids.
    pub fn take_rows(&mut self, place: &Place) -> Result<Option<(Vec<usize>, Stored)>, Flaw> {
        let (module, (rows, columns)) = (module(&place.tensor), flat(&place.shape));
        let name = format!("{module}.trainable_tokens_delta");
        if !self.table.contains_key(&name) {
            return Ok(None);
        }
        let ids = self.settings.token_ids(module);
        if let Some(id) = ids.iter().find(|id| **id >= rows) {
            return Err(Flaw::Misshapen(format!("`{name}` is for the token {id}, and the model has {rows}")));
        }
        float(&mut self.table, &name, Some(&[ids.len(), columns])).map(|stored| Some((ids, stored)))
    }

    pub fn merge(&mut self, place: &Place, base: Shared) -> Result<Shared, Flaw> {
        let (module, [rows, columns]) = (module(&place.tensor), &place.shape[..]) else { return Ok(base) };
        let Some(own) = self.modules.get(module) else { return Ok(base) };
        let ((rank, scale), (rows, columns)) = (self.settings.rank_and_scale(own), (*rows, *columns));
        let is_embedding = self.table.contains_key(&format!("{module}.lora_embedding_A"));
        let mut take =
            |field, shape: &[usize]| float(&mut self.table, &format!("{module}.{field}"), Some(shape));
        let (left, right) = match is_embedding {
            true => (take("lora_embedding_A", &[rank, rows]), take("lora_embedding_B", &[columns, rank])),
            false => (take("lora_B.weight", &[rows, rank]), take("lora_A.weight", &[rank, columns])),
        };
        let (left, right) = if is_embedding { (left?.flipped(), right?.flipped()) } else { (left?, right?) };
        if self.settings.use_dora && is_embedding {
            return Err(Flaw::Unreadable(format!("DoRA on the embedding `{module}`")));
        }
        let lengths = self.settings.use_dora.then(|| take("lora_magnitude_vector", &[rows])).transpose()?;
        Ok(Arc::new(LowRank { base, left, right, scale: (scale * self.scale) as f32, lengths }))
    }

    pub fn unused(self) -> impl Iterator<Item = String> {
        self.table.into_keys()
    }
}

pub fn patch(base: Shared, (ids, rows): (Vec<usize>, Stored)) -> Shared {
    Arc::new(Patched { base, ids, rows })
}

/// The vectors of prompt tuning.
pub fn soft_prompt(parts: &Parts, hidden: usize) -> Result<Stored> {
    let config = settings::of_kind(&parts.files, "PROMPT_TUNING", "model.prompt_tuning")?;
    if let Some(key) = keys::first_unknown(&config, keys::PROMPT_TUNING) {
        let message = format!("{ADAPTER_CONFIG}: a soft prompt with `{key:.100}` cannot be served");
        let hint = "if the key is only a note, remove it from a local copy of the adapter";
        return Err(Problem::new(message, hint).into());
    }
    let tensors: Vec<_> = parts.headers.iter().flat_map(|header| &header.tensors).collect();
    match tensors[..] {
        [(name, stored)]
            if name == "prompt_embeddings"
                && stored.is_float()
                && matches!(stored.shape[..], [count, width] if count > 0 && width == hidden) =>
        {
            let count = stored.shape[0];
            if config.get("num_virtual_tokens").is_some_and(|said| *said != count) {
                let cause = format!("`num_virtual_tokens` is not {count}, the number of vectors");
                return Err(Problem::malformed(ADAPTER_CONFIG, cause).into());
            }
            Ok(stored.clone())
        }
        _ => {
            let found: Vec<_> = tensors
                .iter()
                .take(3)
                .map(|(name, stored)| format!("`{name:.100}` {:?}", stored.shape))
                .collect();
            let message = format!(
                "`model.prompt_tuning` must hold `prompt_embeddings` of width {hidden}, but it holds {}",
                found.join(", ")
            );
            Err(Problem::new(message, "check that it was trained on this model").into())
        }
    }
}
