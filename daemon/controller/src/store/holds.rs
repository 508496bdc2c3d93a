//! What a job does not release until `resume`.

use std::collections::{BTreeMap, BTreeSet};

use enginery_artifact::Launch;
use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::{Job, Settings};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{SqliteConnection, query, query_as};

use super::{Content, EarlierRelease, Record, Release, Store};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bar {
    Rollback(Box<Hold>),
    Crash { launch: Box<Launch>, error: String },
}

/// A rollback blocks the bytes that the release it left has, and the release it went back to has not.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// The job that was rolled back. Another job can inherit the hold.
    pub job: JobId,
    /// The names under which clients could have reached the blocked bytes. A job that takes one inherits the hold.
    pub names: BTreeSet<String>,
    /// Parts of [`Content`], each with the id of the engine or the adapter that had it.
    blocked: BTreeMap<String, String>,
    /// The parts of the releases that the user has gone back to.
    allowed: BTreeSet<String>,
    sources: Sources,
}

/// Where the blocked bytes came from. Newer weights from there are blocked too, or the next upstream commit would
/// undo the rollback with nobody looking.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Sources {
    /// See [`Settings::shape`].
    pub shape: Option<String>,
    /// The origins of adapters, by the adapters' names.
    pub adapters: BTreeMap<String, String>,
}

impl Hold {
    pub(super) fn new(job: &Record, left: &Release, target: &Content, mut sources: Sources) -> Self {
        let allowed = target.parts();
        let mut blocked = BTreeMap::new();
        for part in left.content.engine_parts() {
            blocked.insert(part.clone(), left.report.engine.clone());
        }
        for adapter in left.report.attached.adapters.values() {
            blocked.insert(adapter.sha256.clone(), adapter.id.clone());
        }
        blocked.extend(left.content.adapter_sources.clone());
        blocked.retain(|part, _| !allowed.contains(part));
        sources
            .adapters
            .retain(|name, _| left.content.adapters.get(name).is_some_and(|part| blocked.contains_key(part)));
        if !left.content.is_same(target) {
            let id = blocked.values().next().unwrap_or(&left.report.engine).clone();
            blocked.insert(left.content.whole(), id);
        }
        let mut names: BTreeSet<String> = job.claimed_names().into_iter().collect();
        names.extend(left.aliases().iter().cloned());
        Self { job: job.id, names, blocked, allowed, sources }
    }

    pub fn blocks(&self, content: &Content) -> bool {
        content.parts().iter().any(|part| self.blocked.contains_key(part))
    }

    /// Whether a spec with these `settings` has made the content from newer weights at a blocked source.
    pub fn blocks_update(&self, content: &Content, settings: &Settings, released: Option<&Content>) -> bool {
        let released = released.map(Content::parts).unwrap_or_default();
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

impl Bar {
    pub fn hold(&self) -> Option<&Hold> {
        match self {
            Self::Rollback(hold) => Some(hold),
            Self::Crash { .. } => None,
        }
    }

    fn blocks(&self, release: &Release) -> bool {
        match self {
            Self::Rollback(hold) => hold.blocks(&release.content),
            Self::Crash { launch, .. } => {
                launch.engine == release.report.engine
                    && launch.attached.adapters == release.report.attached.adapters
            }
        }
    }

    /// Whoever goes back to a blocked release by name wants it. Returns false if nothing is left of the bar.
    pub(super) fn allow(&mut self, release: &Release) -> bool {
        let Self::Rollback(hold) = self else { return !self.blocks(release) };
        let parts = release.content.parts();
        hold.blocked.retain(|part, _| !parts.contains(part));
        hold.allowed.extend(parts);
        !hold.blocked.is_empty()
    }
}

impl Record {
    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.bars.iter().flatten().filter_map(Bar::hold)
    }

    pub fn blocks(&self, release: &Release) -> bool {
        self.bars.iter().flatten().any(|bar| bar.blocks(release))
    }

    /// The ids of the engines and adapters that are blocked.
    pub fn blocked_ids(&self) -> Vec<String> {
        let mut ids = Vec::new();
        for bar in self.bars.iter().flatten() {
            let own: Vec<&String> = match bar {
                Bar::Rollback(hold) => hold.blocked.values().collect(),
                Bar::Crash { launch, .. } => vec![&launch.engine],
            };
            for id in own {
                if !ids.contains(id) {
                    ids.push(id.clone());
                }
            }
        }
        ids
    }

    /// Where `rollback` goes without an engine's name: to the latest release that serves something else.
    pub fn rollback_target<'a>(
        &self,
        current: &Release,
        past: &'a [EarlierRelease],
    ) -> Option<&'a EarlierRelease> {
        let serves_the_same = |earlier: &Release| {
            // An upgrade compiles a model again only to mend it, so the earlier form is nothing to go back to.
            let was_compiled_again = earlier.report.runtime != current.report.runtime
                && earlier.content.has_same_source(&current.content);
            was_compiled_again || earlier.content.is_same(&current.content)
        };
        past.iter().find(|earlier| {
            earlier.is_usable() && !serves_the_same(&earlier.release) && !self.blocks(&earlier.release)
        })
    }
}

impl Store {
    /// The hold that a rollback from `left` to `target` sets.
    pub async fn hold_against(&self, job: &Record, left: &Release, target: &Release) -> Result<Hold> {
        let sql = "SELECT shape, inputs, definition FROM builds WHERE id = ?";
        let (shape, inputs, definition): (Option<String>, Option<String>, Option<Json<Job>>) =
            query_as(sql).bind(left.build).fetch_one(&self.readers).await?;
        let settings = match definition {
            Some(definition) => Some(definition.settings()),
            None if inputs.is_some() && inputs == job.inputs => job.settings.clone(),
            None => None,
        };
        let sources = match settings {
            Some(settings) => Sources { shape: shape.or(Some(settings.shape)), adapters: settings.adapters },
            None => Sources { shape, adapters: BTreeMap::new() },
        };
        Ok(Hold::new(job, left, &target.content, sources))
    }
}

pub(super) async fn save(connection: &mut SqliteConnection, job: JobId, bars: &[Bar]) -> Result<()> {
    query("UPDATE jobs SET bars = ? WHERE id = ?").bind(Json(bars)).bind(job).execute(connection).await?;
    Ok(())
}
