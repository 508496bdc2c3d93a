//! `enginery serve`: one engine, alone on a port, as the daemon's child, or in a pod.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use axum::serve::Listener;
use clap::Args;
use enginery_artifact::engine::Manifest;
use enginery_artifact::export::commands::LAUNCH_SCRIPT;
use enginery_artifact::{Artifacts, Launch, Report};
use enginery_base::child;
use enginery_base::engine_files::REPORT;
use enginery_base::error::{Error, Result};
use enginery_base::http::{self, Guard, Signals};
use enginery_base::secrets::{self, variable};
use enginery_base::state::State;
use enginery_executor::kubernetes::inside;
use enginery_model::files::CONFIG;
use enginery_runtime::{KvCache, Load};
use enginery_server::wire::Models;
use enginery_server::{Loaded, Order, VendorChats, proxy};
use enginery_targets::network;
use tokio::net::UnixListener;

use super::Outcome;
use super::run::Port;

#[derive(Args)]
pub struct Serve {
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
    port: Port,
    /// Takes its order from the daemon, on standard input
    #[arg(long, hide = true)]
    supervised: bool,
    /// In a pod: the artifact store, in which a delivery takes the folder's place
    #[arg(long, hide = true, conflicts_with_all = ["name", "batch_size", "supervised"])]
    store: Option<String>,
}

/// How this process serves.
pub enum Role {
    /// As the daemon's child.
    Replica(Box<Order>),
    /// With this artifact store.
    Pod(String),
    Alone(TcpListener),
}

impl Serve {
    /// Does what must happen before the process has a second thread. `None` if the daemon has been told of a failure.
    pub fn prepare(&self) -> Result<Option<Role>> {
        if self.supervised {
            let order: Order = child::read_order()?;
            if order.launch.placement.needs_private_network()
                && let Err(error) = network::enter_private()
            {
                child::send(&Err::<(), _>(error));
                return Ok(None);
            }
            child::end_with_parent();
            return Ok(Some(Role::Replica(order.into())));
        }
        if let Some(store) = &self.store {
            return Ok(Some(Role::Pod(store.clone())));
        }
        // The port is opened first, so that it stays in the host's network.
        let socket = self.port.open()?;
        if Report::read(&self.folder)?.is_some_and(|report| report.placement.has_cpu_ranks()) {
            network::enter_private()?;
        }
        Ok(Some(Role::Alone(socket)))
    }

    pub async fn run(self, role: Role, json: bool) -> Outcome {
        match role {
            Role::Replica(order) => supervised(&self.folder, &order).await,
            Role::Pod(store) => self.in_pod(&store, json).await,
            Role::Alone(socket) => self.alone(socket, json).await,
        }
    }

    async fn alone(self, socket: TcpListener, json: bool) -> Outcome {
        secrets::reload_on_sighup()?;
        let report = report(&self.folder)?;
        let manifest = Manifest::read(&self.folder)?;
        if let Some(export) = &manifest.recipe.export {
            let hint = format!(
                "run its {LAUNCH_SCRIPT}, or name the folder as the model of a daemon that has the tool"
            );
            return Err(Error::stall(
                format!("{} is an engine for {}", self.folder.display(), export.runtime),
                hint,
            ));
        }
        manifest.recipe.require_short_factors(report.as_ref())?;
        let mut launch = match &report {
            Some(report) => {
                Launch::new(report, report.defaults.clone().unwrap_or_default(), report.tokenization)
            }
            None => {
                tracing::warn!(
                    "the folder has no {REPORT}, so nothing shows that this engine passed the gate"
                );
                let positions = enginery_model::Files::in_folder(&self.folder)?
                    .object(CONFIG)?
                    .remove("max_position_embeddings");
                let positions = positions.and_then(|positions| positions.as_u64()).unwrap_or(2048) as usize;
                let positions = manifest.contents.as_ref().map_or(positions, |contents| {
                    let model = &contents.summary;
                    model.ignored_window.unwrap_or(model.positions).saturating_sub(model.soft_prompt)
                });
                let load = Load::new(4, positions.clamp(2, 4096), KvCache::Float16);
                let (defaults, tokenization, serving, tuning, attached, placement, pod) = Default::default();
                let (engine, sha256) = (manifest.engine.clone(), manifest.sha256());
                Launch {
                    engine,
                    sha256,
                    load,
                    defaults,
                    tokenization,
                    serving,
                    tuning,
                    attached,
                    placement,
                    pod,
                }
            }
        };
        launch.load.batch_size = self.batch_size.map_or(launch.load.batch_size, usize::from);
        // It is alone here, whatever it was tuned for.
        if std::mem::replace(&mut launch.serving.replicas, 1) > 1 {
            launch.tuning.iter_mut().for_each(|tuning| tuning.threads = usize::MAX);
        }
        let name =
            self.name.clone().or(report.as_ref().map(|report| report.job.clone())).unwrap_or(manifest.engine);
        let models = Models::of(
            std::slice::from_ref(&name),
            &launch,
            report.as_ref().map(|report| report.created_at.as_str()),
        );

        let (listener, address) = self.port.listen_on(socket)?;
        let guard = Guard::new(self.port.access.clone(), address)?;
        let loaded = Loaded::embedded(&self.folder, launch, Some(models), None)?;
        tracing::info!("serving the model `{name}`");
        self.answer(loaded, (listener, address), guard, &Signals::listen()?, json).await
    }

