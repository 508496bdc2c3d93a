//! Admits replicas into the memory budget, and unloads other jobs to make room for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_executor::JobId;
use enginery_executor::supervisor::{MemoryBudget, MemoryLease};

use crate::routes::Routes;
use crate::store::Store;

/// How long a start waits for replies in flight to release memory. Requests wait a little longer than this.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(100);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct MemoryAdmission {
    budget: Arc<MemoryBudget>,
    routes: Arc<Routes>,
    store: Store,
    /// Starts are admitted one at a time and in order, so that none starves.
    queue: tokio::sync::Mutex<()>,
}

/// A job with live replicas on its route.
#[derive(Clone, Copy)]
struct LoadedJob {
    job: JobId,
    bytes: u64,
    is_pinned: bool,
    idle_for: Duration,
    /// Whether it was loaded for requests that have not reached it yet.
    is_awaited: bool,
}

#[derive(Debug, PartialEq)]
enum Eviction {
    /// Nothing is to be unloaded now. The memory is held by replicas that are draining, starting or awaited.
    Wait,
    Unload(JobId),
    /// The replica cannot fit, even if every job that is not pinned is unloaded.
    Impossible {
        pinned_bytes: u64,
    },
}

impl MemoryAdmission {
    pub fn new(budget: Arc<MemoryBudget>, routes: Arc<Routes>, store: Store) -> Self {
        Self { budget, routes, store, queue: Default::default() }
    }

    /// Leases `bytes` for the replicas of the job with this id and name, and unloads jobs if it has to.
    pub async fn acquire(&self, job: JobId, name: &str, bytes: u64) -> Result<MemoryLease> {
        let _queue_head = self.queue.lock().await;
        let started = Instant::now();
        let mut draining = Vec::new();
        while started.elapsed() < DRAIN_TIMEOUT {
            if let Some(lease) = self.budget.lease(bytes) {
                return Ok(lease);
            }
            match choose_eviction(job, bytes, self.budget.total, &self.loaded_jobs()) {
                Eviction::Wait => tokio::time::sleep(POLL_INTERVAL).await,
                Eviction::Impossible { pinned_bytes } => return Err(self.does_not_fit(bytes, pinned_bytes)),
                Eviction::Unload(evicted) => {
                    let Some(route) = self.routes.get(evicted) else { continue };
                    if let Some(pool) = route.live_pool() {
                        draining.push((evicted, Arc::downgrade(pool)));
                    }
                    let evicted_name = route.name.clone();
                    // The route would keep the replicas alive.
                    drop(route);
                    self.routes.unload(evicted);
                    let line = if evicted == job {
                        "the memory budget cannot hold both releases: the old one stops first, and requests wait for the new one".into()
                    } else {
                        format!("unloaded to make room for `{name}`; the next request loads it")
                    };
                    self.store.log(evicted, &evicted_name, None, &line).await;
                }
            }
        }
        // Replicas that still run go back on their routes, to answer the requests that have queued up meanwhile.
        for (evicted, pool) in draining {
            if let Some(pool) = pool.upgrade() {
                self.routes.undo_unload(evicted, pool);
            }
        }
        Err(self.shortage(
            bytes,
            ", and replies under way still hold it",
            "raise --memory; it is tried again",
        ))
    }

    /// Whether the budget has this many bytes free.
    pub fn fits_now(&self, bytes: u64) -> bool {
        self.budget.used().saturating_add(bytes) <= self.budget.total
    }

    /// Whether the job's replicas fit, at least after other jobs are unloaded.
    pub fn could_fit(&self, job: JobId, bytes: u64) -> bool {
        if self.fits_now(bytes) {
            return true;
        }
        let eviction = choose_eviction(job, bytes, self.budget.total, &self.loaded_jobs());
        !matches!(eviction, Eviction::Impossible { .. })
    }

