//! Refuses an engine that release 0.1.0 compiled without heeding a key of its `config.json`.

use enginery_artifact::Recipe;
use enginery_base::error::Result;
use enginery_model::files::CONFIG;
use enginery_model::{Description, Files};
use serde_json::Value;

/// Keys that 0.1.0 ignored, and with which `transformers` is certain to compute something else. Other refusals, such
/// as that of `auto_map`, only say that nobody can tell.
const DECISIVE_KEYS: [&str; 4] = ["is_causal", "norm_topk_prob", "scale_attn_weights", "slow_but_exact"];

/// Refuses an engine whose own `config.json` asks for a computation that it does not do. `files` are the engine's, so
/// no later edit of a spec or a checkpoint can cause this.
pub fn require_followed_config(recipe: &Recipe, files: &Files) -> Result<()> {
    // A ready GGUF was not made from that file, and a vendor's runtime reads it by itself.
    if recipe.precision.is_none() {
        return Ok(());
    }
    let Ok(mut config) = files.object(CONFIG) else { return Ok(()) };
    let overrides = &recipe.changes.overrides;
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        text_config.extend(overrides.clone());
    }
    config.extend(overrides.clone());
    let mut problems = Description::from_config(config).err().unwrap_or_default();
    problems.retain(|problem| DECISIVE_KEYS.iter().any(|key| problem.message.contains(&format!("`{key}`"))));
    if problems.is_empty() { Ok(()) } else { Err(problems.into()) }
}
