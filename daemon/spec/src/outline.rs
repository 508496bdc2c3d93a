//! A spec in a form that can be compared across machines and checkouts, and the work that each difference causes.

use std::collections::{BTreeMap, BTreeSet};

use enginery_base::digests::DigestCache;
use enginery_base::error::Result;
use enginery_compiler::calibrate::Method;
use enginery_model::digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::inputs::is_relative;
use crate::job::Job;
use crate::keys::serve::Serve;
use crate::keys::target::RuntimeKind;
use crate::likeness::SpecTraits;
use crate::origin::Origin;
use crate::quantization::{CheckpointKind, Quantization, WeightsSetting};
use crate::yaml::join_key;

const WEIGHTS: &str = "quantization.weights";
const METHOD: &str = "quantization.method";
const RUNTIME: &str = "target.runtime";
const PINNED_ENGINE: &str = "model.engine";

type ValuesByKey = BTreeMap<String, Value>;

/// Each key that has an effect. A file stands as its digest, so that moving it changes nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Outline(ValuesByKey);

/// The work that a change to a key causes, ordered from the cheapest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChangeEffect {
    /// Only the daemon's record of the job changes.
    Update,
    /// The release is loaded again.
    Reload,
    /// The engine stays, and goes through the gate again.
    Revalidate,
    /// A new engine is compiled.
    Rebuild,
}

/// A dotted key that differs between two outlines. A value is `None` where the key is not set.
pub struct KeyChange<'a> {
    pub key: &'a str,
    pub old_value: Option<&'a Value>,
    pub new_value: Option<&'a Value>,
    pub effect: ChangeEffect,
}

impl Outline {
    pub async fn from_job(job: &Job, digests: &DigestCache) -> Result<Self> {
        let mut values = ValuesByKey::new();
        flatten("", json!(job.spec), &mut values);
        values.retain(|key, value| !has_no_effect(key, value));

        // An override is compared as a whole, so it is not flattened.
        values.retain(|key, _| !key.starts_with("model.overrides"));
        for (key, value) in &job.changes.overrides {
            values.insert(format!("model.overrides.{key}"), value.clone());
        }
        replace_paths_with_digests(job, digests, &mut values).await?;

        if let Origin::Engine(pin) = &job.origin {
            values.insert(PINNED_ENGINE.into(), pin.to_string().into());
        }
        match job.runtime().kind() {
            RuntimeKind::Embedded => {
                values.remove(RUNTIME);
                let is_ready_gguf = job.origin.file().is_some_and(enginery_model::files::is_gguf);
                if !is_ready_gguf && !matches!(job.origin, Origin::Engine(_)) {
                    add_implied_quantization(job, &mut values);
                }
            }
            RuntimeKind::Export => {
                values.insert(RUNTIME.into(), json!(job.runtime()));
            }
        }
        if job.spec.serve.is_none() {
            values.insert("serve".into(), false.into());
        }
        Ok(Self(values))
    }

    /// Whether the outlines differ in the weights' type or the method. The defaults of those keys depend on the kind of
    /// checkpoint, so only a plan can then tell whether both give the same engine.
    pub fn differs_by_checkpoint(&self, other: &Self) -> bool {
        [WEIGHTS, METHOD].into_iter().any(|key| self.0.get(key) != other.0.get(key))
    }

    /// Fills in the weights' type and the method that a plan chooses for this kind of checkpoint.
    pub fn with_defaults(&self, checkpoint: CheckpointKind) -> Self {
        let mut values = self.0.clone();
        if values.contains_key(RUNTIME) || values.contains_key(PINNED_ENGINE) {
            return Self(values);
        }
        let weights = values.get(WEIGHTS).and_then(|value| WeightsSetting::deserialize(value).ok());
        if !values.contains_key(METHOD) {
            let quantization = Quantization { weights, ..Quantization::default() };
            values.insert(METHOD.into(), json!(quantization.method(checkpoint)));
        }
        if values[METHOD] == json!(Method::Rtn) {
            values.remove(METHOD);
        }
        // A precision is replaced with its ggml type, so that `int4` equals `q4_k`. That does not hold for a quantized
        // checkpoint, which keeps its integers where it can.
        if checkpoint != CheckpointKind::Quantized {
            match weights {
                Some(WeightsSetting::Auto) => {}
                Some(weights) => {
                    values.insert(WEIGHTS.into(), json!(weights.format()));
                }
                None => {
                    values.entry(WEIGHTS.into()).or_insert(json!(WeightsSetting::Int8.format()));
                }
            }
        }
        Self(values)
    }

