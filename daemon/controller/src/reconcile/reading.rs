//! Reads the source whenever there is a reason to, and makes the jobs those that it has.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_base::clock::{now, rfc3339};
use enginery_base::error::{Error, Result};
use enginery_base::terminal::plain;
use enginery_model::Problem;
use enginery_spec::Selector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, oneshot};

use super::Daemon;
use crate::source::git::Repository;
use crate::source::{Known, Snapshot, Source, Wanted, settle};

/// Readings after which a caller stops waiting for files that keep changing.
const READINGS: usize = 20;
/// And the time, for a remote that is slow. The CLI waits longer for an answer.
const PATIENCE: Duration = Duration::from_secs(20);

/// Further readings for a rename that is caught halfway.
const REREADINGS: usize = 2;

type Asker = oneshot::Sender<Result<Arc<Snapshot>>>;

/// The side that the rest of the daemon sees.
pub struct Reading {
    pub repository: Option<Repository>,
    askers: mpsc::Sender<Asker>,
    again: Notify,
    last: Mutex<Last>,
}

#[derive(Default)]
struct Last {
    status: SourceStatus,
    /// Those that belong to no job.
    problems: Vec<Problem>,
    confirmed: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct SourceStatus {
    /// The folder, or the repository's address.
    pub name: String,
    /// The branch or tag that is followed.
    pub reference: Option<String>,
    /// What the labels of its specs must match.
    #[serde(default)]
    pub select: Vec<String>,
    /// The one that the jobs are from.
    pub commit: Option<String>,
    /// A later commit that would remove every job, and waits for `enginery confirm`.
    pub unconfirmed: Option<String>,
    /// When it was last read without an error.
    pub read_at: Option<String>,
    /// Why the last reading failed.
    pub error: Option<String>,
}

pub struct Reader {
    source: Source,
    selectors: Vec<Selector>,
    askers: mpsc::Receiver<Asker>,
    applied: BTreeMap<String, Wanted>,
}

impl Reading {
    /// `commit` is the one that the recorded jobs are from.
    pub(super) fn new(source: Source, selectors: Vec<Selector>, commit: Option<String>) -> (Self, Reader) {
        let (sender, askers) = mpsc::channel(256);
        let repository = source.repository().cloned();
        let reference = repository.as_ref().map(|repository| repository.reference.clone());
        let status = SourceStatus {
            name: source.name(),
            reference,
            commit,
            select: selectors.iter().map(Selector::to_string).collect(),
            ..SourceStatus::default()
        };
        let last = Mutex::new(Last { status, ..Last::default() });
        (
            Self { repository, askers: sender, again: Notify::new(), last },
            Reader { source, selectors, askers, applied: BTreeMap::new() },
        )
    }

    pub fn status(&self) -> SourceStatus {
        self.last.lock().unwrap().status.clone()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.last.lock().unwrap().problems.clone()
    }

    pub fn has_read(&self) -> bool {
        self.repository.is_none() || self.last.lock().unwrap().status.read_at.is_some()
    }

    /// Any number of calls during a reading bring one more.
    pub fn look_again(&self) {
        self.again.notify_one();
    }

