//! Locates a job's model, and has its engine planned for this host.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::engine::PinnedManifest;
use enginery_artifact::{ArtifactStore, HubPin, Journal, engine};
use enginery_base::error::Result;
use enginery_base::host;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_hub::Hub;
use enginery_model::Files;
use enginery_plan::{Plan, PlanInput, PlannedKind, prefix_with_key};
use enginery_spec::{EnginePin, Job, Origin};
use enginery_targets::devices::DeviceCatalog;
use enginery_targets::network;
use enginery_targets::tools::VendorTools;
use tokio::sync::Semaphore;

use crate::capacity::Capacity;
use crate::host_info::{gather_host_info, tool_versions};
use crate::prebuilt::{self, EngineLocation, PendingCopy};
use crate::sources::SourceLocator;

pub struct Planner<'a> {
    pub state: &'a StateFolder,
    pub hub: &'a Arc<Hub>,
    pub artifacts: Option<&'a ArtifactStore>,
    pub tools: &'a VendorTools,
    pub catalog: &'a Arc<DeviceCatalog>,
    pub uses_pods: bool,
    pub capacity: &'a Capacity,
    pub download_permits: &'a Semaphore,
    pub reader_permits: &'a Semaphore,
}

/// A model whose metadata is here, and whose weights are yet to be fetched.
pub struct LocatedInput {
    pub input: PlanInput,
    /// Set for a prebuilt engine that is not in the state folder yet.
    pub(crate) pending_copy: Option<PendingCopy>,
}

impl Planner<'_> {
    /// `pins` are the commits that earlier builds resolved, by origin.
    pub async fn plan(
        &self,
        job: &Job,
        pins: &BTreeMap<String, HubPin>,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(LocatedInput, Plan)> {
        journal.begin_step("plan");
        let (located, mut plan) = self.plan_engine(job, pins, claims, journal).await?;
        if let Some(draft_job) = job.draft_job() {
            let planned = self.plan_engine(&draft_job, pins, claims, journal).await;
            let (_, draft_plan) = planned.map_err(prefix_with_key("serve.draft"))?;
            plan.add_draft(job, &draft_plan)?;
        }
        if self.needs_private_network(&plan) {
            network::require_private().await?;
        }
        let shortages = self.capacity.shortages(&located.input, &plan);
        plan.warnings.extend(shortages);
        if (plan.memory.least_build_bytes..plan.memory.peak_bytes()).contains(&host::total_memory()) {
            let warning = "this host can still build it, with `enginery build` or `serve: false`: \
                the gate then reads the engine from disk as it runs";
            plan.warnings.push(warning.into());
        }
        Ok((located, plan))
    }

    /// Whether the build starts ranks or a vendor's program outside a pod. Those programs accept connections without an
    /// API key, so they need a private network.
    pub fn needs_private_network(&self, plan: &Plan) -> bool {
        let starts_listener = match &plan.kind {
            PlannedKind::Embedded => plan.placement.has_cpu_ranks(),
            PlannedKind::Export(export) => {
                let runs_tool = export.summary.tool.is_some() && export.tool_needs.is_some();
                export.summary.served || runs_tool
            }
        };
        starts_listener && !self.uses_pods
    }

    /// Plans one engine, without the job's draft.
    async fn plan_engine(
        &self,
        job: &Job,
        pins: &BTreeMap<String, HubPin>,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(LocatedInput, Plan)> {
        let located = self.locate(job, pins.clone(), claims, journal).await?;
        let _permit = self.reader_permits.acquire().await;
        let tool = self.tools.get(job.runtime()).cloned();
        let versions = tool_versions(tool.as_ref(), job.runtime()).await;
        let job = job.clone();
        let catalog = self.catalog.clone();
        let planning = tokio::task::spawn_blocking(move || {
            let host_info = gather_host_info(&job, catalog, tool, versions);
            let plan = enginery_plan::plan(&job, &located.input, &host_info)?;
            Ok((located, plan))
        });
        planning.await?
    }

    async fn locate(
        &self,
        job: &Job,
        mut pins: BTreeMap<String, HubPin>,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<LocatedInput> {
        let Some((pin, location)) = self.find_prebuilt(job, &mut pins, journal).await? else {
            let sources = SourceLocator { hub: self.hub, pins: &pins, journal }.locate_all(job).await?;
            return Ok(LocatedInput { input: PlanInput::Sources(sources.into()), pending_copy: None });
        };
        let _permit = self.download_permits.acquire().await;
        let (prebuilt, pending_copy) = prebuilt::locate(pin, location, job, self.state, claims).await?;
        Ok(LocatedInput { input: PlanInput::Prebuilt(prebuilt.into()), pending_copy })
    }

    /// Returns `None` if the job's model is a checkpoint or a ready GGUF. A revision that had to be resolved to find
    /// that out is added to `pins`.
    async fn find_prebuilt(
        &self,
        job: &Job,
        pins: &mut BTreeMap<String, HubPin>,
        journal: &Journal,
    ) -> Result<Option<(EnginePin, EngineLocation)>> {
        match &job.origin {
            Origin::Folder { path, file, .. } => {
                if file.is_some() || !Files::in_folder(path).is_ok_and(|files| engine::is_engine(&files)) {
                    return Ok(None);
                }
                let PinnedManifest { pin, manifest } = PinnedManifest::read(path)?;
                if manifest.is_checkpoint_for(job.runtime()) {
                    return Ok(None);
                }
                Ok(Some((pin, EngineLocation::Folder(path.clone()))))
            }
            Origin::Hub { .. } => {
                let pin = SourceLocator { hub: self.hub, pins, journal }.pin(&job.origin).await?;
                pins.insert(job.origin.to_string(), pin.clone());
                EngineLocation::find_on_hub(pin, job, self.hub, journal).await
            }
            Origin::Engine(pin) => {
                let location = match self.artifacts {
                    Some(store) => EngineLocation::Store(store.clone()),
                    None => EngineLocation::NoStore,
                };
                Ok(Some((pin.clone(), location)))
            }
        }
    }
}
