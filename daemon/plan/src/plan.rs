//! The plan of one engine, and its JSON.

use bytesize::ByteSize;
use enginery_artifact::export::ExportSummary;
use enginery_artifact::{AutoGoal, EngineContents, HubPin, LicenseSource, Placement, TypeNames};
use enginery_base::error::Result;
use enginery_compiler::calibrate::Method;
use enginery_compiler::gguf::TypeFallback;
use enginery_gate::Limits;
use enginery_model::Problem;
use enginery_model::text::Capabilities;
use enginery_runtime::{Load, Serving};
use enginery_spec::{Hardware, Job};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::calibration::CalibrationEstimate;
use crate::choices::CompileChoices;
use crate::embedded::HostExperts;
use crate::resources::{HostMemory, PlannedKind, PodMemory, ToolNeeds};
use crate::split::PlannedRank;

#[derive(Debug, Clone)]
pub struct Plan {
    pub provenance: ModelProvenance,
    pub download: Download,
    /// What the engine will hold.
    pub contents: EngineContents,
    /// It is `None` for a model without a chat template, and where only the runtime can read the tokenizer.
    pub capabilities: Option<Capabilities>,
    pub choices: CompileChoices,
    pub calibration: Option<CalibrationEstimate>,
    pub kind: PlannedKind,
    pub placement: Placement,
    /// What each device of one replica needs.
    pub ranks: Vec<PlannedRank>,
    pub memory: HostMemory,
    /// Why this host cannot build the engine, although another could.
    pub host_problem: Option<Problem>,
    pub load: Load,
    pub serving: Serving,
    pub limits: Limits,
    /// Each key that the spec left out, with the value chosen for it.
    pub defaults: Map<String, Value>,
    pub warnings: Vec<String>,
    /// A digest of the vocabulary, if the job may have a draft model to compare it with.
    pub(crate) vocabulary_digest: Option<String>,
}

/// Where an engine's weights come from.
#[derive(Debug, Clone)]
pub struct ModelProvenance {
    pub model: String,
    pub commit: Option<String>,
    /// The spec's `validate.reference`.
    pub reference: Option<String>,
    /// The adapters and overrides that make the engine differ from `model`.
    pub changes: Vec<String>,
    pub license: Option<LicenseSource>,
}

/// What a build fetches.
#[derive(Debug, Clone)]
pub struct Download {
    pub total_bytes: u64,
    /// The part of the total that is not in the cache yet.
    pub missing_bytes: u64,
    /// The pins of everything that comes from the Hub.
    pub pins: Vec<HubPin>,
}

impl Plan {
    /// Returns the memory to serve an engine of this size. With `weights: auto`, only the build settles the size.
    pub fn serve_memory_for(&self, engine_bytes: u64) -> u64 {
        if self.placement.hardware != Hardware::Cpu {
            return self.memory.serve_bytes;
        }
        let replicas = self.serving.replicas as u64;
        (self.memory.serve_bytes + replicas * engine_bytes).saturating_sub(replicas * self.contents.bytes)
    }

    /// The size of the experts that stay in main memory beside a GPU.
    pub fn host_expert_bytes(&self) -> u64 {
        HostExperts::of_first_layers(&self.contents, self.placement.host_expert_layers).bytes
    }

    /// Describes the engine's size and type in words.
    pub fn describe_size(&self) -> String {
        let size = ByteSize(self.contents.bytes);
        match self.choices.goal() {
            Some(AutoGoal::Size(_)) => format!("at most {size}, in types that the build chooses"),
            Some(AutoGoal::Gate(_)) => format!("about {size}, in types that the build chooses"),
            None => format!("{size} in {}", self.contents.precision.weights),
        }
    }

    /// Returns the memory that a pod needs. `has_tool` says whether the pod's image has the runtime's tool, which this
    /// host may lack.
    pub fn pod_memory(&self, has_tool: bool) -> PodMemory {
        let build_bytes = self.memory.build_bytes;
        match &self.kind {
            PlannedKind::Export(export) if has_tool => PodMemory {
                build_bytes: build_bytes.max(export.memory_with_tool.build_bytes),
                replica_bytes: export.memory_with_tool.replica_bytes,
            },
            PlannedKind::Export(_) | PlannedKind::Embedded => {
                PodMemory { build_bytes, replica_bytes: self.replica_memory() }
            }
        }
    }

    fn replica_memory(&self) -> u64 {
        self.memory.serve_bytes / self.serving.replicas as u64
    }

