//! A report: the gate's verdict on an engine, with the conditions under which it holds.

use std::fmt::Display;
use std::path::Path;

use enginery_base::engine_files::REPORT;
use enginery_base::error::{Error, Result};
use enginery_base::state::write_atomically;
use enginery_compiler::gguf::TypeFallback;
use enginery_gate::{CheckName, Limits, NextTokenProbes, Ran, Verdict};
use enginery_model::digest;
use enginery_model::files::read_text;
use enginery_runtime::{Generation, KvCache, Load, Serving, Tuning, llama};
use enginery_spec::{RuntimeKind, Tokenization};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::attached::{Attachment, Attachments, DraftAttachment};
use crate::contents::TypeNames;
use crate::export::ExportSummary;
use crate::journal::BuildStep;
use crate::license::LicenseSource;
use crate::placement::Placement;
use crate::pod::PodReport;
use crate::quantization::QuantizationReport;

const MAX_REPORT_BYTES: u64 = 16 << 20;
const MAX_MICRO_BATCH: usize = 4096;

/// The gate's verdict on an engine under given limits, load settings, runtime and device.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub job: String,
    pub model: String,
    /// The model's commit, if it is from the Hub.
    pub commit: Option<String>,
    /// The commit that last changed the spec, if that is in git.
    pub spec_commit: Option<String>,
    /// The spec's `validate.reference`. Without one, the engine was compared with its checkpoint, if it has one.
    pub reference: Option<String>,
    /// The adapters and overrides that make the engine differ from `model`.
    pub changes: Vec<String>,
    /// Where a later `publish` finds the licence, as it may not have the checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub license: Option<LicenseSource>,
    /// The name of the engine's folder.
    pub engine: String,
    /// The SHA-256 of the GGUF that was gated, or one over the digests of an export's files.
    pub engine_sha256: String,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The size of the weights' file.
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub precision: TypeNames,
    /// The tensors that could not have the wanted type.
    pub fallbacks: Vec<TypeFallback>,
    /// This is null where weights were only rounded to their nearest values, or came ready.
    pub quantization: Option<QuantizationReport>,
    /// How many devices the engine is split over.
    pub ranks: usize,
    pub placement: Placement,
    /// This is null for the embedded runtime.
    pub export: Option<ExportSummary>,
    /// Where `publish` has put the engine.
    pub published: Option<Published>,
    pub load: Load,
    pub serving: Serving,
    /// The settings that were quickest on this machine. This is null for an embedding model, and where `speed` is skipped.
    pub tuning: Option<Tuning>,
    #[serde(flatten)]
    pub attached: Attachments,
    /// The plan's estimate for all replicas, with every slot full. This is what they count for in the memory budget.
    pub serve_memory_bytes: u64,
    pub limits: Limits,
    /// The SHA-256 of `validate.file`.
    pub text_sha256: Option<String>,
    /// The spec's `serve.defaults`. Only a folder that `enginery build` wrote has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Generation>,
    /// The spec's `serve.special_tokens`, `serve.system`, `serve.token_ids` and `serve.truncate`. Only a
    /// folder that `enginery build` wrote has them.
    #[serde(default, skip_serializing_if = "Tokenization::is_default")]
    pub tokenization: Tokenization,
    /// The versions of Enginery and llama.cpp that ran the gate.
    pub runtime: String,
    /// The processor's kernels and the GPUs of the machine that ran the gate.
    pub device: String,
    /// Only a build in Kubernetes has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodReport>,
    pub steps: Vec<BuildStep>,
    pub created_at: String,
    /// What the gate has yet to ask of a server that spans nodes. The leader's pod does that once the server is up.
    #[serde(skip)]
    pub choices: Option<NextTokenProbes>,
}

/// The place on the Hub where an engine was published.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Published {
    /// The repository.
    pub hub: String,
    /// The folder within the repository.
    pub path: Option<String>,
    /// A commit that has the engine.
    pub commit: String,
}

