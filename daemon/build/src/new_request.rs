//! Turns a plan into the worker's request: the recipe, and all else that the worker needs.

use std::collections::BTreeMap;

use enginery_artifact::{AutoGoal, EngineKind, Journal, Recipe};
use enginery_base::digests::DigestCache;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_compiler::gguf::TypeOverrides;
use enginery_gate::{Baseline, Eval, Limits, Skip, WINDOW_TOKENS};
use enginery_model::files::is_weights;
use enginery_model::{Files, ModelChanges, ModelKind, digest};
use enginery_plan::{CheckpointMetadata, CompileOutput, Plan, PlanInput, Sources};
use enginery_spec::Job;
use enginery_targets::tools::VendorTools;

use crate::checkpoint;
use crate::history::BuildHistory;
use crate::misread::avoid_misread_engine;
use crate::protocol::{
    CompileSource, ExportRequest, RequestedKind, ServedAdapter, ServerCheck, WorkerRequest, WorkerTask,
};
use crate::setting::BuildSetting;

/// The digest of each file of a checkpoint, by the file's name.
type FileDigests = BTreeMap<String, String>;

pub struct RequestBuilder<'a> {
    pub state: &'a StateFolder,
    pub digests: &'a DigestCache,
    pub tools: &'a VendorTools,
    pub setting: BuildSetting,
}

/// The engine that a request is for.
struct RequestedEngine {
    name: String,
    recipe: Recipe,
    /// The engine's name before this host's vendor tool has run on it.
    base_name: String,
    task: WorkerTask,
}

