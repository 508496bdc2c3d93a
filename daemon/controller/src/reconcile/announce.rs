//! Queues failure notifications and commit statuses.
//!
//! What is sent follows from what is observed and from what was announced before, so a restart loses nothing and
//! repeats nothing.

use std::sync::Arc;

use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_model::{Problem, digest};

use super::observer::Observer;
use super::phase::Phase;
use super::policy::Observed;
use super::source_state::SourceStatus;
use super::status::JobStatus;
use crate::commit_status::{CommitState, CommitStatus};
use crate::outbox::{JobFailure, Outbox, summarize_report};
use crate::store::{Announced, OutboxMessage, Store};

#[derive(Clone)]
pub struct Announcer {
    pub store: Store,
    pub outbox: Arc<Outbox>,
}

/// A commit that the source has just moved to.
pub struct NewCommit<'a> {
    pub commit: &'a str,
    /// The source's status, now that the commit has been read.
    pub source: &'a SourceStatus,
    /// The commit that was waiting for `enginery confirm` until now.
    pub previously_unconfirmed: Option<&'a str>,
    /// The problems that belong to no job.
    pub problems: &'a [Problem],
    /// Whether any job will post a status of its own on the commit.
    pub has_job_statuses: bool,
}

impl Announcer {
    /// Announces what has changed about the job since its last announcement.
    pub async fn announce_job(&self, observed: &Observed) -> Result<()> {
        if self.outbox.is_off() {
            return Ok(());
        }
        let job = &observed.job;
        // An announcement mentions neither the build's progress nor the replicas, so none are passed.
        let status = JobStatus::new(observed, None, &[]);
        let is_removed = job.removed_at.is_some() || job.leaving;
        let before = job.announced.clone().unwrap_or_default();
        let mut announced = before.clone();
        let mut messages = Vec::new();

        if status.phase == Phase::Failed && !is_removed {
            announced.failure = Some(digest::of_value(&(&observed.goal, &status.error)));
        } else if status.phase.is_success() {
            announced.failure = None;
        }
        if announced.failure.is_some() && announced.failure != before.failure {
            messages.extend(self.outbox.failure_messages(&JobFailure {
                job: &status.name,
                error: status.error.as_deref(),
                hint: status.hint.as_deref(),
                commit: job.spec_commit.as_deref(),
                model: status.spec_model.as_deref().or(status.model.as_deref()),
                release: status.release.as_deref(),
            }));
        }

        let current = match &job.head {
            Some(head) if !is_removed && job.spec_commit.is_some() => {
                Some(commit_status(head, &status, observed))
            }
            _ => None,
        };
        messages.extend(self.messages_for(&statuses_to_post(
            &mut announced,
            job.spec_commit.as_ref(),
            current,
        )));

        if announced != before {
            self.store.record_announcement(job.id, &announced, &messages).await?;
            self.outbox.wake();
        }
        Ok(())
    }

    /// Returns the jobs that are not as their specs ask. Each of them must post its status on every new commit.
    pub async fn unsettled_jobs(&self, observer: &Observer) -> Result<Vec<JobId>> {
        let mut jobs = Vec::new();
        if self.outbox.is_off() {
            return Ok(jobs);
        }
        for recorded in self.store.all_job_rows().await? {
            let observed = observer.observe_rows(recorded);
            // Only the outcome is needed, which does not depend on the progress, the replicas or the commit.
            let status = JobStatus::new(&observed, None, &[]);
            if commit_status("", &status, &observed).outcome != CommitState::Success && !observed.job.leaving
            {
                jobs.push(observed.job.id);
            }
        }
        Ok(jobs)
    }

    /// Posts the status of a commit as a whole. If jobs post statuses of their own, this one is posted only when
    /// something is wrong, because an early success would let the commit pass before its builds have begun.
    pub async fn announce_commit(&self, new: NewCommit<'_>) {
        let commit = new.commit;
        let mut statuses = Vec::new();
        let mut post = |commit: &str, outcome, description: &str| {
            statuses.push(CommitStatus {
                commit: commit.into(),
                job: None,
                outcome,
                description: description.into(),
            });
        };
        if let Some(skipped) = new.previously_unconfirmed
            && skipped != commit
        {
            post(skipped, CommitState::Cancelled, &format!("outdated by {commit:.12}"));
        }
        match new.problems.first() {
            Some(problem) if new.source.unconfirmed.is_some() => {
                post(commit, CommitState::Pending, &problem.message)
            }
            _ if new.previously_unconfirmed == Some(commit) => {
                post(commit, CommitState::Success, "confirmed")
            }
            Some(problem) => post(commit, CommitState::Failure, &problem.message),
            None if !new.has_job_statuses => post(commit, CommitState::Success, "nothing to build"),
            None => {}
        }
        let messages = self.messages_for(&statuses);
        if messages.is_empty() {
            return;
        }
        if let Err(error) = self.store.queue_messages(&messages).await {
            tracing::warn!("{error}");
        }
        self.outbox.wake();
    }

