//! Counts a job's open requests, and measures how long the job has been idle.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A job's requests, across all its replicas.
pub struct Demand {
    waiting: AtomicUsize,
    running: AtomicUsize,
    last_used: Mutex<Instant>,
}

/// Counts one request in its job's [`Demand`], from its arrival until this is dropped after its last byte.
pub struct RequestGuard {
    demand: Arc<Demand>,
    is_running: bool,
}

impl Demand {
    /// Returns how many requests are waiting for a replica.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::SeqCst)
    }

    /// Returns how many requests have a replica.
    pub fn running(&self) -> usize {
        self.running.load(Ordering::SeqCst)
    }

    pub fn idle_for(&self) -> Duration {
        if self.waiting() + self.running() > 0 {
            Duration::ZERO
        } else {
            self.last_used.lock().unwrap().elapsed()
        }
    }

    /// Counts a new request as waiting.
    pub fn begin_request(self: &Arc<Self>) -> RequestGuard {
        self.waiting.fetch_add(1, Ordering::SeqCst);
        RequestGuard { demand: self.clone(), is_running: false }
    }

    pub(super) fn reset_idle_time(&self) {
        *self.last_used.lock().unwrap() = Instant::now();
    }
}

impl Default for Demand {
    fn default() -> Self {
        Self { waiting: 0.into(), running: 0.into(), last_used: Instant::now().into() }
    }
}

impl RequestGuard {
    /// Counts the request as running, now that it has a replica.
    pub fn mark_running(mut self) -> Self {
        // In this order, the job never seems idle in between.
        self.demand.running.fetch_add(1, Ordering::SeqCst);
        self.demand.waiting.fetch_sub(1, Ordering::SeqCst);
        self.is_running = true;
        self
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.demand.reset_idle_time();
        let count = if self.is_running { &self.demand.running } else { &self.demand.waiting };
        count.fetch_sub(1, Ordering::SeqCst);
    }
}
