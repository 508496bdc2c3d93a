//! What a build and its worker process send each other, as JSON.

use std::collections::BTreeMap;

use enginery_artifact::export::ExportRecipe;
use enginery_artifact::{Attachment, EngineContents, Placement, Recipe, RuntimeIdentity};
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_gate::{Eval, Limits, NextTokenProbes, Verdict};
use enginery_model::{Files, ModelChanges, digest};
use enginery_plan::StampedFolder;
use enginery_runtime::{Load, Serving, Tuning};
use enginery_targets::tools::VendorTool;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Serialize, Deserialize)]
pub struct WorkerRequest {
    pub state: StateFolder,
    /// The name of the engine's folder in the state folder.
    pub engine: String,
    pub task: WorkerTask,
    pub kind: RequestedKind,
    pub placement: Placement,
    /// The text on which the gate compares. It belongs to `limits`, but their JSON leaves it out.
    pub gate_text: Option<String>,
    pub limits: Limits,
    pub load: Load,
    pub serving: Serving,
    pub eval: Option<Eval>,
    /// Nothing that was measured before this time is used again.
    pub rebuilt_at: Option<i64>,
    /// Whether the build starts programs that accept connections without an API key.
    pub needs_private_network: bool,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerTask {
    Compile(Box<CompileSource>),
    /// Checks an engine from elsewhere. The value is the verdict that the engine got where it was built.
    Adopt(Option<Box<Verdict>>),
}

/// Whether the engine is for the embedded runtime or for a vendor's.
#[derive(Serialize, Deserialize)]
pub enum RequestedKind {
    Embedded,
    Export(Box<ExportRequest>),
}

#[derive(Serialize, Deserialize)]
pub struct ExportRequest {
    /// The name of the engine before this host's tool has run. It has only Enginery's own files, or came from elsewhere.
    pub base_engine: String,
    /// The recipe of the engine that the request names.
    pub recipe: Recipe,
    /// The export in that recipe.
    pub export: ExportRecipe,
    pub tool: Option<VendorTool>,
    pub server_check: ServerCheck,
}

/// Where the gate's requests to the vendor's server are made.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ServerCheck {
    /// The server is not started.
    Skipped,
    InWorker,
    /// The server spans several nodes, so its leader makes the requests when it starts.
    OnLeader,
}

/// Everything that an engine is compiled from.
#[derive(Serialize, Deserialize)]
pub struct CompileSource {
    pub recipe: Recipe,
    pub contents: EngineContents,
    pub files: Files,
    pub merged_adapters: ModelChanges<Files>,
    pub served_adapters: Vec<ServedAdapter>,
    pub reference: Option<Files>,
    /// Identifies the reference's weights in the cache of its results.
    pub reference_id: Option<String>,
    /// The local checkpoints, which must not change during the build.
    pub folders: Vec<StampedFolder>,
    /// The spec's chat template.
    pub template: Option<String>,
    /// The token ids of the calibration text.
    pub windows: Vec<Vec<u32>>,
}

/// One of `serve.adapters`, which the worker writes and gates.
#[derive(Serialize, Deserialize)]
pub struct ServedAdapter {
    pub name: String,
    /// The engine's recipe, with this adapter as its last LoRA.
    pub recipe: Recipe,
    pub files: Files,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerMessage {
    Step(String),
    /// The peak memory of the step that is ending.
    PeakMemory(Option<u64>),
    Progress {
        done: u64,
        total: u64,
    },
    Log(String),
    End(Result<Box<WorkerResult>>),
}

#[derive(Serialize, Deserialize)]
pub struct WorkerResult {
    /// The requested engine, or the base engine if an export was refused before its tool ran.
    pub engine: String,
    pub sha256: String,
    pub verdict: Verdict,
    /// What the engine's manifest says that it holds.
    pub contents: EngineContents,
    pub tuning: Option<Tuning>,
    pub adapters: BTreeMap<String, Attachment>,
    /// The next tokens that the gate's simulation of the export chose. A server that spans several nodes is checked
    /// against them when its leader starts.
    pub probes: Option<NextTokenProbes>,
}

impl WorkerRequest {
    /// Returns a digest of everything that the report depends on. An engine from elsewhere gets fewer checks, so its
    /// key always differs from that of a full gate.
    pub fn report_key(&self) -> String {
        let task = match &self.task {
            WorkerTask::Compile(source) => {
                json!({ "reference": source.reference_id, "adapters": source.served_adapter_ids() })
            }
            WorkerTask::Adopt(verdict) => {
                let figures = verdict.as_ref().map(|verdict| &verdict.figures);
                json!({ "adopted": figures.map(|figures| (figures.kl_mean, figures.top1, figures.cosine)) })
            }
        };
        let server_check = match &self.kind {
            RequestedKind::Embedded => None,
            RequestedKind::Export(export) => Some(export.server_check),
        };
        digest::of_value(&json!({
            "engine": self.engine,
            "task": task,
            "server_check": server_check,
            "placement": self.placement,
            "gate_text": self.gate_text,
            "limits": self.limits,
            "load": self.load,
            "use_cache": self.serving.use_cache,
            "attention_sinks": self.serving.attention_sinks,
            "replicas": self.serving.replicas,
            "eval": self.eval,
            "runtime": RuntimeIdentity::current(),
            "rebuilt_at": self.rebuilt_at,
        }))
    }
}

impl WorkerTask {
    /// Returns the verdict that an adopted engine got where it was built.
    pub fn earlier_verdict(&self) -> Option<&Verdict> {
        match self {
            Self::Compile(_) => None,
            Self::Adopt(verdict) => verdict.as_deref(),
        }
    }
}

impl CompileSource {
    /// Returns what is merged into the checkpoint as it is read.
    pub fn changes(&self) -> ModelChanges<Files> {
        let ModelChanges { long_context, prediction_layer, .. } = self.recipe.changes;
        ModelChanges { long_context, prediction_layer, ..self.merged_adapters.clone() }
    }

    /// Returns the engine id of each served adapter, by the adapter's name.
    pub fn served_adapter_ids(&self) -> BTreeMap<String, String> {
        self.served_adapters.iter().map(|adapter| (adapter.name.clone(), adapter.recipe.id())).collect()
    }

    /// Fails if a local checkpoint has changed, because the engine would then not be made of the files that its recipe
    /// names.
    pub fn confirm_unchanged(&self) -> Result<()> {
        self.folders.iter().try_for_each(StampedFolder::confirm_unchanged)
    }
}
