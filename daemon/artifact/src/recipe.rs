use std::collections::BTreeMap;

use enginery_base::error::{Error, Result};
use enginery_compiler::Precision;
use enginery_compiler::calibrate::Method;
use enginery_compiler::gguf::Types;
use enginery_compiler::quantize::Plain;
use enginery_gate::Name;
use enginery_model::{Changes, digest};
use serde::{Deserialize, Serialize};

use crate::export::Export;
use crate::report::Report;
use crate::versions::Versions;

/// Raise it when the same inputs would give other bytes.
const VERSION: u32 = 1;
/// From this version on, a GGUF that goes past LongRoPE's original length has both sets of factors.
const BOTH_FACTORS_VERSION: u32 = 2;
/// Only for an engine whose usual id belongs to one that was compiled from a misread config.
const AFRESH_VERSION: u32 = 3;

/// All that shapes an engine's bytes. Its JSON is hashed, so the order of fields is part of the format,
/// and a new field must be left out where it has its default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub version: u32,
    runtime: String,
    /// The checkpoint's files, with their digests.
    pub files: BTreeMap<String, String>,
    /// The digest of a template that replaces the checkpoint's.
    pub chat_template: Option<String>,
    /// `None` for a ready GGUF, and for an export.
    pub precision: Option<Precision>,
    method: String,
    /// An adapter stands as its files, with their digests.
    #[serde(default, skip_serializing_if = "Changes::is_empty")]
    pub changes: Changes<BTreeMap<String, String>>,
    /// The tensors that the spec gives a type of their own.
    #[serde(default, skip_serializing_if = "Types::is_empty")]
    pub types: Types,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tuning: Option<Tuning>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub export: Option<Export>,
    /// Whether the engine's tokenizer, templates or end tokens are worked out from its source's, and not just copied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub derives_text: bool,
}

/// How weights are rounded, where that is more than the nearest value in ggml's blocks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub method: Method,
    pub plain: Option<Plain>,
    pub alpha: Option<f32>,
    pub corrects_drift: bool,
    /// The digest of the calibration's token ids.
    pub text: Option<String>,
    pub goal: Option<Goal>,
}

/// Of `weights: auto`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    /// The closest engine whose file has at most this size.
    Size(u64),
    /// The smallest that passes the gate with this digest.
    Gate(String),
}

impl Recipe {
    pub fn new(
        files: BTreeMap<String, String>,
        template: Option<&str>,
        precision: Option<Precision>,
    ) -> Self {
        let chat_template = template.map(|source| digest::of_bytes(source.as_bytes()));
        Self {
            version: VERSION,
            runtime: "embedded".into(),
            files,
            chat_template,
            precision,
            method: if precision.is_some() { "rtn" } else { "copy" }.into(),
            changes: Changes::default(),
            types: Types::new(),
            tuning: None,
            export: None,
            derives_text: false,
        }
    }

    pub fn with(self, changes: Changes<BTreeMap<String, String>>) -> Self {
        let has_both_factors = changes.long_context && self.precision.is_some();
        let version = if has_both_factors { self.version.max(BOTH_FACTORS_VERSION) } else { self.version };
        Self { version, changes, ..self }
    }

    /// Refuses an engine that gives LongRoPE's long factors to short prompts, unless its gate has measured that gap.
    pub fn require_short_factors(&self, report: Option<&Report>) -> Result<()> {
        let is_measured = report
            .is_some_and(|report| report.verdict.checks.iter().any(|check| check.name == Name::Context));
        let has_both = self.version >= BOTH_FACTORS_VERSION || !self.is_compiled();
        if !self.changes.long_context || has_both || is_measured {
            return Ok(());
        }
        Err(Error::stall(
            format!(
                "the engine {} has only LongRoPE's long factors, which are wrong for short prompts",
                self.id()
            ),
            "build it again from its checkpoint with this version of Enginery, and take that engine",
        ))
    }

    /// The same under another id.
    pub fn compiled_afresh(self) -> Self {
        Self { version: self.version.max(AFRESH_VERSION), ..self }
    }

    pub fn tuned(self, types: Types, tuning: Option<Tuning>) -> Self {
        let method = tuning.as_ref().map_or(self.method, |tuning| tuning.method.to_string());
        Self { method, types, tuning, ..self }
    }

    pub fn exported(self, export: Option<Export>) -> Self {
        let Some(own) = &export else { return self };
        Self { runtime: own.runtime.to_string(), method: self.method().to_string(), export, ..self }
    }

    pub fn deriving_text(self, derives_text: bool) -> Self {
        Self { derives_text, ..self }
    }

    /// For the engine that a tool of these versions makes of it, or for the one before any tool.
    pub fn with_tool(&self, tool: Option<Versions>) -> Self {
        Self { export: self.export.clone().map(|export| Export { tool, ..export }), ..self.clone() }
    }

    /// As against a ready GGUF.
    pub fn is_compiled(&self) -> bool {
        self.precision.is_some() || self.export.is_some()
    }

    /// That of an adapter which is served beside this engine.
    pub fn of_adapter(&self, files: BTreeMap<String, String>) -> Self {
        let mut own = Self { method: "adapter".into(), ..self.clone() };
        own.changes.lora.push((files, 1.0));
        own
    }

    pub fn method(&self) -> Method {
        self.tuning.as_ref().map_or(Method::Rtn, |tuning| tuning.method)
    }

    /// Names the weights that these files give under the recipe's changes.
    pub fn weights_id(&self, files: &BTreeMap<String, String>) -> String {
        if self.changes.is_empty() {
            digest::of_value(files)
        } else {
            digest::of_value(&(files, &self.changes))
        }
    }

    /// The engine's name.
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
