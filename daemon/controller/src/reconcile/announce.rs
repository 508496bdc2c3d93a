//! What others are told of a job. It follows from what is observed and from what was told before,
//! so a restart loses nothing and repeats nothing.

use enginery_base::error::Result;
use enginery_model::{Problem, digest};

use super::decide::Observed;
use super::{Daemon, JobStatus, Phase, SourceStatus};
use crate::outbox::{CommitStatus, Outcome, figures};
use crate::store::Told;

impl Daemon {
    pub(super) async fn announce(&self, seen: &Observed) -> Result<()> {
        if self.outbox.is_off() {
            return Ok(());
        }
        let (job, before) = (JobStatus::new(seen, None, &[]), seen.job.told.clone().unwrap_or_default());
        let is_removed = seen.job.removed_at.is_some() || seen.job.leaving;
        let (mut told, mut letters): (Told, _) = (before.clone(), Vec::new());
        match job.phase {
            Phase::Failed if !is_removed => told.failure = Some(digest::of_value(&(&seen.goal, &job.error))),
            Phase::Ready | Phase::Built | Phase::Exported => told.failure = None,
            _ => {}
        }
        if told.failure.is_some() && told.failure != before.failure {
            letters.extend(self.outbox.failure(&job, seen.job.spec_commit.as_deref()));
        }

        let (spec, head) = (&seen.job.spec_commit, seen.job.head.as_ref().filter(|_| !is_removed));
        let news = head.filter(|_| spec.is_some()).map(|head| status(head, &job, seen));
        letters.extend(
            update(&mut told, spec.as_ref(), news).iter().flat_map(|status| self.outbox.status(status)),
        );
        if told != before {
            self.store.tell(Some((seen.job.id, &told)), &letters).await?;
            self.outbox.wake();
        }
        Ok(())
    }

    /// Has the jobs that are not as their specs ask say so on a new commit. False if there is none.
    pub(super) async fn wake_unsettled(self: &std::sync::Arc<Self>) -> Result<bool> {
        let mut found = false;
        for recorded in if self.outbox.is_off() { Vec::new() } else { self.store.all_recorded().await? } {
            let seen = self.look_at(recorded);
            let outcome = status("", &JobStatus::new(&seen, None, &[]), &seen).outcome;
            if outcome != Outcome::Success && !seen.job.leaving {
                self.wake(seen.job.id);
                found = true;
            }
        }
        Ok(found)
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

/// Returns what to post. A job that is not as its spec asks says so on every new commit, or the next
/// one would pass for good.
fn update(told: &mut Told, spec: Option<&String>, news: Option<CommitStatus>) -> Vec<CommitStatus> {
    let old = told.status.clone();
    let is_same_spec = news.is_some() && told.spec.as_ref() == spec;
    if let Some((old, news)) = old.as_ref().zip(news.as_ref()).filter(|_| is_same_spec) {
        // A replica that restarts, or a newer model upstream, reopens no commit.
        let is_settled = match old.outcome {
            Outcome::Success => matches!(news.outcome, Outcome::Success | Outcome::Pending),
            _ => old.commit == news.commit && news.outcome == Outcome::Pending,
        };
        if is_settled || old == news {
            return Vec::new();
        }
    }
    let mut posts = Vec::new();
    let head = news.as_ref().map(|news| &news.commit);
    if let Some(old) = old.filter(|old| old.outcome == Outcome::Pending) {
        told.open.retain(|commit| Some(commit) != head);
        told.open.extend((Some(&old.commit) != head).then(|| old.commit.clone()));
        let end = match &news {
            Some(news) if is_same_spec => Some(news.clone()).filter(|news| news.outcome != Outcome::Pending),
            _ => {
                let description =
                    head.map_or("the spec is gone".into(), |head| format!("outdated by {head:.12}"));
                Some(CommitStatus { outcome: Outcome::Cancelled, description, ..old })
            }
        };
        if let Some(end) = end {
            posts.extend(told.open.drain(..).map(|commit| CommitStatus { commit, ..end.clone() }));
        }
    }
    posts.extend(news.clone());
    (told.status, told.spec) = (news, spec.cloned());
    posts
}

fn status(commit: &str, job: &JobStatus, seen: &Observed) -> CommitStatus {
    let (outcome, description) = match (job.phase, &seen.release) {
        (Phase::Ready | Phase::Built | Phase::Exported, Some(release)) => {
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
