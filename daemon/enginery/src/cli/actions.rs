//! The commands that ask the daemon to change something.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use enginery_base::clock::duration;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::State;
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::{self, Collected};
use enginery_controller::store::{BuildState, Store};
use reqwest::Method;

use super::queries::{Named, answer};
use super::remote::Remote;
use super::wait::Wait;
use super::{Outcome, show};
use crate::api::actions;

#[derive(Args)]
pub struct Rebuild {
    job: String,
    /// Wait for the result, as `enginery wait` does
    #[arg(long)]
    wait: bool,
}

#[derive(Args)]
pub struct Rollback {
    job: String,
    /// An engine from `enginery history`, or the start of its id [default: the previous release]
    engine: Option<String>,
}

#[derive(Args)]
pub struct Confirm {
    /// The commit that `enginery status` names [default: the one that waits]
    commit: Option<String>,
}

#[derive(Args)]
pub struct Gc {
    /// Only say what would be removed
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Only what has not been needed for this long, such as 7d
    #[arg(long, value_parser = duration, value_name = "TIME")]
    older_than: Option<Duration>,
    /// Work on this state folder, whose daemon is not running
    #[arg(long, value_name = "DIR", conflicts_with = "url")]
    state: Option<PathBuf>,
}

async fn act(daemon: &Remote, job: &str, action: &str) -> Result<JobStatus> {
    daemon.ask(daemon.jobs(Method::POST, &[job, action])).await
}

impl Rebuild {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let job = act(daemon, &self.job, "rebuild").await?;
        if self.wait {
            return Wait::of(self.job).run(daemon, json).await;
        }
        let barred =
            if job.barred.is_empty() { "" } else { ", but its rollback holds until `enginery resume`" };
        answer(
            json,
            &job,
            &format!("{0} is being rebuilt{barred}; `enginery wait {0}` tells the result", job.name),
        )
    }
}

pub async fn cancel(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let job = act(daemon, &named.job, "cancel").await?;
    let was_build = job.build.as_ref().is_some_and(|build| build.state == BuildState::Cancelled);
    let what = if was_build { "build" } else { "rollback" };
    answer(json, &job, &format!("the {what} of {} is cancelled", job.name))
}

pub async fn suspend(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let job = act(daemon, &named.job, "suspend").await?;
    answer(
        json,
        &job,
        &format!("{0} is suspended until `enginery resume {0}`; its release serves on", job.name),
    )
}

pub async fn resume(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let job = act(daemon, &named.job, "resume").await?;
    if let Some(hold) = &job.hold {
        return Err(Error::stall(
            format!("{} is still suspended: {hold}", job.name),
            job.hint.unwrap_or_default(),
        ));
    }
    answer(json, &job, &format!("{0} follows its spec again; `enginery wait {0}` tells the result", job.name))
}

impl Rollback {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let request = daemon
            .jobs(Method::POST, &[&self.job, "rollback"])
            .json(&actions::Rollback { engine: self.engine });
        let job: JobStatus = daemon.ask_at_length(request).await?;
        let (name, engine) = (&job.name, job.release.as_deref().unwrap_or_default());
        answer(
            json,
            &job,
            &format!(
                "{name} is back on the engine {engine}; barred until `enginery resume {name}`: {}",
                job.barred.join(", ")
            ),
        )
    }
}

impl Confirm {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let request =
            daemon.api(Method::POST, &["source", "confirm"]).json(&actions::Confirm { commit: self.commit });
        let source: SourceStatus = daemon.ask_at_length(request).await?;
        answer(
            json,
            &source,
            &format!("the jobs are now those of commit {:.12}", source.commit.as_deref().unwrap_or_default()),
        )
    }
}

impl Gc {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let found: Collected = match &self.state {
            Some(folder) => self.on_folder(&State::new(Some(folder))?).await?,
            None => {
                let older_than = self.older_than.map(|time| time.as_secs_f64().to_string());
                let request = daemon
                    .api(Method::POST, &["gc"])
                    .json(&actions::Gc { dry_run: self.dry_run, older_than });
                daemon.ask_at_length(request).await.map_err(|error| match error.class {
                    Class::Unreachable => Error::new(
                        error.class,
                        error.to_string(),
                        "name its address with --url; without a daemon, name the folder with --state",
                    ),
                    _ => error,
                })?
            }
        };
        answer(json, &found, &show::collected(&found))
    }

    async fn on_folder(&self, state: &State) -> Result<Collected> {
        if !state.database().exists() && !state.engines().exists() {
            return Err(Error::usage(
                format!("{} is not a state folder", state.path().display()),
                "check --state",
            ));
        }
        Store::refuse_newer(state).await?;
        let _lock = state
            .lock()
            .map_err(|error| Error::stall(error.to_string(), "leave out --state, and the daemon does it"))?;
        let store = Store::open(state).await?;
        let found =
            retention::collect(state, &store, self.older_than.unwrap_or_default(), self.dry_run).await;
        store.close().await;
        found
    }
}
