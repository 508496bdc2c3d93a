//! A recipe is all that shapes an engine's bytes. Its hash is the engine's id.

use std::collections::BTreeMap;

use enginery_base::error::{Error, Result};
use enginery_compiler::Precision;
use enginery_compiler::calibrate::Method;
use enginery_compiler::gguf::TypeOverrides;
use enginery_compiler::quantize::PlainQuant;
use enginery_gate::CheckName;
use enginery_model::{ModelChanges, ScaledLora, digest};
use serde::{Deserialize, Serialize};

use crate::export::ExportRecipe;
use crate::report::Report;
use crate::versions::ToolVersions;

/// Raise it when the same inputs would give other bytes.
const VERSION: u32 = 1;
/// From this version on, a GGUF that goes past LongRoPE's original length has both sets of factors.
const BOTH_FACTORS_VERSION: u32 = 2;
/// An engine gets this version only if its usual id belongs to one that was compiled from a misread config.
const AFRESH_VERSION: u32 = 3;

/// All that shapes an engine's bytes.
///
/// Its JSON is hashed, so the order of the fields is part of the format, and a new field must be left out where it has
/// its default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub version: u32,
    runtime: String,
    /// The digests of the checkpoint's files, by name.
    pub files: BTreeMap<String, String>,
    /// The digest of a template that replaces the checkpoint's.
    pub chat_template: Option<String>,
    /// This is `None` for a ready GGUF, and for an export.
    pub precision: Option<Precision>,
    method: String,
    /// The merged adapters and the overrides. An adapter is given by the digests of its files.
    #[serde(default, skip_serializing_if = "ModelChanges::is_empty")]
    pub changes: ModelChanges<BTreeMap<String, String>>,
    /// The tensors that the spec gives a type of their own.
    #[serde(default, skip_serializing_if = "TypeOverrides::is_empty")]
    pub types: TypeOverrides,
    #[serde(rename = "tuning", default, skip_serializing_if = "Option::is_none")]
    pub rounding: Option<RoundingRecipe>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub export: Option<ExportRecipe>,
    /// Whether the engine's tokenizer, templates or end tokens are worked out from its source's, and not just copied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub derives_text: bool,
}

/// Which kind of runtime an engine is for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EngineKind<'a> {
    /// A GGUF that the built-in llama.cpp runs.
    Embedded,
    /// Files for a vendor's runtime.
    Export(&'a ExportRecipe),
}

/// How weights are rounded, where that is more than taking the nearest value in ggml's blocks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RoundingRecipe {
    pub method: Method,
    /// The grid of an export's weights, where ggml's blocks are not used.
    pub plain: Option<PlainQuant>,
    /// SmoothQuant's migration strength.
    pub alpha: Option<f32>,
    /// Whether a layer's rounding also makes up for the error of the layers before it.
    pub corrects_drift: bool,
    /// The digest of the calibration's token ids.
    pub text: Option<String>,
    pub goal: Option<AutoGoal>,
}

/// What `weights: auto` chooses the types for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AutoGoal {
    /// The closest engine whose file has at most this size.
    Size(u64),
    /// The smallest engine that passes the gate whose settings have this digest.
    Gate(String),
}

impl Recipe {
    /// Without a `precision`, this is the recipe of a ready GGUF, which is only copied.
    pub fn new(
        files: BTreeMap<String, String>,
        template: Option<&str>,
        precision: Option<Precision>,
    ) -> Self {
        let method = if precision.is_some() { "rtn" } else { "copy" };
        Self {
            version: VERSION,
            runtime: "embedded".into(),
            files,
            chat_template: template.map(|source| digest::of_bytes(source.as_bytes())),
            precision,
            method: method.into(),
            changes: ModelChanges::default(),
            types: TypeOverrides::new(),
            rounding: None,
            export: None,
            derives_text: false,
        }
    }

    pub fn with_changes(mut self, changes: ModelChanges<BTreeMap<String, String>>) -> Self {
        if changes.long_context && self.precision.is_some() {
            self.version = self.version.max(BOTH_FACTORS_VERSION);
        }
        self.changes = changes;
        self
    }

