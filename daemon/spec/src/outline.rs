//! A spec in a form that can be compared across machines and checkouts, and what a difference costs.

use std::collections::{BTreeMap, BTreeSet};

use enginery_base::digests::Digests;
use enginery_base::error::Result;
use enginery_compiler::calibrate::Method;
use enginery_model::digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::inputs::is_relative;
use crate::likeness::Traits;
use crate::quantization::{CheckpointKind, Quantization, Weights};
use crate::{Job, Origin, Serve};

/// Each key that has an effect. A file stands as its digest, so that moving it changes nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Outline(BTreeMap<String, Value>);

const WEIGHTS: &str = "quantization.weights";
const METHOD: &str = "quantization.method";

/// From the cheapest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Only what the daemon has noted of the job changes.
    Update,
    Reload,
    Revalidate,
    Rebuild,
}

impl Outline {
    pub async fn of(job: &Job, digests: &Digests) -> Result<Self> {
        let (mut keys, runtime) = (BTreeMap::new(), job.runtime());
        flatten("", json!(job.spec), &mut keys);
        keys.retain(|key, value| {
            let is_usual = (key == "model.revision" && value == "main")
                || (key == "target.runtime" && runtime.is_embedded())
                || (key == "serve.flash_attention" && value == "auto")
                || (key.starts_with("parallelism.") && value == 1)
                || (key.starts_with("model.lora.") && key.ends_with(".scale") && value == 1.0);
            !is_usual && !["version", "name", "extends"].contains(&key.as_str())
        });
        let mut files = vec![
            ("model.chat_template".to_owned(), json!(job.template)),
            ("validate.file".to_owned(), json!(job.gate_text)),
            ("validate.eval.file".to_owned(), json!(job.cases)),
            ("quantization.calibration.file".to_owned(), json!(job.samples)),
        ];
        keys.retain(|key, _| !key.starts_with("model.overrides"));
        keys.extend(
            job.changes
                .overrides
                .iter()
                .map(|(key, value)| (format!("model.overrides.{key}"), value.clone())),
        );
        let (model, validate) = (&job.spec.model, &job.spec.validate);
        let adapters = model
            .adapters()
            .zip(job.changes.adapters())
            .map(|((key, source), origin)| (key, &source.path, origin));
        let reference = validate
            .reference
            .iter()
            .zip(&job.reference)
            .map(|(source, origin)| ("validate.reference".into(), &source.path, origin));
        let served =
            job.spec.serve.iter().flat_map(Serve::sources).zip(job.adapters.values().chain(&job.draft));
        let folders: Vec<_> = [("model".into(), &model.path, &job.origin)]
            .into_iter()
            .chain(adapters)
            .chain(reference)
            .chain(served.map(|((key, source), origin)| (key, &source.path, origin)))
            .collect();
        for (key, named, origin) in folders {
            let (Origin::Folder { path, .. }, true) = (origin, named.as_deref().is_some_and(is_relative))
            else {
                continue;
            };
            let mut contents = BTreeMap::new();
            for (name, file) in Origin::used_files(path, origin.file()).0 {
                contents.insert(name, digests.sha256(&file).await?);
            }
            files.push((format!("{key}.path"), json!(contents)));
        }
        for (key, contents) in files.into_iter().filter(|(_, contents)| !contents.is_null()) {
            keys.insert(key, format!("contents {:.12}", digest::of_value(&contents)).into());
        }
        keys.extend((!runtime.is_embedded()).then(|| ("target.runtime".into(), json!(runtime))));
        match &job.origin {
            Origin::Engine(pin) => keys.insert("model.engine".into(), pin.to_string().into()),
            origin if !runtime.is_embedded() || origin.file().is_some_and(|file| file.ends_with(".gguf")) => {
                None
            }
            _ => {
                // Other defaults depend on the checkpoint, and are left to `with_defaults`.
                let method = job.spec.quantization.method(false);
                if method != Method::Rtn {
                    keys.insert(METHOD.into(), json!(method));
                }
                let reference = keys.iter().filter(|(key, _)| key.starts_with("validate.reference"));
                let aim = job.aim(reference.collect::<Vec<_>>());
                aim.and_then(|aim| keys.insert(WEIGHTS.into(), json!(format!("auto, for {aim:.8}"))))
            }
        };
        keys.extend(job.spec.serve.is_none().then(|| ("serve".into(), false.into())));
        Ok(Self(keys))
    }

    /// Whether the two could give the same engine from one checkpoint, and different ones from another.
    pub fn differs_by_checkpoint(&self, other: &Self) -> bool {
        [WEIGHTS, METHOD].into_iter().any(|key| self.0.get(key) != other.0.get(key))
    }

