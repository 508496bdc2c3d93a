//! A job's row in the database.

use enginery_artifact::RuntimeIdentity;
use enginery_executor::JobId;
use enginery_model::{Problem, digest};
use enginery_spec::{JobSettings, Serve};
use sqlx::FromRow;

use super::blocker::{Blocker, RollbackHold};
use super::outbox::Announced;
use super::release::{EarlierRelease, Release};

/// A row of the table `jobs`. The fields that come from the spec are those of the last valid spec.
#[derive(Debug, Clone, Default, FromRow)]
pub struct JobRecord {
    pub id: JobId,
    pub name: String,
    pub file: String,
    pub line: i64,
    /// The model's origin, as it is displayed.
    pub model: Option<String>,
    /// The digest of everything in the spec that a build depends on. It is `None` if no spec was ever valid.
    pub inputs: Option<String>,
    #[sqlx(json(nullable))]
    pub serve: Option<Serve>,
    /// What is wrong with the current spec, if it is broken.
    #[sqlx(json(nullable))]
    pub problems: Option<Vec<Problem>>,
    /// When `enginery rebuild` or new files upstream last made a build due.
    pub rebuilt_at: Option<i64>,
    pub removed_at: Option<i64>,
    #[sqlx(json(nullable))]
    pub settings: Option<JobSettings>,
    /// The git commit that last changed the spec.
    pub spec_commit: Option<String>,
    /// Whether `enginery suspend` has suspended the job. See also [`Self::is_suspended`].
    pub suspended: bool,
    #[sqlx(rename = "bars", json(nullable))]
    blockers: Option<Vec<Blocker>>,
    #[sqlx(rename = "told", json(nullable))]
    pub announced: Option<Announced>,
    /// Whether the job's spec is gone, but the job keeps answering until other jobs have taken over its names.
    pub leaving: bool,
    /// Whether the job was renamed together with a change of model. It answers to the new name only once the new model
    /// is released.
    pub name_waits: bool,
    /// The commit on the Hub that the model is pinned to.
    #[sqlx(default)]
    pub upstream: Option<String>,
    /// The git commit that the source is at.
    #[sqlx(default)]
    pub head: Option<String>,
}

impl JobRecord {
    /// Returns the job's goal: a digest of what its release should have been built from. It changes whenever a build is
    /// due.
    pub fn goal(&self) -> Option<String> {
        Some(digest::of_value(&(self.inputs.as_ref()?, self.rebuilt_at, RuntimeIdentity::current())))
    }

    /// Whether the job builds and releases nothing, for whatever reason.
    pub fn is_suspended(&self) -> bool {
        self.suspended || self.leaving || self.is_suspended_by_spec()
    }

    pub fn is_suspended_by_spec(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| settings.suspend)
    }

    /// Returns its name and its aliases, as its last valid spec has them.
    pub fn spec_names(&self) -> Vec<String> {
        let aliases = self.serve.iter().flat_map(|serve| &serve.aliases);
        [&self.name].into_iter().chain(aliases).cloned().collect()
    }

    /// Returns the names that the job's spec claims. A job whose spec is gone has none.
    pub fn claimed_names(&self) -> Vec<String> {
        if self.leaving || self.removed_at.is_some() { Vec::new() } else { self.spec_names() }
    }

    pub fn blockers(&self) -> &[Blocker] {
        self.blockers.as_deref().unwrap_or_default()
    }

    pub fn holds(&self) -> impl Iterator<Item = &RollbackHold> {
        self.blockers().iter().filter_map(Blocker::hold)
    }

    pub fn blocks(&self, release: &Release) -> bool {
        self.blockers().iter().any(|blocker| blocker.blocks(release))
    }

    /// Returns the ids of the engines and adapters that are blocked, each once.
    pub fn blocked_ids(&self) -> Vec<String> {
        let mut ids = Vec::new();
        for id in self.blockers().iter().flat_map(Blocker::blocked_ids) {
            if !ids.contains(id) {
                ids.push(id.clone());
            }
        }
        ids
    }

    /// Returns where a rollback goes if it names no engine: to the latest release that serves something else.
    pub fn rollback_target<'a>(
        &self,
        current: &Release,
        past: &'a [EarlierRelease],
    ) -> Option<&'a EarlierRelease> {
        let serves_the_same = |earlier: &Release| {
            // An upgrade compiles a model again only to correct it, so the earlier form is nothing to go back to.
            let was_compiled_again = earlier.report.runtime != current.report.runtime
                && earlier.content.has_same_source(&current.content);
            was_compiled_again || earlier.content.is_same(&current.content)
        };
        past.iter().find(|earlier| {
            earlier.is_usable() && !serves_the_same(&earlier.release) && !self.blocks(&earlier.release)
        })
    }
}
