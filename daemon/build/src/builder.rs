//! The entry point for builds. It holds what concurrent builds share, and hands each step to the type that does it.

use enginery_artifact::{Journal, Report};
use enginery_base::error::Result;
use enginery_base::host;
use enginery_base::state::claims::Claims;
use enginery_plan::Plan;
use enginery_spec::Job;
use tokio::sync::Semaphore;

use crate::capacity::{Capacity, DiskNeeds};
use crate::config::BuildConfig;
use crate::engine_builder::EngineBuilder;
use crate::fetcher::Fetcher;
use crate::history::BuildHistory;
use crate::new_request::RequestBuilder;
use crate::planner::{LocatedInput, Planner};
use crate::publish::Publisher;
use crate::report_cache::ReportCache;

/// Downloads have a limit of their own, so that one that stalls holds up no compile.
const PARALLEL_DOWNLOADS: usize = 4;

pub struct Builder {
    config: BuildConfig,
    capacity: Capacity,
    download_permits: Semaphore,
    /// These permits limit how many plans and digests this process computes at once, because a thousand would take all
    /// memory.
    reader_permits: Semaphore,
    worker_permits: Semaphore,
}

impl Builder {
    pub fn new(config: BuildConfig, parallel_builds: usize) -> Self {
        Self {
            capacity: Capacity::new(config.hub.cache.path(), config.state.path()),
            config,
            download_permits: Semaphore::new(PARALLEL_DOWNLOADS),
            reader_permits: Semaphore::new(host::max_concurrent_reads()),
            worker_permits: Semaphore::new(parallel_builds),
        }
    }

    /// Locates the job's model and plans its engine, without reading any weights.
    pub async fn plan(
        &self,
        job: &Job,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(LocatedInput, Plan)> {
        self.planner().plan(job, &history.pins, claims, journal).await
    }

    /// Fetches the weights for a later build.
    pub async fn fetch_only(&self, located: &mut LocatedInput, plan: &Plan, journal: &Journal) -> Result<()> {
        // A fetch needs disk space, but no memory to speak of.
        let _reservation = self.capacity.reserve(DiskNeeds::for_fetch(&located.input, plan), 0)?;
        self.fetcher().prefetch(located, plan, journal).await
    }

    /// Builds and gates the job's engine, and publishes it if the spec says so. An engine that the gate refuses still
    /// gives a report; an error means that there is none. What the build uses and makes is added to `claims`, which
    /// keeps `gc` from removing it.
    pub async fn build(
        &self,
        job: &Job,
        history: BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        if job.spec.publish.is_some() {
            self.config.hub.check_can_upload()?;
        }
        let mut report = self.engine_builder().build(job, &history, claims, journal).await?;
        report.published = None;
        if let Some(destination) = &job.spec.publish
            && report.verdict.passed
        {
            let publisher =
                Publisher { state: &self.config.state, hub: &self.config.hub, job, destination, journal };
            report.published = Some(publisher.publish(&report).await?);
            // A reused report may have the step of an earlier upload.
            report.steps.retain(|step| step.name != "publish");
            report.steps.extend(journal.end_step().pop());
        }
        Ok(report)
    }

    fn planner(&self) -> Planner<'_> {
        Planner {
            state: &self.config.state,
            hub: &self.config.hub,
            artifacts: self.config.artifacts.as_ref(),
            tools: &self.config.tools,
            catalog: &self.config.catalog,
            uses_pods: self.config.uses_pods,
            capacity: &self.capacity,
            download_permits: &self.download_permits,
            reader_permits: &self.reader_permits,
        }
    }

    fn fetcher(&self) -> Fetcher<'_> {
        Fetcher { state: &self.config.state, hub: &self.config.hub, download_permits: &self.download_permits }
    }

    fn engine_builder(&self) -> EngineBuilder<'_> {
        let state = &self.config.state;
        EngineBuilder {
            state,
            artifacts: self.config.artifacts.as_ref(),
            setting: self.config.setting,
            capacity: &self.capacity,
            worker_permits: &self.worker_permits,
            planner: self.planner(),
            fetcher: self.fetcher(),
            requests: RequestBuilder {
                state,
                digests: &self.config.digests,
                tools: &self.config.tools,
                setting: self.config.setting,
            },
            reports: ReportCache { state, reader_permits: &self.reader_permits },
        }
    }
}