    pub fn confirm(&self, commit: &str) {
        self.last.lock().unwrap().confirmed = Some(commit.into());
    }
}

impl Daemon {
    /// Returns once a reading that began after this call has been recorded. It is false if that takes
    /// long, or if the files of this job, or without one any files, keep changing.
    pub async fn read_again(&self, job: Option<&str>) -> Result<bool> {
        let read = async {
            for _ in 0..READINGS {
                let (asker, answer) = oneshot::channel();
                let _ = self.reading.askers.send(asker).await;
                let stopping = |_| Error::stall("the daemon is stopping", "ask again once it is back");
                let snapshot = answer.await.map_err(stopping)??;
                let known = self.store.known().await?.into_iter().find(|known| Some(&*known.name) == job);
                if let Some(problem) = snapshot.failure(known.as_ref().map_or("", |job| &job.file)) {
                    return Err(problem.clone().into());
                }
                if known.map_or(snapshot.is_settled(), |job| !snapshot.is_silent_on(&job)) {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        tokio::time::timeout(PATIENCE, read).await.unwrap_or(Ok(false))
    }
}

impl Reader {
    /// `is_due` starts with a reading.
    pub async fn follow(mut self, daemon: Arc<Daemon>, is_due: bool) {
        if is_due {
            daemon.reading.look_again();
        }
        loop {
            let mut askers = Vec::new();
            tokio::select! {
                () = self.source.due() => {}
                () = daemon.reading.again.notified() => {}
                _ = self.askers.recv_many(&mut askers, usize::MAX) => {}
            }
            let answer = self.read(&daemon).await.map(Arc::new);
            if let Err(error) = &answer {
                tracing::error!("{error}");
                daemon.builder.state.trim_ballast();
                tokio::time::sleep(Duration::from_secs(1)).await;
                daemon.reading.look_again();
            }
            askers.into_iter().for_each(|asker| drop(asker.send(answer.clone())));
        }
    }

    /// A job that goes or comes while other files are changing may be one half of a rename, as when git deletes one
    /// file and then writes another. So the other half gets a moment to show.
    async fn read_whole_edit(&mut self, known: &[Known]) -> Result<Snapshot> {
        let mut snapshot = self.source.read().await?.select(&self.selectors, known);
        for _ in 0..REREADINGS {
            if snapshot.is_settled() {
                break;
            }
            let (wanted, _) = settle(&snapshot, known);
            if wanted.len() == known.len() && known.iter().all(|job| wanted.contains_key(&job.name)) {
                break;
            }
            snapshot = self.source.read().await?.select(&self.selectors, known);
        }
        Ok(snapshot)
    }

    pub async fn read(&mut self, daemon: &Arc<Daemon>) -> Result<Snapshot> {
        let known = daemon.store.known().await?;
        let mut snapshot = self.read_whole_edit(&known).await?;
        let (wanted, mut problems) = settle(&snapshot, &known);
        let (error, commit) = (snapshot.failure("").map(ToString::to_string), snapshot.commit.clone());
        let (before, confirmed) = {
            let last = daemon.reading.last.lock().unwrap();
            (last.status.clone(), last.confirmed.clone())
        };
        let mut status = SourceStatus { error: error.clone(), ..before.clone() };

        // YAML files that were never specs, such as a mkdocs.yml, do not count as jobs that are left.
        let has_none = !known.iter().any(|job| job.was_valid);
        let leaves_one = has_none
            || known.iter().any(|job| job.was_valid && wanted.contains_key(&job.name))
            || wanted.values().any(|job| matches!(job, Wanted::Valid(_)));
        let mut has_job_status = false;
        if let Some(commit) = commit.as_ref().filter(|_| !leaves_one && confirmed != commit) {
            let problem = Problem::new(
                format!("the commit {commit:.12} would remove every job, so it is not applied"),
                format!(
                    "if that is meant, run `enginery confirm {commit:.12}`; if not, check the commit, --path and --select"
                ),
            );
            problems.insert(0, problem.clone());
            snapshot = Snapshot::unreadable(problem);
            status.unconfirmed = Some(commit.clone());
        } else if error.is_none() {
            for change in daemon.store.apply(&wanted, &self.applied, commit.as_deref()).await? {
                has_job_status |= !change.is_removal;
                daemon.log(change.job, &change.name, None, &change.what).await;
                daemon.wake(change.job);
            }
            daemon.wake_handovers();
            (self.applied, status.commit, status.unconfirmed) = (wanted, commit.clone(), None);
        }
        status.read_at = if error.is_none() { Some(rfc3339(now())) } else { before.read_at };

        let is_news = (&status.commit, &status.unconfirmed) != (&before.commit, &before.unconfirmed);
        if let Some(commit) = commit.as_ref().filter(|_| is_news) {
            has_job_status |= daemon.wake_unsettled().await?;
            daemon
                .announce_commit(commit, &status, &problems, has_job_status, before.unconfirmed.as_deref())
                .await;
        }
        let confirmed = |last: &Last| last.confirmed.clone().filter(|_| status.unconfirmed.is_some());
        let old = {
            let mut last = daemon.reading.last.lock().unwrap();
            let confirmed = confirmed(&last);
            std::mem::replace(&mut *last, Last { status, problems: problems.clone(), confirmed })
        };
        for Problem { message, hint } in problems.iter().filter(|problem| !old.problems.contains(problem)) {
            tracing::error!("{} (hint: {hint})", plain(message));
        }
        Ok(snapshot)
    }
}
