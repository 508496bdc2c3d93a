//! Takes a job from its spec to a report. It reuses an earlier report if one is still valid, and else runs a worker.

use enginery_artifact::{ArtifactStore, BuildEvent, Journal, Report};
use enginery_base::child::ChildProcess;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_plan::{Plan, PlanInput, prefix_with_key};
use enginery_spec::{Job, RuntimeKind};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::capacity::{Capacity, DiskNeeds, Reservation};
use crate::fetcher::Fetcher;
use crate::history::BuildHistory;
use crate::new_report::new_report;
use crate::new_request::{RequestBuilder, add_fetched_files};
use crate::planner::Planner;
use crate::prebuilt::stored;
use crate::protocol::{WorkerMessage, WorkerRequest, WorkerResult};
use crate::report_cache::ReportCache;
use crate::setting::BuildSetting;

pub struct EngineBuilder<'a> {
    pub state: &'a StateFolder,
    pub artifacts: Option<&'a ArtifactStore>,
    pub setting: BuildSetting,
    pub capacity: &'a Capacity,
    pub worker_permits: &'a Semaphore,
    pub planner: Planner<'a>,
    pub fetcher: Fetcher<'a>,
    pub requests: RequestBuilder<'a>,
    pub reports: ReportCache<'a>,
}