impl Report {
    /// Reads the report in an engine's folder. Returns `None` if there is none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(REPORT);
        if !path.exists() {
            return Ok(None);
        }
        let unusable = |cause: &dyn Display| {
            Error::stall(format!("{}: {cause}", path.display()), "build the engine again")
        };
        let text = read_text(&path, REPORT, MAX_REPORT_BYTES)?;
        let report: Self = serde_json::from_str(&text).map_err(|cause| unusable(&cause))?;
        match report.find_invalid_value() {
            Some(fault) => Err(unusable(&fault)),
            None => Ok(Some(report)),
        }
    }

    /// Checks a report that comes from elsewhere, and says which of its values no build would write.
    pub fn find_invalid_value(&self) -> Option<&'static str> {
        let is_load_valid = (1..=Load::MAX_BATCH_SIZE).contains(&self.load.batch_size)
            && (1..=Load::MAX_CELLS).contains(&self.load.sequence_length);
        if !is_load_valid {
            return Some("`load` is out of range");
        }
        if let Some(tuning) = &self.tuning
            && (tuning.threads == 0 || !(1..=MAX_MICRO_BATCH).contains(&tuning.micro_batch))
        {
            return Some("`tuning` is out of range");
        }
        if !self.placement.parallelism.is_in_range() {
            return Some("`placement` is out of range");
        }
        // These ids become paths.
        if !self.attached.all().all(|attached| digest::is_hex(&attached.id, &[16])) {
            return Some("an adapter or the draft has an id that none can have");
        }
        None
    }

    /// Drops the tuning that was measured on another machine, if the gate ran on one.
    pub fn adapted_to_this_host(mut self) -> Self {
        let RuntimeIdentity { runtime, device } = RuntimeIdentity::current();
        if self.runtime == runtime && self.device == device {
            return self;
        }
        tracing::warn!("the engine was gated elsewhere: {} on {}", self.runtime, self.device);
        if let Some(tuning) = &mut self.tuning {
            // The kind of attention stays, since the gate has run with it.
            *tuning = Tuning { flash_attention: tuning.flash_attention, ..Tuning::unmeasured(usize::MAX) };
        }
        self
    }

    /// Lists the names of all the folders that a replica needs: the engine's, its adapters' and its draft's.
    pub fn folders(&self) -> impl Iterator<Item = &String> {
        [&self.engine].into_iter().chain(self.attached.all().map(|attached| &attached.id))
    }

    /// Saves the report in the engine's folder, so that a copy of the folder shows whether the engine ever passed a gate.
    /// A passing report that is there already stays.
    pub fn save_with_engine(&self, engine_folder: &Path) -> Result<()> {
        if let Ok(Some(saved)) = Self::read(engine_folder)
            && saved.verdict.passed
        {
            return Ok(());
        }
        // Adapters and drafts belong to a job, and other jobs may share the engine. So they are left out, and a failed
        // adapter does not count against the engine.
        let first_failure = self.verdict.checks.iter().find(|check| check.passed == Some(false));
        if first_failure.is_some_and(|check| check.name == CheckName::Adapter) {
            return Ok(());
        }
        let report = Self { attached: Attachments::default(), ..self.clone() };
        write_atomically(&engine_folder.join(REPORT), format!("{:#}\n", serde_json::json!(report)).as_bytes())
    }

    /// Returns the name that a report has in the artifact store. Jobs that share an engine may gate it with another KV
    /// cache or on another text, and each such gate has its own report.
    pub fn stored_name_for(kv_cache: KvCache, text_sha256: Option<&str>) -> String {
        format!("report-{kv_cache}-{:.16}.json", text_sha256.unwrap_or("built-in"))
    }

    pub fn stored_name(&self) -> String {
        Self::stored_name_for(self.load.kv_cache, self.text_sha256.as_deref())
    }

    /// Whether the engine was built elsewhere, so that its weights were not compared with a checkpoint here.
    pub fn is_adopted(&self) -> bool {
        // The check of the weights comes first.
        let Some(weights_check) = self.verdict.checks.first() else {
            return false;
        };
        !matches!(weights_check.ran, Ran::Runtime | Ran::Simulation)
    }

    /// Returns false for an export whose runtime has no server here.
    pub fn can_be_served(&self) -> bool {
        self.export.as_ref().is_none_or(|export| export.served)
    }

    /// Lists the scripts in an export's folder that the user has yet to run.
    pub fn pending_scripts(&self) -> &[String] {
        self.export.as_ref().map_or(&[], |export| &export.left)
    }

    pub fn pending_script_paths(&self, engine_folder: &Path) -> Vec<String> {
        self.pending_scripts().iter().map(|script| engine_folder.join(script).display().to_string()).collect()
    }

    /// Describes this report's engine as the draft model of the engine in `target`.
    pub fn to_draft_for(&self, target: &Self) -> DraftAttachment {
        let cost = match (self.step_seconds(), target.step_seconds()) {
            (Some(draft_seconds), Some(target_seconds)) => draft_seconds / target_seconds,
            // Decoding is bound by memory bandwidth, so the sizes stand in for the times.
            _ => self.bytes as f64 / target.bytes as f64,
        };
        DraftAttachment {
            files: Attachment { id: self.engine.clone(), sha256: self.engine_sha256.clone() },
            model: self.model.clone(),
            load: self.load,
            cost: cost as f32,
        }
    }

    /// Whether `validate.eval` can compare another engine with this one. A build can run only an embedded engine.
    pub fn can_be_baseline(&self) -> bool {
        match self.placement.runtime.kind() {
            RuntimeKind::Embedded => true,
            RuntimeKind::Export => false,
        }
    }

    fn step_seconds(&self) -> Option<f64> {
        self.tuning.as_ref()?.step_seconds
    }
}

/// This build's runtime and this host's devices. When either changes, engines are gated again.
pub struct RuntimeIdentity {
    pub runtime: String,
    pub device: String,
}

impl RuntimeIdentity {
    pub fn current() -> Self {
        let runtime = format!("enginery {}, {}", env!("CARGO_PKG_VERSION"), llama::version());
        Self { runtime, device: format!("{}, kernels {}", Self::llama_devices(), llama::own_kernels()) }
    }

    /// The part of `device` that describes llama.cpp's backends.
    pub fn llama_devices() -> String {
        let gpus: String =
            llama::gpus().iter().map(|gpu| format!(", {} ({})", gpu.backend(), gpu.name())).collect();
        format!("cpu ({}){gpus}", llama::kernels())
    }
}

/// It is written as a pair, because the recorded goals of builds are digests of that form.
impl Serialize for RuntimeIdentity {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.runtime, &self.device).serialize(serializer)
    }
}