    /// Returns the keys whose values differ in `new`, in alphabetical order.
    pub fn changes<'a>(&'a self, new: &'a Self) -> Vec<KeyChange<'a>> {
        let keys: BTreeSet<&str> = self.0.keys().chain(new.0.keys()).map(String::as_str).collect();
        let mut changes = Vec::new();
        for key in keys {
            let old_value = self.0.get(key);
            let new_value = new.0.get(key);
            if old_value != new_value {
                changes.push(KeyChange { key, old_value, new_value, effect: new.effect_of_changing(key) });
            }
        }
        changes
    }

    /// Returns the traits that detect renames, for a spec of this name in this file. A job's own traits cannot be
    /// compared across checkouts, because they hold the checkout's path.
    pub fn traits(&self, name: &str, file: &str) -> SpecTraits {
        let values = self.with_defaults(CheckpointKind::Floats).0;
        let digest_of_keys_costing = |least_effect: ChangeEffect| {
            let entries: Vec<_> =
                values.iter().filter(|(key, _)| self.effect_of_changing(key) >= least_effect).collect();
            digest::of_value(&entries)
        };
        let model_values =
            ["model.hub", "model.path", PINNED_ENGINE, "model.file"].map(|key| values.get(key));
        let model = digest::of_value(&model_values);
        let mut names = BTreeSet::from([name.to_owned()]);
        if let Some(Value::Array(aliases)) = values.get("serve.aliases") {
            names.extend(aliases.iter().filter_map(Value::as_str).map(String::from));
        }
        SpecTraits {
            inputs: digest_of_keys_costing(ChangeEffect::Revalidate),
            shape: Some(digest::of_value(&(&model, digest_of_keys_costing(ChangeEffect::Rebuild)))),
            model: Some(model),
            names,
            file: file.into(),
            line: 0,
            was_removed: false,
        }
    }

    fn effect_of_changing(&self, key: &str) -> ChangeEffect {
        let is_pinned = self.0.contains_key(PINNED_ENGINE);
        // An export's folder holds its launch command, so a key in that command needs a new export.
        let is_exported = self.0.contains_key(RUNTIME) && !is_pinned;
        let launch_effect = if is_exported { ChangeEffect::Rebuild } else { ChangeEffect::Revalidate };
        let names_gguf =
            |key| self.0.get(key).and_then(Value::as_str).is_some_and(|name| name.ends_with(".gguf"));
        let is_ready_gguf = names_gguf("model.file") || names_gguf("model.path");
        let has_cases = self.0.contains_key("validate.prompts") || self.0.contains_key("validate.eval.file");

        let mut parts = key.split('.');
        let section = parts.next().unwrap_or_default();
        let subkey = parts.next().unwrap_or_default();
        match (section, subkey) {
            ("model", "follow") | ("labels" | "suspend", _) => ChangeEffect::Update,
            ("parallelism", "data") | ("publish" | "validate", _) => ChangeEffect::Revalidate,
            ("target", "runtime") => ChangeEffect::Rebuild,
            ("quantization", "kv_cache") | ("target" | "parallelism", _) => launch_effect,
            ("serve", "defaults") if is_exported => ChangeEffect::Rebuild,
            ("serve", "special_tokens" | "system") if has_cases => ChangeEffect::Revalidate,
            // Without a further part, the key's value is `mtp`. Only an engine with that key holds the prediction layer.
            _ if key == "serve.draft" && !is_pinned && !is_ready_gguf => ChangeEffect::Rebuild,
            ("serve", _) if Serve::GATED.contains(&subkey) => ChangeEffect::Revalidate,
            ("serve", _) => ChangeEffect::Reload,
            // A pinned engine is never compiled. It is fetched and checked.
            _ if is_pinned => ChangeEffect::Revalidate,
            _ => ChangeEffect::Rebuild,
        }
    }
}

