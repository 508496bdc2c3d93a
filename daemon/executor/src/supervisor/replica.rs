//! The daemon's handle to one replica: a child that serves an engine on a Unix socket, or a pod.

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use enginery_artifact::LaunchSettings;
use enginery_base::child::ChildProcess;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_base::{host, http};
use enginery_model::files::GGUF;
use enginery_server::{ReplicaRequest, ReplyStats};
use enginery_targets::tools::VendorTools;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::budget::MemoryLease;
use super::sockets::{SOCKET_NAME, create_socket_folder};

/// A replica counts as hung once it has missed this many probes in a row. One that is only swapped out answers sooner.
const MAX_MISSED_PROBES: usize = 9;
/// This is both the pause between probes and the time-out of each.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// Is told what happens to a release's replicas.
pub trait ReplicaListener: Send + Sync + 'static {
    fn log(&self, line: &str);
    /// A replica has finished a reply.
    fn served(&self, _reply: ReplyStats) {}
    /// A replica has ended by itself, or a pod has come back.
    fn changed(&self) {}
}

/// One replica. A child process stops when this is dropped.
pub struct Replica {
    /// The id of its process, if it is a child.
    pub process: Option<u32>,
    /// The name of its pod, if it runs in Kubernetes.
    pub pod: Option<String>,
    pub url: String,
    pub client: reqwest::Client,
    pub(super) open_requests: AtomicUsize,
    weights: Option<WeightsFile>,
    failure: Arc<OnceLock<Error>>,
    _stop: DropGuard,
}

struct WeightsFile {
    path: PathBuf,
    /// The file's stamp from before the child checked its digest.
    stamp: Option<String>,
}

impl Replica {
    /// Starts a child, and returns once it takes requests. The lease is held until the child's memory is free again.
    pub async fn start(
        state: &StateFolder,
        tools: &VendorTools,
        launch: LaunchSettings,
        lease: Option<Arc<MemoryLease>>,
        owner: Arc<dyn ReplicaListener>,
    ) -> Result<Arc<Self>> {
        let claims = Claims::default();
        for name in launch.folders() {
            claims.add(state, name).await;
        }
        let socket_folder = create_socket_folder(state)?;
        let socket = socket_folder.path().join(SOCKET_NAME);
        let engine_folder = state.engine(&launch.engine);
        let weights_path = engine_folder.join(GGUF);
        let weights = WeightsFile { stamp: host::file_stamp(&weights_path).ok(), path: weights_path };

        let tool = tools.get(launch.placement.runtime).cloned();
        let request =
            ReplicaRequest { launch, socket: socket.clone(), device_leases: state.device_leases(), tool };
        let arguments = ["serve".as_ref(), engine_folder.as_os_str(), "--supervised".as_ref()];
        let log_owner = owner.clone();
        let mut child =
            ChildProcess::start("replica", &arguments, &request, move |line| log_owner.log(line)).await?;
        // The child's first message says whether the engine has loaded.
        child.receive::<Result<()>>().await??;

        let stop = CancellationToken::new();
        let failure = Arc::new(OnceLock::new());
        let replica = Self {
            process: child.id(),
            pod: None,
            url: "http://replica".into(),
            client: http::client(|builder| http::without_tls(builder).unix_socket(socket).no_proxy())?,
            open_requests: AtomicUsize::new(0),
            weights: Some(weights),
            failure: failure.clone(),
            _stop: stop.clone().drop_guard(),
        };
        let hang = wait_for_hang(replica.client.clone(), replica.url.clone());
        tokio::spawn(async move {
            let _held_until_exit = (socket_folder, claims, lease);
            let cause = tokio::select! {
                error = forward_reply_stats(&mut child, &*owner) => Some(error),
                error = hang => Some(error),
                () = stop.cancelled() => None,
            };
            if let Some(error) = cause {
                failure.get_or_init(|| error);
                owner.changed();
            }
            child.stop().await;
        });
        Ok(Arc::new(replica))
    }

    /// Makes a handle to a ready pod. `stop` ends the tasks that follow the pod.
    pub(crate) fn in_pod(pod: String, url: String, client: reqwest::Client, stop: DropGuard) -> Arc<Self> {
        Arc::new(Self {
            process: None,
            pod: Some(pod),
            url,
            client,
            open_requests: AtomicUsize::new(0),
            weights: None,
            failure: Arc::default(),
            _stop: stop,
        })
    }

    /// Makes a placeholder that only carries a failure. It has no address, so no request can reach it.
    pub(crate) fn failed(client: reqwest::Client, cause: Error) -> Arc<Self> {
        let replica =
            Self::in_pod(String::new(), String::new(), client, CancellationToken::new().drop_guard());
        replica.failure.get_or_init(|| cause);
        replica
    }

    /// Whether the weights' file is still the one that the child has checked and mapped.
    pub fn is_intact(&self) -> bool {
        self.weights.as_ref().is_none_or(|weights| host::file_stamp(&weights.path).ok() == weights.stamp)
    }

    /// Says why the replica has ended, if it has.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }
}

/// Passes the figures of each finished reply on, until the child ends. Returns how it ended.
async fn forward_reply_stats(child: &mut ChildProcess, owner: &dyn ReplicaListener) -> Error {
    loop {
        match child.receive().await {
            Ok(reply) => owner.served(reply),
            Err(error) => return error,
        }
    }
}

/// Returns only if the replica stops answering. It counts probes and not seconds, so that nothing is killed after the
/// machine was suspended.
async fn wait_for_hang(client: reqwest::Client, url: String) -> Error {
    let mut missed_probes = 0;
    while missed_probes < MAX_MISSED_PROBES {
        tokio::time::sleep(PROBE_INTERVAL).await;
        match client.get(format!("{url}/healthz")).timeout(PROBE_INTERVAL).send().await {
            Err(cause) if cause.is_timeout() => missed_probes += 1,
            _ => missed_probes = 0,
        }
    }
    Error::new(
        ErrorClass::Retry,
        "the replica has not answered for 90 seconds, and was killed",
        "check the host's memory and swap",
    )
}
