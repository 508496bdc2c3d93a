//! Builds and replicas as children of the daemon. They end with it, so there is nothing to keep or take up.

use std::sync::Arc;

use futures_util::future::{BoxFuture, try_join_all};

use super::{Builds, Replicas, Start};
use crate::build::{Builder, History, Journal, Report, engine};
use crate::error::{Class, Error, Result};
use crate::spec::Job;
use crate::state::claims::Claims;
use crate::supervisor::{Launch, Owner, Pool, Replica};

pub struct Local(pub Arc<Builder>);

impl Local {
    /// For a replica that has refused to start.
    async fn diagnosed(&self, launch: &Launch, error: Error) -> Error {
        let folders: Vec<_> = launch
            .folders()
            .filter(|_| error.class == Class::Stall)
            .map(|name| self.0.state.engine(name))
            .collect();
        let disowned = tokio::task::spawn_blocking(move || {
            folders.iter().filter(|folder| engine::disown_if_damaged(folder)).count()
        });
        match disowned.await {
            Ok(1..) => {
                Error::stall(error.to_string(), "it is built again if the spec asks for it; check the disk")
            }
            _ => error,
        }
    }
}

impl Builds for Local {
    fn build<'a>(
        &'a self,
        job: &'a Job,
        _goal: &'a str,
        history: History,
        claims: &'a Claims,
        journal: &'a Journal,
    ) -> BoxFuture<'a, Result<Report>> {
        Box::pin(self.0.build(job, history, claims, journal))
    }

    /// The goal covers this host's runtime and device.
    fn is_current(&self, report: &Report) -> bool {
        report.pod.is_none()
    }

    fn folder(&self, engine: &str) -> String {
        self.0.state.engine(engine).display().to_string()
    }
}

impl Replicas for Local {
    fn start<'a>(
        &'a self,
        Start { launch, lease, owner, .. }: Start<'a>,
    ) -> BoxFuture<'a, Result<Arc<Pool>>> {
        Box::pin(async move {
            if launch.pod.is_some() {
                let message =
                    format!("the engine {} was gated in a pod, and not on this host", launch.engine);
                return Err(Error::new(Class::Wait, message, "wait for the job's build here"));
            }
            let lease = Arc::new(lease);
            let start = |_| Replica::start(&self.0, launch.clone(), Some(lease.clone()), owner.clone());
            let members = try_join_all((0..launch.serving.replicas.max(1)).map(start)).await;
            match members {
                Ok(members) => Ok(Pool::new(launch, lease, members)),
                Err(error) => Err(self.diagnosed(&launch, error).await),
            }
        })
    }

    fn replace<'a>(
        &'a self,
        pool: &'a Pool,
        member: usize,
        owner: Arc<dyn Owner>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let replica = Replica::start(&self.0, pool.launch.clone(), Some(pool.lease.clone()), owner).await;
            match replica {
                Ok(replica) => {
                    pool.change(|members| members[member] = replica);
                    Ok(())
                }
                Err(error) => Err(self.diagnosed(&pool.launch, error).await),
            }
        })
    }
}
