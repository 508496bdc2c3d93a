//! The commands that ask the daemon about jobs.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use reqwest::Method;
use serde_json::Value;
use tokio::time::sleep;

use super::progress::Bar;
use super::remote::Remote;
use super::{Outcome, duration, print, show};
use crate::api::{self, Jobs};
use crate::error::{Class, Error, Result};
use crate::reconcile::{JobStatus, Phase};

const POLL: Duration = Duration::from_millis(200);
/// How long `wait` bears with a daemon that is starting or restarting.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Named {
    job: String,
}

#[derive(Args)]
pub struct Status {
    job: Option<String>,
    /// Print again at every change
    #[arg(long, short)]
    watch: bool,
}

#[derive(Args)]
pub struct Wait {
    job: String,
    /// Give up after this long, such as 10m [default: never]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Logs {
    job: String,
    /// Go on printing new lines
    #[arg(long, short)]
    follow: bool,
}

#[derive(Args)]
pub struct Rebuild {
    job: String,
    /// Wait for the result, as `enginery wait` does
    #[arg(long)]
    wait: bool,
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
                    print::raw(&format!("\x1b[H\x1b[2J{}\n", print::plain(&text)))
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

impl Wait {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let mut last = None;
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let waited = tokio::time::timeout(limit, self.settle(daemon, &mut last)).await;
        let late = format!("after {}", humantime::format_duration(limit));
        let job = match (waited, last) {
            (Ok(Err(error)), _) | (Err(_), Some(Err(error))) => return Err(error),
            (_, Some(Ok(job))) => job,
            _ => {
                return Err(Error::new(
                    Class::Unreachable,
                    format!("the daemon has not answered {late}"),
                    "give it a longer --timeout",
                ));
            }
        };
        if json {
            print::json(&job);
        }
        let error = match job.phase {
            Phase::Ready | Phase::Built => {
                if !json {
                    print::line(&format!(
                        "{} is {}: engine {}",
                        job.name,
                        job.phase,
                        job.release.unwrap_or_default()
                    ));
                }
                return Ok(ExitCode::SUCCESS);
            }
            Phase::Failed => Error::stall(job.error.unwrap_or_default(), job.hint.unwrap_or_default()),
            phase => Error::stall(
                format!("{} is still {phase} {late}\n{}", job.name, job.error.unwrap_or_default()),
                job.hint.unwrap_or_else(|| "the build goes on; wait again".into()),
            ),
        };
        Ok(print::error(&error))
    }

    async fn settle(&self, daemon: &Remote, last: &mut Option<Result<JobStatus>>) -> Result<()> {
        let (bar, mut heard, mut told) = (Bar::new(), Instant::now(), String::new());
        loop {
            // The source is read anew at first, after a restart, and while its files may be changing.
            let fresh = !matches!(last, Some(Ok(job)) if job.phase != Phase::Pending);
            match last
                .insert(daemon.ask(daemon.jobs(Method::GET, &[&self.job]).query(&[("fresh", fresh)])).await)
            {
                Err(error) if error.class == Class::Unreachable && heard.elapsed() < GRACE => {}
                Err(error) => return Err(error.clone()),
                Ok(JobStatus { phase: Phase::Ready | Phase::Built | Phase::Failed, .. }) => return Ok(()),
                Ok(job) => {
                    heard = Instant::now();
                    let build = job.build.as_ref().filter(|_| job.phase != Phase::Pending);
                    let step = build.and_then(|build| build.step.clone()).unwrap_or_default();
                    bar.show(&job.phase.to_string(), build.and_then(|build| build.progress), step);
                    let news = job.error.as_ref().map_or(format!("{} is {}", job.name, job.phase), |error| {
                        format!("{error}; trying again")
                    });
                    if std::mem::replace(&mut told, news.clone()) != news {
                        bar.note(&news);
                    }
                }
            }
            sleep(POLL).await;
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

impl Rebuild {
    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let job: JobStatus = daemon.ask(daemon.jobs(Method::POST, &[&self.job, "rebuild"])).await?;
        if self.wait {
            return Wait { job: self.job, timeout: None }.run(daemon, json).await;
        }
        answer(json, &job, &format!("{0} is being rebuilt; `enginery wait {0}` tells the result", job.name))
    }
}

pub async fn report(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let report = daemon.ask(daemon.jobs(Method::GET, &[&named.job, "report"])).await?;
    answer(json, &report, &show::report(&report))
}

pub async fn cancel(daemon: &Remote, named: &Named, json: bool) -> Outcome {
    let job: JobStatus = daemon.ask(daemon.jobs(Method::POST, &[&named.job, "cancel"])).await?;
    answer(json, &job, &format!("the build of {} is cancelled", job.name))
}

fn answer(json: bool, value: &impl serde::Serialize, text: &str) -> Outcome {
    if json {
        print::json(value)
    } else {
        print::line(text)
    }
    Ok(ExitCode::SUCCESS)
}