/// Adds the leaves of `value` by their dotted keys. Null, an empty list and a top-level `false` are left out, as they
/// mean the same as no value.
fn flatten(path: &str, value: Value, values: &mut ValuesByKey) {
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                flatten(&join_key(path, &key), field, values);
            }
        }
        Value::Array(adapters) if path == "model.lora" => {
            for (index, adapter) in adapters.into_iter().enumerate() {
                flatten(&format!("{path}.{index}"), adapter, values);
            }
        }
        Value::Null => {}
        Value::Bool(false) if !path.contains('.') => {}
        Value::Array(items) if items.is_empty() => {}
        leaf => {
            values.insert(path.into(), leaf);
        }
    }
}

/// Whether the key only describes the file, or spells out its default.
fn has_no_effect(key: &str, value: &Value) -> bool {
    match key {
        "version" | "name" | "extends" => true,
        "model.revision" => value == "main",
        "serve.flash_attention" => value == "auto",
        _ if key.starts_with("parallelism.") => value == 1,
        _ if key.starts_with("model.lora.") && key.ends_with(".scale") => value == 1.0,
        _ => false,
    }
}

/// Replaces the path of each file, and each relative path of a folder, with a digest of the contents.
async fn replace_paths_with_digests(
    job: &Job,
    digests: &DigestCache,
    values: &mut ValuesByKey,
) -> Result<()> {
    let mut set_contents = |key: &str, contents: Value| {
        if !contents.is_null() {
            values.insert(key.into(), format!("contents {:.12}", digest::of_value(&contents)).into());
        }
    };
    set_contents("model.chat_template", json!(job.template));
    set_contents("validate.file", json!(job.gate_text));
    set_contents("validate.eval.file", json!(job.cases));
    set_contents("quantization.calibration.file", json!(job.samples));

    for (key, origin) in origins_with_relative_paths(job) {
        let Origin::Folder { path: folder, file, .. } = origin else { continue };
        let mut file_digests = BTreeMap::new();
        for (name, path) in Origin::used_files(folder, file.as_deref()).0 {
            file_digests.insert(name, digests.sha256(&path).await?);
        }
        set_contents(&format!("{key}.path"), json!(file_digests));
    }
    Ok(())
}

/// Returns the origins that the spec names by a relative path, each with its dotted key.
fn origins_with_relative_paths(job: &Job) -> Vec<(String, &Origin)> {
    let spec = &job.spec;
    let mut sources = Vec::new();
    sources.extend(spec.model.adapters().zip(job.changes.adapters()));
    if let Some(source) = &spec.validate.reference
        && let Some(origin) = &job.reference
    {
        sources.push((("validate.reference".into(), source), origin));
    }
    if let Some(serve) = &spec.serve {
        sources.extend(serve.sources().into_iter().zip(job.adapters.values().chain(&job.draft)));
    }

    let mut origins = Vec::new();
    if spec.model.path.as_deref().is_some_and(is_relative) {
        origins.push(("model".into(), &job.origin));
    }
    for ((key, source), origin) in sources {
        if source.path.as_deref().is_some_and(is_relative) {
            origins.push((key, origin));
        }
    }
    origins
}

/// Adds the method and the goal of `weights: auto` as far as they follow from other keys. The defaults that depend on
/// the checkpoint are left to [`Outline::with_defaults`].
fn add_implied_quantization(job: &Job, values: &mut ValuesByKey) {
    // A quantized checkpoint has no default of its own, so this is the method that the keys alone call for.
    let method = job.spec.quantization.method(CheckpointKind::Quantized);
    if method != Method::Rtn {
        values.insert(METHOD.into(), json!(method));
    }
    let reference: Vec<_> = values.iter().filter(|(key, _)| key.starts_with("validate.reference")).collect();
    if let Some(goal) = job.auto_weights_goal(reference) {
        values.insert(WEIGHTS.into(), json!(format!("auto, for {goal:.8}")));
    }
}
