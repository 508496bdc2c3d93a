//! Reads the source whenever there is a reason to, and makes the recorded jobs match its specs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use enginery_base::clock::{now, rfc3339};
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_base::terminal::sanitize;
use enginery_model::Problem;
use enginery_spec::Selector;
use tokio::sync::mpsc;

use super::announce::{Announcer, NewCommit};
use super::observer::Observer;
use super::registry::JobRegistry;
use super::source_state::{ReadRequest, SourceHandle};
use crate::source::{DesiredJob, KnownJob, SourceSnapshot, SpecSource, resolve_jobs};
use crate::store::Store;

/// How many more times the source is read if a reading may have caught a rename halfway.
const MAX_REREADINGS: usize = 2;
const DELAY_AFTER_ERROR: Duration = Duration::from_secs(1);

pub struct SourceReader {
    pub source: SpecSource,
    pub selectors: Vec<Selector>,
    pub handle: Arc<SourceHandle>,
    /// The jobs of the last reading that was applied, by name.
    pub last_applied: BTreeMap<String, DesiredJob>,
    pub store: Store,
    pub state: StateFolder,
    pub registry: Arc<JobRegistry>,
    pub observer: Observer,
    pub announcer: Announcer,
}

impl SourceReader {
    /// Reads the source whenever it is due or somebody asks. It never returns.
    pub async fn run(mut self, mut requests: mpsc::Receiver<ReadRequest>) {
        loop {
            let mut waiting = Vec::new();
            tokio::select! {
                () = self.source.wait_until_due() => {}
                () = self.handle.woken() => {}
                _ = requests.recv_many(&mut waiting, usize::MAX) => {}
            }
            let outcome = self.read_and_apply().await.map(Arc::new);
            if let Err(error) = &outcome {
                tracing::error!("{error}");
                // The cause may be a full disk, so the space reserved for the database is freed if necessary.
                self.state.update_ballast();
                tokio::time::sleep(DELAY_AFTER_ERROR).await;
                self.handle.request_reading();
            }
            for request in waiting {
                // Sending fails only if the caller has stopped waiting.
                let _ = request.send(outcome.clone());
            }
        }
    }

    pub async fn read_and_apply(&mut self) -> Result<SourceSnapshot> {
        let known = self.store.known_jobs().await?;
        let mut snapshot = self.read_whole_edit(&known).await?;
        let (wanted, mut problems) = resolve_jobs(&snapshot, &known);
        let commit = snapshot.commit.clone();
        let previous = self.handle.status();
        let mut status = previous.clone();
        // The empty path stands for the source as a whole.
        status.error = snapshot.read_failure("").map(ToString::to_string);

        let mut has_job_statuses = false;
        if let Some(commit) = &commit
            && removes_every_job(&wanted, &known)
            && self.handle.confirmed_commit().as_ref() != Some(commit)
        {
            let problem = needs_confirmation(commit);
            problems.insert(0, problem.clone());
            snapshot = SourceSnapshot::unreadable(problem);
            status.unconfirmed = Some(commit.clone());
        } else if status.error.is_none() {
            has_job_statuses = self.apply(wanted, commit.as_deref()).await?;
            status.commit = commit.clone();
            status.unconfirmed = None;
        }
        if status.error.is_none() {
            status.read_at = Some(rfc3339(now()));
        }

        let has_moved = status.commit != previous.commit || status.unconfirmed != previous.unconfirmed;
        if has_moved && let Some(commit) = &commit {
            for job in self.announcer.unsettled_jobs(&self.observer).await? {
                self.registry.wake(job);
                has_job_statuses = true;
            }
            let new_commit = NewCommit {
                commit,
                source: &status,
                previously_unconfirmed: previous.unconfirmed.as_deref(),
                problems: &problems,
                has_job_statuses,
            };
            self.announcer.announce_commit(new_commit).await;
        }
        let logged_before = self.handle.publish(status, problems.clone());
        for problem in problems.iter().filter(|problem| !logged_before.contains(problem)) {
            tracing::error!("{} (hint: {})", sanitize(&problem.message), problem.hint);
        }
        Ok(snapshot)
    }

    /// Reads the source, and reads it again if a job appears or disappears while other files are still changing.
    /// That may be one half of a rename, as when git deletes one file and then writes another.
    async fn read_whole_edit(&mut self, known: &[KnownJob]) -> Result<SourceSnapshot> {
        let mut snapshot = self.source.read().await?.select(&self.selectors, known);
        for _ in 0..MAX_REREADINGS {
            if snapshot.is_stable() {
                break;
            }
            let (wanted, _) = resolve_jobs(&snapshot, known);
            if wanted.len() == known.len() && known.iter().all(|job| wanted.contains_key(&job.name)) {
                break;
            }
            snapshot = self.source.read().await?.select(&self.selectors, known);
        }
        Ok(snapshot)
    }

    /// Records the jobs, and wakes those that changed. Returns whether any job was added or edited.
    async fn apply(&mut self, wanted: BTreeMap<String, DesiredJob>, commit: Option<&str>) -> Result<bool> {
        let changes = self.store.apply_specs(&wanted, &self.last_applied, commit).await?;
        for change in &changes {
            self.store.log(change.job, &change.name, None, &change.description).await;
            self.registry.wake(change.job);
        }
        self.registry.wake_handovers();
        self.last_applied = wanted;
        Ok(changes.iter().any(|change| !change.is_removal))
    }
}

/// Whether there are jobs, and none would be left. YAML files that were never valid specs, such as a `mkdocs.yml`, do
/// not count as jobs.
fn removes_every_job(wanted: &BTreeMap<String, DesiredJob>, known: &[KnownJob]) -> bool {
    let has_jobs = known.iter().any(|job| job.was_valid);
    let keeps_a_job = known.iter().any(|job| job.was_valid && wanted.contains_key(&job.name));
    let has_valid_spec = wanted.values().any(|job| matches!(job, DesiredJob::Valid(_)));
    has_jobs && !keeps_a_job && !has_valid_spec
}

fn needs_confirmation(commit: &str) -> Problem {
    Problem::new(
        format!("the commit {commit:.12} would remove every job, so it is not applied"),
        format!(
            "if that is meant, run `enginery confirm {commit:.12}`; if not, check the commit, --path and --select"
        ),
    )
}
