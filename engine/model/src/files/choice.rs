//! What a build wants of a folder, and which of the weights on offer it reads.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::companions::{INDEX_SUFFIX, is_plain, is_small, standard_weights};
use super::*;

pub(super) const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// The key of `config.json` that names the weights, or their index.
pub const WEIGHTS_KEY: &str = "transformers_weights";
const MAX_SHARDS: usize = 1024;

/// The names of a split GGUF's parts, and of NVIDIA's ranks.
static SPLIT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*)-[0-9]{5}-of-([0-9]{5})\.gguf$").expect("it is valid"));
static RANK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*_tp([0-9]{1,3})_rank)[0-9]+\.npz$").expect("it is valid"));

/// What a folder or a repository is taken as.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wanted<'a> {
    Checkpoint,
    /// A checkpoint that the spec also names as an adapter, as it holds both.
    Base,
    /// A ready GGUF or NVIDIA's `.npz`, by its name.
    File(&'a str),
    Adapter,
}

pub fn is_meta(name: &str) -> bool {
    name.starts_with("consolidated.") && name.ends_with(".pth")
}

pub fn is_weights(name: &str) -> bool {
    let is_torch =
        name.ends_with(".bin") && (name.starts_with("pytorch_model") || name == ADAPTER_WEIGHTS[1]);
    is_torch || is_meta(name) || [".safetensors", ".npz", ".gguf"].iter().any(|end| name.ends_with(end))
}

/// Whether some build may read a file of this name. Only those that a spec names lie in folders of their own.
pub fn is_used(name: &str) -> bool {
    let is_ready = name.ends_with(".gguf") || name.ends_with(".npz");
    if name.contains('/') {
        is_small(name) || (is_ready && name.split('/').all(is_plain))
    } else {
        is_small(name) || is_weights(name)
    }
}

impl<'a> Wanted<'a> {
    /// For a spec's `model.file`.
    pub fn model(file: Option<&'a str>) -> Self {
        file.map_or(Self::Checkpoint, Self::File)
    }

    pub fn is_gguf(self) -> bool {
        matches!(self, Self::File(name) if name.ends_with(".gguf"))
    }

    /// An index of weights that only `config.json` points to. It must join `files` before the weights are chosen.
    pub fn named_index(self, files: &Files, offered: &[&str]) -> Result<Option<SmallFile>> {
        if !matches!(self, Self::Checkpoint | Self::Base) {
            return Ok(None);
        }
        let index = named_weights(files, offered)?.filter(|name| name.ends_with(INDEX_SUFFIX));
        Ok(index.map(|name| SmallFile { source: name.clone(), name }))
    }

    /// The one set of weight files, chosen as `transformers` would. `files` has the small ones.
    pub fn weights(self, files: &Files, offered: &[&str]) -> Result<Vec<String>> {
        let names = match self {
            Self::Adapter => {
                let found = ADAPTER_WEIGHTS
                    .into_iter()
                    .find(|name| offered.contains(name) && offered.contains(&ADAPTER_CONFIG));
                let message =
                    format!("this is no adapter: it lacks {ADAPTER_CONFIG} or {}", ADAPTER_WEIGHTS[0]);
                vec![found.ok_or(Problem::new(message, "name what `save_pretrained` of peft wrote"))?.into()]
            }
            Self::File(name) if !offered.contains(&name) => {
                return Err(Problem::new(format!("the model has no file `{name}`"), on_offer(offered)).into());
            }
            Self::File(name) => with_siblings(name, offered),
            Self::Checkpoint | Self::Base => checkpoint(files, offered)?,
        };
        if self != Self::Adapter && !self.is_gguf() && !is_meta(&names[0]) {
            files.path(CONFIG)?;
        }
        if names.len() > MAX_SHARDS {
            return Err(Problem::new(
                format!("the weights have more than {MAX_SHARDS} files"),
                "save them in fewer",
            )
            .into());
        }
        // Only names on offer pass, so an index cannot point outside its folder.
        match names.iter().find(|name| !offered.contains(&name.as_str()) || !is_weights(name)) {
            Some(name) if self.is_gguf() => {
                Err(Problem { hint: "put all parts of the GGUF side by side".into(), ..missing(name) }.into())
            }
            Some(name) => Err(missing(name).into()),
            None => Ok(names),
        }
    }

