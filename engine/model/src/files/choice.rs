//! Picks the one set of weights files that a build reads, among those that are available.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::companions::SmallFile;
use super::listing::{Files, missing_file};
use super::names::*;
use super::selection::FolderKind;
use crate::embedding::Modules;
use crate::{Problem, Result};

/// The key of `config.json` that names the weights, or their index.
pub const WEIGHTS_KEY: &str = "transformers_weights";
const MAX_SHARDS: usize = 1024;
const MAX_FILES_IN_HINT: usize = 30;

/// Matches a part of a split GGUF, and captures its stem and the number of parts.
static GGUF_PART: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)-[0-9]{5}-of-([0-9]{5})\.gguf$").expect("it is valid"));
/// Matches one rank in NVIDIA's form, and captures its stem and the number of ranks.
static NVIDIA_RANK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*_tp([0-9]{1,3})_rank)[0-9]+\.npz$").expect("it is valid"));

impl FolderKind<'_> {
    /// An index of weights that only `config.json` points to. It must be added to `files` before the weights are chosen.
    pub fn named_index(self, files: &Files, available: &[&str]) -> Result<Option<SmallFile>> {
        if !matches!(self, Self::Checkpoint | Self::Base) {
            return Ok(None);
        }
        let index = configured_weights(files, available)?.filter(|name| name.ends_with(INDEX_SUFFIX));
        Ok(index.map(|name| SmallFile { source: name.clone(), name }))
    }

    /// Chooses the weights files as `transformers` would. `files` holds the small files.
    pub fn choose_weights(self, files: &Files, available: &[&str]) -> Result<Vec<String>> {
        let names = match self {
            Self::Adapter => vec![adapter_weights(available)?.into()],
            Self::File(name) if !available.contains(&name) => {
                let message = format!("the model has no file `{name}`");
                return Err(Problem::new(message, hint_at_selectable_files(available)).into());
            }
            Self::File(name) => all_parts(name, available),
            Self::Checkpoint | Self::Base => {
                [checkpoint_weights(files, available)?, dense_weights(files, available)?].concat()
            }
        };
        let needs_config = self != Self::Adapter && !self.is_gguf() && !is_meta_shard(&names[0]);
        if needs_config {
            files.require(CONFIG)?;
        }
        if names.len() > MAX_SHARDS {
            let message = format!("the weights have more than {MAX_SHARDS} files");
            return Err(Problem::new(message, "save them in fewer").into());
        }
        // Only available names pass, so an index cannot point outside its folder.
        if let Some(name) = names.iter().find(|name| !available.contains(&name.as_str()) || !is_weights(name))
        {
            let mut problem = missing_file(name);
            if self.is_gguf() {
                problem.hint = "put all parts of the GGUF side by side".into();
            }
            return Err(problem.into());
        }
        Ok(names)
    }

    /// All files that a build would read, as far as their names alone tell.
    pub fn candidates<'b>(self, available: &[&'b str]) -> Vec<&'b str> {
        let small_files = self.small_files(available);
        let has_safetensors =
            available.iter().any(|name| [SINGLE_WEIGHTS, INDEX, ADAPTER_WEIGHTS[0]].contains(name));
        let selected_parts = match self {
            Self::File(name) => Some(all_parts(name, available)),
            _ => None,
        };
        let is_candidate = |name: &str| {
            if name.ends_with(INDEX_SUFFIX) {
                selected_parts.is_none()
            } else if !is_weights(name) {
                name == ADAPTER_CONFIG || small_files.iter().any(|file| file.source == name)
            } else if let Some(parts) = &selected_parts {
                parts.iter().any(|part| part == name)
            } else {
                name.ends_with(".safetensors") || (!has_safetensors && !is_gguf(name))
            }
        };
        available.iter().copied().filter(|name| is_candidate(name)).collect()
    }
}

fn adapter_weights(available: &[&str]) -> Result<&'static str, Problem> {
    match ADAPTER_WEIGHTS.into_iter().find(|name| available.contains(name)) {
        Some(name) if available.contains(&ADAPTER_CONFIG) => Ok(name),
        _ => Err(Problem::new(
            format!("this is no adapter: it lacks {ADAPTER_CONFIG} or {}", ADAPTER_WEIGHTS[0]),
            "name what `save_pretrained` of peft wrote",
        )),
    }
}

/// The weights or the index that `config.json` names in place of the standard ones.
fn configured_weights(files: &Files, available: &[&str]) -> Result<Option<String>> {
    let value = files.object(CONFIG)?.remove(WEIGHTS_KEY).unwrap_or_default();
    if value.is_null() {
        return Ok(None);
    }
    let name = value.as_str().unwrap_or_default();
    let is_safetensors = name.ends_with(".safetensors") || name.ends_with(INDEX_SUFFIX);
    if !is_safetensors || !is_plain_name(name) || !available.contains(&name) {
        let message = format!(
            "{CONFIG}: `{WEIGHTS_KEY}` is {:.200}, which is no safetensors file or index beside it",
            value.to_string()
        );
        return Err(Problem::new(message, "correct the key, or remove it").into());
    }
    Ok(Some(name.into()))
}

