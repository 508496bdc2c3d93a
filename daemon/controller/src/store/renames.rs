//! Decides which job a spec continues when names change, and passes a job's rollback holds on to a job that takes over
//! its name or its spec.

use std::collections::{BTreeMap, BTreeSet};

use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::likeness::{self, SpecTraits};
use enginery_spec::{Job, Origin};
use sqlx::{SqliteConnection, query, query_scalar};

use super::blocker::{Blocker, RollbackHold};
use super::job_record::JobRecord;
use super::{holds, jobs};
use crate::source::DesiredJob;

/// The spec `new` continues the job `old` under another name.
pub(super) struct Rename<'a> {
    pub old: JobRecord,
    pub new: &'a Job,
}

/// Returns what a job is compared by, or `None` if it has never had a valid spec.
fn job_traits(job: &JobRecord) -> Option<SpecTraits> {
    Some(SpecTraits {
        inputs: job.inputs.clone()?,
        shape: job.settings.as_ref().map(|settings| settings.shape.clone()),
        model: job.model.clone(),
        names: job.spec_names().into_iter().collect(),
        file: job.file.clone(),
        line: job.line as usize,
        was_removed: job.removed_at.is_some(),
    })
}

/// Whether two specs name the same checkpoint, merged adapters, overrides and template, at whatever precision.
fn is_same_model(first: &Job, second: &Job) -> bool {
    let changes = |job: &Job| job.changes.with_adapters(job.changes.adapters().map(Origin::to_string));
    first.origin.to_string() == second.origin.to_string()
        && changes(first) == changes(second)
        && first.template == second.template
}

/// Pairs the jobs whose specs are `gone` with the specs that have no job, the most alike first.
pub(super) fn pair<'a>(gone: &[JobRecord], specs: &[&'a Job]) -> Vec<Rename<'a>> {
    if gone.is_empty() {
        return Vec::new();
    }
    let gone: Vec<_> = gone.iter().filter_map(|job| Some((job, job_traits(job)?))).collect();
    let newcomers: Vec<_> = specs.iter().map(|&job| (job, SpecTraits::from_job(job))).collect();
    likeness::find_renames(&gone, &newcomers)
        .into_iter()
        .map(|(old, new)| Rename { old: old.clone(), new })
        .collect()
}

impl Rename<'_> {
    /// Gives the job its new name. It also sets an empty list of problems, which makes the spec count as a change.
    pub async fn record(&self, connection: &mut SqliteConnection) -> Result<()> {
        let (old_spec, _) = jobs::definition(connection, self.old.id).await?;
        let name_waits = self.name_waits(&old_spec);
        let sql = "UPDATE jobs SET name = ?, name_waits = ?, removed_at = NULL, leaving = 0, problems = '[]' WHERE id = ?";
        query(sql).bind(&self.new.name).bind(name_waits).bind(self.old.id).execute(connection).await?;
        Ok(())
    }

    /// Whether the job must not answer to its new name yet. A name that comes with another model is meant for that
    /// model, not for the old release. But a former alias must not stop answering.
    fn name_waits(&self, old_spec: &Job) -> bool {
        let was_alias = self.old.spec_names().contains(&self.new.name);
        (self.old.name_waits || !is_same_model(old_spec, self.new)) && !was_alias
    }

    /// Adds the old name to the current release's aliases. It stays there until the job of the spec that claims it
    /// answers to it.
    pub async fn keep_old_name(&self, connection: &mut SqliteConnection) -> Result<()> {
        let sql = "UPDATE releases SET serve = json_insert(serve, '$.aliases[#]', ?) \
                   WHERE id = (SELECT max(id) FROM releases WHERE job = ?)";
        query(sql).bind(&self.old.name).bind(self.old.id).execute(connection).await?;
        Ok(())
    }
}

