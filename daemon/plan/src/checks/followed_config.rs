//! Refuses an engine that release 0.1.0 compiled without heeding a key of its `config.json`.

use enginery_artifact::Recipe;
use enginery_base::error::Result;
use enginery_model::files::CONFIG;
use enginery_model::{Description, Files};
use serde_json::Value;

/// Release 0.1.0 ignored these keys, although they certainly change what `transformers` computes. Other keys that a
/// config is refused for, such as `auto_map`, only make the computation unknown, so an existing engine may keep them.
const DECISIVE_KEYS: [&str; 4] = ["is_causal", "norm_topk_prob", "scale_attn_weights", "slow_but_exact"];

/// Refuses an engine whose own `config.json` asks for a computation that the engine does not do. `files` are the
/// engine's, so no later edit of a spec or a checkpoint can cause this refusal.
pub fn require_followed_config(recipe: &Recipe, files: &Files) -> Result<()> {
    // Only a compiled GGUF has a precision. A ready GGUF was not made from `config.json`, and a vendor's runtime reads
    // that file by itself.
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
