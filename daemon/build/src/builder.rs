//! The entry point for builds. It holds what concurrent builds share, and hands each step to the type that does it.

use std::sync::Arc;

use enginery_artifact::{Artifacts, Journal, Report};
use enginery_base::digests::Digests;
use enginery_base::error::Result;
use enginery_base::host;
use enginery_base::state::State;
use enginery_base::state::claims::Claims;
use enginery_hub::{Hub, Ledger};
use enginery_plan::Plan;
use enginery_spec::Job;
use enginery_targets::devices::Catalog;
use enginery_targets::tools::Tools;
use tokio::sync::Semaphore;

use crate::capacity::{Capacity, DiskNeeds};
use crate::device;
use crate::engine_builder::EngineBuilder;
use crate::fetcher::Fetcher;
use crate::history::History;
use crate::new_request::RequestBuilder;
use crate::planner::{LocatedInput, Planner};
use crate::publish::Publisher;
use crate::report_cache::ReportCache;
use crate::setting::Setting;

/// Downloads have a limit of their own, so that one that stalls holds up no compile.
const PARALLEL_DOWNLOADS: usize = 4;

pub struct Builder {
    pub state: State,
    pub hub: Arc<Hub>,
    pub tools: Tools,
    pub catalog: Arc<Catalog>,
    pub artifacts: Option<Artifacts>,
    pub digests: Digests,
    pub setting: Setting,
    /// Whether pods run the builds and replicas that it plans, so that this host's network does not matter.
    pub uses_pods: bool,
    capacity: Capacity,
    download_permits: Semaphore,
    /// These limit the plans and digests in this process, because a thousand at once would take all memory.
    reader_permits: Semaphore,
    worker_permits: Semaphore,
}

impl Builder {
    pub fn new(
        state: State,
        parallel_builds: usize,
        artifacts: Option<Artifacts>,
        catalog: Catalog,
    ) -> Result<Self> {
        // A bad value of the variable fails here, and not in each build.
        device::is_gpu_allowed()?;
        state.make_private()?;
        let digests = Digests::new(state.cache("digests"));
        let hub = Arc::new(Hub::from_environment(digests.clone(), Ledger::new(&state))?);
        Ok(Self {
            capacity: Capacity::new(hub.cache.path(), state.path()),
            hub,
            tools: Tools::default(),
            catalog: catalog.into(),
            state,
            artifacts,
            digests,
            setting: Setting::Command,
            uses_pods: false,
            download_permits: Semaphore::new(PARALLEL_DOWNLOADS),
            reader_permits: Semaphore::new(host::readers()),
            worker_permits: Semaphore::new(parallel_builds),
        })
    }

    /// Locates the job's model and plans its engine, without reading any weights.
    pub async fn plan(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(LocatedInput, Plan)> {
        self.planner().plan(job, &history.pins, claims, journal).await
    }

    /// Fetches the weights for a later build.
    pub async fn fetch_only(&self, located: &mut LocatedInput, plan: &Plan, journal: &Journal) -> Result<()> {
        let _reservation = self.capacity.reserve(DiskNeeds::for_fetch(&located.input, plan), 0)?;
        self.fetcher().prefetch(located, plan, journal).await
    }

    /// Builds and gates the job's engine, and publishes it if the spec says so. An engine that the gate refuses still
    /// gives a report; an error means that there is none. `claims` gets what the build uses and what it makes.
    pub async fn build(
        &self,
        job: &Job,
        history: History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        if job.spec.publish.is_some() {
            self.hub.may_upload()?;
        }
        let mut report = self.engine_builder().build(job, &history, claims, journal).await?;
        report.published = None;
        if let Some(destination) = &job.spec.publish
            && report.verdict.passed
        {
            let publisher = Publisher { state: &self.state, hub: &self.hub, job, destination, journal };
            report.published = Some(publisher.publish(&report).await?);
            // A reused report may have the step of an earlier upload.
            report.steps.retain(|step| step.name != "publish");
            report.steps.extend(journal.finish().pop());
        }
        Ok(report)
    }

    fn planner(&self) -> Planner<'_> {
        Planner {
            state: &self.state,
            hub: &self.hub,
            artifacts: self.artifacts.as_ref(),
            tools: &self.tools,
            catalog: &self.catalog,
            uses_pods: self.uses_pods,
            capacity: &self.capacity,
            download_permits: &self.download_permits,
            reader_permits: &self.reader_permits,
        }
    }

    fn fetcher(&self) -> Fetcher<'_> {
        Fetcher { state: &self.state, hub: &self.hub, download_permits: &self.download_permits }
    }

    fn engine_builder(&self) -> EngineBuilder<'_> {
        let state = &self.state;
        EngineBuilder {
            state,
            artifacts: self.artifacts.as_ref(),
            setting: self.setting,
            capacity: &self.capacity,
            worker_permits: &self.worker_permits,
            planner: self.planner(),
            fetcher: self.fetcher(),
            requests: RequestBuilder {
                state,
                digests: &self.digests,
                tools: &self.tools,
                setting: self.setting,
            },
            reports: ReportCache { state, reader_permits: &self.reader_permits },
        }
    }
}