impl EngineBuilder<'_> {
    /// Builds the job's engine and, if that passes, its draft.
    pub async fn build(
        &self,
        job: &Job,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        if let Some(report) = self.reuse_passed_build(job, history, claims, journal).await {
            return Ok(report);
        }
        let mut report = self.build_engine(job, history, claims, journal).await?;
        if report.verdict.passed
            && let Some(draft_job) = job.draft_job()
        {
            let built = self.build_draft(&draft_job, history, claims, journal).await;
            let draft_report = built.map_err(prefix_with_key("serve.draft"))?;
            report.attached.draft = Some(draft_report.to_draft_for(&report));
            report.steps.extend(journal.end_step().pop());
        }
        Ok(report)
    }

    /// Returns the report of an earlier build of the same spec and sources, if its engines are intact. This needs no
    /// checkpoint.
    async fn reuse_passed_build(
        &self,
        job: &Job,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Option<Report> {
        let report = history.passed.as_ref()?;
        let may_have_changed = match job.runtime().kind() {
            // The result of `validate.eval` depends on the current release.
            RuntimeKind::Embedded => job.cases.is_some(),
            // The result of an export depends on the vendor's tool.
            RuntimeKind::Export => true,
        };
        if may_have_changed {
            return None;
        }
        journal.begin_step("plan");
        for name in report.folders() {
            claims.add(self.state, name).await;
        }
        if !self.reports.engines_are_intact(report, journal).await {
            return None;
        }
        let mut report = report.clone();
        if let Some(pin) = history.pins.get(&job.origin.to_string()) {
            report.commit = Some(pin.commit.clone());
        }
        Some(report)
    }

    /// Builds one engine with its adapters, but without the job's draft.
    async fn build_engine(
        &self,
        job: &Job,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        let (mut located, mut plan) = self.planner.plan(job, &history.pins, claims, journal).await?;
        if let Some(regate) = &history.regate {
            regate.adjust_plan(job, &mut plan)?;
        }
        // If the engine spans several nodes, this one is not expected to have all the devices.
        if self.setting != BuildSetting::MultiNodePod
            && let Some(problem) = &plan.host_problem
        {
            return Err(problem.clone().into());
        }
        log_plan(&plan, journal);
        let mut request = self.requests.build(job, &located.input, &plan, history, claims, journal).await?;
        request.needs_private_network = self.planner.needs_private_network(&plan);
        // The commits are pinned only after the plan has succeeded. Otherwise a job whose plan failed would stay on the
        // faulty commit, and never see a corrected model.
        for pin in located.input.pins() {
            journal.send(BuildEvent::Pinned(pin));
        }

        let report_key = request.report_key();
        if let Some(report) = self.reports.find(&report_key, job, &plan, journal).await {
            located.input.confirm_unchanged()?;
            return Ok(report);
        }
        self.restore_from_store(&request, &located.input, &plan, history, journal).await?;
        let _reservation = self.reserve(job, &request, &located.input, &plan)?;
        self.fetcher.fetch(&mut located, &plan, journal).await?;
        let _permit = self.wait_for_worker_permit(journal).await;
        // Another job with the same recipe may have finished in the meantime.
        if let Some(report) = self.reports.find(&report_key, job, &plan, journal).await {
            located.input.confirm_unchanged()?;
            return Ok(report);
        }

        add_fetched_files(&mut request, &located.input);
        let result = run_worker(&request, journal).await;
        // If a checkpoint has changed, that is the likely cause of any error of the worker's, so it is reported first.
        located.input.confirm_unchanged()?;
        let report = new_report(job, plan, result?, journal.end_step());
        if !report.is_adopted() {
            report.save_with_engine(&self.state.engine(&report.engine))?;
        }
        if report.verdict.passed {
            self.reports.store(&report_key, &report)?;
        }
        Ok(report)
    }

    /// Builds the draft as one step of the job's build. The draft's own steps are not shown.
    async fn build_draft(
        &self,
        draft: &Job,
        history: &BuildHistory,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        journal.begin_step("draft");
        let history = BuildHistory {
            pins: history.pins.clone(),
            rebuilt_at: history.rebuilt_at,
            ..BuildHistory::default()
        };
        let build = |draft_journal: Journal| async move {
            self.build_engine(draft, &history, claims, &draft_journal).await
        };
        let report = Journal::run(build, |mut events| async move {
            while let Some(event) = events.recv().await {
                match event {
                    BuildEvent::Log(line) => journal.log(format!("draft: {line}")),
                    BuildEvent::Pinned(_) | BuildEvent::Progress(_) => journal.send(event),
                    BuildEvent::Began(_) | BuildEvent::Ended(_) => {}
                    // A draft model cannot change a reply, so a misread one is no reason to stop serving a release.
                    BuildEvent::Misread { .. } => {}
                }
            }
        })
        .await?;
        match report.verdict.refusal() {
            Some(problem) => Err(problem.into()),
            None => Ok(report),
        }
    }

    /// A pod starts without engines. If the artifact store has the requested one, the pod need only gate it.
    async fn restore_from_store(
        &self,
        request: &WorkerRequest,
        input: &PlanInput,
        plan: &Plan,
        history: &BuildHistory,
        journal: &Journal,
    ) -> Result<()> {
        let (BuildSetting::Pod | BuildSetting::MultiNodePod, Some(store), PlanInput::Sources(_)) =
            (self.setting, self.artifacts, input)
        else {
            return Ok(());
        };
        // When a release is gated again, its engine is taken even if it was compiled from a misread config.
        let expected = if history.regate.is_some() { None } else { Some(&plan.contents) };
        stored::fetch_by_id(store, &request.engine, expected, self.state, journal).await
    }

    fn reserve(
        &self,
        job: &Job,
        request: &WorkerRequest,
        input: &PlanInput,
        plan: &Plan,
    ) -> Result<Reservation<'_>> {
        let is_served_here = self.setting == BuildSetting::Daemon && job.spec.serve.is_some();
        let memory_bytes =
            if is_served_here { plan.memory.peak_bytes() } else { plan.memory.least_build_bytes };
        let mut disk_needs = DiskNeeds::for_build(input, plan);
        if self.state.engine(&request.engine).exists() {
            disk_needs.state_bytes = 0;
        }
        self.capacity.reserve(disk_needs, memory_bytes)
    }

    async fn wait_for_worker_permit(&self, journal: &Journal) -> SemaphorePermit<'_> {
        if let Ok(permit) = self.worker_permits.try_acquire() {
            return permit;
        }
        journal.begin_step("queue");
        self.worker_permits.acquire().await.expect("the semaphore is never closed")
    }
}

fn log_plan(plan: &Plan, journal: &Journal) {
    journal.log(format!("{}: {}", plan.provenance.model, plan.contents.summary));
    journal.log(format!("the engine will be {}", plan.describe_size()));
    for warning in &plan.warnings {
        journal.log(format!("warning: {warning}"));
    }
}

/// Starts a worker process, and copies its progress into the journal until it ends.
async fn run_worker(request: &WorkerRequest, journal: &Journal) -> Result<WorkerResult> {
    let stderr_journal = journal.clone();
    let mut child =
        ChildProcess::start("build", &["worker".as_ref()], request, move |line| stderr_journal.log(line))
            .await?;
    loop {
        match child.receive().await? {
            WorkerMessage::Step(name) => journal.begin_step(&name),
            WorkerMessage::PeakMemory(bytes) => journal.set_peak_memory(bytes),
            WorkerMessage::Progress { done, total } => journal.progress(done, total),
            WorkerMessage::Log(line) => journal.log(line),
            WorkerMessage::End(result) => {
                child.stop().await;
                return result.map(|result| *result);
            }
        }
    }
}
