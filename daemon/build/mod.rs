//! One attempt at a job: plan, fetch, compile, validate. It knows nothing of SQLite.

mod account;
pub mod attached;
mod checkpoint;
mod compile;
mod contents;
pub mod device;
mod digests;
pub mod engine;
pub mod export;
mod journal;
mod opened;
mod plan;
mod prebuilt;
mod recipe;
mod report;
mod room;
mod sources;
mod tune;
pub mod worker;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use attached::{Adapter, Draft};
pub use checkpoint::Checkpoint;
pub use digests::Digests;
use enginery_gate::{Baseline, Eval, Limits, Skip, WINDOW};
use enginery_model::files::is_weights;
use enginery_model::{Changes, Files, digest};
pub use journal::{Event, Journal, Progress, Step};
use plan::Choices;
pub use plan::Plan;
use prebuilt::{Place, Prebuilt};
use recipe::{Goal, Recipe};
pub use report::{Report, runtime_identity};
use room::Room;
use sources::{Sources, within};
use tokio::sync::Semaphore;
use worker::{Message, Order, Source, Work};

use crate::artifacts::Artifacts;
use crate::child::Child;
use crate::claims::Claims;
use crate::error::{Class, Error, Result};
use crate::host;
use crate::hub::{Hub, Ledger, Pin};
use crate::spec::{Job, Origin};
use crate::state::{State, write_whole};

/// Downloads have a limit of their own, so that one that stalls holds up no compile.
const PARALLEL_DOWNLOADS: usize = 4;

pub struct Builder {
    pub state: State,
    pub hub: Hub,
    pub artifacts: Option<Artifacts>,
    pub digests: Digests,
    /// Whether what it builds is then served on this host.
    pub serves: bool,
    room: Room,
    downloads: Semaphore,
    /// For plans and digests in this process: a thousand at once would take all memory.
    readers: Semaphore,
    workers: Semaphore,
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
}

/// What a build starts from.
pub enum Input {
    Sources(Box<Sources>),
    Prebuilt(Box<Prebuilt>),
}