/// Returns the jobs that have a rollback hold, including removed ones, newest first.
pub(super) async fn held_jobs(connection: &mut SqliteConnection) -> Result<Vec<JobRecord>> {
    let sql = "SELECT id FROM jobs WHERE EXISTS (SELECT 1 FROM json_each(bars) WHERE value -> 'rollback' NOT NULL) \
               ORDER BY id DESC";
    let ids: Vec<JobId> = query_scalar(sql).fetch_all(&mut *connection).await?;
    let mut held = Vec::new();
    for id in ids {
        held.push(jobs::record(connection, id).await?);
    }
    Ok(held)
}

/// Gives the job `old`, whose spec is now `new`, the holds of each job whose name, alias or spec it has taken.
/// `held` has the jobs with holds as they were before this reading.
pub(super) async fn inherit_holds(
    connection: &mut SqliteConnection,
    old: &JobRecord,
    new: &Job,
    held: &[JobRecord],
    wanted: &BTreeMap<String, DesiredJob>,
) -> Result<()> {
    if held.is_empty() {
        return Ok(());
    }
    let mut gained_names = new.names();
    if old.inputs.is_some() {
        let before = old.spec_names();
        gained_names.retain(|name| !before.contains(name));
    }
    let before = jobs::record(connection, old.id).await?.blockers().to_vec();
    let mut blockers = before.clone();
    for other in held.iter().filter(|other| other.id != old.id) {
        let took_spec = has_taken_spec(old, new, other, wanted);
        // A hold that began with this job is not inherited back, as the job may have been resumed since.
        for hold in other.holds().filter(|hold| hold.job != old.id) {
            let is_known =
                blockers.iter().filter_map(Blocker::hold).any(|known| known.blocks_same_bytes(hold));
            if !is_known && (took_spec || !hold.names.is_disjoint(&gained_names)) {
                let mut inherited = hold.clone();
                inherited.names.clear();
                blockers.push(Blocker::Rollback(inherited.into()));
            }
        }
        if other.holds().any(|hold| !hold.names.is_disjoint(&gained_names)) {
            remove_names_from_holds(connection, other.id, &gained_names).await?;
        }
    }
    for hold in holds_mut(&mut blockers) {
        hold.names.extend(new.names());
    }
    if blockers != before {
        holds::save_blockers(connection, old.id, &blockers).await?;
    }
    Ok(())
}

/// Takes names that have moved to another job out of this job's holds, so that each name passes a hold on only once.
async fn remove_names_from_holds(
    connection: &mut SqliteConnection,
    job: JobId,
    names: &BTreeSet<String>,
) -> Result<()> {
    let mut blockers = jobs::record(connection, job).await?.blockers().to_vec();
    for hold in holds_mut(&mut blockers) {
        hold.names.retain(|name| !names.contains(name));
    }
    holds::save_blockers(connection, job, &blockers).await
}

fn holds_mut(blockers: &mut [Blocker]) -> impl Iterator<Item = &mut RollbackHold> {
    blockers.iter_mut().filter_map(|blocker| match blocker {
        Blocker::Rollback(hold) => Some(&mut **hold),
        Blocker::Crash { .. } => None,
    })
}

/// Whether the job `old` has taken over the spec that `other` had, as when one file is moved over another, or two files
/// swap their names.
fn has_taken_spec(
    old: &JobRecord,
    new: &Job,
    other: &JobRecord,
    wanted: &BTreeMap<String, DesiredJob>,
) -> bool {
    let shape = new.settings().shape;
    let had_shape = |job: &JobRecord| job.settings.as_ref().is_some_and(|settings| settings.shape == shape);
    if had_shape(old) || !had_shape(other) || other.removed_at.is_some() {
        return false;
    }
    match wanted.get(&other.name) {
        Some(DesiredJob::Valid(job)) => job.settings().shape != shape,
        Some(DesiredJob::Broken { .. } | DesiredJob::Unchanged) => false,
        None => true,
    }
}
