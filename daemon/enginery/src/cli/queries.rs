//! The commands that ask the daemon about jobs.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use enginery_base::error::Result;
use enginery_base::terminal::sanitize;
use enginery_controller::reconcile::JobStatus;
use reqwest::Method;
use serde_json::Value;
use tokio::time::sleep;

use super::daemon_client::DaemonClient;
use super::exit::CommandResult;
use super::progress::ProgressLine;
use super::{print, show};
use crate::api::report::JobReport;
use crate::api::{self, JobList};

/// How often a command that waits for something asks the daemon.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How often `--watch` and `--follow` ask the daemon.
const WATCH_INTERVAL: Duration = Duration::from_millis(400);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct JobArgument {
    /// The job's name, as `enginery status` lists it
    pub job: String,
}

#[derive(Args)]
pub struct StatusCommand {
    /// The job to show in detail [default: a line for every job]
    job: Option<String>,
    /// Print again at every change
    #[arg(long, short)]
    watch: bool,
}

#[derive(Args)]
pub struct LogsCommand {
    /// The job's name, as `enginery status` lists it
    job: String,
    /// Go on printing new lines
    #[arg(long, short)]
    follow: bool,
}

#[derive(Args)]
pub struct ReportCommand {
    /// The job's name, as `enginery status` lists it
    job: String,
    /// Show the report of this build, as `enginery history` numbers them
    #[arg(long, value_name = "ID")]
    build: Option<i64>,
    /// Show the report of the latest build that reached the gate, released or not
    #[arg(long, conflicts_with = "build")]
    latest: bool,
}

impl StatusCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        if !self.watch {
            let (value, text) = self.fetch(daemon).await?;
            return Ok(print::result(json, &value, &text));
        }
        let mut last_printed = Value::Null;
        loop {
            let (value, text) = self.fetch(daemon).await?;
            if value != last_printed {
                print_update(json, &value, &text);
                last_printed = value;
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    /// Returns the status of one job or of all, both as JSON and as text.
    async fn fetch(&self, daemon: &DaemonClient) -> Result<(Value, String)> {
        match &self.job {
            Some(name) => {
                let job: JobStatus = daemon.fetch_json(daemon.jobs_request(Method::GET, &[name])).await?;
                Ok((serde_json::json!(job), show::job(&job)))
            }
            None => {
                let jobs: JobList = daemon.fetch_json(daemon.jobs_request(Method::GET, &[])).await?;
                Ok((serde_json::json!(jobs), show::jobs(&jobs)))
            }
        }
    }
}

fn print_update(json: bool, value: &Value, text: &str) {
    if json {
        print::json_line(value);
    } else if std::io::stdout().is_terminal() {
        print::raw(&format!("{CLEAR_SCREEN}{}\n", sanitize(text)));
    } else {
        print::line(text);
    }
}

impl LogsCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let mut last_id = 0;
        loop {
            let request = daemon.jobs_request(Method::GET, &[&self.job, "logs"]).query(&[("after", last_id)]);
            let page: api::LogPage = daemon.fetch_json(request).await?;
            if json && !self.follow {
                print::json(&page);
                return Ok(ExitCode::SUCCESS);
            }
            for entry in &page.lines {
                if json {
                    print::json_line(entry);
                } else {
                    print::line(&format!("{}  {}", entry.at, entry.line));
                }
                last_id = entry.id;
            }
            if !self.follow {
                return Ok(ExitCode::SUCCESS);
            }
            sleep(WATCH_INTERVAL).await;
        }
    }
}

impl ReportCommand {
    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let request = daemon
            .jobs_request(Method::GET, &[&self.job, "report"])
            .query(&[("build", self.build)])
            .query(&[("latest", self.latest)]);
        let reply: JobReport = daemon.fetch_json(request).await?;
        let report_text = enginery_build::show::report(&reply.report);
        let text = format!("{report_text}\n{}", relation_to_release(&self.job, &reply));
        Ok(print::result(json, &reply, &text))
    }
}

/// Says whether a report is that of the served engine, and how to see the other one.
fn relation_to_release(job: &str, reply: &JobReport) -> String {
    let build = reply.build;
    match &reply.release {
        None => format!("This is build {build}. The job has no release."),
        Some(engine) if !reply.is_release => format!(
            "This is build {build}, which is NOT the release. `enginery report {job}` shows that: the engine {engine}."
        ),
        Some(_) if reply.latest_build > build => format!(
            "This is the release, from build {build}. `enginery report {job} --latest` shows build {}, which came later.",
            reply.latest_build
        ),
        Some(_) => format!("This is the release, from build {build}."),
    }
}

pub async fn history(daemon: &DaemonClient, named: &JobArgument, json: bool) -> CommandResult {
    let history = daemon.fetch_json(daemon.jobs_request(Method::GET, &[&named.job, "history"])).await?;
    Ok(print::result(json, &history, &show::history(&history)))
}

/// Prints the line for a spec that takes the job's engine. It waits for the engine's upload to the artifact store, so
/// that the line works as soon as it is committed.
pub async fn pin(daemon: &DaemonClient, named: &JobArgument, json: bool) -> CommandResult {
    let bar = ProgressLine::new();
    let pinned = loop {
        let pinned: api::PinReply =
            daemon.fetch_json(daemon.jobs_request(Method::GET, &[&named.job, "pin"])).await?;
        match &pinned.store {
            Some(store) if !pinned.stored => bar.show("upload", None, sanitize(store)),
            _ => break pinned,
        }
        sleep(POLL_INTERVAL).await;
    };
    if pinned.store.is_none() {
        bar.note("warning: the daemon has no --store, so no other daemon can fetch this engine");
    }
    // The bar must be gone from the terminal before the result is printed.
    drop(bar);
    Ok(print::result(json, &pinned, &format!("model: {{engine: {}}}", pinned.engine)))
}
