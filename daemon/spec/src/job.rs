//! A job, which is what a valid spec defines.

use std::collections::{BTreeMap, BTreeSet};

use enginery_base::digests::DigestCache;
use enginery_base::error::Error;
use enginery_compiler::calibrate::CalibrationSample;
use enginery_compiler::shard::Split;
use enginery_compiler::{Format, PrecisionRequest};
use enginery_gate::{Case, Skip, WINDOW_TOKENS};
use enginery_model::{ModelChanges, Problem, digest};
use enginery_runtime::KvCache;
use serde::{Deserialize, Serialize};

use crate::keys::Spec;
use crate::keys::serve::{Draft, Serve, SpecialTokens};
use crate::keys::target::Runtime;
use crate::location::SpecLocation;
use crate::origin::{DATASET_PREFIX, Origin};
use crate::quantization::WeightsSetting;

/// A valid spec, with the contents or the origin of everything that it names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    #[serde(rename = "place")]
    pub location: SpecLocation,
    /// The line of each key that the spec gives.
    pub(crate) lines: BTreeMap<String, usize>,
    pub spec: Spec,
    pub origin: Origin,
    /// The changes to the checkpoint: `model.overrides` and the merged adapters.
    #[serde(default)]
    pub changes: ModelChanges<Origin>,
    /// The origin of `validate.reference`.
    #[serde(default)]
    pub reference: Option<Origin>,
    /// The contents of `model.chat_template`.
    pub template: Option<String>,
    /// The contents of `validate.file`.
    pub gate_text: Option<String>,
    /// The contents of `validate.eval.file`.
    pub cases: Option<Vec<Case>>,
    /// The contents of `quantization.calibration.file`, unless that is on the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<Vec<CalibrationSample>>,
    /// The origins of `serve.adapters`, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, Origin>,
    /// The origin of `serve.draft`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Origin>,
}

impl Job {
    /// Makes the job of a spec that only names a model on the Hub.
    pub fn from_hub_model(repo: &str, revision: Option<&str>) -> Self {
        Self {
            name: repo.rsplit('/').next().unwrap_or(repo).into(),
            location: SpecLocation { file: repo.into(), line: 0 },
            lines: BTreeMap::new(),
            spec: Spec::default(),
            origin: Origin::hub(repo, revision, None),
            changes: ModelChanges::default(),
            reference: None,
            template: None,
            gate_text: None,
            cases: None,
            samples: None,
            adapters: BTreeMap::new(),
            draft: None,
        }
    }

    /// Whether the spec has `serve.draft: mtp`.
    pub fn drafts_with_prediction_layer(&self) -> bool {
        self.spec.serve.as_ref().is_some_and(|serve| matches!(serve.draft, Some(Draft::PredictionLayer(_))))
    }

    /// Returns the job that builds the draft model of `serve.draft`, if there is one.
    pub fn draft_job(&self) -> Option<Self> {
        let origin = self.draft.clone()?;
        let mut spec = Spec::default();
        spec.target.hardware = self.spec.target.hardware;
        spec.target.batch_size = self.spec.target.batch_size;
        spec.serve = Some(Serve { prefix_cache: Some("0".into()), ..Serve::default() });
        // A draft model cannot change a reply, so a short gate is enough.
        spec.validate.tokens = Some(WINDOW_TOKENS);
        spec.validate.skip = vec![Skip::Tokenizer, Skip::Turns, Skip::Generation];
        Some(Self {
            location: self.location_of("serve.draft"),
            origin,
            spec,
            ..Self::from_hub_model(&self.name, None)
        })
    }