impl RequestBuilder<'_> {
    /// The request has no paths of checkpoint files yet. [`add_fetched_files`] adds those after the fetch.
    pub async fn build(
        &self,
        job: &Job,
        input: &PlanInput,
        plan: &Plan,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<WorkerRequest> {
        let engine = self.requested_engine(job, input, plan, history, claims, journal).await?;
        if let Some(regate) = &history.regate {
            let adapter_ids = match &engine.task {
                WorkerTask::Compile(source) => source.served_adapter_ids(),
                WorkerTask::Adopt(_) => BTreeMap::new(),
            };
            regate.require_same_engine(&engine.recipe, &adapter_ids)?;
        }
        if engine.name != engine.base_name {
            claims.add(self.state, &engine.name).await;
        }
        let kind = match engine.recipe.kind() {
            EngineKind::Embedded => RequestedKind::Embedded,
            EngineKind::Export(export) => RequestedKind::Export(Box::new(ExportRequest {
                base_engine: engine.base_name,
                recipe: engine.recipe.clone(),
                export: export.clone(),
                tool: self.tools.get(job.runtime()).cloned(),
                server_check: self.server_check(plan),
            })),
        };
        Ok(WorkerRequest {
            state: self.state.clone(),
            engine: engine.name,
            task: engine.task,
            kind,
            placement: plan.placement.clone(),
            gate_text: job.gate_text.clone(),
            limits: plan.limits.clone(),
            load: plan.load,
            serving: plan.serving,
            eval: self.eval_with_baseline(job, history, claims).await,
            rebuilt_at: history.rebuilt_at,
            needs_private_network: false,
        })
    }

    async fn requested_engine(
        &self,
        job: &Job,
        input: &PlanInput,
        plan: &Plan,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<RequestedEngine> {
        let tool_versions = plan.kind.export_summary().and_then(|export| export.tool.as_ref());
        match input {
            PlanInput::Prebuilt(prebuilt) => {
                let recipe = prebuilt.recipe_for_tool(tool_versions);
                let verdict = prebuilt.report.as_ref().map(|report| Box::new(report.verdict.clone()));
                Ok(RequestedEngine {
                    name: prebuilt.name_for_recipe(&recipe),
                    recipe,
                    base_name: prebuilt.name.clone(),
                    task: WorkerTask::Adopt(verdict),
                })
            }
            PlanInput::Sources(sources) => {
                let source = self.compile_source(job, sources, plan, history, claims, journal).await?;
                let recipe = source.recipe.with_tool(tool_versions.cloned());
                Ok(RequestedEngine {
                    name: recipe.id(),
                    recipe,
                    base_name: source.recipe.id(),
                    task: WorkerTask::Compile(Box::new(source)),
                })
            }
        }
    }

    async fn compile_source(
        &self,
        job: &Job,
        sources: &Sources,
        plan: &Plan,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<CompileSource> {
        let model_digests = self.digest_and_claim(&sources.model, claims).await?;
        let mut merged_digests = Vec::new();
        for adapter in sources.changes.adapters().collect::<Vec<_>>() {
            merged_digests.push(self.digest_and_claim(adapter, claims).await?);
        }
        let mut reference_digests = None;
        if let Some(reference) = &sources.reference {
            reference_digests = Some(self.digest_and_claim(reference, claims).await?);
        }

        let planned = planned_recipe(job, plan, model_digests, merged_digests, reference_digests.as_ref());
        let recipe = match &history.regate {
            Some(regate) => regate.released_recipe(&planned, &sources.model)?,
            None => avoid_misread_engine(planned, &plan.contents, self.state, journal),
        };
        claims.add(self.state, &recipe.id()).await;

        let mut served_adapters = Vec::new();
        for (name, adapter) in &sources.adapters {
            let adapter_recipe = recipe.for_adapter(self.digest_and_claim(adapter, claims).await?);
            claims.add(self.state, &adapter_recipe.id()).await;
            served_adapters.push(ServedAdapter {
                name: name.clone(),
                recipe: adapter_recipe,
                files: Files::default(),
            });
        }
        Ok(CompileSource {
            reference_id: reference_digests.map(|files| recipe.weights_id(&files)),
            recipe,
            contents: plan.contents.clone(),
            files: Files::default(),
            merged_adapters: ModelChanges::default(),
            served_adapters,
            reference: None,
            folders: sources.all().into_iter().filter_map(|checkpoint| checkpoint.folder.clone()).collect(),
            template: job.template.clone(),
            windows: plan.choices.windows.clone(),
        })
    }

    /// Returns the checkpoint's digests, and keeps `gc` from removing its weights from the Hub's cache.
    async fn digest_and_claim(
        &self,
        checkpoint: &CheckpointMetadata,
        claims: &Claims,
    ) -> Result<FileDigests> {
        let file_digests = checkpoint::file_digests(checkpoint, self.digests).await?;
        for (name, digest) in &file_digests {
            if checkpoint.pin.is_some() && is_weights(name) {
                claims.add(self.state, digest).await;
            }
        }
        Ok(file_digests)
    }

    fn server_check(&self, plan: &Plan) -> ServerCheck {
        if !plan.kind.export_summary().is_some_and(|export| export.served) {
            ServerCheck::Skipped
        } else if self.setting == BuildSetting::MultiNodePod {
            ServerCheck::OnLeader
        } else {
            ServerCheck::InWorker
        }
    }

    /// The current release is the baseline, if it can be one.
    async fn eval_with_baseline(&self, job: &Job, history: &BuildHistory, claims: &Claims) -> Option<Eval> {
        let mut eval = enginery_plan::eval(job)?;
        if let Some(release) = &history.release
            && release.can_be_baseline()
        {
            claims.add(self.state, &release.engine).await;
            eval.baseline = Some(Baseline {
                engine: release.engine.clone(),
                sha256: release.engine_sha256.clone(),
                folder: self.state.engine(&release.engine),
                kv_cache: release.load.kv_cache,
            });
        }
        Some(eval)
    }
}

/// Returns the recipe of the engine before any vendor's tool has run.
fn planned_recipe(
    job: &Job,
    plan: &Plan,
    model: FileDigests,
    merged_adapters: Vec<FileDigests>,
    reference: Option<&FileDigests>,
) -> Recipe {
    let choices = &plan.choices;
    let (precision, types, export) = match &choices.output {
        CompileOutput::Unchanged => (None, TypeOverrides::new(), None),
        CompileOutput::Gguf { precision, types } => (Some(*precision), types.clone(), None),
        CompileOutput::Export { export, .. } => (None, TypeOverrides::new(), Some((**export).clone())),
    };
    let mut rounding = choices.rounding.clone();
    if let Some(rounding) = &mut rounding
        && let Some(AutoGoal::Gate(digest)) = &mut rounding.goal
    {
        *digest = gate_goal_digest(job, plan, reference);
    }
    let changes = ModelChanges {
        long_context: choices.long_context,
        prediction_layer: choices.prediction_layer,
        ..job.changes.with_adapters(merged_adapters)
    };
    Recipe::new(model, job.template.as_deref(), precision)
        .with_changes(changes)
        .with_rounding(types, rounding)
        .with_export(export)
        .with_derived_text(choices.derives_text)
        .with_tool(None)
}

/// Digests what decides which engine is the smallest that passes the gate. Engine ids depend on the digest, so any
/// change to the tuple changes them.
fn gate_goal_digest(job: &Job, plan: &Plan, reference: Option<&FileDigests>) -> String {
    let Limits { max_kl, max_kl_p99, min_top1, tokens, .. } = &plan.limits;
    let min_top1 = if plan.limits.applies(Skip::Top1) { Some(min_top1) } else { None };
    let text = (&job.gate_text, tokens, plan.load.sequence_length.min(WINDOW_TOKENS));
    if plan.limits.model_kind() == ModelKind::Reranker {
        let max_score_error = plan.limits.applies(Skip::Scores).then_some(plan.limits.max_score_error);
        let min_order = plan.limits.applies(Skip::Order).then_some(plan.limits.min_order);
        return digest::of_value(&(max_score_error, min_order, text, reference));
    }
    digest::of_value(&(max_kl, max_kl_p99, min_top1, text, plan.load.kv_cache, reference))
}

/// Puts the paths of the checkpoints' files into the request, once they are fetched.
pub fn add_fetched_files(request: &mut WorkerRequest, input: &PlanInput) {
    let (WorkerTask::Compile(source), PlanInput::Sources(sources)) = (&mut request.task, input) else {
        return;
    };
    source.files = sources.model.parts.files.clone();
    source.merged_adapters = sources.merged_adapter_files();
    for (adapter, checkpoint) in source.served_adapters.iter_mut().zip(sources.adapters.values()) {
        adapter.files = checkpoint.parts.files.clone();
    }
    source.reference = sources.reference.as_ref().map(|reference| reference.parts.files.clone());
}
