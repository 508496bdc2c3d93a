//! Creates the hold for a rollback, and saves a job's blockers.

use std::collections::BTreeMap;

use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::Job;
use sqlx::types::Json;
use sqlx::{SqliteConnection, query, query_as};

use super::blocker::{Blocker, HoldSources, RollbackHold};
use super::database::Store;
use super::job_record::JobRecord;
use super::release::Release;

impl Store {
    /// Returns the hold that a rollback from `abandoned` to `target` sets. It writes nothing.
    pub async fn hold_for_rollback(
        &self,
        job: &JobRecord,
        abandoned: &Release,
        target: &Release,
    ) -> Result<RollbackHold> {
        let sql = "SELECT shape, inputs, definition FROM builds WHERE id = ?";
        let (shape, inputs, definition): (Option<String>, Option<String>, Option<Json<Job>>) =
            query_as(sql).bind(abandoned.build).fetch_one(&self.readers).await?;
        // An old build's spec may have been pruned. The job's current spec stands in for it if it has the same inputs.
        let settings = match definition {
            Some(definition) => Some(definition.settings()),
            None if inputs.is_some() && inputs == job.inputs => job.settings.clone(),
            None => None,
        };
        let adapters = settings.map_or_else(BTreeMap::new, |settings| settings.adapters);
        let sources = HoldSources { shape, adapters };
        Ok(RollbackHold::new(job.id, job.claimed_names(), abandoned, &target.content, sources))
    }
}

pub(super) async fn save_blockers(
    connection: &mut SqliteConnection,
    job: JobId,
    blockers: &[Blocker],
) -> Result<()> {
    query("UPDATE jobs SET bars = ? WHERE id = ?").bind(Json(blockers)).bind(job).execute(connection).await?;
    Ok(())
}
