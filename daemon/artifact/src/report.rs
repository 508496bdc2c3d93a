use std::path::Path;

use enginery_base::engine_files::REPORT;
use enginery_base::error::{Error, Result};
use enginery_base::state::write_whole;
use enginery_compiler::gguf::Fallback;
use enginery_gate::{Choices, Limits, Ran, Verdict};
use enginery_model::digest;
use enginery_model::files::read_text;
use enginery_runtime::{Generation, KvCache, Load, Serving, Tuning, llama};
use enginery_spec::Tokenization;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::attached::Attachments;
use crate::contents::Types;
use crate::export::Exported;
use crate::journal::Step;
use crate::license::LicenseSource;
use crate::placement::Placement;
use crate::pod::InPod;

const MAX_BYTES: u64 = 16 << 20;

/// The gate's verdict on an engine under given limits, load settings, runtime and device.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub job: String,
    pub model: String,
    /// Of a model from the Hub.
    pub commit: Option<String>,
    /// The commit that last changed the spec, if that is in git.
    pub spec_commit: Option<String>,
    /// The spec's `validate.reference`. Without one, the engine was compared with its checkpoint, if it has one.
    pub reference: Option<String>,
    /// The adapters and overrides that make the engine differ from `model`.
    #[serde(default)]
    pub changes: Vec<String>,
    /// For a later `publish`, which may not have the checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub license: Option<LicenseSource>,
    pub engine: String,
    /// Of the weights' file that was gated, or of the digests of an export's files.
    pub engine_sha256: String,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The size of the weights' file.
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub precision: Types,
    pub fallbacks: Vec<Fallback>,
    /// Null where weights were only rounded to their nearest values, or came ready.
    #[serde(default)]
    pub quantization: Option<Account>,
    /// How many devices the engine is split over.
    pub ranks: usize,
    #[serde(default)]
    pub placement: Placement,
    /// Null for the embedded runtime.
    #[serde(default)]
    pub export: Option<Exported>,
    /// Where `publish` has put it.
    #[serde(default)]
    pub published: Option<Published>,
    pub load: Load,
    #[serde(default)]
    pub serving: Serving,
    /// What was quickest on this machine. Null for an embedding model, and where `speed` is skipped.
    #[serde(default)]
    pub tuning: Option<Tuning>,
    #[serde(flatten)]
    pub attached: Attachments,
    /// The plan's estimate for all replicas, with every slot full.
    pub serve_memory_bytes: Option<u64>,
    pub limits: Limits,
    /// Of `validate.file`.
    pub text_sha256: Option<String>,
    /// The spec's `serve.defaults`, in a folder that `enginery build` wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Generation>,
    /// The spec's `serve.special_tokens` and `serve.token_ids`, in such a folder.
    #[serde(default, skip_serializing_if = "Tokenization::is_default")]
    pub tokenization: Tokenization,
    pub runtime: String,
    pub device: String,
    /// Only for a build in Kubernetes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<InPod>,
    pub steps: Vec<Step>,
    pub created_at: String,
    /// The questions for a server that spans nodes, which its leader asks later.
    #[serde(skip)]
    pub choices: Option<Choices>,
}

