//! `enginery serve`: one engine, alone on a port or as the daemon's replica.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use enginery_model::files::CONFIG;
use enginery_runtime::{KvCache, Load};
use tokio::net::UnixListener;

use super::Outcome;
use super::run::Port;
use crate::build::engine::{Manifest, REPORT};
use crate::build::{Report, runtime_identity};
use crate::child;
use crate::error::{Error, Result};
use crate::http::{self, Guard, Signals};
use crate::replica::Engine;
use crate::replica::wire::{Model, Models};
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
                let load = Load {
                    batch_size: 4,
                    sequence_length: positions.clamp(2, 4096),
                    kv_cache: KvCache::Float16,
                };
                Launch {
                    engine: manifest.engine.clone(),
                    sha256: manifest.sha256(),
                    load,
                    defaults: Default::default(),
                }
            }
        };
        launch.load.batch_size = self.batch_size.map_or(launch.load.batch_size, usize::from);
        let name = self.name.or(report.as_ref().map(|report| report.job.clone())).unwrap_or(manifest.engine);
        let gated_at = report.as_ref().map(|report| report.created_at.as_str());
        let models = Models::new(vec![Model::new(&name, &name, &launch.engine, launch.load, gated_at)]);

        let (listener, address) = self.port.bind().await?;
        let guard = Guard::new(self.port.access.clone(), address)?;
        let engine = Arc::new(Engine::load(&self.folder, launch, Some(models))?);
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
    let Some(report) = Report::read(folder)? else { return Ok(None) };
    if let Some(refusal) = report.verdict.refusal() {
        return Err(refusal.into());
    }
    if (report.runtime.clone(), report.device.clone()) != runtime_identity() {
        tracing::warn!("the engine was gated elsewhere: {} on {}", report.runtime, report.device);
    }
    Ok(Some(report))
}

async fn supervised(folder: &Path) -> Outcome {
    let Order { launch, socket } = child::receive_order()?;
    // A service manager signals every process at once. The daemon drains first, and then ends this one.
    let _ignored = Signals::listen()?;
    let ready = Engine::load(folder, launch, None)
        .and_then(|engine| Ok((Arc::new(engine), UnixListener::bind(&socket).map_err(Error::io(&socket))?)));
    child::send(&ready.as_ref().map(|_| ()));
    let Ok((engine, listener)) = ready else { return Ok(ExitCode::FAILURE) };
    tokio::select! {
        _ = axum::serve(listener, engine.clone().router()) => Ok(ExitCode::SUCCESS),
        error = engine.stopped() => Err(error),
    }
}
