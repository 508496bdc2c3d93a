//! One attempt at a job: plan, fetch, compile, validate. It knows nothing of SQLite.

mod attached;
pub mod checkpoint;
mod compile;
pub mod device;
mod earlier;
pub mod export;
mod license;
mod new_report;
mod opened;
mod order;
pub mod out;
pub mod prebuilt;
mod publish;
mod room;
pub mod show;
mod sources;
mod tune;
pub mod worker;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use enginery_artifact::{Artifacts, Draft, Event, Journal, Pin, Report, engine};
use enginery_base::child::Child;
use enginery_base::digests::Digests;
use enginery_base::error::Result;
use enginery_base::host;
use enginery_base::state::claims::Claims;
use enginery_base::state::{State, write_whole};
use enginery_hub::{Hub, Ledger};
use enginery_model::{Files, Problem};
use enginery_plan::{Input, Plan, Site, within};
use enginery_spec::{Job, Origin};
use enginery_targets::devices::Catalog;
use enginery_targets::network;
use enginery_targets::tools::Tools;
use tokio::sync::Semaphore;

pub use self::earlier::Regate;
use self::new_report::new_report;
pub use self::prebuilt::stored;
use self::prebuilt::{PendingCopy, Place};
use self::room::Room;
use self::worker::{Message, Order, Work};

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
    room: Room,
    downloads: Semaphore,
    /// For plans and digests in this process: a thousand at once would take all memory.
    readers: Semaphore,
    workers: Semaphore,
}

/// Where a builder works.
#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Command,
    /// What it builds is then served on this host.
    Daemon,
    /// Its state folder starts empty, and earlier engines are in the artifact store.
    Pod,
    /// Such a pod, for an engine that one node cannot run.
    SpanningPod,
}

/// What a job's history adds to its spec.
#[derive(Default)]
pub struct History {
    /// By origin.
    pub pins: BTreeMap<String, Pin>,
    /// When a rebuild was last asked for. No report from before then is used again.
    pub rebuilt_at: Option<i64>,
    /// Of the current release, which `validate.eval` compares with.
    pub release: Option<Arc<Report>>,
    /// Of an earlier build of this very goal, as when a commit is reverted.
    pub passed: Option<Report>,
    pub regate: Option<Regate>,
}

impl Builder {
    pub fn new(
        state: State,
        parallel_builds: usize,
        artifacts: Option<Artifacts>,
        catalog: Catalog,
    ) -> Result<Self> {
        device::is_allowed()?;
        state.make_private()?;
        let digests = Digests::new(state.cache("digests"));
        Ok(Self {
            hub: Hub::from_environment(digests.clone(), Ledger::new(&state))?.into(),
            tools: Tools::default(),
            catalog: catalog.into(),
            state,
            artifacts,
            digests,
            setting: Setting::Command,
            uses_pods: false,
            room: Room::default(),
            downloads: Semaphore::new(PARALLEL_DOWNLOADS),
            readers: Semaphore::new(host::readers()),
            workers: Semaphore::new(parallel_builds),
        })
    }