impl Report {
    /// The one in an engine's folder, if there is one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(REPORT);
        if !path.exists() {
            return Ok(None);
        }
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::stall(format!("{}: {cause}", path.display()), "build the engine again")
        };
        let report: Self =
            serde_json::from_str(&read_text(&path, REPORT, MAX_BYTES)?).map_err(|cause| unusable(&cause))?;
        report.fault().map_or(Ok(Some(report)), |fault| Err(unusable(&fault)))
    }

    /// For one that comes from elsewhere.
    pub fn fault(&self) -> Option<&'static str> {
        let Load { batch_size, sequence_length, .. } = self.load;
        let is_tuned_well = |tuning: &Tuning| tuning.threads > 0 && (1..=4096).contains(&tuning.micro_batch);
        let all = [
            (
                (1..=Load::MAX_BATCH_SIZE).contains(&batch_size)
                    && (1..=Load::MAX_CELLS).contains(&sequence_length),
                "`load` is out of range",
            ),
            (self.tuning.as_ref().is_none_or(is_tuned_well), "`tuning` is out of range"),
            (self.placement.parallelism.is_in_range(), "`placement` is out of range"),
            // They become paths.
            (
                self.attached.all().all(|attached| digest::is_hex(&attached.id, &[16])),
                "an adapter or the draft has an id that none can have",
            ),
        ];
        all.into_iter().find(|(holds, _)| !holds).map(|(_, fault)| fault)
    }

    /// For serving on what may be another machine than the gate's.
    pub fn for_this_host(mut self) -> Self {
        if (self.runtime.clone(), self.device.clone()) != runtime_identity() {
            tracing::warn!("the engine was gated elsewhere: {} on {}", self.runtime, self.device);
            // The gate has run with that attention, but the rest was measured on another machine.
            self.tuning = self
                .tuning
                .map(|own| Tuning { flash_attention: own.flash_attention, ..Tuning::usual(usize::MAX) });
        }
        self
    }

    /// The names of all the folders that serving it needs.
    pub fn folders(&self) -> impl Iterator<Item = &String> {
        [&self.engine].into_iter().chain(self.attached.all().map(|attached| &attached.id))
    }

    /// So that a copy of the folder tells whether the engine ever passed a gate. Only a pass replaces a refusal.
    pub fn keep_beside(&self, engine: &Path) -> Result<()> {
        let has_passed =
            Self::read(engine).is_ok_and(|there| there.is_some_and(|there| there.verdict.passed));
        // Adapters and drafts are the job's, and others may share the engine.
        let failed = self.verdict.checks.iter().find(|check| check.passed == Some(false));
        if has_passed || failed.is_some_and(|check| check.name == enginery_gate::Name::Adapter) {
            return Ok(());
        }
        let own = Self { attached: Attachments::default(), ..self.clone() };
        write_whole(&engine.join(REPORT), format!("{:#}\n", serde_json::json!(own)).as_bytes())
    }

    /// Its name in the artifact store: jobs that share an engine may gate it in different ways.
    pub fn file_name(kv_cache: KvCache, text_sha256: Option<&str>) -> String {
        format!("report-{kv_cache}-{:.16}.json", text_sha256.unwrap_or("built-in"))
    }

    pub fn stored_name(&self) -> String {
        Self::file_name(self.load.kv_cache, self.text_sha256.as_deref())
    }

    /// Whether the engine was built elsewhere, so that its weights were not compared here.
    pub fn is_adopted(&self) -> bool {
        self.verdict
            .checks
            .first()
            .is_some_and(|weights| ![Ran::Runtime, Ran::Simulation].contains(&weights.ran))
    }

    /// Not an export whose runtime has no server here.
    pub fn can_be_served(&self) -> bool {
        self.export.as_ref().is_none_or(|export| export.served)
    }

    /// The scripts in the engine's folder that are left to run.
    pub fn left(&self) -> &[String] {
        self.export.as_ref().map_or(&[], |export| &export.left)
    }

    pub fn left_in(&self, folder: &Path) -> Vec<String> {
        self.left().iter().map(|script| folder.join(script).display().to_string()).collect()
    }

    /// What its replicas count for in the memory budget. Reports of the first format have no estimate.
    pub fn memory(&self) -> u64 {
        self.serve_memory_bytes.unwrap_or(self.bytes + self.bytes / 2)
    }
}

/// The runtime and the device. When either changes, engines are gated again.
pub fn runtime_identity() -> (String, String) {
    let gpus: String =
        llama::gpus().into_iter().map(|gpu| format!(", {} ({})", gpu.backend(), gpu.name())).collect();
    (
        format!("enginery {}, {}", env!("CARGO_PKG_VERSION"), llama::version()),
        format!("cpu ({}){gpus}", llama::kernels()),
    )
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Published {
    pub hub: String,
    pub path: Option<String>,
    /// One that has the engine.
    pub commit: String,
}
