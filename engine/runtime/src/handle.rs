//! How a client cancels a request, and how the scheduler learns of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Keeps a request alive. Dropping it stops the generation and frees the request's slots.
#[must_use]
pub struct RequestHandle {
    is_cancelled: Arc<AtomicBool>,
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// The scheduler's end of a request's handle. The request counts as unfinished until this is dropped.
pub struct RequestPermit {
    is_cancelled: Arc<AtomicBool>,
    _counted: Arc<()>,
}

impl RequestPermit {
    pub fn handle(&self) -> RequestHandle {
        RequestHandle { is_cancelled: self.is_cancelled.clone() }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

/// Counts a server's unfinished requests. Each permit holds a clone of the `Arc`.
#[derive(Default)]
pub struct RequestCounter(Arc<()>);

impl RequestCounter {
    /// Counts one more request, unless there would then be more than `limit`.
    pub fn try_acquire(&self, limit: usize) -> Option<RequestPermit> {
        let permit = RequestPermit { is_cancelled: Arc::default(), _counted: self.0.clone() };
        let unfinished = Arc::strong_count(&self.0) - 1;
        if unfinished > limit { None } else { Some(permit) }
    }
}