    /// Reads no checkpoint's weights.
    pub async fn plan(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(Located, Plan)> {
        journal.step("plan");
        let (located, mut plan) = self.plan_engine(job, history, claims, journal).await?;
        if let Some(draft) = job.draft_job() {
            let planned = self.plan_engine(&draft, history, claims, journal).await;
            plan.add_draft(job, &planned.map_err(within("serve.draft"))?.1)?;
        }
        if self.needs_private_network(&plan) {
            network::require_private().await?;
        }
        plan.warnings.extend(self.room.shortages(&self.needs(&located.input, &plan), plan.peak_memory()));
        if (plan.least_memory_bytes..plan.peak_memory()).contains(&host::memory()) {
            plan.warnings.push("this host can still build it, with `enginery build` or `serve: false`: the gate then reads the engine from disk as it runs".into());
        }
        Ok((located, plan))
    }

    /// Whether the build starts ranks or a vendor's program outside a pod.
    fn needs_private_network(&self, plan: &Plan) -> bool {
        let starts_listener = match &plan.export {
            None => plan.placement.has_cpu_ranks(),
            Some(export) => export.served || (export.tool.is_some() && plan.tool.is_some()),
        };
        starts_listener && !self.uses_pods
    }

    async fn plan_engine(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(Located, Plan)> {
        let located = self.locate(job, history, claims, journal).await?;
        let (_turn, job, mut site) =
            (self.readers.acquire().await, job.clone(), Site { catalog: self.catalog.clone(), tool: None });
        if let Some(tool) = self.tools.get(job.runtime()) {
            let versions = tool
                .versions(job.runtime())
                .await
                .map_err(|error| Problem::new(error.to_string(), error.hint()));
            site.tool = Some((tool.clone(), versions));
        }
        tokio::task::spawn_blocking(move || {
            Plan::new(&job, &located.input, &site).map(|plan| (located, plan))
        })
        .await?
    }

    async fn locate(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Located> {
        let mut pins = history.pins.clone();
        let found = match &job.origin {
            Origin::Folder { path, file: None, .. }
                if Files::in_folder(path).is_ok_and(|files| engine::is_engine(&files)) =>
            {
                let (pin, manifest) = engine::pin(path)?;
                (!manifest.is_checkpoint_for(job.runtime())).then(|| (pin, Place::Folder(path.clone())))
            }
            Origin::Folder { .. } => None,
            Origin::Hub { .. } => {
                let pin = sources::pin(&job.origin, &pins, &self.hub, journal).await?;
                pins.insert(job.origin.to_string(), pin.clone());
                Place::on_hub(pin, job, &self.hub, journal).await?
            }
            Origin::Engine(pin) => Some((pin.clone(), Place::Store(self.artifacts.clone()))),
        };
        let Some((pin, place)) = found else {
            let input = Input::Sources(sources::locate_all(job, &pins, &self.hub, journal).await?.into());
            return Ok(Located { input, copy: None });
        };
        let _turn = self.downloads.acquire().await;
        let (prebuilt, copy) = prebuilt::locate(pin, place, job, &self.state, claims).await?;
        Ok(Located { input: Input::Prebuilt(prebuilt.into()), copy })
    }

    /// For a later build, so `gc` leaves a checkpoint's files to the user.
    pub async fn fetch_only(&self, located: &mut Located, plan: &Plan, journal: &Journal) -> Result<()> {
        let Located { input, copy } = located;
        let _reserved = self.room.reserve(&self.needs(input, plan)[..1], 0)?;
        self.fetch(input, copy.take(), plan, journal).await?;
        let files = input.checkpoints().into_iter().flat_map(|checkpoint| checkpoint.parts.files.0.values());
        files.for_each(|file| self.hub.ledger.disown(file));
        Ok(())
    }

    async fn fetch(
        &self,
        input: &mut Input,
        copy: Option<PendingCopy>,
        plan: &Plan,
        journal: &Journal,
    ) -> Result<()> {
        journal.step("fetch");
        let _turn = self.downloads.acquire().await;
        match input {
            Input::Sources(sources) => {
                for checkpoint in sources.all_mut() {
                    checkpoint::fetch(checkpoint, &self.hub, journal).await?;
                }
                Ok(())
            }
            Input::Prebuilt(prebuilt) => match copy {
                Some(copy) => prebuilt::fetch(prebuilt, copy, plan.engine_bytes, &self.state, journal).await,
                None => Ok(()),
            },
        }
    }

    /// An engine that the gate refuses gives a report; an error means that there is none.
    /// `claims` gets what the build uses and what it makes.
    pub async fn build(
        &self,
        job: &Job,
        history: History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        job.spec.publish.iter().try_for_each(|_| self.hub.may_upload())?;
        let mut report = Report { published: None, ..self.prove(job, history, claims, journal).await? };
        if let Some(wanted) = job.spec.publish.as_ref().filter(|_| report.verdict.passed) {
            report.published = Some(self.publish(job, wanted, &report, journal).await?);
            report.steps.retain(|step| step.name != "publish");
            report.steps.extend(journal.finish().pop());
        }
        Ok(report)
    }

    async fn prove(&self, job: &Job, history: History, claims: &Claims, journal: &Journal) -> Result<Report> {
        // `validate.eval` is relative to a release, and an export to a tool. Either may be another by now.
        if let Some(report) =
            history.passed.as_ref().filter(|_| job.cases.is_none() && job.runtime().is_embedded())
        {
            journal.step("plan");
            for name in report.folders() {
                claims.add(&self.state, name).await;
            }
            if self.still_holds(report, journal).await {
                let commit = history
                    .pins
                    .get(&job.origin.to_string())
                    .map(|pin| pin.commit.clone())
                    .or(report.commit.clone());
                return Ok(Report { commit, ..report.clone() });
            }
        }
        let mut report = self.build_engine(job, &history, claims, journal).await?;
        if let Some(draft) = job.draft_job().filter(|_| report.verdict.passed) {
            let draft =
                self.build_draft(&draft, &history, claims, journal).await.map_err(within("serve.draft"))?;
            report.attached.draft = Some(Draft::new(&draft, &report));
            report.steps.extend(journal.finish().pop());
        }
        Ok(report)
    }

    /// All but the draft.
    async fn build_engine(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Report> {
        let (Located { mut input, copy }, mut plan) = self.plan(job, history, claims, journal).await?;
        if let Some(regate) = &history.regate {
            regate.adjust(job, &mut plan)?;
        }
        plan.lack.clone().filter(|_| self.setting != Setting::SpanningPod).map_or(Ok(()), Err)?;
        journal.log(format!("{}: {}", plan.model, plan.contents.summary));
        journal.log(format!("the engine will be {}", plan.size()));
        plan.warnings.iter().for_each(|warning| journal.log(format!("warning: {warning}")));
        let mut order = self.order(job, &input, &plan, history, claims).await?;
        // Only now, or a plan that failed could never see a corrected model.
        input.pins().into_iter().for_each(|pin| journal.send(Event::Pinned(pin)));

        let proof = self.state.cache("reports").join(order.proof_name());
        if let Some(report) = self.proven(&proof, job, &plan, journal).await {
            return input.confirm_unchanged().map(|()| report);
        }
        if let (Setting::Pod | Setting::SpanningPod, Some(store), Input::Sources(_)) =
            (self.setting, &self.artifacts, &input)
        {
            // A release is gated as it is, however its config was read.
            let planned = history.regate.is_none().then_some(&plan.contents);
            stored::recall(store, &order.engine, planned, &self.state, journal).await?;
        }
        let mut needs = self.needs(&input, &plan);
        needs.retain(|(path, _)| *path != self.state.path() || !self.state.engine(&order.engine).exists());
        let memory = if self.setting == Setting::Daemon && job.spec.serve.is_some() {
            plan.peak_memory()
        } else {
            plan.least_memory_bytes
        };
        let _reserved = self.room.reserve(&needs, memory)?;
        self.fetch(&mut input, copy, &plan, journal).await?;
        let _turn = match self.workers.try_acquire() {
            Ok(turn) => Ok(turn),
            Err(_) => {
                journal.step("queue");
                self.workers.acquire().await
            }
        };
        // Another job may have had the same recipe.
        if let Some(report) = self.proven(&proof, job, &plan, journal).await {
            return input.confirm_unchanged().map(|()| report);
        }

        if let (Work::Compile(source), Input::Sources(sources)) = (&mut order.work, &input) {
            source.files = sources.model.parts.files.clone();
            source.adapters = sources.adapter_files();
            for (adapter, checkpoint) in source.unmerged.iter_mut().zip(sources.adapters.values()) {
                adapter.files = checkpoint.parts.files.clone();
            }
            source.reference = sources.reference.as_ref().map(|reference| reference.parts.files.clone());
        }
        let outcome = work(&order, journal).await;
        // It explains an error better than the error does.
        input.confirm_unchanged()?;
        let report = new_report(job, plan, outcome?, journal.finish());
        if !report.is_adopted() {
            report.keep_beside(&self.state.engine(&report.engine))?;
        }
        if report.verdict.passed {
            write_whole(&proof, serde_json::json!(report).to_string().as_bytes())?;
        }
        Ok(report)
    }

    /// An earlier report that still holds.
    async fn proven(&self, proof: &Path, job: &Job, plan: &Plan, journal: &Journal) -> Option<Report> {
        let report: Report = serde_json::from_slice(&tokio::fs::read(proof).await.ok()?).ok()?;
        self.still_holds(&report, journal).await.then(|| Report {
            job: job.name.clone(),
            model: plan.model.clone(),
            commit: plan.commit.clone(),
            reference: plan.reference.clone(),
            changes: plan.changes.clone(),
            license: plan.license.clone(),
            serve_memory_bytes: Some(plan.serve_memory(report.bytes)),
            serving: plan.serving,
            export: plan.export.clone(),
            text_sha256: job.text_sha256(),
            ..report
        })
    }

    async fn still_holds(&self, report: &Report, journal: &Journal) -> bool {
        let (engines, report_copy) = (self.state.engines(), report.clone());
        let _turn = self.readers.acquire().await;
        let verified = tokio::task::spawn_blocking(move || {
            let Report { engine, engine_sha256, attached, .. } = report_copy;
            engine::verify(&engines.join(engine), Some(&engine_sha256))?;
            attached.all().try_for_each(|attached| attached.verified(&engines).map(drop))
        });
        let verified = verified.await;
        let holds = matches!(verified, Ok(Ok(_)));
        if holds {
            journal.log(format!("the engine {} has passed this gate before", report.engine));
        }
        holds
    }

    /// What the fetch writes comes first.
    fn needs(&self, input: &Input, plan: &Plan) -> Vec<(&Path, u64)> {
        let scratch = plan.calibration.as_ref().map_or(0, |calibration| calibration.disk_bytes);
        let has_tool = plan.export.as_ref().is_some_and(|export| export.tool.is_some());
        let compiled = plan.tool.filter(|_| has_tool).map_or(0, |tool| tool.disk_bytes);
        let is_cached = !matches!(input, Input::Prebuilt(prebuilt) if prebuilt.on_hub.is_none());
        let download = is_cached.then(|| (self.hub.cache.path(), plan.missing_bytes));
        download.into_iter().chain([(self.state.path(), plan.engine_bytes + scratch + compiled)]).collect()
    }
}

async fn work(order: &Order, journal: &Journal) -> Result<worker::Outcome> {
    let log = journal.clone();
    let mut child = Child::start("build", &["worker".as_ref()], order, move |line| log.log(line)).await?;
    loop {
        match child.receive().await? {
            Message::Step(name) => journal.step(&name),
            Message::Peak(bytes) => journal.peak(bytes),
            Message::Progress(done, total) => journal.progress(done, total),
            Message::Log(line) => journal.log(line),
            Message::End(outcome) => {
                child.stop().await;
                return outcome.map(|outcome| *outcome);
            }
        }
    }
}

/// A located input, with what its fetch still needs.
pub struct Located {
    pub input: Input,
    copy: Option<PendingCopy>,
}