    pub fn with_rounding(mut self, types: TypeOverrides, rounding: Option<RoundingRecipe>) -> Self {
        if let Some(rounding) = &rounding {
            self.method = rounding.method.to_string();
        }
        self.types = types;
        self.rounding = rounding;
        self
    }

    pub fn with_export(mut self, export: Option<ExportRecipe>) -> Self {
        if let Some(export) = export {
            self.runtime = export.runtime.to_string();
            self.method = self.method().to_string();
            self.export = Some(export);
        }
        self
    }

    pub fn with_derived_text(self, derives_text: bool) -> Self {
        Self { derives_text, ..self }
    }

    /// Returns the same recipe under another id, so that an engine of the usual id is not reused.
    pub fn with_fresh_id(self) -> Self {
        Self { version: self.version.max(AFRESH_VERSION), ..self }
    }

    /// Returns the recipe of the engine that a vendor's tool of these versions makes, or with `None` that of the files
    /// which the tool starts from.
    pub fn with_tool(&self, tool: Option<ToolVersions>) -> Self {
        let mut recipe = self.clone();
        if let Some(export) = &mut recipe.export {
            export.tool = tool;
        }
        recipe
    }

    /// Returns the recipe of an adapter that is served beside this engine.
    pub fn for_adapter(&self, adapter_files: BTreeMap<String, String>) -> Self {
        let mut recipe = Self { method: "adapter".into(), ..self.clone() };
        recipe.changes.lora.push(ScaledLora { adapter: adapter_files, scale: 1.0 });
        recipe
    }

    pub fn kind(&self) -> EngineKind<'_> {
        match &self.export {
            None => EngineKind::Embedded,
            Some(export) => EngineKind::Export(export),
        }
    }

    /// Returns false for a ready GGUF.
    pub fn is_compiled(&self) -> bool {
        self.precision.is_some() || self.export.is_some()
    }

    pub fn method(&self) -> Method {
        self.rounding.as_ref().map_or(Method::Rtn, |rounding| rounding.method)
    }

    /// Refuses an engine that gives LongRoPE's long factors to short prompts, unless its gate has measured that error.
    pub fn require_short_factors(&self, report: Option<&Report>) -> Result<()> {
        let has_only_long_factors =
            self.changes.long_context && self.is_compiled() && self.version < BOTH_FACTORS_VERSION;
        let is_measured = report
            .is_some_and(|report| report.verdict.checks.iter().any(|check| check.name == CheckName::Context));
        if has_only_long_factors && !is_measured {
            return Err(Error::stall(
                format!(
                    "the engine {} has only LongRoPE's long factors, which are wrong for short prompts",
                    self.id()
                ),
                "build it again from its checkpoint with this version of Enginery, and take that engine",
            ));
        }
        Ok(())
    }

    /// Returns a digest that names the weights which these files give under the recipe's changes.
    pub fn weights_id(&self, files: &BTreeMap<String, String>) -> String {
        if self.changes.is_empty() {
            digest::of_value(files)
        } else {
            digest::of_value(&(files, &self.changes))
        }
    }

    /// Returns the engine's id.
    pub fn id(&self) -> String {
        digest::of_value(self)[..16].into()
    }
}

#[cfg(test)]
mod tests {
    use enginery_compiler::Format;

    use super::*;

    /// If this changes, every user's engines are compiled again.
    #[test]
    fn the_hash_is_pinned() {
        let files = [("config.json".into(), "ab".into())].into();
        let recipe = Recipe::new(files, None, Some(Precision::new(Format::Q4K)));
        let canonical = r#"{"version":1,"runtime":"embedded","files":{"config.json":"ab"},"chat_template":null,"precision":{"weights":"q4_k","head":"q6_k"},"method":"rtn"}"#;
        assert_eq!(serde_json::to_string(&recipe).unwrap(), canonical);
        assert_eq!(recipe.id(), "b39477c23b615148");
    }
}
