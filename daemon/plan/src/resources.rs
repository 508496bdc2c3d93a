//! Where an engine will run, and what it needs of the host.

use enginery_artifact::export::commands::{BUILD_SCRIPT, LAUNCH_SCRIPT};
use enginery_artifact::export::{ExportRecipe, ExportSummary};
use enginery_artifact::{EngineContents, Placement};
use enginery_compiler::shard::Split;
use enginery_model::{Problem, Summary};
use enginery_runtime::{KvCache, Load};
use enginery_spec::{Hardware, Job, Runtime};
use serde::Serialize;

use crate::choices::CompileOutput;
use crate::embedded;
use crate::export::RUNTIME_BYTES;
use crate::inspection::Inspection;
use crate::memory::{PROCESS_BYTES, estimate_memory};
use crate::serving::{draft_cache_memory, saved_memory};
use crate::split::{ChosenSplit, PlannedRank};
use crate::target::ResolvedTarget;

/// Whether Enginery's own runtime runs the engine, or a vendor's.
#[derive(Debug, Clone)]
pub enum PlannedKind {
    Embedded,
    Export(PlannedExport),
}

#[derive(Debug, Clone)]
pub struct PlannedExport {
    /// What this host does with the export, as plans and reports show it.
    pub summary: ExportSummary,
    /// It is `None` unless the runtime has a tool that compiles.
    pub tool_needs: Option<ToolNeeds>,
    /// The memory that a host would need if it had the runtime's tool.
    pub(crate) memory_with_tool: PodMemory,
}

/// Roughly what a vendor's tool takes to compile an engine.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct ToolNeeds {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

/// The main memory that a job needs on the host that was planned for.
#[derive(Debug, Clone, Copy)]
pub struct HostMemory {
    pub build_bytes: u64,
    /// The least memory that a build can work with. The gate then reads the engine from disk as it runs.
    pub least_build_bytes: u64,
    /// This covers all replicas, with their adapters and their draft.
    pub serve_bytes: u64,
    /// The most that one replica can take before a device overflows.
    pub(crate) replica_limit_bytes: Option<u64>,
}

/// The main memory of a build pod and of a replica's pod.
#[derive(Debug, Clone, Copy)]
pub struct PodMemory {
    pub build_bytes: u64,
    pub replica_bytes: u64,
}

/// The main memory for an engine alone, without calibration, adapters or a draft.
#[derive(Clone, Copy)]
pub struct EngineMemory {
    pub build_bytes: u64,
    pub least_build_bytes: u64,
    pub replica_bytes: u64,
}

pub struct Resources {
    pub kind: PlannedKind,
    pub placement: Placement,
    /// What each rank needs. The list is empty for an export that was built elsewhere.
    pub ranks: Vec<PlannedRank>,
    pub memory: EngineMemory,
    /// Why this host cannot build the engine.
    pub host_problem: Option<Problem>,
}

impl PlannedKind {
    pub fn export_summary(&self) -> Option<&ExportSummary> {
        match self {
            Self::Embedded => None,
            Self::Export(export) => Some(&export.summary),
        }
    }

    pub fn tool_needs(&self) -> Option<ToolNeeds> {
        match self {
            Self::Embedded => None,
            Self::Export(export) => export.tool_needs,
        }
    }
}

impl HostMemory {
    pub fn peak_bytes(&self) -> u64 {
        self.build_bytes.max(self.serve_bytes)
    }
}