impl Builder {
    pub fn new(state: State, parallel_builds: usize, artifacts: Option<Artifacts>) -> Result<Self> {
        device::is_allowed()?;
        let digests = Digests::new(state.cache("digests"));
        Ok(Self {
            hub: Hub::from_environment(digests.clone(), Ledger::new(&state))?,
            state,
            artifacts,
            digests,
            serves: false,
            room: Room::default(),
            downloads: Semaphore::new(PARALLEL_DOWNLOADS),
            readers: Semaphore::new(host::threads().clamp(2, 8)),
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
    ) -> Result<(Input, Plan)> {
        journal.step("plan");
        let (input, mut plan) = self.plan_engine(job, history, claims, journal).await?;
        if let Some(draft) = job.draft_job() {
            let planned = self.plan_engine(&draft, history, claims, journal).await;
            plan.add_draft(job, &planned.map_err(within("serve.draft"))?.1)?;
        }
        plan.warnings.extend(self.room.shortages(&self.needs(&input, &plan), plan.peak_memory()));
        if (plan.least_memory_bytes..plan.peak_memory()).contains(&host::memory()) {
            plan.warnings.push("this host can still build it, with `enginery build` or `serve: false`: the gate then reads the engine from disk as it runs".into());
        }
        Ok((input, plan))
    }

    async fn plan_engine(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<(Input, Plan)> {
        let input = self.locate(job, history, claims, journal).await?;
        let (_turn, job) = (self.readers.acquire().await, job.clone());
        tokio::task::spawn_blocking(move || Plan::new(&job, &input).map(|plan| (input, plan))).await?
    }

    async fn locate(
        &self,
        job: &Job,
        history: &History,
        claims: &Claims,
        journal: &Journal,
    ) -> Result<Input> {
        let (pin, place) = match &job.origin {
            Origin::Folder { path, file: None, .. }
                if Files::in_folder(path).is_ok_and(|files| engine::is_engine(&files)) =>
            {
                (engine::pin(path)?.0, Place::Folder(path.clone()))
            }
            Origin::Hub { .. } | Origin::Folder { .. } => {
                return Ok(Input::Sources(
                    Sources::locate(job, &history.pins, &self.hub, journal).await?.into(),
                ));
            }
            Origin::Engine(pin) => (pin.clone(), Place::Store(self.artifacts.clone())),
        };
        let _turn = self.downloads.acquire().await;
        let prebuilt = Prebuilt::locate(pin, place, job, &self.state, claims).await?;
        Ok(Input::Prebuilt(prebuilt.into()))
    }

    /// For a later build, so `gc` leaves a checkpoint's files to the user.
    pub async fn fetch_only(&self, input: &mut Input, plan: &Plan, journal: &Journal) -> Result<()> {
        let _reserved = self.room.reserve(&self.needs(input, plan)[..1], 0)?;
        self.fetch(input, plan, journal).await?;
        let files = input.checkpoints().into_iter().flat_map(|checkpoint| checkpoint.parts.files.0.values());
        files.for_each(|file| self.hub.ledger.disown(file));
        Ok(())
    }

    async fn fetch(&self, input: &mut Input, plan: &Plan, journal: &Journal) -> Result<()> {
        journal.step("fetch");
        let _turn = self.downloads.acquire().await;
        match input {
            Input::Sources(sources) => {
                for checkpoint in sources.all_mut() {
                    checkpoint.fetch(&self.hub, journal).await?;
                }
                Ok(())
            }
            Input::Prebuilt(prebuilt) => prebuilt.fetch(plan.engine_bytes, &self.state, journal).await,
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
        // `validate.eval` is relative to a release that may be another by now.
        if let Some(report) = history.passed.as_ref().filter(|_| job.cases.is_none()) {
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
        let (mut input, plan) = self.plan(job, history, claims, journal).await?;
        journal.log(format!("{}: {}", plan.model, plan.contents.summary));
        journal.log(format!("the engine will be {}", plan.size()));
        plan.warnings.iter().for_each(|warning| journal.log(format!("warning: {warning}")));
        let mut order = self.order(job, &input, &plan, history, claims).await?;
        // Only now, or a plan that failed could never see a corrected model.
        if let Input::Sources(sources) = &input {
            sources.pins().into_iter().for_each(|pin| journal.send(Event::Pinned(pin)));
        }

        let proof = self.state.cache("reports").join(order.proof_name());
        if let Some(report) = self.proven(&proof, job, &plan, journal).await {
            return input.confirm_unchanged().map(|()| report);
        }
        let mut needs = self.needs(&input, &plan);
        needs.retain(|(path, _)| *path != self.state.path() || !self.state.engine(&order.engine).exists());
        let memory = if self.serves && job.spec.serve.is_some() {
            plan.peak_memory()
        } else {
            plan.least_memory_bytes
        };
        let _reserved = self.room.reserve(&needs, memory)?;
        self.fetch(&mut input, &plan, journal).await?;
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
        let report = Report::new(job, plan, order.engine, outcome?, journal.finish());
        if !report.is_adopted() {
            report.keep_beside(&self.state.engine(&report.engine))?;
        }
        if report.verdict.passed {
            write_whole(&proof, serde_json::json!(report).to_string().as_bytes())?;
        }
        Ok(report)
    }

    /// A checkpoint's files are filled in once they are fetched.
    async fn order(
        &self,
        job: &Job,
        input: &Input,
        plan: &Plan,
        history: &History,
        claims: &Claims,
    ) -> Result<Order> {
        let (engine, work) = match input {
            Input::Prebuilt(prebuilt) => (
                prebuilt.name.clone(),
                Work::Adopt(prebuilt.report.clone().map(|report| report.verdict.into())),
            ),
            Input::Sources(sources) => {
                let mut digests = Vec::new();
                for checkpoint in sources.all() {
                    let files = checkpoint.digests(&self.digests).await?;
                    for (_, digest) in
                        files.iter().filter(|(name, _)| is_weights(name) && checkpoint.pin.is_some())
                    {
                        claims.add(&self.state, digest).await;
                    }
                    digests.push(files);
                }
                let unmerged = digests.split_off(digests.len() - sources.adapters.len());
                let reference = digests.pop_if(|_| sources.reference.is_some());
                let Choices { precision, long_context, types, mut tuning, windows } = plan.choices.clone();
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
                    .tuned(types, tuning);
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
                (source.recipe.id(), Work::Compile(source.into()))
            }
        };
        let mut eval = plan::eval(job);
        if let Some((Eval { baseline, .. }, release)) = eval.as_mut().zip(history.release.as_ref()) {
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
            gate_text,
            limits,
            load: plan.load,
            serving: plan.serving,
            eval,
            rebuilt_at: history.rebuilt_at,
        })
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
            serve_memory_bytes: Some(plan.serve_memory(report.bytes)),
            serving: plan.serving,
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
        let engine = (self.state.path(), plan.engine_bytes + scratch);
        input
            .checkpoint()
            .map(|_| (self.hub.cache.path(), plan.missing_bytes))
            .into_iter()
            .chain([engine])
            .collect()
    }
}

impl Input {
    /// The model's own comes first.
    pub fn checkpoints(&self) -> Vec<&Checkpoint> {
        match self {
            Self::Sources(sources) => sources.all(),
            Self::Prebuilt(_) => Vec::new(),
        }
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoints().first().copied()
    }

    fn confirm_unchanged(&self) -> Result<()> {
        self.checkpoints().into_iter().try_for_each(Checkpoint::confirm_unchanged)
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

fn changed_meanwhile(folder: &Path) -> Error {
    let message = format!("the files in {} changed during the build", folder.display());
    Error::new(Class::Retry, message, "build again once they are complete")
}
