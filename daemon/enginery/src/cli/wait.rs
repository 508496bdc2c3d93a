//! `enginery wait`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use enginery_base::clock::duration;
use enginery_base::error::{Class, Error, Result};
use enginery_controller::reconcile::{JobStatus, Phase};
use reqwest::Method;
use tokio::time::sleep;

use super::progress::Bar;
use super::queries::POLL;
use super::remote::Remote;
use super::{Outcome, print, show};
use crate::api::Source;

/// How long it bears with a daemon that is starting or restarting.
const GRACE: Duration = Duration::from_secs(5);
/// Each question about a commit makes the daemon fetch.
const BETWEEN_FETCHES: Duration = Duration::from_secs(2);

#[derive(Args, Default)]
pub struct Wait {
    job: String,
    /// Give up after this long, such as 10m [default: never]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// First wait until the daemon has this git commit, or one after it
    #[arg(long, value_parser = hash, value_name = "HASH")]
    commit: Option<String>,
    /// Wait until the job is built from this commit of its model on the Hub
    #[arg(long, value_parser = hash, value_name = "HASH")]
    revision: Option<String>,
}

fn hash(text: &str) -> Result<String, &'static str> {
    let is_hash = (4..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash
        .then(|| text.to_ascii_lowercase())
        .ok_or("give the commit's hash, or at least its first four characters")
}

impl Wait {
    pub fn of(job: String) -> Self {
        Self { job, ..Self::default() }
    }

    pub async fn run(self, daemon: &Remote, json: bool) -> Outcome {
        let mut last = None;
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let mut lacking = None;
        let waited = tokio::time::timeout(limit, async {
            self.await_commit(daemon, &mut lacking).await?;
            self.settle(daemon, &mut last).await
        });
        let waited = waited.await;
        let late = format!("after {}", humantime::format_duration(limit));
        if let (Err(_), Some(cause)) = (&waited, lacking) {
            return Err(Error::stall(
                format!("{cause} {late}"),
                "push it to the branch that the daemon follows; see `enginery status`",
            ));
        }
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
            _ if !self.has_revision(&job) => Error::stall(
                format!(
                    "{} is still at the revision {:.12} {late}",
                    job.name,
                    job.upstream.as_deref().unwrap_or("none")
                ),
                "a webhook of the Hub, `model.follow` or `enginery rebuild` brings a newer one",
            ),
            Phase::Suspended => Error::stall(
                format!("{} is suspended: {}", job.name, job.hold.unwrap_or_default()),
                job.hint.unwrap_or_default(),
            ),
            Phase::Ready | Phase::Built | Phase::Exported => {
                if !json {
                    print::line(&format!(
                        "{} is {}: engine {}",
                        job.name,
                        job.phase,
                        job.release.unwrap_or_default()
                    ));
                    job.left.iter().for_each(|script| print::line(&format!("left to run: {script}")));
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

    /// `lacking` says what is missing for as long as the daemon lacks the commit.
    async fn await_commit(&self, daemon: &Remote, lacking: &mut Option<String>) -> Result<()> {
        let Some(commit) = &self.commit else { return Ok(()) };
        let (bar, mut heard) = (Bar::new(), Instant::now());
        loop {
            let request =
                daemon.api(Method::GET, &["source"]).query(&[("fresh", "true"), ("contains", commit)]);
            match daemon.ask(request).await {
                Err(error) if error.class == Class::Unreachable && heard.elapsed() < GRACE => {}
                Err(error) => return Err(error),
                // A commit that waits for a confirmation is refused in the next step.
                Ok(Source { status, contains })
                    if contains == Some(true)
                        || status.unconfirmed.as_ref().is_some_and(|held| held.starts_with(commit)) =>
                {
                    *lacking = None;
                    return Ok(());
                }
                Ok(Source { status, .. }) => {
                    heard = Instant::now();
                    let cause = status.error.map(|error| format!(" ({error})")).unwrap_or_default();
                    let news = format!("the daemon does not have the commit {commit:.12}{cause}");
                    if lacking.replace(news.clone()).as_ref() != Some(&news) {
                        bar.note(&format!("{news}; waiting"));
                    }
                }
            }
            sleep(BETWEEN_FETCHES).await;
        }
    }

    /// A job that has failed or is suspended without any revision will get none by waiting.
    fn has_revision(&self, job: &JobStatus) -> bool {
        let is_stuck = matches!(job.phase, Phase::Failed | Phase::Suspended);
        let at =
            job.upstream.as_ref().or(job.revision.as_ref().filter(|_| job.phase.is_final() && !is_stuck));
        self.revision.as_ref().is_none_or(|wanted| at.map_or(is_stuck, |at| at.starts_with(wanted)))
    }

    async fn settle(&self, daemon: &Remote, last: &mut Option<Result<JobStatus>>) -> Result<()> {
        let (bar, mut heard, mut told) = (Bar::new(), Instant::now(), String::new());
        loop {
            // The source is read anew at first, after a restart, and while its files may be changing.
            let fresh = !matches!(last, Some(Ok(job)) if !job.unsettled);
            match last
                .insert(daemon.ask(daemon.jobs(Method::GET, &[&self.job]).query(&[("fresh", fresh)])).await)
            {
                Err(error) if error.class == Class::Unreachable && heard.elapsed() < GRACE => {}
                Err(error) => return Err(error.clone()),
                Ok(job) if job.phase.is_final() && self.has_revision(job) => return Ok(()),
                Ok(job) => {
                    heard = Instant::now();
                    let build = job.build.as_ref().filter(|_| job.phase != Phase::Pending);
                    let step = build.and_then(|build| build.step.clone()).unwrap_or_default();
                    bar.show(
                        &job.phase.to_string(),
                        build.and_then(|build| build.progress),
                        format!("{step} {}", show::time_left(build.and_then(|build| build.seconds_left))),
                    );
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
