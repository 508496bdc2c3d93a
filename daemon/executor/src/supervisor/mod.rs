//! Replicas, as the gateway sees them. On this host, each is a child that serves one engine on a Unix socket.

mod budget;
mod pool;

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use enginery_artifact::Launch;
use enginery_base::child::Child;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::State;
use enginery_base::state::claims::Claims;
use enginery_base::{host, http};
use enginery_build::Builder;
use enginery_model::files::GGUF;
use enginery_server::{Order, Served};
use tempfile::TempDir;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::budget::{Budget, Lease};
pub use self::pool::{Pool, Seat};

/// `sun_path` has 104 bytes on macOS.
const MAX_SOCKET_FOLDER_BYTES: usize = 75;

/// A replica is hung once it has missed so many probes in a row. One that is only swapped out comes back sooner.
const MISSES: usize = 9;
const PROBE: Duration = Duration::from_secs(5);

/// The daemon's side of a replica's life.
pub trait Owner: Send + Sync + 'static {
    fn log(&self, line: &str);
    fn served(&self, _reply: Served) {}
    /// A replica has ended unasked, or a pod has come back.
    fn changed(&self) {}
}

/// A child stops when this is dropped.
pub struct Replica {
    pub process: Option<u32>,
    pub pod: Option<String>,
    pub url: String,
    pub client: reqwest::Client,
    requests: AtomicUsize,
    /// The weights' file, and its stamp from before the child checked it.
    weights: Option<(PathBuf, Option<String>)>,
    death: Arc<OnceLock<Error>>,
    _stop: DropGuard,
}

impl Replica {
    /// Returns once the child takes requests. It holds the lease until its memory is free.
    pub async fn start(
        Builder { state, tools, .. }: &Builder,
        launch: Launch,
        lease: Option<Arc<Lease>>,
        owner: Arc<dyn Owner>,
    ) -> Result<Arc<Self>> {
        let claims = Claims::default();
        for name in launch.folders() {
            claims.add(state, name).await;
        }
        let listener = owner.clone();
        let log = move |line: &str| listener.log(line);
        let folder = socket_folder(state)?;
        let tool = tools.get(launch.placement.runtime).cloned();
        let order = Order { launch, socket: folder.path().join("socket"), seats: state.seats(), tool };
        let engine = state.engine(&order.launch.engine);
        let weights = (engine.join(GGUF), host::stamp(&engine.join(GGUF)).ok());
        let arguments = ["serve".as_ref(), engine.as_os_str(), "--supervised".as_ref()];
        let mut child = Child::start("replica", &arguments, &order, log).await?;
        child.receive::<Result<()>>().await??;

        let (stop, death) = (CancellationToken::new(), Arc::new(OnceLock::new()));
        let replica = Self {
            client: http::client(|builder| http::without_tls(builder).unix_socket(order.socket).no_proxy())?,
            process: child.id(),
            pod: None,
            url: "http://replica".into(),
            requests: 0.into(),
            weights: Some(weights),
            death: death.clone(),
            _stop: stop.clone().drop_guard(),
        };
        let hang = hang(replica.client.clone(), replica.url.clone());
        tokio::spawn(async move {
            let _held = (folder, claims, lease);
            let end = async {
                loop {
                    match child.receive().await {
                        Ok(reply) => owner.served(reply),
                        Err(error) => return error,
                    }
                }
            };
            let cause = tokio::select! {
                error = end => Some(error),
                error = hang => Some(error),
                () = stop.cancelled() => None,
            };
            if let Some(error) = cause {
                death.get_or_init(|| error);
                owner.changed();
            }
            child.stop().await;
        });
        Ok(Arc::new(replica))
    }

    pub fn in_pod(pod: String, url: String, client: reqwest::Client, stop: DropGuard) -> Arc<Self> {
        let (process, requests, weights, death) = Default::default();
        Arc::new(Self { process, pod: Some(pod), url, client, requests, weights, death, _stop: stop })
    }

    /// It has no address, so no request can reach it.
    pub fn dead(client: reqwest::Client, cause: Error) -> Arc<Self> {
        let replica =
            Self::in_pod(String::new(), String::new(), client, CancellationToken::new().drop_guard());
        replica.death.get_or_init(|| cause);
        replica
    }

    /// The child maps the weights, so a change to their file reaches its replies, and a new file does not.
    pub fn is_intact(&self) -> bool {
        self.weights.iter().all(|(path, stamp)| host::stamp(path).ok() == *stamp)
    }

    /// Why the child ended, if it has.
    pub fn death(&self) -> Option<&Error> {
        self.death.get()
    }
}

/// Probes are counted, and not seconds, so that a machine that was suspended kills nothing.
async fn hang(client: reqwest::Client, url: String) -> Error {
    let mut misses = 0;
    while misses < MISSES {
        tokio::time::sleep(PROBE).await;
        let reply = client.get(format!("{url}/healthz")).timeout(PROBE).send().await;
        misses = if reply.is_err_and(|cause| cause.is_timeout()) { misses + 1 } else { 0 };
    }
    Error::new(
        Class::Retry,
        "the replica has not answered for 90 seconds, and was killed",
        "check the host's memory and swap",
    )
}

/// Only this user can enter it: a replica itself checks no key.
fn socket_folder(state: &State) -> Result<TempDir> {
    let within = |parent: &Path| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(parent).map_err(Error::io(parent))?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        tempfile::Builder::new()
            .prefix("enginery")
            .permissions(private)
            .tempdir_in(parent)
            .map_err(Error::io(parent))
    };
    let own = Some(state.sockets()).filter(|own| own.as_os_str().len() <= MAX_SOCKET_FOLDER_BYTES);
    // A folder takes a block, which a full disk does not have. The last place is in memory.
    let others =
        || within(Path::new("/tmp")).or_else(|error| within(Path::new("/dev/shm")).map_err(|_| error));
    own.and_then(|own| within(&own).ok()).map_or_else(others, Ok)
}

/// Removes the sockets that killed replicas left.
pub fn sweep_sockets(state: &State) {
    for folder in fs::read_dir(state.sockets()).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let refused = std::os::unix::net::UnixStream::connect(folder.join("socket"))
            .is_err_and(|cause| cause.kind() == std::io::ErrorKind::ConnectionRefused);
        if refused {
            let _ = fs::remove_dir_all(folder);
        }
    }
}
