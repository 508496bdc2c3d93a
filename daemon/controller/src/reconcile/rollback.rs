//! Carries out a rollback or a fallback, and answers the users who wait for a rollback.

use std::sync::{Arc, Mutex};

use enginery_base::error::{Error, Result};
use enginery_executor::JobId;
use enginery_executor::supervisor::Pool;
use tokio::sync::oneshot;

use super::Daemon;
use super::decide::Observed;
use super::recovery::{Fallback, Rollback, RollbackRequest};
use super::tend::Tender;
use crate::store::Bar;

/// The rollback that a job has been asked for. Only the job's own task switches its release.
#[derive(Default)]
pub struct RollbackSlot(Mutex<Option<Pending>>);

struct Pending {
    request: RollbackRequest,
    waiting: Vec<oneshot::Sender<Result<()>>>,
}

impl Pending {
    fn answer(self, outcome: Result<()>) {
        for user in self.waiting {
            // A rollback goes on when its user leaves, as a proxy may not wait for a large engine to load.
            let _ = user.send(outcome.clone());
        }
    }
}

impl RollbackSlot {
    pub fn request(&self) -> Option<RollbackRequest> {
        self.0.lock().unwrap().as_ref().map(|pending| pending.request.clone())
    }

    /// A request that is repeated joins the first, or the job would go back twice. Any other takes its place.
    fn ask(&self, request: RollbackRequest) -> oneshot::Receiver<Result<()>> {
        let (answer, answered) = oneshot::channel();
        let mut slot = self.0.lock().unwrap();
        if let Some(other) = slot.take_if(|pending| pending.request != request) {
            other.answer(Err(cancelled("another rollback has taken its place")));
        }
        slot.get_or_insert(Pending { request, waiting: Vec::new() }).waiting.push(answer);
        answered
    }

    /// Returns whether there was one.
    pub fn cancel(&self, why: &str) -> bool {
        let Some(pending) = self.0.lock().unwrap().take() else { return false };
        pending.answer(Err(cancelled(why)));
        true
    }

    pub fn refuse(&self, request: &RollbackRequest, error: Error) {
        if let Some(pending) = self.take(request) {
            pending.answer(Err(error));
        }
    }

    /// From then on it cannot be cancelled. `None` if it has been.
    fn take(&self, request: &RollbackRequest) -> Option<Pending> {
        self.0.lock().unwrap().take_if(|pending| pending.request == *request)
    }
}

fn cancelled(why: &str) -> Error {
    Error::stall(format!("the rollback was cancelled: {why}"), "see `enginery status`")
}

impl Daemon {
    /// Returns once requests go to the earlier release.
    pub async fn roll_back(self: &Arc<Self>, job: JobId, engine: Option<String>) -> Result<()> {
        let from = self.store.recorded(job).await?.release.map(|(release, _)| release.content);
        let answered = self.live(job).rollback.ask(RollbackRequest { from, to: engine });
        self.wake(job);
        match self.stopping.run_until_cancelled(answered).await {
            Some(Ok(outcome)) => outcome,
            _ => Err(cancelled("the job or the daemon is stopping")),
        }
    }

    /// Returns whether one was under way.
    pub fn cancel_rollback(self: &Arc<Self>, job: JobId) -> bool {
        self.live(job).rollback.cancel("somebody has run `enginery cancel`")
    }
}

impl Tender {
    /// `started` is the outcome of starting the target's replicas.
    pub async fn finish_rollback(
        &self,
        rollback: &Rollback,
        started: Result<Option<Arc<Pool>>>,
        seen: &Observed,
    ) {
        let Some(pending) = self.live.rollback.take(&rollback.request) else { return };
        pending.answer(match started {
            Ok(pool) => self.switch_back(rollback, pool, seen).await,
            Err(error) => Err(error),
        });
    }

    async fn switch_back(&self, rollback: &Rollback, pool: Option<Arc<Pool>>, seen: &Observed) -> Result<()> {
        let Rollback { target, provenance, left, .. } = rollback;
        let store = &self.daemon.store;
        // A damaged release can give way to a whole copy of its own bytes, which must not be blocked.
        let bar = if left.content.is_same(&target.content) {
            None
        } else {
            Some(Bar::Rollback(store.hold_against(&seen.job, left, target).await?.into()))
        };
        let news = self.daemon.outbox.release(&self.record.name, target, provenance);
        self.daemon.builder.state.trim_ballast();
        if !store.go_back(&seen.job, target, provenance, bar, &news).await? {
            return Err(cancelled("the job has just been renamed or removed"));
        }
        let (engine, left_engine) = (&target.report.engine, &left.report.engine);
        let line = if engine == left_engine {
            format!(
                "rolled back to the earlier adapters of the engine {engine}; the others are barred until `enginery resume`"
            )
        } else {
            format!("rolled back to the engine {engine}; {left_engine} is barred until `enginery resume`")
        };
        self.switched(target, pool, &line).await;
        Ok(())
    }

    pub async fn finish_fallback(
        &self,
        fallback: &Fallback,
        pool: Option<Arc<Pool>>,
        seen: &Observed,
    ) -> Result<()> {
        let Fallback { target, provenance, bar, why } = fallback;
        let news = self.daemon.outbox.release(&self.record.name, target, provenance);
        if self.daemon.store.go_back(&seen.job, target, provenance, bar.clone(), &news).await? {
            self.switched(target, pool, &format!("{why}; fell back to {}", target.report.engine)).await;
        }
        Ok(())
    }
}