    /// It listens only once it is loaded, which is what a readiness probe asks.
    async fn in_pod(self, store: &str, json: bool) -> Outcome {
        let post =
            variable(inside::POST).ok_or_else(|| Error::usage("--store is for pods", "leave it out"))?;
        let (signals, name) = (Signals::listen()?, self.folder.to_string_lossy());
        let (store, state) =
            (Artifacts::new(store)?, State::new(variable("ENGINERY_STATE").as_deref().map(Path::new))?);
        let open = inside::open(&name, &post, &store, &state, signals.first.clone());
        let Some(loaded) = signals.first.run_until_cancelled(open).await.transpose()? else {
            return Ok(ExitCode::SUCCESS);
        };
        let (listener, address) = self.port.bind()?;
        self.answer(
            loaded,
            (listener, address),
            Guard::new(self.port.access.clone(), address)?,
            &signals,
            json,
        )
        .await
    }

    async fn answer(
        &self,
        Loaded { router, stopped }: Loaded,
        (listener, address): (impl Listener<Addr = SocketAddr>, SocketAddr),
        guard: Guard,
        signals: &Signals,
        json: bool,
    ) -> Outcome {
        self.port.announce(address, json);
        tokio::select! {
            () = http::serve(listener, guard.protect(router), signals, self.port.drain) => Ok(ExitCode::SUCCESS),
            error = stopped => Err(error),
        }
    }
}

fn report(folder: &Path) -> Result<Option<Report>> {
    let Some(report) = Report::read(folder)? else { return Ok(None) };
    report.verdict.refusal().map_or_else(|| Ok(Some(report.for_this_host())), |problem| Err(problem.into()))
}

async fn supervised(folder: &Path, order: &Order) -> Outcome {
    // A service manager signals every process at once. The daemon drains first, and then ends this one.
    let _ignored = Signals::listen()?;
    let ready = async {
        let Order { launch, socket, seats, tool } = order;
        let loaded = match launch.placement.runtime.is_embedded() {
            true => Loaded::embedded(folder, launch.clone(), None, Some(seats))?,
            false => {
                let server = proxy::start(folder, launch, tool.as_ref(), seats, None).await?;
                Loaded::vendors(server, VendorChats::load(folder, launch)?, None)
            }
        };
        Ok::<_, Error>((loaded, UnixListener::bind(socket).map_err(Error::io(socket))?))
    };
    let ready = ready.await;
    child::send(&ready.as_ref().map(|_| ()));
    let Ok((Loaded { router, stopped }, listener)) = ready else { return Ok(ExitCode::FAILURE) };
    tokio::select! {
        _ = axum::serve(listener, router) => Ok(ExitCode::SUCCESS),
        error = stopped => Err(error),
    }
}
