//! `enginery serve`: one engine, alone on a port, as the daemon's child, or in a pod.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use enginery_artifact::engine::Manifest;
use enginery_artifact::export::commands::LAUNCH_SCRIPT;
use enginery_artifact::{ArtifactStore, EngineKind, LaunchSettings, Report};
use enginery_base::child;
use enginery_base::engine_files::REPORT;
use enginery_base::error::{Error, Result};
use enginery_base::http::{self, AccessGuard, PortListener, ShutdownSignals};
use enginery_base::secrets::{self, env_var};
use enginery_base::state::StateFolder;
use enginery_executor::kubernetes::inside;
use enginery_model::Files;
use enginery_plan::{lost_window, require_no_known_fault};
use enginery_runtime::{KvCache, Load};
use enginery_server::wire::ModelList;
use enginery_server::{LoadedEngine, ReplicaRequest, VendorChatChecker, proxy};
use enginery_spec::RuntimeKind;
use enginery_targets::network;
use tokio::net::UnixListener;

use super::exit::CommandResult;
use super::listen::ListenOptions;

#[derive(Args)]
pub struct ServeCommand {
    /// A folder that `enginery build` wrote
    #[arg(value_name = "ENGINE_DIR")]
    folder: PathBuf,
    /// The name that requests give as `model` [default: the job's]
    #[arg(long)]
    name: Option<String>,
    /// How many requests are decoded together [default: as gated]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=Load::MAX_BATCH_SIZE as i64), value_name = "N")]
    batch_size: Option<u16>,
    #[command(flatten)]
    port: ListenOptions,
    /// Takes its settings from the daemon, on standard input
    #[arg(long, hide = true)]
    supervised: bool,
    /// In a pod: the artifact store, in which a delivery takes the folder's place
    #[arg(long, hide = true, conflicts_with_all = ["name", "batch_size", "supervised"])]
    store: Option<String>,
}

/// An engine without a report is served with this many slots.
const UNGATED_BATCH_SIZE: usize = 4;
/// An engine without a report is served with at most this many positions.
const UNGATED_MAX_POSITIONS: usize = 4096;

/// How this process serves.
pub enum ServeRole {
    /// It is the daemon's child, and has been sent this request.
    Replica(Box<ReplicaRequest>),
    /// It runs in a pod, and takes its engine from this artifact store.
    Pod(String),
    /// A user has started it, to listen on this socket.
    Alone(TcpListener),
}

impl ServeCommand {
    /// Does what must happen before the process has a second thread, such as entering a private network. Returns `None`
    /// after a failure that the daemon has been told of.
    pub fn prepare(&self) -> Result<Option<ServeRole>> {
        if self.supervised {
            let request: ReplicaRequest = child::read_request()?;
            if request.launch.placement.needs_private_network()
                && let Err(error) = network::enter_private()
            {
                child::send_to_parent(&Err::<(), _>(error));
                return Ok(None);
            }
            child::exit_with_parent();
            return Ok(Some(ServeRole::Replica(request.into())));
        }
        if let Some(store) = &self.store {
            return Ok(Some(ServeRole::Pod(store.clone())));
        }
        // The port is opened first, so that it stays in the host's network.
        let socket = self.port.open()?;
        if Report::read(&self.folder)?.is_some_and(|report| report.placement.has_cpu_ranks()) {
            network::enter_private()?;
        }
        Ok(Some(ServeRole::Alone(socket)))
    }

    pub async fn run(self, role: ServeRole, json: bool) -> CommandResult {
        match role {
            ServeRole::Replica(request) => serve_for_daemon(&self.folder, &request).await,
            ServeRole::Pod(store) => self.serve_in_pod(&store, json).await,
            ServeRole::Alone(socket) => self.serve_alone(socket, json).await,
        }
    }

    async fn serve_alone(self, socket: TcpListener, json: bool) -> CommandResult {
        secrets::reload_on_sighup()?;
        let report = read_passing_report(&self.folder)?;
        let manifest = Manifest::read(&self.folder)?;
        if let EngineKind::Export(export) = manifest.recipe.kind() {
            return Err(Error::stall(
                format!("{} is an engine for {}", self.folder.display(), export.runtime),
                format!(
                    "run its {LAUNCH_SCRIPT}, or name the folder as the model of a daemon that has the tool"
                ),
            ));
        }
        let files = Files::in_folder(&self.folder)?;
        require_no_known_fault(&manifest, report.as_ref(), &files)?;
        let mut launch = self.launch_settings(&manifest, report.as_ref());
        if let Some(window) = lost_window(&manifest, &files) {
            launch.load.sequence_length = launch.load.sequence_length.min(window);
        }
        let name = match (&self.name, &report) {
            (Some(name), _) => name.clone(),
            (None, Some(report)) => report.job.clone(),
            (None, None) => manifest.engine,
        };
        let models = ModelList::for_engine(std::slice::from_ref(&name), &launch, report.as_ref());

        let listener = self.port.listen_on(socket)?;
        let address = listener.address();
        let guard = AccessGuard::new(self.port.access.clone(), address)?;
        let loaded = LoadedEngine::embedded(&self.folder, launch, Some(models), None)?;
        tracing::info!("serving the model `{name}`");
        let signals = ShutdownSignals::listen()?;
        self.port.announce(address, json);
        self.serve_until_stopped(loaded, listener, guard, &signals).await
    }

