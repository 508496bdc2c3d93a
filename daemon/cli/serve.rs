//! `enginery serve`: one engine, alone on a port or as the daemon's replica.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use enginery_model::files::CONFIG;
use enginery_runtime::{KvCache, Load, Tuning};
use futures_util::FutureExt;
use tokio::net::UnixListener;

use super::Outcome;
use super::run::Port;
use crate::build::engine::{Manifest, REPORT};
use crate::build::export::LAUNCH_SCRIPT;
use crate::build::{Report, runtime_identity};
use crate::child;
use crate::error::{Error, Result};
use crate::http::{self, Guard, Signals};
use crate::replica::wire::{Model, Models};
use crate::replica::{Engine, proxy};
use crate::supervisor::{Launch, Order};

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
}

impl Serve {
    pub async fn run(self, json: bool) -> Outcome {
        if self.supervised {
            return supervised(&self.folder).await;
        }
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
        let mut launch = match &report {
            Some(report) => Launch::new(report, report.defaults.clone().unwrap_or_default()),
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
                let (defaults, serving, tuning, attached, placement) = Default::default();
                let (engine, sha256) = (manifest.engine.clone(), manifest.sha256());
                Launch { engine, sha256, load, defaults, serving, tuning, attached, placement }
            }
        };
        launch.load.batch_size = self.batch_size.map_or(launch.load.batch_size, usize::from);
        // It is alone here, whatever it was tuned for.
        if std::mem::replace(&mut launch.serving.replicas, 1) > 1 {
            launch.tuning.iter_mut().for_each(|tuning| tuning.threads = usize::MAX);
        }
        let name = self.name.or(report.as_ref().map(|report| report.job.clone())).unwrap_or(manifest.engine);
        let gated_at = report.as_ref().map(|report| report.created_at.as_str());
        let base = Model::new(&name, &name, &launch.engine, launch.load, gated_at);
        let adapters = launch.attached.adapters.keys();
        let adapted =
            adapters.flat_map(|own| [format!("{name}:{own}"), own.clone()].map(|id| base.adapted(id, own)));
        let models = Models::new([base.clone()].into_iter().chain(adapted).collect());

        let (listener, address) = self.port.bind().await?;
        let guard = Guard::new(self.port.access.clone(), address)?;
        let engine = Arc::new(Engine::load(&self.folder, launch, Some(models), None)?);
        let signals = Signals::listen()?;
        tracing::info!("serving the model `{name}`");
        self.port.announce(address, json);
        tokio::select! {
            () = http::serve(listener, guard.protect(engine.clone().router()), &signals, self.port.drain) => Ok(ExitCode::SUCCESS),
            error = engine.stopped() => Err(error),
        }
    }
}

fn report(folder: &Path) -> Result<Option<Report>> {
    let Some(mut report) = Report::read(folder)? else { return Ok(None) };
    if let Some(refusal) = report.verdict.refusal() {
        return Err(refusal.into());
    }
    if (report.runtime.clone(), report.device.clone()) != runtime_identity() {
        tracing::warn!("the engine was gated elsewhere: {} on {}", report.runtime, report.device);
        // The gate has run with that attention, but the rest was measured on another machine.
        report.tuning = report
            .tuning
            .map(|own| Tuning { flash_attention: own.flash_attention, ..Tuning::usual(usize::MAX) });
    }
    Ok(Some(report))
}

async fn supervised(folder: &Path) -> Outcome {
    let order: Order = child::receive_order()?;
    // A service manager signals every process at once. The daemon drains first, and then ends this one.
    let _ignored = Signals::listen()?;
    let ready = async {
        let (router, stopped) = if order.launch.placement.runtime.is_embedded() {
            let engine = Arc::new(Engine::load(folder, order.launch.clone(), None, Some(&order.seats))?);
            (engine.clone().router(), async move { engine.stopped().await }.boxed())
        } else {
            let server = proxy::start(folder, &order).await?;
            (proxy::router(server.clone()), async move { server.stopped().await }.boxed())
        };
        Ok::<_, Error>((
            router,
            stopped,
            UnixListener::bind(&order.socket).map_err(Error::io(&order.socket))?,
        ))
    };
    let ready = ready.await;
    child::send(&ready.as_ref().map(|_| ()));
    let Ok((router, stopped, listener)) = ready else { return Ok(ExitCode::FAILURE) };
    tokio::select! {
        _ = axum::serve(listener, router) => Ok(ExitCode::SUCCESS),
        error = stopped => Err(error),
    }
}
