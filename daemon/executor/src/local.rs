//! Runs builds and replicas as children of the daemon. They end with it, so a restarted daemon finds none to take over.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::{Journal, LaunchSettings, Report, engine};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::host;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_build::{BuildConfig, BuildHistory, Builder};
use enginery_spec::{Hardware, Job, RuntimeKind};
use enginery_targets::tools::VendorTools;
use futures_util::future::{BoxFuture, try_join_all};

use crate::interface::{BuildRunner, ReplicaRunner, StartRequest};
use crate::supervisor::{MemoryLease, Replica, ReplicaListener, ReplicaPool};

const BASE_START_SECONDS: u64 = 90;
/// This is enough to read the files twice, for the check and the load, at about 20 MB a second.
const START_SECONDS_PER_GB: u64 = 120;
/// A GPU's driver may compile kernels when they are first used.
const GPU_WARM_UP_SECONDS: u64 = 600;
const VENDOR_WARM_UP_SECONDS: u64 = 3600;

pub struct LocalExecutor {
    builder: Builder,
    state: StateFolder,
    tools: VendorTools,
}

impl LocalExecutor {
    pub fn new(config: BuildConfig, parallel_builds: usize) -> Self {
        Self {
            state: config.state.clone(),
            tools: config.tools.clone(),
            builder: Builder::new(config, parallel_builds),
        }
    }
}

impl LocalExecutor {
    async fn start_pool(&self, request: StartRequest<'_>) -> Result<Arc<ReplicaPool>> {
        let StartRequest { launch, lease, owner, .. } = request;
        if launch.pod.is_some() {
            let message = format!("the engine {} was gated in a pod, and not on this host", launch.engine);
            return Err(Error::new(ErrorClass::Wait, message, "wait for the job's build here"));
        }
        let lease = Arc::new(lease);
        let count = launch.serving.replicas.max(1);
        let starts = (0..count).map(|_| self.start_replica(&launch, &lease, owner.clone()));
        match try_join_all(starts).await {
            Ok(members) => Ok(ReplicaPool::new(launch, lease, members)),
            Err(error) => Err(self.check_for_damage(&launch, error).await),
        }
    }

    async fn start_replica(
        &self,
        launch: &LaunchSettings,
        lease: &Arc<MemoryLease>,
        owner: Arc<dyn ReplicaListener>,
    ) -> Result<Arc<Replica>> {
        let timeout = self.start_timeout(launch);
        let start = Replica::start(&self.state, &self.tools, launch.clone(), Some(lease.clone()), owner);
        match tokio::time::timeout(timeout, start).await {
            Ok(outcome) => outcome,
            Err(_) => Err(Error::new(
                ErrorClass::Retry,
                format!("the replica has not started in {} seconds, and was killed", timeout.as_secs()),
                "check the disk, the devices, and the host's memory and swap",
            )),
        }
    }

    fn start_timeout(&self, launch: &LaunchSettings) -> Duration {
        let bytes: u64 = launch.folders().map(|name| host::total_file_size(&self.state.engine(name))).sum();
        let replicas = launch.serving.replicas.max(1) as u64;
        let load_seconds = START_SECONDS_PER_GB * replicas * bytes / 1_000_000_000;
        let warm_up_seconds = match launch.placement.runtime.kind() {
            RuntimeKind::Embedded if launch.placement.hardware == Hardware::Cpu => 0,
            RuntimeKind::Embedded => GPU_WARM_UP_SECONDS,
            RuntimeKind::Export => VENDOR_WARM_UP_SECONDS,
        };
        Duration::from_secs(BASE_START_SECONDS + warm_up_seconds + load_seconds)
    }

    /// Looks whether damaged files are why a replica refused to start. Those are marked, so that they are built again.
    /// Returns the error to report.
    async fn check_for_damage(&self, launch: &LaunchSettings, error: Error) -> Error {
        if error.class != ErrorClass::Stall {
            return error;
        }
        let folders: Vec<_> = launch.folders().map(|name| self.state.engine(name)).collect();
        let count_damaged =
            move || folders.iter().filter(|folder| engine::invalidate_if_damaged(folder)).count();
        match tokio::task::spawn_blocking(count_damaged).await {
            Ok(0) | Err(_) => error,
            Ok(_) => {
                Error::stall(error.to_string(), "it is built again if the spec asks for it; check the disk")
            }
        }
    }
}

impl BuildRunner for LocalExecutor {
    fn build<'a>(
        &'a self,
        job: &'a Job,
        _goal: &'a str,
        history: BuildHistory,
        claims: &'a Claims,
        journal: &'a Journal,
    ) -> BoxFuture<'a, Result<Report>> {
        Box::pin(self.builder.build(job, history, claims, journal))
    }

    /// A job's goal already covers this host's runtime and devices, so only a gate in a pod is out of date.
    fn is_current(&self, report: &Report) -> bool {
        report.pod.is_none()
    }

    fn folder(&self, engine: &str) -> String {
        self.state.engine(engine).display().to_string()
    }
}

impl ReplicaRunner for LocalExecutor {
    fn start<'a>(&'a self, request: StartRequest<'a>) -> BoxFuture<'a, Result<Arc<ReplicaPool>>> {
        Box::pin(self.start_pool(request))
    }

    fn replace<'a>(
        &'a self,
        pool: &'a ReplicaPool,
        member: usize,
        owner: Arc<dyn ReplicaListener>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            match self.start_replica(&pool.launch, &pool.lease, owner).await {
                Ok(replica) => {
                    pool.set_member(member, replica);
                    Ok(())
                }
                Err(error) => Err(self.check_for_damage(&pool.launch, error).await),
            }
        })
    }
}
