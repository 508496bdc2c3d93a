//! The source reader as the rest of the daemon sees it: the result of its last reading, and ways to ask for another.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_base::error::{Error, Result};
use enginery_model::Problem;
use enginery_spec::Selector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, oneshot};

use crate::source::git::Repository;
use crate::source::{SourceSnapshot, SpecSource};
use crate::store::Store;

/// After this many readings, a caller stops waiting for files that keep changing.
const MAX_READINGS: usize = 20;
/// After this long, a caller stops waiting for a slow remote. The CLI waits longer than this for its answer.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_QUEUED_REQUESTS: usize = 256;

/// A request for a reading, which is answered on this channel.
pub type ReadRequest = oneshot::Sender<Result<Arc<SourceSnapshot>>>;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct SourceStatus {
    /// The folder, or the repository's address.
    pub name: String,
    /// The branch or tag that is followed.
    pub reference: Option<String>,
    /// The selectors that the labels of its specs must match.
    #[serde(default)]
    pub select: Vec<String>,
    /// The commit that the jobs are from.
    pub commit: Option<String>,
    /// A later commit that would remove every job, and waits for `enginery confirm`.
    pub unconfirmed: Option<String>,
    /// When it was last read without an error.
    pub read_at: Option<String>,
    /// Why the last reading failed.
    pub error: Option<String>,
}

pub struct SourceHandle {
    /// This is `None` if the source is a folder.
    pub repository: Option<Repository>,
    requests: mpsc::Sender<ReadRequest>,
    wake: Notify,
    last: Mutex<LastReading>,
}

struct LastReading {
    status: SourceStatus,
    problems: Vec<Problem>,
    confirmed_commit: Option<String>,
}

impl SourceHandle {
    /// `commit` is the one that the recorded jobs are from. The returned channel is for the reader.
    pub(super) fn new(
        source: &SpecSource,
        selectors: &[Selector],
        commit: Option<String>,
    ) -> (Arc<Self>, mpsc::Receiver<ReadRequest>) {
        let (requests, receiver) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let repository = source.repository().cloned();
        let reference = repository.as_ref().map(|repository| repository.reference.clone());
        let status = SourceStatus {
            name: source.name(),
            reference,
            commit,
            select: selectors.iter().map(Selector::to_string).collect(),
            ..SourceStatus::default()
        };
        let last = Mutex::new(LastReading { status, problems: Vec::new(), confirmed_commit: None });
        (Arc::new(Self { repository, requests, wake: Notify::new(), last }), receiver)
    }

    pub fn status(&self) -> SourceStatus {
        self.last.lock().unwrap().status.clone()
    }

    /// Returns the last reading's problems that belong to no job.
    pub fn problems(&self) -> Vec<Problem> {
        self.last.lock().unwrap().problems.clone()
    }

    /// Whether the source has been read since the start. A folder is read before the daemon serves.
    pub fn has_read(&self) -> bool {
        self.repository.is_none() || self.last.lock().unwrap().status.read_at.is_some()
    }

    /// Asks for a reading without waiting for it. Any number of calls during a reading cause one more.
    pub fn request_reading(&self) {
        self.wake.notify_one();
    }

    /// Allows the next reading to apply a commit that removes every job.
    pub fn confirm(&self, commit: &str) {
        self.last.lock().unwrap().confirmed_commit = Some(commit.into());
    }

    /// Waits until a reading that began after this call has been recorded. Returns false if that takes too long, or
    /// if files keep changing: those of `job` if it names a known job, and otherwise any.
    pub(super) async fn read_now(&self, store: &Store, job: Option<&str>) -> Result<bool> {
        tokio::time::timeout(READ_TIMEOUT, self.read_until_stable(store, job)).await.unwrap_or(Ok(false))
    }

    async fn read_until_stable(&self, store: &Store, name: Option<&str>) -> Result<bool> {
        for _ in 0..MAX_READINGS {
            let (request, reply) = oneshot::channel();
            // If the reader has ended, the request is dropped, and the reply says so.
            let _ = self.requests.send(request).await;
            let snapshot = reply.await.map_err(|_| daemon_stopping())??;
            let job = store.known_jobs().await?.into_iter().find(|job| Some(job.name.as_str()) == name);
            if let Some(problem) = snapshot.read_failure(job.as_ref().map_or("", |job| &job.file)) {
                return Err(problem.clone().into());
            }
            let is_stable = match &job {
                Some(job) => !snapshot.is_inconclusive_for(job),
                None => snapshot.is_stable(),
            };
            if is_stable {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns when [`Self::request_reading`] has been called.
    pub(super) async fn woken(&self) {
        self.wake.notified().await;
    }

    pub(super) fn confirmed_commit(&self) -> Option<String> {
        self.last.lock().unwrap().confirmed_commit.clone()
    }

    /// Stores the result of a reading, and returns the problems of the reading before it.
    pub(super) fn publish(&self, status: SourceStatus, problems: Vec<Problem>) -> Vec<Problem> {
        let mut last = self.last.lock().unwrap();
        if status.unconfirmed.is_none() {
            last.confirmed_commit = None;
        }
        last.status = status;
        std::mem::replace(&mut last.problems, problems)
    }
}

pub fn daemon_stopping() -> Error {
    Error::stall("the daemon is stopping", "ask again once it is back")
}
