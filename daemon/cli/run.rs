//! `enginery run`: puts the daemon together.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;

use super::remote::DEFAULT_ADDRESS;
use super::{Outcome, StateFolder, duration, print};
use crate::build::Builder;
use crate::error::Error;
use crate::http::{self, Access, Guard, Signals};
use crate::reconcile::Daemon;
use crate::source::Watcher;
use crate::{api, gateway};

#[derive(Args)]
pub struct Run {
    /// The folder of specs to watch
    #[arg(default_value = "jobs")]
    folder: PathBuf,
    #[command(flatten)]
    state: StateFolder,
    /// How often to read the folder even without a file event
    #[arg(long, default_value = "1m", value_parser = duration, value_name = "TIME")]
    poll: Duration,
    /// How many builds may compile and validate at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256), value_name = "N")]
    builds: u16,
    #[command(flatten)]
    port: Port,
}

#[derive(Args)]
pub struct Port {
    /// The address to serve on; port 0 takes a free one
    #[arg(long, default_value = DEFAULT_ADDRESS, value_name = "ADDR")]
    pub listen: String,
    /// How long requests may take to finish after SIGTERM
    #[arg(long, default_value = "60s", value_parser = duration, value_name = "TIME")]
    pub drain: Duration,
    #[command(flatten)]
    pub access: Access,
}

/// With `--json`, a program that chose port 0 learns the address from standard output.
pub fn announce(address: SocketAddr, json: bool) {
    tracing::info!("listening on http://{address}");
    if json {
        print::json_line(&serde_json::json!({ "url": format!("http://{address}") }));
    }
}

impl Run {
    pub async fn run(self, json: bool) -> Outcome {
        let named = self.folder.to_string_lossy();
        if self.folder.is_file()
            || (!self.folder.exists() && (named.contains("://") || named.starts_with("git@")))
        {
            return Err(Error::usage("the source must be a folder", "name the folder that holds the specs"));
        }
        let (state, signals) = (self.state.open()?, Signals::listen()?);
        let _lock = state.lock()?;
        let (listener, address) = http::bind(&self.port.listen).await?;
        let guard = Guard::new(self.port.access, address)?;
        let folder = std::path::absolute(&self.folder).map_err(Error::io(&self.folder))?;
        tracing::info!("watching {}; the state is in {}", folder.display(), state.path().display());
        let daemon =
            Daemon::start(Builder::new(state, self.builds.into())?, Watcher::new(folder, self.poll)).await?;

        let router = guard
            .protect(http::with_fallbacks(gateway::router().merge(api::router()).with_state(daemon.clone())));
        announce(address, json);
        let stop = async {
            signals.first.cancelled().await;
            tracing::info!("stopping; requests under way are finished first");
            daemon.stop().await;
        };
        tokio::join!(http::serve(listener, router, &signals, self.port.drain), stop);
        daemon.close().await;
        Ok(ExitCode::SUCCESS)
    }
}
