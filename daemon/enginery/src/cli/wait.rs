//! `enginery wait`: waits until a job has reached its outcome, and exits with a code that tells which.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use enginery_base::clock::parse_duration;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_controller::reconcile::{JobStatus, Phase};
use reqwest::Method;
use tokio::time::sleep;

use super::daemon_client::DaemonClient;
use super::exit::CommandResult;
use super::progress::ProgressLine;
use super::queries::POLL_INTERVAL;
use super::{print, show};
use crate::api::SourceReply;

/// A daemon may be unreachable for this long, since it may be starting or restarting.
const UNREACHABLE_GRACE: Duration = Duration::from_secs(5);
/// This is longer than other intervals, as each question about a commit makes the daemon fetch its repository.
const COMMIT_POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args, Default)]
pub struct WaitCommand {
    /// The job's name, as `enginery status` lists it
    job: String,
    /// Give up after this long, such as 10m [default: never]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// First wait until the daemon has this git commit, or one after it
    #[arg(long, value_parser = parse_hash, value_name = "HASH")]
    commit: Option<String>,
    /// Wait until the job is built from this commit of its model on the Hub
    #[arg(long, value_parser = parse_hash, value_name = "HASH")]
    revision: Option<String>,
}

/// What the wait has seen so far. After a time-out, this tells how far it came.
#[derive(Default)]
struct Observations {
    /// While the daemon lacks the wanted commit, this is a message that says so.
    missing_commit: Option<String>,
    /// The answer to the latest question about the job.
    last_reply: Option<Result<JobStatus>>,
}

fn parse_hash(text: &str) -> Result<String, &'static str> {
    if (4..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        Ok(text.to_ascii_lowercase())
    } else {
        Err("give the commit's hash, or at least its first four characters")
    }
}

fn is_within_grace(error: &Error, last_contact: Instant) -> bool {
    error.class == ErrorClass::Unreachable && last_contact.elapsed() < UNREACHABLE_GRACE
}

impl WaitCommand {
    pub fn for_job(job: String) -> Self {
        Self { job, ..Self::default() }
    }

