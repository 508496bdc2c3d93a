//! The steps that make a plan.

use enginery_artifact::{EngineKind, LicenseSource, Recipe};
use enginery_base::error::Result;
use enginery_gate::{Corpus, Limits};
use enginery_model::text::ChatFormat;
use enginery_model::text::{PieceKind, TextProcessor};
use enginery_model::{Problem, ScaledLora, digest};
use enginery_runtime::Load;
use enginery_spec::{Job, Origin};

use crate::calibration::{CalibrationEstimate, estimate_calibration};
use crate::choices::CompileOutput;
use crate::host_info::HostInfo;
use crate::input::PlanInput;
use crate::inspect::inspect;
use crate::inspection::Inspection;
use crate::limits::choose_limits;
use crate::load::choose_load;
use crate::memory::FLOAT_BYTES;
use crate::plan::{Download, ModelProvenance, Plan};
use crate::resources::{HostMemory, PlannedKind, Resources};
use crate::serving::{embedded_serving, replicas_only};
use crate::target::ResolvedTarget;
use crate::{checks, defaults};

/// Plans the job's engine. This blocks while it reads the tokenizer. An error holds every problem that can be seen.
pub fn plan(job: &Job, input: &PlanInput, host: &HostInfo) -> Result<Plan> {
    let target = ResolvedTarget::resolve(job, host)?;
    let inspection = inspect(job, &target, input)?;
    let prebuilt_recipe = input.prebuilt().map(|prebuilt| prebuilt.recipe_for_tool(target.tool_versions));
    let kind = engine_kind(prebuilt_recipe.as_ref(), &inspection);
    let contents = &inspection.contents;

    let mut warnings: Vec<String> = contents.fallbacks.iter().map(ToString::to_string).collect();
    let mut load = match kind {
        EngineKind::Embedded => {
            choose_load(job, &contents.summary, &contents.precision.weights, &mut warnings)
        }
        EngineKind::Export(export) => export.load_settings(),
    };
    let limits = choose_limits(job, input, &inspection, load);

    let mut problems = checks::check_spec(job, input, &target, &inspection, kind, load, &limits)?;
    let gate_tokens = count_gate_tokens(input, &inspection, load, &limits).unwrap_or_else(|problem| {
        problems.push(problem);
        None
    });
    let resources = match kind {
        EngineKind::Embedded => Resources::for_embedded(job, &target, contents, load, &mut warnings),
        EngineKind::Export(export) => Ok(Resources::for_export(job, &target, &inspection, export)),
    };
    let resources = match resources {
        Ok(resources) if problems.is_empty() => resources,
        Ok(_) => return Err(problems.into()),
        Err(split_problems) => return Err([problems, split_problems].concat().into()),
    };
    add_warnings(job, &inspection, &resources, &mut warnings);

    let serving = match kind {
        EngineKind::Embedded => {
            // ggml's tensor split works only with flash attention.
            if resources.placement.parallelism.tensor > 1 {
                load.flash_attention = Some(true);
            }
            embedded_serving(job, &contents.summary, load)
        }
        EngineKind::Export(_) => replicas_only(job),
    };
    let calibration = estimate_calibration(job, &inspection, host.threads);
    let mut plan = Plan {
        provenance: provenance(job, input),
        download: download(job, input, contents.bytes),
        memory: host_memory(job, input, &resources, calibration.as_ref()),
        vocabulary_digest: vocabulary_digest(job, inspection.text.as_ref()),
        capabilities: chat_format(&inspection).map(ChatFormat::capabilities),
        contents: inspection.contents,
        choices: inspection.choices,
        calibration,
        kind: resources.kind,
        placement: resources.placement,
        ranks: resources.ranks,
        host_problem: resources.host_problem,
        load,
        serving,
        limits,
        defaults: Default::default(),
        warnings,
    };
    plan.defaults = defaults::list_defaults(job, input, &plan, gate_tokens);
    if !job.adapters.is_empty() {
        plan.check_attachment_fits(job, "serve.adapters")?;
    }
    Ok(plan)
}

fn engine_kind<'a>(prebuilt_recipe: Option<&'a Recipe>, inspection: &'a Inspection) -> EngineKind<'a> {
    match (prebuilt_recipe, &inspection.choices.output) {
        (Some(recipe), _) => recipe.kind(),
        (None, CompileOutput::Export { export, .. }) => EngineKind::Export(export),
        (None, CompileOutput::Gguf { .. } | CompileOutput::Unchanged) => EngineKind::Embedded,
    }
}

/// Returns how many tokens the gate will compare, if it runs here and the tokenizer can be read.
fn count_gate_tokens(
    input: &PlanInput,
    inspection: &Inspection,
    load: Load,
    limits: &Limits,
) -> Result<Option<usize>, Problem> {
    match (input, &inspection.text) {
        (PlanInput::Sources(_), Some(text)) => {
            Ok(Some(Corpus::new(&inspection.contents.summary, text, load, limits)?.scored_tokens()))
        }
        _ => Ok(None),
    }
}

fn chat_format(inspection: &Inspection) -> Option<&ChatFormat> {
    if inspection.contents.summary.embedding.is_some() { None } else { inspection.text.as_ref()?.format() }
}

