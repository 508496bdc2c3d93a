//! The replicas of one release, and which of them gets a request.

use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};

use enginery_artifact::LaunchSettings;
use enginery_base::error::Error;
use std::collections::BTreeMap;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::budget::MemoryLease;
use super::replica::Replica;

/// The replicas of one release. Each request holds a clone of the pool's `Arc`, so the replicas stop only once the pool
/// has no route and its last request has ended.
pub struct ReplicaPool {
    pub launch: LaunchSettings,
    pub lease: Arc<MemoryLease>,
    /// This is never empty.
    members: RwLock<Vec<Arc<Replica>>>,
    cancel_on_drop: DropGuard,
}

/// The replica that a request was given. The request counts towards that replica's load until this is dropped.
pub struct Assignment {
    pub replica: Arc<Replica>,
    _pool: Arc<ReplicaPool>,
}

/// How badly a replica suits a request. The fields are compared in this order, and the lowest rank wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    has_failed: bool,
    load: usize,
    lacks_prefix: bool,
}

impl ReplicaPool {
    pub fn new(launch: LaunchSettings, lease: Arc<MemoryLease>, members: Vec<Arc<Replica>>) -> Arc<Self> {
        let cancel_on_drop = CancellationToken::new().drop_guard();
        Arc::new(Self { launch, lease, members: members.into(), cancel_on_drop })
    }

    /// Returns a token that is cancelled when the pool is dropped.
    pub fn closed(&self) -> CancellationToken {
        self.cancel_on_drop.token().clone()
    }

    pub(crate) fn set_member(&self, index: usize, replica: Arc<Replica>) {
        self.members.write().unwrap()[index] = replica;
    }

    pub(crate) fn set_members(&self, members: Vec<Arc<Replica>>) {
        *self.members.write().unwrap() = members;
    }

    fn members(&self) -> Vec<Arc<Replica>> {
        self.members.read().unwrap().clone()
    }

    /// Returns its share of the memory budget.
    pub fn leased_bytes(&self) -> u64 {
        self.lease.bytes()
    }

    pub fn running_members(&self) -> Vec<Arc<Replica>> {
        self.members().into_iter().filter(|replica| replica.failure().is_none()).collect()
    }

    /// Whether every member's weights are still those that it has checked.
    pub fn is_intact(&self) -> bool {
        self.members().iter().all(|member| member.is_intact())
    }

    /// Returns why members have ended, by their indexes.
    pub fn failed_members(&self) -> BTreeMap<usize, Error> {
        let members = self.members().into_iter().enumerate();
        members.filter_map(|(index, member)| Some((index, member.failure()?.clone()))).collect()
    }

    /// If every member has ended, returns the cause of the last one.
    pub fn failure(&self) -> Option<Error> {
        let members = self.members();
        if members.iter().any(|member| member.failure().is_none()) {
            return None;
        }
        members.last()?.failure().cloned()
    }

    /// Chooses a replica for a request.
    ///
    /// Requests with the same `prefix_hash` go to the same replica, which has their prefix in its cache, unless that one
    /// is clearly busier than another. A replica that has ended, or has `failed` this very request, comes last.
    pub fn assign(self: &Arc<Self>, prefix_hash: u64, failed: Option<&Arc<Replica>>) -> Assignment {
        let members = self.members();
        let preferred = prefix_hash as usize % members.len();
        let rank = |index: usize, replica: &Arc<Replica>| {
            let requests = replica.open_requests.load(Ordering::SeqCst);
            // The preferred replica may have one request more than the others, as long as it has a free slot.
            let has_advantage = index == preferred && requests < self.launch.load.batch_size;
            Rank {
                has_failed: replica.failure().is_some()
                    || failed.is_some_and(|failed| Arc::ptr_eq(failed, replica)),
                load: if has_advantage { requests } else { requests + 1 },
                lacks_prefix: index != preferred,
            }
        };
        let best = members.into_iter().enumerate().min_by_key(|(index, replica)| rank(*index, replica));
        let (_, replica) = best.expect("a pool has a member");
        replica.open_requests.fetch_add(1, Ordering::SeqCst);
        Assignment { replica, _pool: self.clone() }
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.replica.open_requests.fetch_sub(1, Ordering::SeqCst);
    }
}
