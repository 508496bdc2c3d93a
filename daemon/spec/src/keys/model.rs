//! The keys under `model`.
//!
//! The doc comments of the keys are the help text that editors show.

use enginery_model::files::{is_gguf, is_selectable_weights};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::source::CheckpointSource;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// A model on the Hugging Face Hub, as `owner/name`.
    pub hub: Option<String>,
    /// A folder that holds the checkpoint or a built engine, or a GGUF, in place of `hub`; absolute, or relative to the spec.
    pub path: Option<String>,
    /// A branch, tag or commit of `hub`. It is resolved once, then pinned until `enginery rebuild`. Default: main.
    pub revision: Option<String>,
    /// How often to look for a newer commit of that revision, such as `6h`.
    pub follow: Option<String>,
    /// Exactly the engine that another daemon built, in place of `hub`: `ID@DIGEST`, as `enginery pin` prints it.
    pub engine: Option<String>,
    /// A Jinja file that replaces the model's chat template; absolute, or relative to the spec.
    pub chat_template: Option<String>,
    /// A ready GGUF or NVIDIA's `.npz` among the model's files (of one that is split, any part), or a published engine's manifest.json.
    pub file: Option<String>,
    /// Keys of config.json with other values, such as `{rope_theta: 1000000}`.
    #[serde(default)]
    #[schemars(extend("maxProperties" = 64))]
    pub overrides: serde_json::Map<String, Value>,
    /// Keys of generation_config.json that cannot be applied, and that the model is to be served without.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub ignore_generation_keys: Vec<String>,
    /// LoRA adapters, merged into the weights in this order, such as `[{path: ./adapter}]`.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub lora: Vec<LoraKeys>,
    /// A soft prompt from `peft`, put before every prompt, such as `{path: ./soft-prompt}`.
    pub prompt_tuning: Option<CheckpointSource>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct LoraKeys {
    #[serde(flatten)]
    pub source: CheckpointSource,
    /// Multiplies the adapter's change of the weights. Default: 1.
    #[schemars(range(min = -100, max = 100))]
    pub scale: Option<f64>,
}

impl Model {
    /// Returns each adapter with its dotted key: the LoRA adapters in the order of merging, then the soft prompt.
    pub fn adapters(&self) -> impl Iterator<Item = (String, &CheckpointSource)> {
        let mut adapters = Vec::new();
        for (index, lora) in self.lora.iter().enumerate() {
            adapters.push((format!("model.lora.{index}"), &lora.source));
        }
        if let Some(soft_prompt) = &self.prompt_tuning {
            adapters.push(("model.prompt_tuning".into(), soft_prompt));
        }
        adapters.into_iter()
    }

    /// Returns the local folder that `path` names, or that holds the weights file which it names.
    pub fn folder(&self) -> Option<&str> {
        let path = self.path.as_deref()?;
        let Some(file) = self.file_in_path() else { return Some(path) };
        if file == path { Some(".") } else { path.strip_suffix(file) }
    }

    /// Returns the file within the checkpoint that `file` or `path` names.
    pub fn named_file(&self) -> Option<&str> {
        self.file.as_deref().or(self.file_in_path())
    }

    /// Returns the last part of `path`, if that is a weights file and not a folder.
    fn file_in_path(&self) -> Option<&str> {
        let path = self.path.as_deref()?;
        if self.file.is_some() || !is_selectable_weights(path) {
            return None;
        }
        path.rsplit('/').next()
    }

    /// Whether the model is a GGUF that is served as it is.
    pub fn is_ready_gguf(&self) -> bool {
        self.named_file().is_some_and(is_gguf)
    }
}
