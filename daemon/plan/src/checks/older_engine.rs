//! Finds the faults of an engine that release 0.1.0 made, as far as the engine's own files show them.
//!
//! `files` are always the engine's, so no later edit of a spec or a checkpoint can change what is found here.

use enginery_artifact::engine::Manifest;
use enginery_artifact::{Recipe, Report};
use enginery_base::error::{Error, Result};
use enginery_model::files::CONFIG;
use enginery_model::{Description, Files};
use serde_json::{Map, Value, json};

/// Release 0.1.0 ignored these keys, although they certainly change what `transformers` computes. Other keys that a
/// config is refused for, such as `auto_map`, only make the computation unknown, so an existing engine may keep them.
const DECISIVE_KEYS: [&str; 4] = ["is_causal", "norm_topk_prob", "scale_attn_weights", "slow_but_exact"];
/// The keys of a description that the weights, an adapter or an embedding model's further files may have set.
const KEYS_FROM_OTHER_FILES: [&str; 6] =
    ["vocabulary", "tied_head", "soft_prompt", "embedding", "positions", "layer_kinds"];

/// Refuses an engine that does not compute what its own `config.json` asks for.
pub fn require_no_known_fault(manifest: &Manifest, report: Option<&Report>, files: &Files) -> Result<()> {
    manifest.recipe.require_short_factors(report)?;
    // Only a compiled GGUF has a precision. A ready GGUF was not made from `config.json`, and a vendor's runtime reads
    // that file by itself.
    if manifest.recipe.precision.is_none() {
        return Ok(());
    }
    let Ok(config) = files.object(CONFIG) else { return Ok(()) };
    require_no_ignored_key(&manifest.recipe, config.clone())?;
    require_same_description(manifest, config)
}

/// The length at which the context of a ready GGUF must end, if its `config.json` names a sliding window that llama.cpp
/// would not apply. Release 0.1.0 served such an engine past the window.
pub fn lost_window(manifest: &Manifest, files: &Files) -> Option<usize> {
    if manifest.recipe.is_compiled() {
        return None;
    }
    manifest.contents.summary.lost_window_beside(files)
}

fn require_no_ignored_key(recipe: &Recipe, mut config: Map<String, Value>) -> Result<()> {
    let overrides = &recipe.changes.overrides;
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        text_config.extend(overrides.clone());
    }
    config.extend(overrides.clone());
    let mut problems = Description::from_config(config).err().unwrap_or_default();
    problems.retain(|problem| DECISIVE_KEYS.iter().any(|key| problem.message.contains(&format!("`{key}`"))));
    if problems.is_empty() { Ok(()) } else { Err(problems.into()) }
}

fn require_same_description(manifest: &Manifest, config: Map<String, Value>) -> Result<()> {
    let Ok(model) = Description::from_changed_config(config, &manifest.recipe.changes) else { return Ok(()) };
    let mut described = json!(model);
    for key in KEYS_FROM_OTHER_FILES {
        described.as_object_mut().expect("a description is an object").remove(key);
    }
    if !manifest.contents.contradicts(&described) {
        return Ok(());
    }
    Err(Error::stall(
        format!("an earlier version compiled the engine {} from a misread `config.json`", manifest.engine),
        "build it again from its checkpoint with this version of Enginery, and take that engine",
    ))
}
