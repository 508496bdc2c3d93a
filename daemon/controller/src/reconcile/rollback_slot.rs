//! Passes a user's rollback request to the job's controller, and the outcome back to the user.

use std::sync::Mutex;

use enginery_base::error::{Error, Result};
use tokio::sync::oneshot;

use super::policy::RollbackRequest;

/// Holds the one rollback that a job has been asked for. The request waits here because only the job's controller
/// may switch its release.
#[derive(Default)]
pub struct RollbackSlot(Mutex<Option<PendingRollback>>);

/// A request, with the users who wait for its outcome.
pub struct PendingRollback {
    request: RollbackRequest,
    waiters: Vec<oneshot::Sender<Result<()>>>,
}

impl PendingRollback {
    pub fn reply(self, outcome: Result<()>) {
        for waiter in self.waiters {
            // Sending fails if the user has disconnected, as when a proxy does not wait for a large engine to load. The
            // rollback goes on regardless.
            let _ = waiter.send(outcome.clone());
        }
    }
}

impl RollbackSlot {
    pub fn pending_request(&self) -> Option<RollbackRequest> {
        self.0.lock().unwrap().as_ref().map(|pending| pending.request.clone())
    }

    /// Returns the channel on which the outcome arrives. A repeated request joins the pending one, because the job
    /// would otherwise go back twice. A different request replaces the pending one.
    pub fn submit(&self, request: RollbackRequest) -> oneshot::Receiver<Result<()>> {
        let (sender, receiver) = oneshot::channel();
        let mut slot = self.0.lock().unwrap();
        if let Some(replaced) = slot.take_if(|pending| pending.request != request) {
            replaced.reply(Err(rollback_cancelled("another rollback has taken its place")));
        }
        let pending = slot.get_or_insert(PendingRollback { request, waiters: Vec::new() });
        pending.waiters.push(sender);
        receiver
    }

    /// Cancels the pending rollback. Returns whether there was one.
    pub fn cancel(&self, reason: &str) -> bool {
        let Some(pending) = self.0.lock().unwrap().take() else { return false };
        pending.reply(Err(rollback_cancelled(reason)));
        true
    }

    pub fn refuse(&self, request: &RollbackRequest, error: Error) {
        if let Some(pending) = self.take(request) {
            pending.reply(Err(error));
        }
    }

    /// Takes the request out of the slot, after which it cannot be cancelled. Returns `None` if it has been cancelled
    /// or replaced already.
    pub fn take(&self, request: &RollbackRequest) -> Option<PendingRollback> {
        self.0.lock().unwrap().take_if(|pending| pending.request == *request)
    }
}

pub fn rollback_cancelled(reason: &str) -> Error {
    Error::stall(format!("the rollback was cancelled: {reason}"), "see `enginery status`")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(engine: &str) -> RollbackRequest {
        RollbackRequest { from: None, to: Some(engine.into()) }
    }

    #[test]
    fn a_repeated_request_joins_the_pending_one_and_a_different_one_replaces_it() {
        let slot = RollbackSlot::default();
        let mut replaced = slot.submit(request("aaaa"));
        let mut first = slot.submit(request("bbbb"));
        let mut repeated = slot.submit(request("bbbb"));
        assert!(replaced.try_recv().unwrap().is_err());
        assert!(slot.take(&request("aaaa")).is_none());

        let pending = slot.take(&request("bbbb")).unwrap();
        assert!(!slot.cancel("it is too late"));
        pending.reply(Ok(()));
        assert!(first.try_recv().unwrap().is_ok());
        assert!(repeated.try_recv().unwrap().is_ok());
    }
}