    pub async fn run(self, daemon: &DaemonClient, json: bool) -> CommandResult {
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let mut observations = Observations::default();
        let waiting = async {
            if let Some(commit) = &self.commit {
                wait_for_commit(daemon, commit, &mut observations).await?;
            }
            self.wait_for_outcome(daemon, &mut observations).await
        };
        // Unless the wait itself fails, the observations say what to report, both after an outcome and after a time-out.
        if let Ok(Err(error)) = tokio::time::timeout(timeout, waiting).await {
            return Err(error);
        }

        // Only the messages for a time-out use this.
        let after_timeout = format!("after {}", humantime::format_duration(timeout));
        if let Some(message) = observations.missing_commit {
            let hint = "push it to the branch that the daemon follows; see `enginery status`";
            return Err(Error::stall(format!("{message} {after_timeout}"), hint));
        }
        let Some(last_reply) = observations.last_reply else {
            let message = format!("the daemon has not answered {after_timeout}");
            return Err(Error::new(ErrorClass::Unreachable, message, "give it a longer --timeout"));
        };
        let job = last_reply?;
        if json {
            print::json(&job);
        }
        if let Some(error) = self.failure(&job, &after_timeout) {
            return Ok(print::error(&error));
        }
        if !json {
            print::line(&format!(
                "{} is {}: engine {}",
                job.name,
                job.phase,
                job.release.unwrap_or_default()
            ));
            for script in &job.left {
                print::line(&format!("left to run: {script}"));
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Says why this status is not the success that was waited for, if it is not.
    fn failure(&self, job: &JobStatus, after_timeout: &str) -> Option<Error> {
        let name = &job.name;
        if !self.is_revision_decided(job) {
            let revision = job.upstream.as_deref().unwrap_or("none");
            return Some(Error::stall(
                format!("{name} is still at the revision {revision:.12} {after_timeout}"),
                "a webhook of the Hub, `model.follow` or `enginery rebuild` brings a newer one",
            ));
        }
        let error = job.error.as_deref().unwrap_or_default();
        let hint = job.hint.as_deref();
        match job.phase {
            Phase::Ready | Phase::Built | Phase::Exported => None,
            Phase::Suspended => {
                let hold = job.hold.as_deref().unwrap_or_default();
                Some(Error::stall(format!("{name} is suspended: {hold}"), hint.unwrap_or_default()))
            }
            Phase::Failed => Some(Error::stall(error, hint.unwrap_or_default())),
            phase => Some(Error::stall(
                format!("{name} is still {phase} {after_timeout}\n{error}"),
                hint.unwrap_or("the build goes on; wait again"),
            )),
        }
    }

    /// Whether the wait for `--revision` is over. Without that flag, it always is.
    fn is_revision_decided(&self, job: &JobStatus) -> bool {
        let Some(wanted) = &self.revision else {
            return true;
        };
        // `upstream` is the Hub's commit that the job's builds are pinned to now.
        if let Some(upstream) = &job.upstream {
            return upstream.starts_with(wanted);
        }
        // A job that has stopped without any commit will get none by waiting.
        if matches!(job.phase, Phase::Failed | Phase::Suspended) {
            return true;
        }
        // `revision` is the release's commit. While a build is under way, that may still change.
        job.phase.is_final() && job.revision.as_ref().is_some_and(|released| released.starts_with(wanted))
    }

    async fn wait_for_outcome(&self, daemon: &DaemonClient, observations: &mut Observations) -> Result<()> {
        let bar = ProgressLine::new();
        let mut last_contact = Instant::now();
        let mut last_note = String::new();
        loop {
            // The daemon is asked to read its source at first, after a restart, and while its files may be changing.
            let needs_reading = match &observations.last_reply {
                Some(Ok(job)) => job.unsettled,
                Some(Err(_)) | None => true,
            };
            let request = daemon.jobs_request(Method::GET, &[&self.job]).query(&[("fresh", needs_reading)]);
            let reply = daemon.fetch_json(request).await;
            match observations.last_reply.insert(reply) {
                Err(error) if is_within_grace(error, last_contact) => {}
                Err(error) => return Err(error.clone()),
                Ok(job) if job.phase.is_final() && self.is_revision_decided(job) => return Ok(()),
                Ok(job) => {
                    last_contact = Instant::now();
                    show_progress(&bar, job);
                    let note = match &job.error {
                        Some(error) => format!("{error}; trying again"),
                        None => format!("{} is {}", job.name, job.phase),
                    };
                    if note != last_note {
                        bar.note(&note);
                        last_note = note;
                    }
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

async fn wait_for_commit(daemon: &DaemonClient, commit: &str, observations: &mut Observations) -> Result<()> {
    let bar = ProgressLine::new();
    let mut last_contact = Instant::now();
    loop {
        let request =
            daemon.api_request(Method::GET, &["source"]).query(&[("fresh", "true"), ("contains", commit)]);
        match daemon.fetch_json(request).await {
            Err(error) if is_within_grace(&error, last_contact) => {}
            Err(error) => return Err(error),
            Ok(SourceReply { status, contains }) => {
                // A commit that waits for a confirmation counts as arrived. The request for the job's status then
                // reports that the commit is unconfirmed.
                let is_unconfirmed = status.unconfirmed.as_ref().is_some_and(|held| held.starts_with(commit));
                if contains == Some(true) || is_unconfirmed {
                    observations.missing_commit = None;
                    return Ok(());
                }
                last_contact = Instant::now();
                let cause = status.error.map(|error| format!(" ({error})")).unwrap_or_default();
                let message = format!("the daemon does not have the commit {commit:.12}{cause}");
                if observations.missing_commit.as_ref() != Some(&message) {
                    bar.note(&format!("{message}; waiting"));
                    observations.missing_commit = Some(message);
                }
            }
        }
        sleep(COMMIT_POLL_INTERVAL).await;
    }
}

fn show_progress(bar: &ProgressLine, job: &JobStatus) {
    let phase = job.phase.to_string();
    match &job.build {
        // A pending job's latest build is an earlier one, so its step is not shown.
        Some(build) if job.phase != Phase::Pending => {
            let step = build.step.as_deref().unwrap_or_default();
            bar.show(&phase, build.progress, format!("{step} {}", show::time_left(build.seconds_left)));
        }
        _ => bar.show(&phase, None, String::new()),
    }
}