impl Resources {
    pub fn for_embedded(
        job: &Job,
        target: &ResolvedTarget,
        contents: &EngineContents,
        load: Load,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Vec<Problem>> {
        let (ChosenSplit { split, ranks }, host_experts) =
            embedded::choose_split(job, target, contents, load, warnings)?;
        let mut memory = embedded_memory(job, target.hardware, contents, load, split.world_size());
        memory.build_bytes = memory.build_bytes.saturating_add(host_experts.bytes);
        memory.replica_bytes = memory.replica_bytes.saturating_add(host_experts.bytes);
        Ok(Self {
            kind: PlannedKind::Embedded,
            ranks,
            memory,
            host_problem: target.embedded_shortage(job, split.world_size()),
            placement: Placement { host_expert_layers: host_experts.layers, ..placement(target, split) },
        })
    }

    pub fn for_export(
        job: &Job,
        target: &ResolvedTarget,
        inspection: &Inspection,
        export: &ExportRecipe,
    ) -> Self {
        let ranks = match &inspection.choices.output {
            CompileOutput::Export { ranks, .. } => ranks.clone(),
            CompileOutput::Unchanged | CompileOutput::Gguf { .. } => Vec::new(),
        };
        let engine_bytes = inspection.contents.bytes;
        let split = export.launch.split.clone();
        let summary = summarize_export(export, job, target);
        let tool_needs = estimate_tool_needs(export, engine_bytes);

        let tool_bytes = tool_needs.map_or(0, |needs| needs.memory_bytes);
        let process_bytes = split.world_size() as u64 * RUNTIME_BYTES;
        let server_bytes = if job.spec.serve.is_none() {
            0
        } else if target.hardware == Hardware::Cpu {
            let rank_bytes: u64 = ranks.iter().map(|rank| rank.memory.total()).sum();
            rank_bytes.max(process_bytes + engine_bytes)
        } else {
            process_bytes
        };
        let replica_bytes = if summary.served { server_bytes } else { 0 };
        let mut build_bytes = gate_only_memory(&inspection.contents.summary).max(replica_bytes);
        if summary.tool.is_some() {
            build_bytes = build_bytes.max(tool_bytes);
        }

        let host_problem = if summary.served {
            target.vendor_shortage(job, split.world_size())
        } else if job.spec.validate.min_tokens_per_second.is_some() {
            let hint =
                "remove it; or name the runtime under `tools` in the daemon's config, and serve the job";
            Some(job.key_problem("validate.min_tokens_per_second", "needs the runtime's server", hint))
        } else {
            None
        };
        let memory_with_tool =
            PodMemory { build_bytes: tool_bytes.max(server_bytes), replica_bytes: server_bytes };
        Self {
            kind: PlannedKind::Export(PlannedExport { summary, tool_needs, memory_with_tool }),
            placement: placement(target, split),
            ranks,
            memory: EngineMemory { build_bytes, least_build_bytes: build_bytes, replica_bytes },
            host_problem,
        }
    }
}

fn placement(target: &ResolvedTarget, parallelism: Split) -> Placement {
    Placement { runtime: target.runtime, hardware: target.hardware, parallelism, host_expert_layers: 0 }
}

fn embedded_memory(
    job: &Job,
    hardware: Hardware,
    contents: &EngineContents,
    load: Load,
    ranks: usize,
) -> EngineMemory {
    let model = &contents.summary;
    let saved_bytes = saved_memory(job, model, load);
    if hardware != Hardware::Cpu {
        let build_bytes = gate_only_memory(model);
        let replica_bytes = RUNTIME_BYTES.saturating_add(saved_bytes);
        return EngineMemory { build_bytes, least_build_bytes: build_bytes, replica_bytes };
    }
    let estimate = estimate_memory(model, contents.bytes, load);
    let replica_bytes =
        estimate.serve_bytes.saturating_add(saved_bytes).saturating_add(draft_cache_memory(job, model, load));
    if ranks == 1 {
        // The weights count as 0 bytes here, because they are mapped and can stay on disk.
        let least_build_bytes = estimate_memory(model, 0, load).build_bytes;
        return EngineMemory { build_bytes: estimate.build_bytes, least_build_bytes, replica_bytes };
    }
    // Each rank is a process with a copy of its weights, so the weights cannot stay on disk.
    let process_bytes = ranks as u64 * PROCESS_BYTES;
    let build_bytes = estimate.build_bytes.saturating_add(process_bytes);
    EngineMemory {
        build_bytes,
        least_build_bytes: build_bytes,
        replica_bytes: replica_bytes.saturating_add(process_bytes),
    }
}

/// Returns the gate's memory when the engine itself takes no main memory.
fn gate_only_memory(model: &Summary) -> u64 {
    estimate_memory(model, 0, Load::new(1, enginery_gate::WINDOW_TOKENS, KvCache::Float16)).build_bytes
}

/// Says what this host does with the export, and which of its scripts are left for the user to run.
fn summarize_export(export: &ExportRecipe, job: &Job, target: &ResolvedTarget) -> ExportSummary {
    let wants_server = job.spec.serve.is_some();
    let tool = target.tool_versions.cloned();
    let served = wants_server && tool.as_ref().is_some_and(|tool| tool.has_server(export.runtime));
    let mut left = Vec::new();
    if export.tool_output().is_some() && export.tool.is_none() {
        left.push(BUILD_SCRIPT.into());
    }
    if !served && (wants_server || tool.is_none()) {
        left.push(LAUNCH_SCRIPT.into());
    }
    ExportSummary { form: export.artifact.scheme.to_string(), tool, served, left }
}

/// Returns `None` if the runtime has no tool that compiles.
fn estimate_tool_needs(export: &ExportRecipe, weights_bytes: u64) -> Option<ToolNeeds> {
    export.tool_output()?;
    if export.runtime == Runtime::OptimumNeuron {
        // Neuron's compiler holds the whole model in memory twice, and saves a sharded copy beside its own output.
        let memory_bytes = 2 * weights_bytes + RUNTIME_BYTES;
        return Some(ToolNeeds { memory_bytes, disk_bytes: 3 * weights_bytes });
    }
    let memory_bytes = 2 * weights_bytes / export.launch.split.world_size() as u64 + RUNTIME_BYTES;
    Some(ToolNeeds { memory_bytes, disk_bytes: weights_bytes })
}
