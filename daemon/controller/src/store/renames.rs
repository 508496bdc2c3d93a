//! Which job a spec continues when names change, and which holds go with a name or a spec.

use std::collections::BTreeMap;

use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::likeness::{self, Traits};
use enginery_spec::{Job, Origin};
use sqlx::{SqliteConnection, query, query_scalar};

use super::{Bar, Hold, Record, holds, jobs};
use crate::source::Wanted;

/// A spec under a new name that is the job `old`.
pub(super) struct Rename<'a> {
    pub old: Record,
    pub new: &'a Job,
}

/// `None` for a job that has never had a valid spec.
fn traits_of(job: &Record) -> Option<Traits> {
    Some(Traits {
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
    let changes = |job: &Job| job.changes.with(job.changes.adapters().map(Origin::to_string));
    first.origin.to_string() == second.origin.to_string()
        && changes(first) == changes(second)
        && first.template == second.template
}

/// Pairs the jobs whose specs are `gone` with the specs that have no job, the most alike first.
pub(super) fn pair<'a>(gone: &[Record], specs: &[&'a Job]) -> Vec<Rename<'a>> {
    if gone.is_empty() {
        return Vec::new();
    }
    let gone: Vec<_> = gone.iter().filter_map(|job| Some((job, traits_of(job)?))).collect();
    let newcomers: Vec<_> = specs.iter().map(|&job| (job, Traits::of(job))).collect();
    likeness::pair(&gone, &newcomers).into_iter().map(|(old, new)| Rename { old: old.clone(), new }).collect()
}

impl Rename<'_> {
    /// The list of problems, though empty, makes the spec count as a change.
    pub async fn record(&self, connection: &mut SqliteConnection) -> Result<()> {
        let (old_spec, _) = jobs::definition(connection, self.old.id).await?;
        let name_waits = self.name_waits(&old_spec);
        let sql = "UPDATE jobs SET name = ?, name_waits = ?, removed_at = NULL, leaving = 0, problems = '[]' WHERE id = ?";
        query(sql).bind(&self.new.name).bind(name_waits).bind(self.old.id).execute(connection).await?;
        Ok(())
    }

    /// A name that comes with another model is meant for that model, so the old release must not answer to it.
    /// A former alias must not stop answering, though.
    fn name_waits(&self, old_spec: &Job) -> bool {
        let was_alias = self.old.spec_names().contains(&self.new.name);
        (self.old.name_waits || !is_same_model(old_spec, self.new)) && !was_alias
    }

    /// For an old name that a spec now has as an alias. It answers on as one, until that spec's job takes it.
    pub async fn keep_old_name(&self, connection: &mut SqliteConnection) -> Result<()> {
        let sql = "UPDATE releases SET serve = json_insert(serve, '$.aliases[#]', ?) \
                   WHERE id = (SELECT max(id) FROM releases WHERE job = ?)";
        query(sql).bind(&self.old.name).bind(self.old.id).execute(connection).await?;
        Ok(())
    }
}

/// The jobs that a rollback holds, removed ones too.
pub(super) async fn held_jobs(connection: &mut SqliteConnection) -> Result<Vec<Record>> {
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
/// `held` are as they were before this reading.
pub(super) async fn inherit_holds(
    connection: &mut SqliteConnection,
    old: &Record,
    new: &Job,
    held: &[Record],
    wanted: &BTreeMap<String, Wanted>,
) -> Result<()> {
    if held.is_empty() {
        return Ok(());
    }
    let mut gained = new.names();
    if old.inputs.is_some() {
        let before = old.spec_names();
        gained.retain(|name| !before.contains(name));
    }
    let before = jobs::record(connection, old.id).await?.bars.unwrap_or_default();
    let mut bars = before.clone();
    for other in held.iter().filter(|other| other.id != old.id) {
        let took_spec = has_taken_spec(old, new, other, wanted);
        // The job's own holds do not come back to it, as it may have been resumed since.
        for hold in other.holds().filter(|hold| hold.job != old.id) {
            let is_known = bars.iter().filter_map(Bar::hold).any(|own| own.blocks_same_bytes(hold));
            if !is_known && (took_spec || !hold.names.is_disjoint(&gained)) {
                let mut inherited = hold.clone();
                inherited.names.clear();
                bars.push(Bar::Rollback(inherited.into()));
            }
        }
        if other.holds().any(|hold| !hold.names.is_disjoint(&gained)) {
            let mut theirs = jobs::record(connection, other.id).await?.bars.unwrap_or_default();
            for hold in holds_in(&mut theirs) {
                hold.names.retain(|name| !gained.contains(name));
            }
            holds::save(connection, other.id, &theirs).await?;
        }
    }
    for hold in holds_in(&mut bars) {
        hold.names.extend(new.names());
    }
    if bars != before {
        holds::save(connection, old.id, &bars).await?;
    }
    Ok(())
}

fn holds_in(bars: &mut [Bar]) -> impl Iterator<Item = &mut Hold> {
    bars.iter_mut().filter_map(|bar| match bar {
        Bar::Rollback(hold) => Some(&mut **hold),
        Bar::Crash { .. } => None,
    })
}

/// As when a file is moved over another, or two files swap their names.
fn has_taken_spec(old: &Record, new: &Job, other: &Record, wanted: &BTreeMap<String, Wanted>) -> bool {
    let shape = new.settings().shape;
    let had_it = |job: &Record| job.settings.as_ref().is_some_and(|settings| settings.shape == shape);
    if had_it(old) || !had_it(other) || other.removed_at.is_some() {
        return false;
    }
    match wanted.get(&other.name) {
        Some(Wanted::Valid(job)) => job.settings().shape != shape,
        Some(Wanted::Broken { .. } | Wanted::Unchanged) => false,
        None => true,
    }
}
