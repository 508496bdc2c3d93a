//! Makes room for a replica within the memory budget.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use enginery_base::error::{Class, Error, Result};
use enginery_executor::JobId;
use enginery_executor::supervisor::Lease;

use super::Daemon;

/// For replies under way to end. Requests wait a little longer than this.
const PATIENCE: Duration = Duration::from_secs(100);
const PAUSE: Duration = Duration::from_millis(10);

/// A replica that has a route.
#[derive(Clone, Copy)]
struct Resident {
    job: JobId,
    bytes: u64,
    pinned: bool,
    idle_for: Duration,
    /// It was loaded for requests that are yet to reach it.
    awaited: bool,
}

#[derive(Debug, PartialEq)]
enum Move {
    /// Replicas that are draining or starting are all that is in the way.
    Wait,
    Unload(JobId),
    /// Pinned jobs hold this much.
    Refuse(u64),
}

/// Others go first, the least recently used of them; the job's own replica only if that is not enough.
fn choose(job: JobId, bytes: u64, total: u64, residents: &[Resident]) -> Move {
    let held = |by: &dyn Fn(&Resident) -> bool| {
        residents.iter().filter(|one| by(one)).map(|one| one.bytes).sum::<u64>()
    };
    let (pinned, own) = (held(&|one| one.pinned && one.job != job), held(&|one| one.job == job));
    if pinned + bytes > total {
        Move::Refuse(pinned)
    } else if held(&|_| true) + bytes <= total {
        Move::Wait
    } else if pinned + own + bytes > total {
        Move::Unload(job)
    } else {
        let others = residents.iter().filter(|one| !one.pinned && !one.awaited && one.job != job);
        others.max_by_key(|one| one.idle_for).map_or(Move::Wait, |one| Move::Unload(one.job))
    }
}

impl Daemon {
    /// Callers take turns, so that none starves.
    pub(super) async fn make_room(&self, job: JobId, name: &str, bytes: u64) -> Result<Lease> {
        let (_turn, total, start) = (self.admission.lock().await, self.budget.total, Instant::now());
        let short = |cause: String, hint: &str| {
            let message = format!(
                "a replica needs {} of the memory budget of {}{cause}",
                ByteSize(bytes),
                ByteSize(total)
            );
            Error::new(Class::Wait, message, hint)
        };
        let mut draining = Vec::new();
        while start.elapsed() < PATIENCE {
            if let Some(lease) = self.budget.lease(bytes) {
                return Ok(lease);
            }
            match choose(job, bytes, total, &self.residents()) {
                Move::Wait => tokio::time::sleep(PAUSE).await,
                Move::Refuse(pinned) => {
                    let cause = if bytes > total {
                        String::new()
                    } else {
                        format!(", and pinned jobs hold {}", ByteSize(pinned))
                    };
                    return Err(short(
                        cause,
                        "raise --memory, unpin a job, or lower `target.batch_size` or `target.sequence_length`",
                    ));
                }
                Move::Unload(other) => {
                    let Some(route) = self.routes.get(other) else { continue };
                    draining.extend(route.live().map(|replica| (other, Arc::downgrade(replica))));
                    let unloaded = route.name.clone();
                    drop(route);
                    self.routes.unload(other);
                    let why = match other == job {
                        true => "the memory budget cannot hold both releases: the old one stops first, and requests wait for the new one".into(),
                        false => format!("unloaded to make room for `{name}`; the next request loads it"),
                    };
                    self.log(other, &unloaded, None, &why).await;
                }
            }
        }
        // The requests that have queued up meanwhile are answered after all.
        for (job, replica) in draining {
            replica.upgrade().into_iter().for_each(|replica| self.routes.reload(job, replica));
        }
        Err(short(", and replies under way still hold it".into(), "raise --memory; it is tried again"))
    }

    /// Whether unloading others could make room.
    pub(super) fn could_fit(&self, job: JobId, bytes: u64) -> bool {
        self.budget.used().saturating_add(bytes) <= self.budget.total
            || !matches!(choose(job, bytes, self.budget.total, &self.residents()), Move::Refuse(_))
    }

    fn residents(&self) -> Vec<Resident> {
        let residents = self.routes.all().into_iter().filter_map(|route| {
            let (bytes, demand) = (route.live()?.bytes(), &route.demand);
            Some(Resident {
                job: route.job,
                bytes,
                pinned: route.is_pinned(),
                idle_for: demand.idle_for(),
                awaited: demand.waiting() > 0,
            })
        });
        residents.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resident(job: JobId, idle_seconds: u64) -> Resident {
        Resident {
            job,
            bytes: 10,
            pinned: false,
            idle_for: Duration::from_secs(idle_seconds),
            awaited: false,
        }
    }

    #[test]
    fn the_least_recently_used_goes_unless_it_is_pinned_or_awaited() {
        let (old, new) = (resident(1, 60), resident(2, 5));
        assert_eq!(choose(9, 10, 20, &[new, old]), Move::Unload(1));
        assert_eq!(choose(9, 10, 20, &[new, Resident { pinned: true, ..old }]), Move::Unload(2));
        assert_eq!(choose(9, 10, 10, &[Resident { awaited: true, ..old }]), Move::Wait);
        assert_eq!(choose(9, 10, 20, &[new]), Move::Wait);
    }

    #[test]
    fn a_job_gives_up_its_own_replica_last_and_nobody_goes_in_vain() {
        let (own, other) = (resident(9, 60), resident(2, 5));
        assert_eq!(choose(9, 10, 20, &[own, other]), Move::Unload(2));
        assert_eq!(choose(9, 15, 20, &[own, other]), Move::Unload(9));
        assert_eq!(choose(9, 15, 20, &[own, Resident { pinned: true, ..other }]), Move::Refuse(10));
    }
}
