//! What keeps a job from releasing an engine again until `enginery resume`.

use std::collections::{BTreeMap, BTreeSet};

use enginery_artifact::LaunchSettings;
use enginery_executor::JobId;
use enginery_spec::JobSettings;
use serde::{Deserialize, Serialize};

use super::content::ReleaseContent;
use super::release::Release;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Blocker {
    /// A user has rolled back.
    Rollback(Box<RollbackHold>),
    /// Replicas with these launch settings kept crashing, the last time with this error.
    Crash { launch: Box<LaunchSettings>, error: String },
}

/// The lasting effect of a rollback, called its hold. It blocks the bytes that the abandoned release has and the
/// rollback's target does not.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RollbackHold {
    /// The job that was rolled back. Another job can inherit the hold.
    pub job: JobId,
    /// The names under which clients could have reached the blocked bytes. A job that takes one inherits the hold.
    pub names: BTreeSet<String>,
    /// Maps each blocked digest of [`ReleaseContent::parts`] to the id of the engine or adapter that had it.
    blocked: BTreeMap<String, String>,
    /// The digests of the releases that the user has gone back to.
    allowed: BTreeSet<String>,
    sources: HoldSources,
}

/// Where the blocked bytes came from. Newer weights from there are blocked too, because the next upstream commit would
/// otherwise undo the rollback unnoticed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct HoldSources {
    /// See [`JobSettings::shape`].
    pub shape: Option<String>,
    /// The origins of adapters, by the adapters' names.
    pub adapters: BTreeMap<String, String>,
}

impl RollbackHold {
    /// `job_names` are the name and the aliases that the job's spec claims.
    pub(super) fn new(
        job: JobId,
        job_names: Vec<String>,
        abandoned: &Release,
        target: &ReleaseContent,
        mut sources: HoldSources,
    ) -> Self {
        let allowed = target.parts();
        let mut blocked = BTreeMap::new();
        for part in abandoned.content.engine_parts() {
            blocked.insert(part.clone(), abandoned.report.engine.clone());
        }
        for adapter in abandoned.report.attached.adapters.values() {
            blocked.insert(adapter.sha256.clone(), adapter.id.clone());
        }
        blocked.extend(abandoned.content.adapter_sources.clone());
        blocked.retain(|part, _| !allowed.contains(part));
        let is_blocked_adapter = |name: &String| {
            abandoned.content.adapters.get(name).is_some_and(|part| blocked.contains_key(part))
        };
        sources.adapters.retain(|name, _| is_blocked_adapter(name));
        // The two releases may differ only in how their parts are combined, so the combination is blocked as well.
        if !abandoned.content.is_same(target) {
            let id = blocked.values().next().unwrap_or(&abandoned.report.engine).clone();
            blocked.insert(abandoned.content.combined_digest(), id);
        }
        let mut names = BTreeSet::from_iter(job_names);
        names.extend(abandoned.aliases().iter().cloned());
        Self { job, names, blocked, allowed, sources }
    }

    pub fn blocks(&self, content: &ReleaseContent) -> bool {
        content.parts().iter().any(|part| self.blocked.contains_key(part))
    }

    /// Whether a spec with these `settings` has made `content` from newer weights at a blocked source. What the job
    /// has `released` does not count as newer.
    pub fn blocks_update(
        &self,
        content: &ReleaseContent,
        settings: &JobSettings,
        released: Option<&ReleaseContent>,
    ) -> bool {
        let released = released.map(ReleaseContent::parts).unwrap_or_default();
        let is_new = |part: &String| !self.allowed.contains(part) && !released.contains(part);
        if self.sources.shape.as_ref() == Some(&settings.shape) && content.engine_parts().any(is_new) {
            return true;
        }
        content.adapters.iter().any(|(name, part)| {
            let origin = settings.adapters.get(name);
            is_new(part) && self.sources.adapters.values().any(|blocked| Some(blocked) == origin)
        })
    }

    pub fn blocks_same_bytes(&self, other: &Self) -> bool {
        self.blocked.keys().eq(other.blocked.keys())
    }
}

impl Blocker {
    pub fn hold(&self) -> Option<&RollbackHold> {
        match self {
            Self::Rollback(hold) => Some(hold),
            Self::Crash { .. } => None,
        }
    }

    /// Returns the ids of the engines and adapters that are blocked. An id may repeat.
    pub(super) fn blocked_ids(&self) -> Vec<&String> {
        match self {
            Self::Rollback(hold) => hold.blocked.values().collect(),
            Self::Crash { launch, .. } => vec![&launch.engine],
        }
    }

    pub(super) fn blocks(&self, release: &Release) -> bool {
        match self {
            Self::Rollback(hold) => hold.blocks(&release.content),
            Self::Crash { launch, .. } => {
                launch.engine == release.report.engine
                    && launch.attached.adapters == release.report.attached.adapters
            }
        }
    }

    /// Unblocks a release that a user has rolled back to. Returns whether anything is still blocked.
    pub(super) fn unblock(&mut self, release: &Release) -> bool {
        let Self::Rollback(hold) = self else { return !self.blocks(release) };
        let parts = release.content.parts();
        hold.blocked.retain(|part, _| !parts.contains(part));
        hold.allowed.extend(parts);
        !hold.blocked.is_empty()
    }
}