    /// With the weights' type and the method that a plan chooses for this kind of checkpoint.
    pub fn with_defaults(&self, checkpoint: CheckpointKind) -> Self {
        let mut keys = self.0.clone();
        if keys.contains_key("target.runtime") || keys.contains_key("model.engine") {
            return Self(keys);
        }
        let weights = keys.get(WEIGHTS).and_then(|value| Weights::deserialize(value).ok());
        if !keys.contains_key(METHOD) {
            let quantization = Quantization { weights, ..Quantization::default() };
            keys.insert(METHOD.into(), json!(quantization.method(checkpoint == CheckpointKind::Floats)));
        }
        if keys[METHOD] == json!(Method::Rtn) {
            keys.remove(METHOD);
        }
        // A quantized checkpoint keeps its integers where it can, so no name of a type stands for another.
        if checkpoint != CheckpointKind::Quantized {
            match weights {
                Some(Weights::Auto) => {}
                Some(weights) => _ = keys.insert(WEIGHTS.into(), json!(weights.format())),
                None => _ = keys.entry(WEIGHTS.into()).or_insert(json!(Weights::Int8.format())),
            }
        }
        Self(keys)
    }

    /// Each key that differs, with its old and its new value, and the cost of that.
    pub fn changes<'a>(
        &'a self,
        new: &'a Self,
    ) -> Vec<(&'a str, Option<&'a Value>, Option<&'a Value>, Effect)> {
        let keys: BTreeSet<&str> = self.0.keys().chain(new.0.keys()).map(String::as_str).collect();
        let all = keys.into_iter().map(|key| (key, self.0.get(key), new.0.get(key), new.effect(key)));
        all.filter(|(_, old, new, _)| old != new).collect()
    }

    /// For a spec of this name in this file. A job's own traits would not do, as they hold the checkout's path.
    pub fn traits(&self, name: &str, file: &str) -> Traits {
        let keys = self.with_defaults(CheckpointKind::Floats).0;
        let digest_from = |least: Effect| {
            digest::of_value(&keys.iter().filter(|(key, _)| self.effect(key) >= least).collect::<Vec<_>>())
        };
        let model = ["model.hub", "model.path", "model.engine", "model.file"].map(|key| keys.get(key));
        let model = digest::of_value(&model);
        let aliases = keys.get("serve.aliases").and_then(Value::as_array).into_iter().flatten();
        Traits {
            inputs: digest_from(Effect::Revalidate),
            shape: Some(digest::of_value(&(&model, digest_from(Effect::Rebuild)))),
            model: Some(model),
            names: aliases.filter_map(Value::as_str).chain([name]).map(String::from).collect(),
            file: file.into(),
            line: 0,
            was_removed: false,
        }
    }

    fn effect(&self, key: &str) -> Effect {
        let is_exported = self.0.contains_key("target.runtime") && !self.0.contains_key("model.engine");
        let has_cases = self.0.contains_key("validate.prompts") || self.0.contains_key("validate.eval.file");
        match (key, key.split('.').next().unwrap_or(key)) {
            ("model.follow", _) | (_, "labels" | "suspend") => Effect::Update,
            ("parallelism.data", _) | (_, "publish") => Effect::Revalidate,
            ("target.runtime", _) => Effect::Rebuild,
            // An export's folder holds its launch command.
            ("quantization.kv_cache", _) | (_, "target" | "parallelism") if is_exported => Effect::Rebuild,
            _ if is_exported && key.starts_with("serve.defaults") => Effect::Rebuild,
            (_, "serve") if key.split('.').nth(1).is_some_and(|key| Serve::GATED.contains(&key)) => {
                Effect::Revalidate
            }
            ("serve.special_tokens", _) if has_cases => Effect::Revalidate,
            (_, "serve") => Effect::Reload,
            ("quantization.kv_cache", _) | (_, "validate" | "target" | "parallelism") => Effect::Revalidate,
            // Nothing is compiled: the engine is fetched and checked.
            _ if self.0.contains_key("model.engine") => Effect::Revalidate,
            _ => Effect::Rebuild,
        }
    }
}

/// Leaves out what is as if it were not given.
fn flatten(path: &str, value: Value, keys: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(inner) => {
            let dot = if path.is_empty() { "" } else { "." };
            inner.into_iter().for_each(|(key, value)| flatten(&format!("{path}{dot}{key}"), value, keys));
        }
        Value::Bool(false) if path.contains('.') => _ = keys.insert(path.into(), value),
        Value::Null | Value::Bool(false) => {}
        Value::Array(items) if path == "model.lora" => {
            items
                .into_iter()
                .enumerate()
                .for_each(|(index, lora)| flatten(&format!("{path}.{index}"), lora, keys));
        }
        Value::Array(items) if items.is_empty() => {}
        value => _ = keys.insert(path.into(), value),
    }
}
