//! Incoming webhook deliveries, and the checks of the Hub that they and `model.follow` schedule.

use std::collections::BTreeMap;

use enginery_artifact::HubPin;
use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::Origin;
use sqlx::types::Json;
use sqlx::{FromRow, query, query_as};

use super::database::Store;

/// How long a delivery's id is remembered. GitHub lets a delivery be repeated for three days.
const REMEMBERED_MILLISECONDS: i64 = 7 * 86_400_000;

/// A push to a model on the Hub.
pub struct HubPush {
    pub repo: String,
    /// Each name by which a spec could follow what was pushed, or `None` if the sender does not say.
    pub revisions: Option<Vec<String>>,
}

/// A scheduled check whether the Hub has a newer commit of a job's model.
#[derive(FromRow)]
pub struct UpstreamCheck {
    pub job: JobId,
    pub name: String,
    /// This is 0 for a check that is due at once, as after a push.
    pub due_at: i64,
    #[sqlx(json)]
    pub origin: Origin,
    /// The commit that the job uses now.
    #[sqlx(json(nullable))]
    pub pin: Option<HubPin>,
    /// The interval of `model.follow`.
    follow: Option<i64>,
    /// This field and the next two show whether the job has changed during the check.
    pushes: i64,
    model: String,
    rebuilt_at: Option<i64>,
}

/// What an [`UpstreamCheck`] has found.
pub enum CheckResult<'a> {
    Unchanged,
    /// There is a newer commit, in which the files that the job uses are the same.
    SameFiles(&'a HubPin),
    /// There is a newer commit that needs a build.
    NewFiles(&'a HubPin),
}

impl Store {
    /// Records a webhook delivery, and schedules a check for each job that follows what was pushed. Returns the number
    /// of those jobs, or `None` if the delivery has come before.
    pub async fn record_delivery(
        &self,
        sender: &str,
        id: &str,
        push: Option<&HubPush>,
    ) -> Result<Option<u64>> {
        let mut transaction = self.write().await?;
        let delete =
            query("DELETE FROM deliveries WHERE received_at < ?").bind(now() - REMEMBERED_MILLISECONDS);
        delete.execute(&mut *transaction).await?;
        let insert = query("INSERT OR IGNORE INTO deliveries (sender, id, received_at) VALUES (?, ?, ?)");
        let inserted = insert.bind(sender).bind(id).bind(now()).execute(&mut *transaction).await?;
        if inserted.rows_affected() == 0 {
            return Ok(None);
        }
        let mut jobs = 0;
        if let Some(HubPush { repo, revisions }) = push {
            let sql = "UPDATE jobs SET look_at = 0, pushes = pushes + 1 WHERE removed_at IS NULL \
                       AND lower(definition ->> '$.origin.hub.repo') = lower(?1) \
                       AND (?2 IS NULL OR definition ->> '$.origin.hub.revision' IN (SELECT value FROM json_each(?2)))";
            jobs = query(sql)
                .bind(repo)
                .bind(revisions.as_ref().map(Json))
                .execute(&mut *transaction)
                .await?
                .rows_affected();
        }
        transaction.commit().await?;
        Ok(Some(jobs))
    }

    /// Returns the scheduled checks, soonest first. A suspended job's check waits until it is resumed. A check that is
    /// further off than `model.follow` plus `slack` counts as due, because the clock was set back. Its `due_at` is then
    /// 1, since 0 marks a check after a push.
    pub async fn upstream_checks(&self, slack: i64) -> Result<Vec<UpstreamCheck>> {
        let sql = "SELECT id AS job, name, iif(look_at > ? + coalesce(settings ->> 'follow', 0), 1, look_at) AS due_at, \
                   definition -> 'origin' AS origin, pushes, model, rebuilt_at, \
                   settings ->> 'follow' AS follow, (SELECT value FROM json_each(pins) WHERE key = model) AS pin FROM jobs \
                   WHERE look_at NOT NULL AND removed_at IS NULL AND NOT suspended AND NOT leaving AND NOT coalesce(settings ->> 'suspend', 0) \
                   ORDER BY due_at LIMIT 64";
        Ok(query_as(sql).bind(now() + slack).fetch_all(&self.readers).await?)
    }

    /// Records the result of a check, and schedules the next one. If the job has changed meanwhile, it writes nothing
    /// and returns false.
    pub async fn finish_upstream_check(
        &self,
        check: &UpstreamCheck,
        result: CheckResult<'_>,
    ) -> Result<bool> {
        let needs_build = matches!(result, CheckResult::NewFiles(_));
        let new_pin = match result {
            CheckResult::Unchanged => None,
            CheckResult::SameFiles(pin) | CheckResult::NewFiles(pin) => {
                Some(BTreeMap::from([(&check.model, pin)]))
            }
        };
        // The old pin is erased first, because a patch would merge its list of files with the new one.
        let erase_old_pin = BTreeMap::from([(&check.model, ())]);
        let sql = "UPDATE jobs SET pins = CASE WHEN ?1 IS NULL THEN pins ELSE json_patch(json_patch(coalesce(pins, '{}'), ?2), ?1) END, \
                   rebuilt_at = CASE WHEN ?3 THEN max(?4, coalesce(rebuilt_at, 0) + 1) ELSE rebuilt_at END, \
                   look_at = CASE WHEN pushes = ?5 THEN ?4 + (settings ->> 'follow') ELSE look_at END \
                   WHERE id = ?6 AND model = ?7 AND rebuilt_at IS ?8";
        let updated = query(sql)
            .bind(new_pin.map(Json))
            .bind(Json(erase_old_pin))
            .bind(needs_build)
            .bind(now())
            .bind(check.pushes)
            .bind(check.job)
            .bind(&check.model)
            .bind(check.rebuilt_at)
            .execute(&self.writer)
            .await?;
        Ok(updated.rows_affected() > 0)
    }

    /// Schedules a failed check again, after `delay` or the interval of `model.follow`, whichever is shorter.
    pub async fn postpone_upstream_check(&self, check: &UpstreamCheck, delay: i64) -> Result<()> {
        let update = query("UPDATE jobs SET look_at = ? WHERE id = ? AND pushes = ?");
        let due_at = now() + check.follow.unwrap_or(delay).min(delay);
        update.bind(due_at).bind(check.job).bind(check.pushes).execute(&self.writer).await?;
        Ok(())
    }
}