    fn messages_for(&self, statuses: &[CommitStatus]) -> Vec<OutboxMessage> {
        statuses.iter().flat_map(|status| self.outbox.status_messages(status)).collect()
    }
}

/// Returns the statuses to post for a job, and notes them in `announced`. `current` is the job's status on the newest
/// commit, or `None` if its spec is gone.
///
/// A job that is not as its spec asks posts its status on every new commit. Otherwise the new commit would look
/// successful.
fn statuses_to_post(
    announced: &mut Announced,
    spec_commit: Option<&String>,
    current: Option<CommitStatus>,
) -> Vec<CommitStatus> {
    let is_same_spec = announced.spec.as_ref() == spec_commit;
    if is_same_spec
        && let (Some(previous), Some(current)) = (&announced.status, &current)
        && is_redundant(previous, current)
    {
        return Vec::new();
    }
    let mut posts = Vec::new();
    if let Some(previous) = announced.status.take()
        && previous.outcome == CommitState::Pending
    {
        // Older commits that are still pending are kept in `open`, until there is a final status to give them.
        let head = current.as_ref().map(|current| &current.commit);
        announced.open.retain(|commit| Some(commit) != head);
        if Some(&previous.commit) != head {
            announced.open.push(previous.commit.clone());
        }
        let cancelled =
            |description| CommitStatus { outcome: CommitState::Cancelled, description, ..previous };
        let for_open_commits = match &current {
            Some(current) if is_same_spec => current.clone(),
            Some(current) => cancelled(format!("outdated by {:.12}", current.commit)),
            None => cancelled("the spec is gone".into()),
        };
        if for_open_commits.outcome != CommitState::Pending {
            for commit in announced.open.drain(..) {
                posts.push(CommitStatus { commit, ..for_open_commits.clone() });
            }
        }
    }
    posts.extend(current.clone());
    announced.status = current;
    announced.spec = spec_commit.cloned();
    posts
}

/// Whether `current` need not be posted after `previous`, which was about the same spec. A replica that restarts, or a
/// newer model upstream, must not turn a finished commit back to pending.
fn is_redundant(previous: &CommitStatus, current: &CommitStatus) -> bool {
    let stays_finished = match previous.outcome {
        CommitState::Success => matches!(current.outcome, CommitState::Success | CommitState::Pending),
        _ => previous.commit == current.commit && current.outcome == CommitState::Pending,
    };
    stays_finished || previous == current
}

fn commit_status(commit: &str, job: &JobStatus, observed: &Observed) -> CommitStatus {
    let (outcome, description) = match (job.phase, &observed.release) {
        (phase, Some(release)) if phase.is_success() => {
            (CommitState::Success, format!("{phase}: {}", summarize_report(&release.report)))
        }
        (Phase::Failed, _) => (CommitState::Failure, job.error.clone().unwrap_or_default()),
        (Phase::Suspended, _) if observed.job.is_suspended_by_spec() => {
            (CommitState::Success, "suspended, as the spec asks".into())
        }
        (Phase::Suspended, _) => (CommitState::Cancelled, job.hold.clone().unwrap_or_default()),
        _ => (CommitState::Pending, "building".into()),
    };
    CommitStatus { commit: commit.into(), job: Some(job.name.clone()), outcome, description }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commit_status::CommitState::{Cancelled, Pending, Success};

    /// Returns what is posted when a job whose spec is from the commit `spec` has this state on the commit `head`.
    fn post(
        announced: &mut Announced,
        spec: &str,
        head: &str,
        outcome: CommitState,
    ) -> Vec<(String, CommitState)> {
        let current = CommitStatus { commit: head.into(), job: None, outcome, description: String::new() };
        let posts = statuses_to_post(announced, Some(&spec.into()), Some(current));
        posts.into_iter().map(|status| (status.commit, status.outcome)).collect()
    }

    #[test]
    fn all_commits_that_waited_for_a_build_get_its_result_and_stay_finished() {
        let announced = &mut Announced::default();
        assert_eq!(post(announced, "a", "a", Pending), [("a".into(), Pending)]);
        assert_eq!(post(announced, "a", "b", Pending), [("b".into(), Pending)]);
        assert_eq!(post(announced, "a", "b", Success), [("a".into(), Success), ("b".into(), Success)]);
        assert_eq!(post(announced, "a", "b", Pending), []);
    }

    #[test]
    fn an_edit_cancels_the_commits_that_were_pending() {
        let announced = &mut Announced::default();
        post(announced, "a", "a", Pending);
        assert_eq!(post(announced, "b", "b", Pending), [("a".into(), Cancelled), ("b".into(), Pending)]);
    }
}