fn add_warnings(job: &Job, inspection: &Inspection, resources: &Resources, warnings: &mut Vec<String>) {
    let lacks_template = inspection.text.as_ref().is_some_and(|text| text.template.is_none());
    if lacks_template && inspection.contents.summary.embedding.is_none() && job.spec.serve.is_some() {
        let warning =
            "the model has no chat template: only plain completions work without `model.chat_template`";
        warnings.push(warning.into());
    }
    for field in chat_format(inspection).iter().flat_map(|format| &format.unread_response_fields) {
        warnings.push(format!("`{field}` in the checkpoint's `response_template` is not followed"));
    }
    warnings.extend(inspection.warnings.iter().cloned());
    if let Some(problem) = &resources.host_problem {
        warnings.push(format!("this host cannot build it: {}", problem.message));
    }
}

/// A prebuilt engine keeps the provenance that its report gives.
fn provenance(job: &Job, input: &PlanInput) -> ModelProvenance {
    let (pin, report) = match input {
        PlanInput::Sources(sources) => (sources.model.pin.as_ref(), None),
        PlanInput::Prebuilt(prebuilt) => (prebuilt.hub_pin.as_ref(), prebuilt.report.as_ref()),
    };
    let model = job.origin.to_string();
    let commit = pin.map(|pin| pin.commit.clone());
    let license = LicenseSource::find(&job.origin, commit.as_deref(), report);
    match report {
        Some(report) => ModelProvenance {
            model,
            commit: commit.or(report.commit.clone()),
            reference: report.reference.clone(),
            changes: report.changes.clone(),
            license,
        },
        None => ModelProvenance {
            model,
            commit,
            reference: job.reference.as_ref().map(Origin::to_string),
            changes: describe_changes(job),
            license,
        },
    }
}

fn describe_changes(job: &Job) -> Vec<String> {
    let mut changes = Vec::new();
    for ScaledLora { adapter: origin, scale } in &job.changes.lora {
        changes.push(format!("LoRA {origin} at scale {scale}"));
    }
    if let Some(origin) = &job.changes.prompt_tuning {
        changes.push(format!("soft prompt {origin}"));
    }
    for (key, value) in &job.changes.overrides {
        changes.push(format!("{key}: {value}"));
    }
    changes
}

fn download(job: &Job, input: &PlanInput, engine_bytes: u64) -> Download {
    let mut download = Download { total_bytes: 0, missing_bytes: 0, pins: input.pins() };
    for checkpoint in input.checkpoints() {
        download.total_bytes += checkpoint.download_bytes();
        download.missing_bytes += checkpoint.missing_bytes;
    }
    if let Some(prebuilt) = input.prebuilt()
        && !matches!(job.origin, Origin::Folder { .. })
    {
        download.total_bytes = engine_bytes;
        download.missing_bytes = if prebuilt.is_missing { engine_bytes } else { 0 };
    }
    download
}

/// Adds the calibration, the served adapters and the other replicas to what the engine itself needs.
fn host_memory(
    job: &Job,
    input: &PlanInput,
    resources: &Resources,
    calibration: Option<&CalibrationEstimate>,
) -> HostMemory {
    let engine = resources.memory;
    let replica_bytes = engine.replica_bytes.saturating_add(served_adapter_bytes(input));
    let serve_bytes = replica_bytes.saturating_mul(job.replicas() as u64);
    let calibration_bytes = calibration.map_or(0, |calibration| calibration.memory_bytes);
    let build_bytes = match (input, &resources.kind) {
        // A prebuilt engine is only run here, and not compared with a reference, so its build needs what serving does.
        (PlanInput::Prebuilt(_), PlannedKind::Embedded) => serve_bytes,
        (PlanInput::Prebuilt(_), PlannedKind::Export(_)) | (PlanInput::Sources(_), _) => {
            engine.build_bytes.max(calibration_bytes)
        }
    };
    let headroom = resources.ranks.iter().filter_map(|rank| rank.headroom_bytes).min();
    HostMemory {
        build_bytes,
        least_build_bytes: engine.least_build_bytes.max(calibration_bytes),
        serve_bytes,
        replica_limit_bytes: headroom.map(|headroom| engine.replica_bytes + headroom),
    }
}

fn served_adapter_bytes(input: &PlanInput) -> u64 {
    let PlanInput::Sources(sources) = input else { return 0 };
    let headers = sources.adapters.values().flat_map(|adapter| &adapter.parts.headers);
    headers.map(|header| FLOAT_BYTES * header.weight_count()).sum()
}

/// Returns a digest of the ordinary tokens, by which a model and its draft model are compared. Their special tokens may
/// differ. The digest takes time to compute, so a job that can have no draft gets none.
fn vocabulary_digest(job: &Job, text: Option<&TextProcessor>) -> Option<String> {
    if job.spec.serve.as_ref()?.gated_keys().is_empty() {
        return None;
    }
    let tokenizer = &text?.tokenizer;
    let mut normal_pieces = Vec::new();
    for id in 0..tokenizer.size() as u32 {
        if let Some(piece) = tokenizer.piece(id)
            && piece.kind == PieceKind::Normal
        {
            normal_pieces.push((id, &piece.spelling));
        }
    }
    Some(digest::of_value(&normal_pieces))
}
