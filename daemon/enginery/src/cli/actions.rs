//! The commands that ask the daemon to change something.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use enginery_base::clock::parse_duration;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::StateFolder;
use enginery_controller::reconcile::{JobStatus, SourceStatus};
use enginery_controller::retention::{self, GcReport};
use enginery_controller::store::{BuildState, Store};
use reqwest::Method;

use super::daemon_client::DaemonClient;
use super::exit::CommandResult;
use super::queries::JobArgument;
use super::wait::WaitCommand;
use super::{print, show};
use crate::api::actions;

#[derive(Args)]
pub struct RebuildCommand {
    /// The job's name, as `enginery status` lists it
    job: String,
    /// Wait for the result, as `enginery wait` does
    #[arg(long)]
    wait: bool,
}

#[derive(Args)]
pub struct RollbackCommand {
    /// The job's name, as `enginery status` lists it
    job: String,
    /// An engine from `enginery history`, or the start of its id [default: the previous release]
    engine: Option<String>,
}

#[derive(Args)]
pub struct ConfirmCommand {
    /// The commit that `enginery status` names [default: the one that waits]
    commit: Option<String>,
}

#[derive(Args)]
pub struct GcCommand {
    /// Only say what would be removed
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Only what has not been needed for this long, such as 7d
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    older_than: Option<Duration>,
    /// Work on this state folder, whose daemon is not running
    #[arg(long, value_name = "DIR", conflicts_with = "url")]
    state: Option<PathBuf>,
}

async fn post_action(daemon: &DaemonClient, job: &str, action: &str) -> Result<JobStatus> {
    daemon.fetch_json(daemon.jobs_request(Method::POST, &[job, action])).await
}

impl RebuildCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let job = post_action(daemon, &self.job, "rebuild").await?;
        if self.wait {
            return WaitCommand::for_job(self.job).run(daemon, json).await;
        }
        let hold =
            if job.blocked.is_empty() { "" } else { ", but its rollback holds until `enginery resume`" };
        let text = format!("{0} is being rebuilt{hold}; `enginery wait {0}` tells the result", job.name);
        Ok(print::result(json, &job, &text))
    }
}

pub async fn cancel(daemon: &DaemonClient, named: &JobArgument, json: bool) -> CommandResult {
    let job = post_action(daemon, &named.job, "cancel").await?;
    let was_build = job.build.as_ref().is_some_and(|build| build.state == BuildState::Cancelled);
    let cancelled = if was_build { "build" } else { "rollback" };
    Ok(print::result(json, &job, &format!("the {cancelled} of {} is cancelled", job.name)))
}

pub async fn suspend(daemon: &DaemonClient, named: &JobArgument, json: bool) -> CommandResult {
    let job = post_action(daemon, &named.job, "suspend").await?;
    let text = format!("{0} is suspended until `enginery resume {0}`; its release serves on", job.name);
    Ok(print::result(json, &job, &text))
}

pub async fn resume(daemon: &DaemonClient, named: &JobArgument, json: bool) -> CommandResult {
    let job = post_action(daemon, &named.job, "resume").await?;
    // The spec's own `suspend` cannot be lifted by a command.
    if let Some(hold) = &job.hold {
        return Err(Error::stall(
            format!("{} is still suspended: {hold}", job.name),
            job.hint.unwrap_or_default(),
        ));
    }
    let text = format!("{0} follows its spec again; `enginery wait {0}` tells the result", job.name);
    Ok(print::result(json, &job, &text))
}

impl RollbackCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let options = actions::RollbackOptions { engine: self.engine };
        let request = daemon.jobs_request(Method::POST, &[&self.job, "rollback"]).json(&options);
        let job: JobStatus = daemon.fetch_json_without_timeout(request).await?;
        let name = &job.name;
        let engine = job.release.as_deref().unwrap_or_default();
        let blocked = job.blocked.join(", ");
        let text = format!(
            "{name} is back on the engine {engine}; blocked until `enginery resume {name}`: {blocked}"
        );
        Ok(print::result(json, &job, &text))
    }
}

impl ConfirmCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let options = actions::ConfirmOptions { commit: self.commit };
        let request = daemon.api_request(Method::POST, &["source", "confirm"]).json(&options);
        let source: SourceStatus = daemon.fetch_json_without_timeout(request).await?;
        let commit = source.commit.as_deref().unwrap_or_default();
        Ok(print::result(json, &source, &format!("the jobs are now those of commit {commit:.12}")))
    }
}

impl GcCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let collected = match &self.state {
            Some(folder) => self.collect_in_folder(&StateFolder::new(Some(folder))?).await?,
            None => self.collect_through_daemon(daemon).await?,
        };
        Ok(print::result(json, &collected, &show::collected(&collected)))
    }

    async fn collect_through_daemon(&self, daemon: &DaemonClient) -> Result<GcReport> {
        let older_than = self.older_than.map(|time| time.as_secs_f64().to_string());
        let request = daemon
            .api_request(Method::POST, &["gc"])
            .json(&actions::GcOptions { dry_run: self.dry_run, older_than });
        match daemon.fetch_json_without_timeout(request).await {
            Err(error) if error.class == ErrorClass::Unreachable => {
                let hint = "name its address with --url; without a daemon, name the folder with --state";
                Err(Error::new(error.class, error.to_string(), hint))
            }
            outcome => outcome,
        }
    }

    async fn collect_in_folder(&self, state: &StateFolder) -> Result<GcReport> {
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
        let collected =
            retention::collect_garbage(state, &store, self.older_than.unwrap_or_default(), self.dry_run)
                .await;
        store.close().await;
        collected
    }
}