    /// All that a build would read, as far as names alone tell.
    pub fn candidates<'b>(self, offered: &[&'b str]) -> Vec<&'b str> {
        let (small, has_safetensors) = (
            self.small_files(offered),
            offered.iter().any(|name| [SINGLE_WEIGHTS, INDEX, ADAPTER_WEIGHTS[0]].contains(name)),
        );
        let named = if let Self::File(name) = self { with_siblings(name, offered) } else { Vec::new() };
        let is_candidate = |name: &&str| match self {
            _ if name.ends_with(INDEX_SUFFIX) => !matches!(self, Self::File(_)),
            _ if !is_weights(name) => {
                small.iter().any(|file| file.source == *name) || *name == ADAPTER_CONFIG
            }
            Self::File(_) => named.iter().any(|other| other == name),
            _ => name.ends_with(".safetensors") || !(has_safetensors || name.ends_with(".gguf")),
        };
        offered.iter().copied().filter(is_candidate).collect()
    }
}

/// The weights or the index that `config.json` names in place of the usual ones.
fn named_weights(files: &Files, offered: &[&str]) -> Result<Option<String>> {
    let value = files.object(CONFIG)?.remove(WEIGHTS_KEY).unwrap_or_default();
    if value.is_null() {
        return Ok(None);
    }
    let name = value.as_str().unwrap_or_default();
    let is_safetensors = name.ends_with(".safetensors") || name.ends_with(INDEX_SUFFIX);
    if !is_safetensors || !is_plain(name) || !offered.contains(&name) {
        let message = format!(
            "{CONFIG}: `{WEIGHTS_KEY}` is {:.200}, which is no safetensors file or index beside it",
            value.to_string()
        );
        return Err(Problem::new(message, "correct the key, or remove it").into());
    }
    Ok(Some(name.into()))
}

fn checkpoint(files: &Files, offered: &[&str]) -> Result<Vec<String>> {
    let named = named_weights(files, offered)?;
    let standard = named.as_deref().or(standard_weights(offered));
    let ranks = offered.iter().filter(|name| is_meta(name)).count();
    match (standard, offered.iter().find(|name| name.ends_with(".npz") && !name.contains('/'))) {
        (Some(single), _) if is_weights(single) => Ok(vec![single.into()]),
        (Some(index), _) => {
            let values = files.object(index)?;
            let shards =
                values.get("weight_map").and_then(Value::as_object).into_iter().flat_map(Map::values);
            let shards: BTreeSet<String> = shards.filter_map(Value::as_str).map(String::from).collect();
            if shards.is_empty() {
                return Err(Problem::malformed(index, "`weight_map` names no file").into());
            }
            Ok(shards.into_iter().collect())
        }
        _ if ranks > 0 => Ok((0..ranks).map(|rank| format!("consolidated.{rank:02}.pth")).collect()),
        (_, Some(name))
            if offered.iter().all(|other| {
                !other.ends_with(".npz") || with_siblings(name, offered).iter().any(|one| one == other)
            }) =>
        {
            Ok(with_siblings(name, offered))
        }
        _ if offered.contains(&ADAPTER_CONFIG) => Err(Problem::new(
            "this is an adapter, not a model",
            "name its base as the model, and it in `model.lora`",
        )
        .into()),
        _ => {
            let message = format!(
                "the checkpoint has neither {SINGLE_WEIGHTS} nor {INDEX}, nor weights of PyTorch or Meta"
            );
            Err(Problem::new(message, on_offer(offered)).into())
        }
    }
}

/// Every part of a file that is split, in order, or else the file alone.
fn with_siblings(name: &str, offered: &[&str]) -> Vec<String> {
    let split = SPLIT.captures(name).map(|found| found.extract::<2>().1).map(|[stem, count]| {
        (1..=count.parse().unwrap_or(1))
            .map(|part: usize| format!("{stem}-{part:05}-of-{count}.gguf"))
            .collect::<Vec<_>>()
    });
    let ranks = RANK.captures(name).map(|found| found.extract::<2>().1).map(|[stem, count]| {
        (0..count.parse().unwrap_or(1)).map(|rank: usize| format!("{stem}{rank}.npz")).collect::<Vec<_>>()
    });
    // ModelOpt calls its only rank 1.
    let ranks =
        ranks.filter(|ranks| ranks.len() > 1 || offered.contains(&ranks.first().map_or("", String::as_str)));
    split.or(ranks).filter(|all| !all.is_empty()).unwrap_or(vec![name.into()])
}

fn on_offer(offered: &[&str]) -> String {
    let is_first = |name: &str| !SPLIT.is_match(name) || name.contains("-00001-of-");
    let ready =
        offered.iter().filter(|name| (name.ends_with(".gguf") || name.ends_with(".npz")) && is_first(name));
    match ready.take(30).copied().collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => {
            "name a complete model; docs/models.md lists the forms that are read".into()
        }
        some => format!("name one of these in `model.file`: {some}"),
    }
}
