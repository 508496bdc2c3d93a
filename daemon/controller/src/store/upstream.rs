//! Webhooks that came in, and the looks at the Hub that they and `model.follow` ask for.

use std::collections::BTreeMap;

use enginery_artifact::Pin;
use enginery_base::clock::now;
use enginery_base::error::Result;
use enginery_executor::JobId;
use enginery_spec::Origin;
use sqlx::types::Json;
use sqlx::{FromRow, query, query_as};

use super::Store;

/// GitHub lets a delivery be repeated for three days.
const REMEMBERED_MILLISECONDS: i64 = 7 * 86_400_000;

/// A push to a model on the Hub.
pub struct Push {
    pub repo: String,
    /// Each name by which a spec could follow what was pushed; `None` if the sender does not say.
    pub revisions: Option<Vec<String>>,
}

#[derive(FromRow)]
pub struct Look {
    pub job: JobId,
    pub name: String,
    pub due_at: i64,
    #[sqlx(json)]
    pub origin: Origin,
    #[sqlx(json(nullable))]
    pub pin: Option<Pin>,
    follow: Option<i64>,
    pushes: i64,
    model: String,
    rebuilt_at: Option<i64>,
}

impl Store {
    /// Records a delivery with the looks that it asks for. `None` for a repeat; else how many jobs will look.
    pub async fn deliver(&self, sender: &str, id: &str, push: Option<&Push>) -> Result<Option<u64>> {
        let mut transaction = self.write().await?;
        let forget =
            query("DELETE FROM deliveries WHERE received_at < ?").bind(now() - REMEMBERED_MILLISECONDS);
        forget.execute(&mut *transaction).await?;
        let insert = query("INSERT OR IGNORE INTO deliveries (sender, id, received_at) VALUES (?, ?, ?)");
        if insert.bind(sender).bind(id).bind(now()).execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(None);
        }
        let mut jobs = 0;
        if let Some(Push { repo, revisions }) = push {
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

    /// The soonest first. A suspended job's look waits for it. One that is further off than `model.follow` and
    /// `slack` together is due, as the clock was set back.
    pub async fn looks(&self, slack: i64) -> Result<Vec<Look>> {
        let sql = "SELECT id AS job, name, iif(look_at > ? + coalesce(settings ->> 'follow', 0), 1, look_at) AS due_at, \
                   definition -> 'origin' AS origin, pushes, model, rebuilt_at, \
                   settings ->> 'follow' AS follow, (SELECT value FROM json_each(pins) WHERE key = model) AS pin FROM jobs \
                   WHERE look_at NOT NULL AND removed_at IS NULL AND NOT suspended AND NOT leaving AND NOT coalesce(settings ->> 'suspend', 0) \
                   ORDER BY due_at LIMIT 64";
        Ok(query_as(sql).bind(now() + slack).fetch_all(&self.readers).await?)
    }

    /// Ends a look. `rebuild` makes the new pin a new goal. False if the job has changed meanwhile.
    pub async fn looked(&self, look: &Look, pin: Option<&Pin>, rebuild: bool) -> Result<bool> {
        let sql = "UPDATE jobs SET pins = CASE WHEN ?1 IS NULL THEN pins ELSE json_patch(json_patch(coalesce(pins, '{}'), ?2), ?1) END, \
                   rebuilt_at = CASE WHEN ?3 THEN max(?4, coalesce(rebuilt_at, 0) + 1) ELSE rebuilt_at END, \
                   look_at = CASE WHEN pushes = ?5 THEN ?4 + (settings ->> 'follow') ELSE look_at END \
                   WHERE id = ?6 AND model = ?7 AND rebuilt_at IS ?8";
        // A patch would merge the old list of files with the new one.
        let (new, erased) =
            (pin.map(|pin| BTreeMap::from([(&look.model, pin)])), BTreeMap::from([(&look.model, ())]));
        let update =
            query(sql).bind(new.map(Json)).bind(Json(erased)).bind(rebuild).bind(now()).bind(look.pushes);
        let done =
            update.bind(look.job).bind(&look.model).bind(look.rebuilt_at).execute(&self.writer).await?;
        Ok(done.rows_affected() > 0)
    }

    /// A look that failed is not forgotten.
    pub async fn look_later(&self, look: &Look, delay: i64) -> Result<()> {
        let update = query("UPDATE jobs SET look_at = ? WHERE id = ? AND pushes = ?");
        let due = now() + look.follow.unwrap_or(delay).min(delay);
        update.bind(due).bind(look.job).bind(look.pushes).execute(&self.writer).await?;
        Ok(())
    }
}