/// Looks for weights in the form of `transformers`, then in Meta's, and then in NVIDIA's.
fn checkpoint_weights(files: &Files, available: &[&str]) -> Result<Vec<String>> {
    let configured = configured_weights(files, available)?;
    if let Some(name) = configured.as_deref().or(standard_weights(available)) {
        return if is_weights(name) { Ok(vec![name.into()]) } else { shards_in_index(files, name) };
    }
    let meta_ranks = available.iter().filter(|name| is_meta_shard(name)).count();
    if meta_ranks > 0 {
        return Ok((0..meta_ranks).map(|rank| format!("consolidated.{rank:02}.pth")).collect());
    }
    if let Some(ranks) = only_nvidia_checkpoint(available) {
        return Ok(ranks);
    }
    if available.contains(&ADAPTER_CONFIG) {
        let hint = "name its base as the model, and it in `model.lora`";
        return Err(Problem::new("this is an adapter, not a model", hint).into());
    }
    let message =
        format!("the checkpoint has neither {SINGLE_WEIGHTS} nor {INDEX}, nor weights of PyTorch or Meta");
    Err(Problem::new(message, hint_at_selectable_files(available)).into())
}

/// The weights of the Dense modules of `sentence-transformers`, which each have a file of their own.
fn dense_weights(files: &Files, available: &[&str]) -> Result<Vec<String>> {
    if !Modules::read(files)?.has("Dense") {
        return Ok(Vec::new());
    }
    Ok(DENSE_WEIGHTS.into_iter().filter(|name| available.contains(name)).map(String::from).collect())
}

fn shards_in_index(files: &Files, index_name: &str) -> Result<Vec<String>> {
    let index = files.object(index_name)?;
    let shard_of_each_tensor =
        index.get("weight_map").and_then(Value::as_object).into_iter().flat_map(Map::values);
    let shards: BTreeSet<&str> = shard_of_each_tensor.filter_map(Value::as_str).collect();
    if shards.is_empty() {
        return Err(Problem::malformed(index_name, "`weight_map` names no file").into());
    }
    Ok(shards.into_iter().map(String::from).collect())
}

/// The ranks of an `.npz` checkpoint in the top folder, unless other `.npz` files make the choice ambiguous.
fn only_nvidia_checkpoint(available: &[&str]) -> Option<Vec<String>> {
    let mut npz_files = available.iter().filter(|name| name.ends_with(".npz"));
    let first = npz_files.clone().find(|name| !name.contains('/'))?;
    let ranks = all_parts(first, available);
    let is_unambiguous = npz_files.all(|name| ranks.iter().any(|rank| rank == name));
    is_unambiguous.then_some(ranks)
}

/// The names of all parts of a file that is split, in order, or else the file's name alone.
fn all_parts(name: &str, available: &[&str]) -> Vec<String> {
    let mut parts = Vec::new();
    if let Some(captures) = GGUF_PART.captures(name) {
        let (_, [stem, count]) = captures.extract();
        for part in 1..=count.parse().unwrap_or(1usize) {
            parts.push(format!("{stem}-{part:05}-of-{count}.gguf"));
        }
    } else if let Some(captures) = NVIDIA_RANK.captures(name) {
        let (_, [stem, count]) = captures.extract();
        for rank in 0..count.parse().unwrap_or(1usize) {
            parts.push(format!("{stem}{rank}.npz"));
        }
        // ModelOpt gives its only rank the number 1, so there may be no rank 0.
        if parts.len() == 1 && !available.contains(&parts[0].as_str()) {
            parts.clear();
        }
    }
    if parts.is_empty() { vec![name.into()] } else { parts }
}

fn hint_at_selectable_files(available: &[&str]) -> String {
    let is_first_part = |name: &str| !GGUF_PART.is_match(name) || name.contains("-00001-of-");
    let selectable =
        available.iter().copied().filter(|name| is_selectable_weights(name) && is_first_part(name));
    let examples: Vec<&str> = selectable.take(MAX_FILES_IN_HINT).collect();
    if examples.is_empty() {
        "name a complete model; docs/models.md lists the forms that are read".into()
    } else {
        format!("name one of these in `model.file`: {}", examples.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_a_split_file_selects_all_parts() {
        assert_eq!(
            all_parts("m-00002-of-00002.gguf", &[]),
            ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
        );
        assert_eq!(all_parts("m_tp2_rank1.npz", &[]), ["m_tp2_rank0.npz", "m_tp2_rank1.npz"]);
    }

    #[test]
    fn an_only_rank_may_have_the_number_1() {
        assert_eq!(all_parts("m_tp1_rank1.npz", &["m_tp1_rank1.npz"]), ["m_tp1_rank1.npz"]);
    }
}
