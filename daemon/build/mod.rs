//! One attempt at a job: plan, fetch, compile, validate. It knows nothing of SQLite.

mod checkpoint;
mod digests;
pub mod engine;
pub mod export;
mod journal;
mod plan;
mod recipe;
mod report;
mod room;
pub mod worker;

use bytesize::ByteSize;
pub use checkpoint::Checkpoint;
pub use digests::Digests;
use enginery_model::digest;
pub use journal::{Event, Journal, Step};
pub use plan::Plan;
use recipe::Recipe;
pub use report::{Report, runtime_identity};
use room::Room;
use tokio::sync::Semaphore;
use worker::{Message, Order};

use crate::child::Child;
use crate::error::{Class, Error, Result};
use crate::hub::{Hub, Pin};
use crate::spec::Job;
use crate::state::{State, write_whole};

/// Downloads have a limit of their own, so that one that stalls holds up no compile.
const PARALLEL_DOWNLOADS: usize = 4;

pub struct Builder {
    pub state: State,
    pub hub: Hub,
    digests: Digests,
    room: Room,
    downloads: Semaphore,
    workers: Semaphore,
}

/// What a job's history adds to its spec.
#[derive(Default)]
pub struct History {
    pub pin: Option<Pin>,
    /// When a rebuild was last asked for. No report from before then is used again.
    pub rebuilt_at: Option<i64>,
}

impl Builder {
    pub fn new(state: State, parallel_builds: usize) -> Result<Self> {
        let digests = Digests::new(state.cache("digests"));
        Ok(Self {
            hub: Hub::from_environment(digests.clone())?,
            state,
            digests,
            room: Room::default(),
            downloads: Semaphore::new(PARALLEL_DOWNLOADS),
            workers: Semaphore::new(parallel_builds),
        })
    }

    /// Reads no weights.
    pub async fn plan(&self, job: &Job, pin: Option<Pin>, journal: &Journal) -> Result<(Checkpoint, Plan)> {
        journal.step("plan");
        let checkpoint = Checkpoint::locate(&job.origin, pin, &self.hub, journal).await?;
        let (job, shared) = (job.clone(), checkpoint.clone());
        let mut plan = tokio::task::spawn_blocking(move || Plan::new(&job, &shared)).await??;
        plan.warnings.extend(self.room.shortages(&self.needs(&plan), plan.peak_memory()));
        Ok((checkpoint, plan))
    }

    /// Brings the weights into the cache, for a later build.
    pub async fn fetch_only(&self, mut checkpoint: Checkpoint, journal: &Journal) -> Result<Checkpoint> {
        let _reserved = self.room.reserve(&[(self.hub.cache.path(), checkpoint.missing_bytes)], 0)?;
        self.fetch(&mut checkpoint, journal).await?;
        Ok(checkpoint)
    }

    async fn fetch(&self, checkpoint: &mut Checkpoint, journal: &Journal) -> Result<()> {
        journal.step("fetch");
        let _turn = self.downloads.acquire().await;
        checkpoint.fetch(&self.hub, journal).await
    }

    /// An engine that the gate refuses gives a report; an error means that there is none.
    pub async fn build(&self, job: &Job, history: History, journal: &Journal) -> Result<Report> {
        let (mut checkpoint, plan) = self.plan(job, history.pin, journal).await?;
        journal.log(format!("{}: {}", plan.model, plan.architecture));
        journal.log(format!(
            "the engine will be {} in {}",
            ByteSize(plan.engine_bytes),
            plan.precision.weights
        ));
        plan.warnings.iter().for_each(|warning| journal.log(format!("warning: {warning}")));
        let recipe =
            Recipe::new(checkpoint.digests(&self.digests).await?, job.template.as_deref(), plan.precision);
        // Only now, or a plan that failed could never see a corrected model.
        checkpoint.pin.iter().for_each(|pin| journal.send(Event::Pinned(pin.clone())));

        let conditions = (&plan.limits, &job.gate_text, plan.load, runtime_identity(), history.rebuilt_at);
        let proof = self.state.cache("reports").join(digest::of_value(&(recipe.id(), conditions)));
        let proven = async || {
            let report: Report = serde_json::from_slice(&tokio::fs::read(&proof).await.ok()?).ok()?;
            let (folder, expected) = (self.state.engine(&report.engine), report.engine_sha256.clone());
            tokio::task::spawn_blocking(move || engine::verify(&folder, Some(&expected))).await.ok()?.ok()?;
            journal.log(format!("the engine {} has passed this gate before", report.engine));
            Some(Report {
                job: job.name.clone(),
                model: plan.model.clone(),
                commit: plan.commit.clone(),
                ..report
            })
        };
        if let Some(report) = proven().await {
            return checkpoint.confirm_unchanged().map(|()| report);
        }

        let mut needs = self.needs(&plan);
        needs.retain(|(path, _)| *path != self.state.path() || !self.state.engine(&recipe.id()).exists());
        let _reserved = self.room.reserve(&needs, plan.peak_memory())?;
        self.fetch(&mut checkpoint, journal).await?;
        let _turn = match self.workers.try_acquire() {
            Ok(turn) => Ok(turn),
            Err(_) => {
                journal.step("queue");
                self.workers.acquire().await
            }
        };
        // Another job may have had the same recipe.
        if let Some(report) = proven().await {
            return checkpoint.confirm_unchanged().map(|()| report);
        }

        let order = Order {
            state: self.state.clone(),
            recipe,
            files: checkpoint.files.clone(),
            folder: checkpoint.folder.clone(),
            template: job.template.clone(),
            gate_text: job.gate_text.clone(),
            limits: plan.limits.clone(),
            load: plan.load,
        };
        let outcome = work(&order, journal).await;
        // It explains an error better than the error does.
        checkpoint.confirm_unchanged()?;
        let report = Report::new(job, plan, order.recipe.id(), outcome?, journal.finish());
        if report.verdict.passed {
            write_whole(&proof, serde_json::json!(report).to_string().as_bytes())?;
        }
        Ok(report)
    }

    fn needs(&self, plan: &Plan) -> Vec<(&std::path::Path, u64)> {
        vec![(self.hub.cache.path(), plan.missing_bytes), (self.state.path(), plan.engine_bytes)]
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

fn changed_meanwhile(folder: &std::path::Path) -> Error {
    let message = format!("the files in {} changed during the build", folder.display());
    Error::new(Class::Retry, message, "build again once they are complete")
}