    /// Adds the needs of the job's `serve.draft`, which has a plan of its own.
    pub fn add_draft(&mut self, job: &Job, draft: &Self) -> Result<()> {
        let has_other_vocabulary = match (&self.vocabulary_digest, &draft.vocabulary_digest) {
            (Some(model_digest), Some(draft_digest)) => model_digest != draft_digest,
            _ => false,
        };
        if has_other_vocabulary || draft.contents.summary.embedding.is_some() {
            let message =
                format!("`serve.draft`: {} does not have the model's vocabulary", draft.provenance.model);
            let hint = "name a smaller model of the same family";
            return Err(job.location_of("serve.draft").problem(message, hint).into());
        }
        if 3 * draft.contents.bytes > self.contents.bytes {
            let warning = "`serve.draft` is over a third of the engine's size, and will seldom pay";
            self.warnings.push(warning.into());
        }
        self.download.pins.extend(draft.download.pins.clone());
        self.download.total_bytes += draft.download.total_bytes;
        self.download.missing_bytes += draft.download.missing_bytes;
        self.memory.build_bytes = self.memory.build_bytes.max(draft.memory.build_bytes);
        self.memory.serve_bytes += self.serving.replicas as u64 * draft.memory.serve_bytes;
        self.check_attachment_fits(job, "serve.draft")
    }

    /// Refuses a draft or adapters that overflow the device. `weights: auto` leaves no memory free for them.
    pub(crate) fn check_attachment_fits(&self, job: &Job, attachment_key: &str) -> Result<()> {
        if self.memory.replica_limit_bytes.is_none_or(|limit| self.replica_memory() <= limit) {
            return Ok(());
        }
        let limit_key = if job.spec.target.memory.is_some() { "target.memory" } else { "target.device" };
        let cause = format!("leaves no room for `{attachment_key}`");
        Err(job.key_problem(limit_key, &cause, "raise it, or set `quantization.max_size`").into())
    }
}

/// The flat object that `enginery plan --json` prints.
#[derive(Serialize)]
struct PlanJson<'a> {
    model: &'a str,
    commit: Option<&'a str>,
    architecture: &'a Value,
    parameters: u64,
    capabilities: Option<Capabilities>,
    download_bytes: u64,
    missing_bytes: u64,
    precision: &'a TypeNames,
    bits_per_weight: f64,
    fallbacks: &'a [TypeFallback],
    engine_bytes: u64,
    build_memory_bytes: u64,
    least_memory_bytes: u64,
    serve_memory_bytes: u64,
    placement: &'a Placement,
    ranks: &'a [PlannedRank],
    #[serde(skip_serializing_if = "Option::is_none")]
    host_expert_bytes: Option<u64>,
    export: Option<&'a ExportSummary>,
    tool: Option<ToolNeeds>,
    load: Load,
    serving: Serving,
    limits: &'a Limits,
    defaults: &'a Map<String, Value>,
    warnings: &'a [String],
    reference: Option<&'a str>,
    changes: &'a [String],
    method: Option<Method>,
    calibration: Option<&'a CalibrationEstimate>,
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = PlanJson {
            model: &self.provenance.model,
            commit: self.provenance.commit.as_deref(),
            architecture: &self.contents.architecture,
            parameters: self.contents.summary.parameters,
            capabilities: self.capabilities,
            download_bytes: self.download.total_bytes,
            missing_bytes: self.download.missing_bytes,
            precision: &self.contents.precision,
            bits_per_weight: self.contents.bits_per_weight,
            fallbacks: &self.contents.fallbacks,
            engine_bytes: self.contents.bytes,
            build_memory_bytes: self.memory.build_bytes,
            least_memory_bytes: self.memory.least_build_bytes,
            serve_memory_bytes: self.memory.serve_bytes,
            placement: &self.placement,
            ranks: &self.ranks,
            host_expert_bytes: (self.placement.host_expert_layers > 0).then(|| self.host_expert_bytes()),
            export: self.kind.export_summary(),
            tool: self.kind.tool_needs(),
            load: self.load,
            serving: self.serving,
            limits: &self.limits,
            defaults: &self.defaults,
            warnings: &self.warnings,
            reference: self.provenance.reference.as_deref(),
            changes: &self.provenance.changes,
            method: self.choices.method(),
            calibration: self.calibration.as_ref(),
        };
        json.serialize(serializer)
    }
}