    /// Returns the origins of the model, its adapters, its reference and its draft model.
    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        [&self.origin]
            .into_iter()
            .chain(self.changes.adapters())
            .chain(&self.reference)
            .chain(self.adapters.values())
            .chain(&self.draft)
    }

    fn origins_mut(&mut self) -> Vec<&mut Origin> {
        let mut origins = vec![&mut self.origin];
        origins.extend(self.changes.adapters_mut());
        origins.extend(&mut self.reference);
        origins.extend(self.adapters.values_mut());
        origins.extend(&mut self.draft);
        origins
    }

    /// Replaces the stamp of each local folder with a digest of its files' contents, which is the same on every machine.
    pub async fn stamp_by_contents(&mut self, digests: &DigestCache) -> Result<(), Error> {
        for origin in self.origins_mut() {
            let Origin::Folder { path, stamp, file } = origin else { continue };
            let mut file_digests = Vec::new();
            for (name, path) in Origin::used_files(path, file.as_deref()).0 {
                file_digests.push((name, digests.sha256(&path).await?));
            }
            *stamp = digest::of_value(&file_digests);
        }
        Ok(())
    }

    pub fn runtime(&self) -> Runtime {
        self.spec.target.runtime()
    }

    /// Applies the keys under `parallelism` to a runtime's default split.
    pub fn split(&self, runtime_default: Split) -> Split {
        let parallelism = &self.spec.parallelism;
        let listed_stages = parallelism.layers_per_stage.len();
        Split {
            tensor: parallelism.tensor.unwrap_or(1),
            pipeline: parallelism.pipeline.unwrap_or(listed_stages.max(1)),
            expert: parallelism.expert.unwrap_or(1),
            virtual_pipeline: parallelism.virtual_pipeline.unwrap_or(1),
            layers_per_stage: parallelism.layers_per_stage.clone(),
            ..runtime_default
        }
    }

    /// Returns how many replicas serve the engine.
    pub fn replicas(&self) -> usize {
        self.spec.parallelism.data.unwrap_or(1)
    }

    /// Returns `serve.flash_attention`, or `None` for `auto`.
    pub fn flash_attention(&self) -> Option<bool> {
        self.spec.serve.as_ref()?.flash_attention.as_ref()?.as_bool()
    }

    /// Whether the gate parses special tokens. Only the user's own prompts and cases could contain a special token, so
    /// without those `serve.special_tokens` needs no new gate.
    pub fn gate_parses_special_tokens(&self) -> bool {
        self.serve_for_cases().is_some_and(|serve| serve.special_tokens == Some(SpecialTokens::Parse))
    }

    /// The `serve.system` that the user's own prompts and cases get in the gate.
    pub fn gate_system_message(&self) -> Option<&str> {
        self.serve_for_cases()?.system.as_deref()
    }

    /// The keys under `serve`, if the gate has prompts or cases of the user's own.
    fn serve_for_cases(&self) -> Option<&crate::Serve> {
        let Spec { serve, validate, .. } = &self.spec;
        let has_cases = !validate.prompts.is_empty() || validate.eval.is_some();
        if has_cases { serve.as_ref() } else { None }
    }

    /// Returns the origin of the calibration file, if that is in a dataset on the Hub.
    pub fn calibration_dataset(&self) -> Option<Origin> {
        let calibration = self.spec.quantization.calibration.as_ref()?;
        let repo = format!("{DATASET_PREFIX}{}", calibration.hub.as_ref()?);
        Some(Origin::hub(&repo, calibration.revision.as_deref(), calibration.file.as_deref()))
    }

    /// Returns the ggml type that the weights of an unquantized checkpoint get.
    pub fn weights_format(&self) -> Format {
        self.spec.quantization.weights.map_or(Format::Q8_0, WeightsSetting::format)
    }

    /// Returns what `quantization.weights` asks of the compiler: nothing, an exact ggml type, or a precision.
    pub fn weights_request(&self) -> PrecisionRequest {
        match self.spec.quantization.weights {
            None => PrecisionRequest::Unspecified,
            Some(WeightsSetting::Ggml(format)) => PrecisionRequest::Exactly(format),
            Some(precision) => PrecisionRequest::Bits(precision.format()),
        }
    }

    /// Returns the type of the KV cache for an engine whose weights have the ggml type of this name.
    pub fn kv_cache(&self, weights_type: &str) -> KvCache {
        if let Some(kv_cache) = self.spec.quantization.kv_cache {
            return kv_cache;
        }
        // Tensor parallelism needs flash attention, which has no float32.
        let is_tensor_parallel = self.spec.parallelism.tensor.is_some_and(|ranks| ranks > 1);
        if weights_type == "f32" && !is_tensor_parallel { KvCache::Float32 } else { KvCache::Float16 }
    }

    /// Returns the SHA-256 of the text in `validate.file`.
    pub fn gate_text_sha256(&self) -> Option<String> {
        self.gate_text.as_ref().map(|text| digest::of_bytes(text.as_bytes()))
    }

    /// Returns the location of a dotted key, or that of the spec if the key is not given.
    pub fn location_of(&self, key: &str) -> SpecLocation {
        let line = self.lines.get(key).copied().unwrap_or(self.location.line);
        SpecLocation { file: self.location.file.clone(), line }
    }

    /// Makes the problem "`KEY` PREDICATE" at the line of the key, or at that of its section if the key is not given.
    pub fn key_problem(&self, key: &str, predicate: &str, hint: &str) -> Problem {
        let location = match key.rsplit_once('.') {
            Some((section, _)) if !self.lines.contains_key(key) => self.location_of(section),
            _ => self.location_of(key),
        };
        location.problem(format!("`{key}` {predicate}"), hint)
    }

    pub fn aliases(&self) -> &[String] {
        self.spec.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }

    /// Returns the job's name and its aliases.
    pub fn names(&self) -> BTreeSet<String> {
        self.aliases().iter().chain([&self.name]).cloned().collect()
    }
}
