//! The replicas of one release, and which of them gets a request.

use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};

use enginery_artifact::Launch;
use enginery_base::error::Error;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Lease, Replica};

/// Each request holds a clone of its `Arc`, so the replicas stop once it has no route and has drained.
pub struct Pool {
    pub launch: Launch,
    pub lease: Arc<Lease>,
    /// Never empty.
    members: RwLock<Vec<Arc<Replica>>>,
    open: DropGuard,
}

/// A request's hold on a replica.
pub struct Seat {
    pub replica: Arc<Replica>,
    _pool: Arc<Pool>,
}

impl Pool {
    pub fn new(launch: Launch, lease: Arc<Lease>, members: Vec<Arc<Replica>>) -> Arc<Self> {
        Arc::new(Self { launch, lease, members: members.into(), open: CancellationToken::new().drop_guard() })
    }

    /// Is cancelled when the pool is dropped.
    pub fn closed(&self) -> CancellationToken {
        self.open.token().clone()
    }

    pub fn change(&self, change: impl FnOnce(&mut Vec<Arc<Replica>>)) {
        change(&mut self.members.write().unwrap());
    }

    fn members(&self) -> Vec<Arc<Replica>> {
        self.members.read().unwrap().clone()
    }

    /// Its share of the memory budget.
    pub fn bytes(&self) -> u64 {
        self.lease.bytes()
    }

    pub fn living(&self) -> Vec<Arc<Replica>> {
        self.members().into_iter().filter(|replica| replica.death().is_none()).collect()
    }

    pub fn is_intact(&self) -> bool {
        self.members().iter().all(|member| member.is_intact())
    }

    /// Each that has ended, and why.
    pub fn losses(&self) -> Vec<(usize, Error)> {
        let members = self.members().into_iter().enumerate();
        members.filter_map(|(index, member)| Some((index, member.death()?.clone()))).collect()
    }

    /// Set while none is left.
    pub fn death(&self) -> Option<Error> {
        self.members().iter().map(|member| member.death().cloned()).collect::<Option<Vec<_>>>()?.pop()
    }

    /// Requests with the same `opening` go to the same replica, which has it in its prefix cache, unless that is
    /// clearly busier than another. One that has `failed` the request comes last.
    pub fn seat(self: &Arc<Self>, opening: u64, failed: Option<&Arc<Replica>>) -> Seat {
        let members = self.members();
        let preferred = opening as usize % members.len();
        let ranked = members.into_iter().enumerate().map(|(index, replica)| {
            let requests = replica.requests.load(Ordering::SeqCst);
            let is_lost =
                replica.death().is_some() || failed.is_some_and(|failed| Arc::ptr_eq(failed, &replica));
            let handicap = if index == preferred && requests < self.launch.load.batch_size { 0 } else { 1 };
            ((is_lost, requests + handicap, index != preferred), replica)
        });
        let (_, replica) = ranked.min_by_key(|(rank, _)| *rank).expect("a pool has a member");
        replica.requests.fetch_add(1, Ordering::SeqCst);
        Seat { replica, _pool: self.clone() }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.replica.requests.fetch_sub(1, Ordering::SeqCst);
    }
}