    fn launch_settings(&self, manifest: &Manifest, report: Option<&Report>) -> LaunchSettings {
        let mut launch = match report {
            Some(report) => {
                let defaults = report.defaults.clone().unwrap_or_default();
                LaunchSettings::new(report, defaults, report.tokenization.clone())
            }
            None => {
                tracing::warn!(
                    "the folder has no {REPORT}, so nothing shows that this engine passed the gate"
                );
                launch_without_report(manifest)
            }
        };
        if let Some(batch_size) = self.batch_size {
            launch.load.batch_size = batch_size.into();
        }
        // The engine may have been tuned to share the machine with other replicas. Here it is alone, so its limit on
        // threads is lifted.
        if launch.serving.replicas > 1
            && let Some(tuning) = &mut launch.tuning
        {
            tuning.threads = usize::MAX;
        }
        launch.serving.replicas = 1;
        launch
    }

    /// The port is opened only once the engine is loaded, since that is what the readiness probe goes by.
    async fn serve_in_pod(self, store: &str, json: bool) -> CommandResult {
        let Some(config_json) = env_var(inside::REPLICA_CONFIG_VARIABLE) else {
            return Err(Error::usage("--store is for pods", "leave it out"));
        };
        let signals = ShutdownSignals::listen()?;
        let store = ArtifactStore::new(store)?;
        let state = StateFolder::new(env_var("ENGINERY_STATE").as_deref().map(Path::new))?;
        let delivery_name = self.folder.to_string_lossy();
        let loading =
            inside::load_replica(&delivery_name, &config_json, &store, &state, signals.drain.clone());
        let Some(loaded) = signals.drain.run_until_cancelled(loading).await.transpose()? else {
            return Ok(ExitCode::SUCCESS);
        };
        let listener = self.port.bind()?;
        let address = listener.address();
        let guard = AccessGuard::new(self.port.access.clone(), address)?;
        self.port.announce(address, json);
        self.serve_until_stopped(loaded, listener, guard, &signals).await
    }

    /// Serves until a signal comes and the requests have drained, or until the engine fails.
    async fn serve_until_stopped(
        &self,
        loaded: LoadedEngine,
        listener: PortListener,
        guard: AccessGuard,
        signals: &ShutdownSignals,
    ) -> CommandResult {
        let LoadedEngine { router, stopped } = loaded;
        tokio::select! {
            () = http::serve(listener, guard.protect(router), signals, self.port.drain) => Ok(ExitCode::SUCCESS),
            error = stopped => Err(error),
        }
    }
}

/// Reads the folder's report, if it has one. It fails if the gate has refused the engine.
fn read_passing_report(folder: &Path) -> Result<Option<Report>> {
    let Some(report) = Report::read(folder)? else {
        return Ok(None);
    };
    if let Some(refusal) = report.verdict.refusal() {
        return Err(refusal.into());
    }
    Ok(Some(report.adapted_to_this_host()))
}

/// Chooses cautious settings for an engine that has come without the report that would give them.
fn launch_without_report(manifest: &Manifest) -> LaunchSettings {
    let model = &manifest.contents.summary;
    let positions = model.ignored_window.unwrap_or(model.positions).saturating_sub(model.soft_prompt);
    LaunchSettings {
        engine: manifest.engine.clone(),
        sha256: manifest.weights_sha256(),
        load: Load::new(UNGATED_BATCH_SIZE, positions.clamp(2, UNGATED_MAX_POSITIONS), KvCache::Float16),
        defaults: Default::default(),
        tokenization: Default::default(),
        serving: Default::default(),
        tuning: None,
        attached: Default::default(),
        placement: Default::default(),
        pod: None,
    }
}

async fn serve_for_daemon(folder: &Path, request: &ReplicaRequest) -> CommandResult {
    // A service manager signals every process at once. A replica ignores the signal, because the daemon drains the
    // requests first and then ends the replica.
    let _ignored = ShutdownSignals::listen()?;
    let started = load_and_bind(folder, request).await;
    // The daemon waits for this message, and reports the error if the message holds one.
    child::send_to_parent(&started.as_ref().map(|_| ()));
    let Ok((LoadedEngine { router, stopped }, listener)) = started else {
        return Ok(ExitCode::FAILURE);
    };
    tokio::select! {
        _ = axum::serve(listener, router) => Ok(ExitCode::SUCCESS),
        error = stopped => Err(error),
    }
}

async fn load_and_bind(folder: &Path, request: &ReplicaRequest) -> Result<(LoadedEngine, UnixListener)> {
    let ReplicaRequest { launch, socket, device_leases: leases_folder, tool } = request;
    let loaded = match launch.placement.runtime.kind() {
        RuntimeKind::Embedded => LoadedEngine::embedded(folder, launch.clone(), None, Some(leases_folder))?,
        RuntimeKind::Export => {
            let server = proxy::start(folder, launch, tool.as_ref(), leases_folder, None).await?;
            LoadedEngine::proxied(server, VendorChatChecker::load(folder, launch)?, None)
        }
    };
    let listener = UnixListener::bind(socket).map_err(Error::io(socket))?;
    Ok((loaded, listener))
}
