//! What others are told of a job. It follows from what is observed and from what was told before,
//! so a restart loses nothing and repeats nothing.

use enginery_model::{Problem, digest};

use super::decide::Observed;
use super::{Daemon, JobStatus, Phase, SourceStatus};
use crate::error::Result;
use crate::outbox::{CommitStatus, Outcome, figures};
use crate::store::Told;

impl Daemon {
    pub(super) async fn announce(&self, seen: &Observed) -> Result<()> {
        if self.outbox.is_off() {
            return Ok(());
        }
        let (job, before) = (JobStatus::new(seen, None, None), seen.job.told.clone().unwrap_or_default());
        let is_removed = seen.job.removed_at.is_some();
        let (mut told, mut letters): (Told, _) = (before.clone(), Vec::new());
        match job.phase {
            Phase::Failed if !is_removed => told.failure = Some(digest::of_value(&(&seen.goal, &job.error))),
            Phase::Ready | Phase::Built => told.failure = None,
            _ => {}
        }
        if told.failure.is_some() && told.failure != before.failure {
            letters.extend(self.outbox.failure(&job, seen.job.spec_commit.as_deref()));
        }

        let commit = seen.job.spec_commit.as_ref().filter(|_| !is_removed);
        let (same, old): (Vec<_>, Vec<_>) = before.status.iter().partition(|old| Some(&old.commit) == commit);
        // Or it would be pending for ever.
        for old in old.into_iter().filter(|old| old.outcome == Outcome::Pending) {
            let description =
                commit.map_or("the spec is gone".into(), |commit| format!("outdated by {commit:.12}"));
            letters.extend(self.outbox.status(&CommitStatus {
                outcome: Outcome::Cancelled,
                description,
                ..old.clone()
            }));
        }
        told.status = commit.map(|commit| match (status(commit, &job, seen), same.first()) {
            // A replica that restarts, or a newer model upstream, does not reopen the commit.
            (new, Some(old)) if new.outcome == Outcome::Pending => (*old).clone(),
            (new, _) => new,
        });
        if told.status != before.status {
            letters.extend(told.status.iter().flat_map(|status| self.outbox.status(status)));
        }
        if told != before {
            self.store.tell(Some((seen.job.id, &told)), &letters).await?;
            self.outbox.wake();
        }
        Ok(())
    }

    /// The status of a commit as a whole. Beside those of its jobs it is posted only if something is
    /// wrong: a success that came first would let the commit pass before its builds have begun.
    pub(super) async fn announce_commit(
        &self,
        commit: &str,
        source: &SourceStatus,
        problems: &[Problem],
        changes_jobs: bool,
        was_unconfirmed: Option<&str>,
    ) {
        let whole = |commit: &str, outcome, description| CommitStatus {
            commit: commit.into(),
            job: None,
            outcome,
            description,
        };
        let status = match problems.first() {
            Some(problem) if source.unconfirmed.is_some() => {
                Some((Outcome::Pending, problem.message.clone()))
            }
            _ if was_unconfirmed == Some(commit) => Some((Outcome::Success, "confirmed".into())),
            Some(problem) => Some((Outcome::Failure, problem.message.clone())),
            None => (!changes_jobs).then(|| (Outcome::Success, "nothing to build".into())),
        };
        let passed_over = was_unconfirmed.filter(|old| *old != commit);
        let passed_over =
            passed_over.map(|old| whole(old, Outcome::Cancelled, format!("outdated by {commit:.12}")));
        let all = passed_over
            .into_iter()
            .chain(status.map(|(outcome, description)| whole(commit, outcome, description)));
        let letters: Vec<_> = all.flat_map(|status| self.outbox.status(&status)).collect();
        if !letters.is_empty() {
            self.store.tell(None, &letters).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            self.outbox.wake();
        }
    }
}

fn status(commit: &str, job: &JobStatus, seen: &Observed) -> CommitStatus {
    let (outcome, description) = match (job.phase, &seen.release) {
        (Phase::Ready | Phase::Built, Some(release)) => {
            (Outcome::Success, format!("{}: {}", job.phase, figures(&release.report)))
        }
        (Phase::Failed, _) => (Outcome::Failure, job.error.clone().unwrap_or_default()),
        (Phase::Suspended, _) if seen.job.settings.as_ref().is_some_and(|settings| settings.suspend) => {
            (Outcome::Success, "suspended, as the spec asks".into())
        }
        (Phase::Suspended, _) => (Outcome::Cancelled, job.hold.clone().unwrap_or_default()),
        _ => (Outcome::Pending, "building".into()),
    };
    CommitStatus { commit: commit.into(), job: Some(job.name.clone()), outcome, description }
}
