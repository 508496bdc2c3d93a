//! The commands that ask the daemon about jobs.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use enginery_base::terminal::plain;
use enginery_controller::reconcile::JobStatus;
use reqwest::Method;
use serde_json::Value;
use tokio::time::sleep;

use super::progress::Bar;
use super::remote::Remote;
use super::{Outcome, print, show};
use crate::api::report::JobReport;
use crate::api::{self, Jobs};

pub const POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Named {
    pub job: String,
}

#[derive(Args)]
pub struct Status {
    job: Option<String>,
    /// Print again at every change
    #[arg(long, short)]
    watch: bool,
}

#[derive(Args)]
pub struct Logs {
    job: String,
    /// Go on printing new lines
    #[arg(long, short)]
    follow: bool,
}

#[derive(Args)]
pub struct Report {
    job: String,
    /// That of this build, as `enginery history` numbers them
    #[arg(long, value_name = "ID")]
    build: Option<i64>,
    /// That of the latest build that reached the gate, released or not
    #[arg(long, conflicts_with = "build")]
    latest: bool,
}

impl Status {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let mut last = Value::Null;
        loop {
            let (value, text) = match &self.job {
                Some(name) => {
                    let job: JobStatus = daemon.ask(daemon.jobs(Method::GET, &[name])).await?;
                    (serde_json::json!(job), show::job(&job))
                }
                None => {
                    let jobs: Jobs = daemon.ask(daemon.jobs(Method::GET, &[])).await?;
                    (serde_json::json!(jobs), show::jobs(&jobs))
                }
            };
            match (json, self.watch) {
                _ if value == last => {}
                (true, true) => print::json_line(&value),
                (true, false) => print::json(&value),
                (false, true) if std::io::stdout().is_terminal() => {
                    print::raw(&format!("\x1b[H\x1b[2J{}\n", plain(&text)))
                }
                (false, _) => print::line(&text),
            }
            if !self.watch {
                return Ok(ExitCode::SUCCESS);
            }
            last = value;
            sleep(2 * POLL).await;
        }
    }
}

impl Logs {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let mut after = 0;
        loop {
            let logs: api::Logs =
                daemon.ask(daemon.jobs(Method::GET, &[&self.job, "logs"]).query(&[("after", after)])).await?;
            match (json, self.follow) {
                (true, false) => print::json(&logs),
                (true, true) => logs.lines.iter().for_each(print::json_line),
                (false, _) => {
                    logs.lines.iter().for_each(|line| print::line(&format!("{}  {}", line.at, line.line)))
                }
            }
            if !self.follow {
                return Ok(ExitCode::SUCCESS);
            }
            after = logs.lines.last().map_or(after, |line| line.id);
            sleep(2 * POLL).await;
        }
    }
}

impl Report {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let request = daemon.jobs(Method::GET, &[&self.job, "report"]).query(&[("build", self.build)]);
        let found: JobReport = daemon.ask(request.query(&[("latest", self.latest)])).await?;
        let text =
            format!("{}\n{}", enginery_build::show::report(&found.report), which_report(&self.job, &found));
        answer(json, &found, &text)
    }
}

fn which_report(job: &str, found: &JobReport) -> String {
    let build = found.build;
    match &found.release {
        None => format!("This is build {build}. The job has no release."),
        Some(engine) if !found.is_release => format!(
            "This is build {build}, which is NOT the release. `enginery report {job}` shows that: the engine {engine}."
        ),
        Some(_) if found.latest_build > build => format!(
            "This is the release, from build {build}. `enginery report {job} --latest` shows build {}, which came later.",
            found.latest_build
        ),
        Some(_) => format!("This is the release, from build {build}."),
    }
}

pub async fn history(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let past = daemon.ask(daemon.jobs(Method::GET, &[&named.job, "history"])).await?;
    answer(json, &past, &show::history(&past))
}

/// Waits for the upload, so that the line works as soon as it is committed.
pub async fn pin(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let bar = Bar::new();
    loop {
        let pinned: api::Pinned = daemon.ask(daemon.jobs(Method::GET, &[&named.job, "pin"])).await?;
        match &pinned.store {
            Some(store) if !pinned.stored => bar.show("upload", None, plain(store)),
            store => {
                if store.is_none() {
                    bar.note("warning: the daemon has no --store, so no other daemon can fetch this engine");
                }
                drop(bar);
                return answer(json, &pinned, &format!("model: {{engine: {}}}", pinned.engine));
            }
        }
        sleep(POLL).await;
    }
}

pub fn answer(json: bool, value: &impl serde::Serialize, text: &str) -> Outcome {
    if json {
        print::json(value)
    } else {
        print::line(text)
    }
    Ok(ExitCode::SUCCESS)
}
