//! Builds and replicas as children of the daemon. They end with it, so there is nothing to keep or take up.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::{Journal, Launch, Report, engine};
use enginery_base::error::{Class, Error, Result};
use enginery_base::host;
use enginery_base::state::claims::Claims;
use enginery_build::{Builder, History};
use enginery_spec::{Hardware, Job};
use futures_util::future::{BoxFuture, try_join_all};

use crate::supervisor::{Lease, Owner, Pool, Replica};
use crate::{Builds, Replicas, Start};

pub struct Local(pub Arc<Builder>);

impl Local {
    async fn start_replica(
        &self,
        launch: &Launch,
        lease: &Arc<Lease>,
        owner: Arc<dyn Owner>,
    ) -> Result<Arc<Replica>> {
        let deadline = self.start_deadline(launch);
        let start = Replica::start(&self.0, launch.clone(), Some(lease.clone()), owner);
        tokio::time::timeout(deadline, start).await.unwrap_or_else(|_| {
            let message =
                format!("the replica has not started in {} seconds, and was killed", deadline.as_secs());
            Err(Error::new(
                Class::Retry,
                message,
                "check the disk, the devices, and the host's memory and swap",
            ))
        })
    }

    /// Enough to check and load the files at 20 MB a second. A GPU's driver may compile kernels besides, and a
    /// vendor's server gets an hour.
    fn start_deadline(&self, launch: &Launch) -> Duration {
        let bytes: u64 = launch.folders().map(|name| host::size(&self.0.state.engine(name))).sum();
        let copies = launch.serving.replicas.max(1) as u64;
        let warm_up = match launch.placement.hardware {
            _ if !launch.placement.runtime.is_embedded() => 3600,
            Hardware::Cpu => 0,
            _ => 600,
        };
        Duration::from_secs(90 + warm_up + 120 * copies * bytes / 1_000_000_000)
    }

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
            let start = |_| self.start_replica(&launch, &lease, owner.clone());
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
            match self.start_replica(&pool.launch, &pool.lease, owner).await {
                Ok(replica) => {
                    pool.change(|members| members[member] = replica);
                    Ok(())
                }
                Err(error) => Err(self.diagnosed(&pool.launch, error).await),
            }
        })
    }
}