    fn loaded_jobs(&self) -> Vec<LoadedJob> {
        let mut loaded = Vec::new();
        for route in self.routes.all() {
            let Some(pool) = route.live_pool() else { continue };
            loaded.push(LoadedJob {
                job: route.job,
                bytes: pool.leased_bytes(),
                is_pinned: route.release.is_pinned(),
                idle_for: route.demand.idle_for(),
                is_awaited: route.demand.waiting() > 0,
            });
        }
        loaded
    }

    fn does_not_fit(&self, bytes: u64, pinned_bytes: u64) -> Error {
        let hint = "raise --memory, unpin a job, or lower `target.batch_size` or `target.sequence_length`";
        if bytes > self.budget.total {
            self.shortage(bytes, "", hint)
        } else {
            self.shortage(bytes, &format!(", and pinned jobs hold {}", ByteSize(pinned_bytes)), hint)
        }
    }

    fn shortage(&self, bytes: u64, detail: &str, hint: &str) -> Error {
        let total = ByteSize(self.budget.total);
        let message = format!("a replica needs {} of the memory budget of {total}{detail}", ByteSize(bytes));
        Error::new(ErrorClass::Wait, message, hint)
    }
}

/// Chooses which job to unload so that `job` gets `bytes`. The least recently used other job goes first. The job's own
/// replicas go only if unloading all others would not be enough.
fn choose_eviction(job: JobId, bytes: u64, budget: u64, loaded: &[LoadedJob]) -> Eviction {
    let mut own_bytes = 0;
    let mut pinned_bytes = 0;
    let mut loaded_bytes = 0;
    for entry in loaded {
        loaded_bytes += entry.bytes;
        if entry.job == job {
            own_bytes += entry.bytes;
        } else if entry.is_pinned {
            pinned_bytes += entry.bytes;
        }
    }
    if pinned_bytes + bytes > budget {
        return Eviction::Impossible { pinned_bytes };
    }
    if loaded_bytes + bytes <= budget {
        return Eviction::Wait;
    }
    if pinned_bytes + own_bytes + bytes > budget {
        return Eviction::Unload(job);
    }
    let evictable = loaded.iter().filter(|entry| !entry.is_pinned && !entry.is_awaited && entry.job != job);
    match evictable.max_by_key(|entry| entry.idle_for) {
        Some(entry) => Eviction::Unload(entry.job),
        None => Eviction::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loaded(job: JobId, idle_seconds: u64) -> LoadedJob {
        LoadedJob {
            job,
            bytes: 10,
            is_pinned: false,
            idle_for: Duration::from_secs(idle_seconds),
            is_awaited: false,
        }
    }

    #[test]
    fn the_least_recently_used_goes_unless_it_is_pinned_or_awaited() {
        let old = loaded(1, 60);
        let new = loaded(2, 5);
        assert_eq!(choose_eviction(9, 10, 20, &[new, old]), Eviction::Unload(1));
        assert_eq!(
            choose_eviction(9, 10, 20, &[new, LoadedJob { is_pinned: true, ..old }]),
            Eviction::Unload(2)
        );
        assert_eq!(choose_eviction(9, 10, 10, &[LoadedJob { is_awaited: true, ..old }]), Eviction::Wait);
        assert_eq!(choose_eviction(9, 10, 20, &[new]), Eviction::Wait);
    }

    #[test]
    fn a_job_gives_up_its_own_replica_last_and_nobody_goes_in_vain() {
        let own = loaded(9, 60);
        let other = loaded(2, 5);
        assert_eq!(choose_eviction(9, 10, 20, &[own, other]), Eviction::Unload(2));
        assert_eq!(choose_eviction(9, 15, 20, &[own, other]), Eviction::Unload(9));
        let pinned = LoadedJob { is_pinned: true, ..other };
        assert_eq!(choose_eviction(9, 15, 20, &[own, pinned]), Eviction::Impossible { pinned_bytes: 10 });
    }
}
