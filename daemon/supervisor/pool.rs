//! The replicas of one release, and which of them gets a request.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};

use futures_util::future::try_join_all;

use super::{Launch, Lease, Owner, Replica};
use crate::build::Builder;
use crate::error::{Error, Result};

/// Each request holds a clone of its `Arc`, so the children stop once it has no route and has drained.
pub struct Pool {
    pub launch: Launch,
    lease: Arc<Lease>,
    members: Vec<Member>,
}

struct Member {
    replica: RwLock<Arc<Replica>>,
    requests: AtomicUsize,
}

/// A request's hold on a replica.
pub struct Seat {
    pub replica: Arc<Replica>,
    pool: Arc<Pool>,
    member: usize,
}

impl Member {
    fn replica(&self) -> Arc<Replica> {
        self.replica.read().unwrap().clone()
    }
}

impl Pool {
    /// Returns once all take requests. The lease ends when the last one's memory is free.
    pub async fn start(
        builder: &Builder,
        launch: Launch,
        lease: Lease,
        owner: impl Owner + Clone,
    ) -> Result<Arc<Self>> {
        let lease = Arc::new(lease);
        let start = |_| Replica::start(builder, launch.clone(), Some(lease.clone()), owner.clone());
        let replicas = try_join_all((0..launch.serving.replicas.max(1)).map(start)).await?;
        let members =
            replicas.into_iter().map(|replica| Member { replica: replica.into(), requests: 0.into() });
        Ok(Arc::new(Self { launch, lease, members: members.collect() }))
    }

    /// Its share of the memory budget.
    pub fn bytes(&self) -> u64 {
        self.lease.bytes()
    }

    /// The ids of those that live.
    pub fn processes(&self) -> Vec<u32> {
        let living = self.members.iter().map(Member::replica).filter(|replica| replica.death().is_none());
        living.filter_map(|replica| replica.process).collect()
    }

    pub fn is_intact(&self) -> bool {
        self.members.iter().all(|member| member.replica().is_intact())
    }

    /// Each that has ended, and why.
    pub fn losses(&self) -> Vec<(usize, Error)> {
        let members = self.members.iter().enumerate();
        members.filter_map(|(index, member)| Some((index, member.replica().death()?.clone()))).collect()
    }

    /// Set once none is left.
    pub fn death(&self) -> Option<Error> {
        let mut losses = self.losses();
        losses.pop().filter(|_| losses.len() + 1 == self.members.len()).map(|(_, error)| error)
    }

    pub async fn replace(&self, member: usize, builder: &Builder, owner: impl Owner) -> Result<()> {
        let replica = Replica::start(builder, self.launch.clone(), Some(self.lease.clone()), owner).await?;
        *self.members[member].replica.write().unwrap() = replica;
        Ok(())
    }

    /// Requests with the same `opening` go to the same replica, which has it in its prefix cache, unless that is
    /// clearly busier than another. One that has `failed` the request comes last.
    pub fn seat(self: &Arc<Self>, opening: u64, failed: Option<&Arc<Replica>>) -> Seat {
        let preferred = opening as usize % self.members.len();
        let ranked = self.members.iter().enumerate().map(|(index, member)| {
            let (replica, requests) = (member.replica(), member.requests.load(Ordering::SeqCst));
            let is_lost =
                replica.death().is_some() || failed.is_some_and(|failed| Arc::ptr_eq(failed, &replica));
            let handicap = if index == preferred && requests < self.launch.load.batch_size { 0 } else { 1 };
            ((is_lost, requests + handicap, index != preferred), index, replica)
        });
        let (_, member, replica) = ranked.min_by_key(|(rank, ..)| *rank).expect("a pool has a member");
        self.members[member].requests.fetch_add(1, Ordering::SeqCst);
        Seat { replica, pool: self.clone(), member }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.pool.members[self.member].requests.fetch_sub(1, Ordering::SeqCst);
    }
}
