//! From a plan to the worker's order: the recipe, and all else that the worker is told.

use std::collections::BTreeMap;

use enginery_artifact::{Goal, Recipe};
use enginery_base::error::Result;
use enginery_base::state::claims::Claims;
use enginery_gate::{Baseline, Eval, Limits, Skip, WINDOW};
use enginery_model::files::is_weights;
use enginery_model::{Changes, Files, digest};
use enginery_plan::{Choices, Input, Plan};
use enginery_spec::Job;

use crate::attached::Adapter;
use crate::earlier::avoiding_misread;
use crate::export::Vendor;
use crate::worker::{Order, Source, Work};
use crate::{Builder, History, Setting, checkpoint};

impl Builder {
    /// A checkpoint's files are filled in once they are fetched.
    pub(super) async fn order(
        &self,
        job: &Job,
        input: &Input,
        plan: &Plan,
        history: &History,
        claims: &Claims,
    ) -> Result<Order> {
        let tool = plan.export.as_ref().and_then(|export| export.tool.clone());
        // The engine before any tool of this host, and the one after it, with its recipe.
        let (bare, engine, recipe, work) = match input {
            Input::Prebuilt(prebuilt) => {
                let (engine, recipe) = prebuilt.for_tool(tool);
                (
                    prebuilt.name.clone(),
                    engine,
                    recipe,
                    Work::Adopt(prebuilt.report.clone().map(|report| report.verdict.into())),
                )
            }
            Input::Sources(sources) => {
                let mut digests = Vec::new();
                for checkpoint in sources.all() {
                    let files = checkpoint::digests(checkpoint, &self.digests).await?;
                    for (_, digest) in
                        files.iter().filter(|(name, _)| is_weights(name) && checkpoint.pin.is_some())
                    {
                        claims.add(&self.state, digest).await;
                    }
                    digests.push(files);
                }
                let unmerged = digests.split_off(digests.len() - sources.adapters.len());
                let reference = digests.pop_if(|_| sources.reference.is_some());
                let Choices {
                    precision, long_context, types, mut tuning, windows, export, derives_text, ..
                } = plan.choices.clone();
                if let Some(Goal::Gate(gate)) = tuning.as_mut().and_then(|tuning| tuning.goal.as_mut()) {
                    let (Limits { max_kl, max_kl_p99, min_top1, tokens, .. }, load) =
                        (&plan.limits, plan.load);
                    let top1 = plan.limits.applies(Skip::Top1).then_some(min_top1);
                    let text = (&job.gate_text, tokens, load.sequence_length.min(WINDOW));
                    *gate = digest::of_value(&(max_kl, max_kl_p99, top1, text, load.kv_cache, &reference));
                }
                let changes = Changes { long_context, ..job.changes.with(digests.split_off(1)) };
                let recipe = Recipe::new(digests.remove(0), job.template.as_deref(), precision)
                    .with(changes)
                    .tuned(types, tuning)
                    .exported(export.map(|(export, _)| export))
                    .deriving_text(derives_text)
                    .with_tool(None);
                let recipe = match &history.regate {
                    Some(regate) => regate.recipe_for(&recipe, sources.model.pin.is_some())?,
                    None => avoiding_misread(recipe, &plan.contents, &self.state),
                };
                claims.add(&self.state, &recipe.id()).await;
                let mut adapters = Vec::new();
                for (name, files) in sources.adapters.keys().zip(unmerged) {
                    let recipe = recipe.of_adapter(files);
                    claims.add(&self.state, &recipe.id()).await;
                    adapters.push(Adapter { name: name.clone(), recipe, files: Files::default() });
                }
                let source = Source {
                    unmerged: adapters,
                    reference_id: reference.map(|files| recipe.weights_id(&files)),
                    recipe,
                    contents: plan.contents.clone(),
                    files: Files::default(),
                    adapters: Changes::default(),
                    reference: None,
                    folders: sources
                        .all()
                        .into_iter()
                        .filter_map(|checkpoint| checkpoint.folder.clone())
                        .collect(),
                    template: job.template.clone(),
                    windows,
                };
                let recipe = source.recipe.with_tool(tool);
                (source.recipe.id(), recipe.id(), recipe, Work::Compile(source.into()))
            }
        };
        if let Some(regate) = &history.regate {
            let mut adapters = BTreeMap::new();
            if let Work::Compile(source) = &work {
                adapters.extend(source.unmerged.iter().map(|own| (own.name.clone(), own.recipe.id())));
            }
            regate.require_same(&recipe, &adapters)?;
        }
        if engine != bare {
            claims.add(&self.state, &engine).await;
        }
        let spans_nodes = self.setting == Setting::SpanningPod;
        let vendor = plan.export.as_ref().map(|export| Vendor {
            bare,
            recipe,
            tool: self.tools.get(job.runtime()).cloned(),
            serves: export.served && !spans_nodes,
            serves_later: export.served && spans_nodes,
        });
        let mut eval = enginery_plan::eval(job);
        if let Some((Eval { baseline, .. }, release)) =
            eval.as_mut().zip(history.release.as_ref().filter(|release| release.export.is_none()))
        {
            claims.add(&self.state, &release.engine).await;
            *baseline = Some(Baseline {
                engine: release.engine.clone(),
                sha256: release.engine_sha256.clone(),
                folder: self.state.engine(&release.engine),
                kv_cache: release.load.kv_cache,
            });
        }
        let (state, gate_text, limits) = (self.state.clone(), job.gate_text.clone(), plan.limits.clone());
        Ok(Order {
            state,
            engine,
            work,
            placement: plan.placement.clone(),
            vendor,
            gate_text,
            limits,
            load: plan.load,
            serving: plan.serving,
            eval,
            rebuilt_at: history.rebuilt_at,
            needs_private_network: self.needs_private_network(plan),
        })
    }
}
