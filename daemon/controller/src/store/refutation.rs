//! Marks builds as refuted when a later gate shows that their engine is a wrong model, which means that it does not
//! answer as its checkpoint does. Their releases then end.
//!
//! That can cause an outage, so a refusal counts only if no noise, host or edit can explain it.

use enginery_artifact::{Report, RuntimeIdentity};
use enginery_base::error::{Error, Result};
use enginery_executor::JobId;
use enginery_gate::{Check, CheckName};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::content::ReleaseContent;
use super::database::Store;
use super::release::Release;

/// Another processor or another text moves a figure a little, so a figure proves a wrong model only if it misses its
/// limit by this factor.
const MARGIN: f64 = 2.0;
/// Correct kernels can be this far from the reference, so a smaller distance proves nothing, however tight a spec's
/// limit is.
const NOISE: f64 = 0.005;

#[derive(FromRow)]
struct PassedBuild {
    id: i64,
    inputs: Option<String>,
    #[sqlx(json)]
    content: ReleaseContent,
    started_at: i64,
    runtime: String,
}

impl Store {
    /// Refutes the builds, of any job, in which an earlier version passed an engine that it had compiled from a misread
    /// config. Returns whether that refuted any.
    pub async fn refute_misread_engine(&self, engine: &str, sha256: &str) -> Result<bool> {
        let refusal = Error::stall(
            "an earlier version compiled it from a misread `config.json`",
            "release an engine that this version has compiled from the spec",
        );
        let sql = "UPDATE builds SET refutation = ? WHERE state = 'passed' AND refutation IS NULL AND engine = ? \
                   AND report ->> 'engine_sha256' = ? AND report ->> 'runtime' != ?";
        let update =
            query(sql).bind(Json(refusal)).bind(engine).bind(sha256).bind(RuntimeIdentity::current().runtime);
        Ok(update.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Records that the gate refused the repair of `build`, which may refute that build and earlier ones.
    pub async fn record_repair_refusal(
        &self,
        build: i64,
        report: &Report,
        content: &ReleaseContent,
    ) -> Result<()> {
        let mut transaction = self.write().await?;
        refute_earlier_builds(&mut transaction, build, report, content).await?;
        Ok(transaction.commit().await?)
    }

    /// Records the verdict of a gate that has run on this very release, against the files that it came from.
    pub async fn record_regate(&self, release: &Release, report: &Report) -> Result<()> {
        let mut transaction = self.write().await?;
        if report.verdict.passed {
            let sql = "UPDATE builds SET regated_on = ? WHERE id = ?";
            query(sql)
                .bind(RuntimeIdentity::current().runtime)
                .bind(release.build)
                .execute(&mut *transaction)
                .await?;
        } else if let Some(refutation) = Refutation::from_report(report, &release.content) {
            let mut builds = passed_builds(&mut transaction, release.build).await?;
            builds.retain(|earlier| earlier.id <= release.build);
            refutation.mark(&mut transaction, &builds).await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// A refusal that shows this content to be a wrong model.
struct Refutation<'a> {
    refusal: Error,
    content: &'a ReleaseContent,
    /// Whether the fault lies in the adapters alone, so that the engine is sound with others.
    only_adapters: bool,
}

impl<'a> Refutation<'a> {
    /// Returns `None` unless a failed check of the report proves a wrong model.
    fn from_report(report: &Report, content: &'a ReleaseContent) -> Option<Self> {
        let faults: Vec<&Check> =
            report.verdict.failures().filter(|check| proves_wrong_model(check, report)).collect();
        if faults.is_empty() {
            return None;
        }
        let refusal = report.verdict.refusal()?.into();
        let only_adapters = faults.iter().all(|check| check.name == CheckName::Adapter);
        Some(Self { refusal, content, only_adapters })
    }

    fn applies_to(&self, other: &ReleaseContent) -> bool {
        other.model == self.content.model && (!self.only_adapters || other.is_same(self.content))
    }

    /// Marks those of the builds that have the fault.
    async fn mark(&self, connection: &mut SqliteConnection, builds: &[PassedBuild]) -> Result<()> {
        for build in builds {
            if self.applies_to(&build.content) {
                let sql = "UPDATE builds SET refutation = ? WHERE id = ?";
                query(sql).bind(Json(&self.refusal)).bind(build.id).execute(&mut *connection).await?;
            }
        }
        Ok(())
    }
}

/// Returns the passed builds of the job that `build` belongs to, newest first.
async fn passed_builds(connection: &mut SqliteConnection, build: i64) -> Result<Vec<PassedBuild>> {
    let sql = "SELECT id, inputs, content, started_at, report ->> 'runtime' AS runtime FROM builds \
               WHERE job = (SELECT job FROM builds WHERE id = ?) AND state = 'passed' ORDER BY id DESC";
    Ok(query_as(sql).bind(build).fetch_all(connection).await?)
}

/// Marks the passed builds that `report` shows to be wrong. The report is from a gate on the spec of `build`.
pub(super) async fn refute_earlier_builds(
    connection: &mut SqliteConnection,
    build: i64,
    report: &Report,
    content: &ReleaseContent,
) -> Result<()> {
    let Some(refutation) = Refutation::from_report(report, content) else { return Ok(()) };
    let sql = "SELECT job, inputs FROM builds WHERE id = ?";
    let (job, inputs): (JobId, Option<String>) =
        query_as(sql).bind(build).fetch_one(&mut *connection).await?;
    let sql = "SELECT rebuilt_at FROM jobs WHERE id = ?";
    let rebuilt_at: Option<i64> = query_scalar(sql).bind(job).fetch_one(&mut *connection).await?;
    let passed = passed_builds(connection, build).await?;

    let is_contradicted = |earlier: &PassedBuild| {
        // A rebuild asks the Hub anew, so the reference may be another model by now.
        let reference_may_differ = report.reference.is_some() && rebuilt_at > Some(earlier.started_at);
        // Pods keep the image that they were gated on, so a fault of another image does not reach them.
        let only_image_differs = report.pod.is_some() && earlier.runtime == report.runtime;
        inputs.is_some()
            && earlier.inputs == inputs
            && earlier.content.has_same_engine(content)
            && refutation.applies_to(&earlier.content)
            && !reference_may_differ
            && !only_image_differs
    };
    // Builds after the newest contradicted one passed under another spec, such as a shorter context, and may be sound.
    let Some(newest) = passed.iter().position(is_contradicted) else { return Ok(()) };
    refutation.mark(connection, &passed[newest..]).await
}

/// Whether a failed check shows that the engine answers as another model would.
fn proves_wrong_model(check: &Check, report: &Report) -> bool {
    match check.name {
        // These measure the machine's speed or the model's quality, not whether the engine is faithful to the model.
        CheckName::Speed | CheckName::Eval => false,
        // Other kernels can flip a near tie between two tokens, or between two documents.
        CheckName::Prompt | CheckName::Top1 | CheckName::Order => false,
        // This check is about the GGUF's own vocabulary, which only other programs read.
        CheckName::Tokenizer => false,
        // A ready GGUF also fails this check if it cannot be loaded for the comparison, which a lack of memory can cause.
        CheckName::Weights => report.steps.iter().all(|step| step.name != "compare"),
        CheckName::Finite | CheckName::Generation => true,
        _ => match (check.value, check.limit) {
            (Some(value), Some(limit)) => {
                let is_similarity = !report.limits.generates_text() && check.name != CheckName::Scores;
                misses_clearly(value, limit, is_similarity)
            }
            _ => true,
        },
    }
}

/// Whether a figure misses its limit by more than noise can explain. The figures about pooled vectors are
/// similarities, and all others are distances.
fn misses_clearly(value: f64, limit: f64, is_similarity: bool) -> bool {
    let distance = |figure: f64| if is_similarity { 1.0 - figure } else { figure };
    distance(value) > (MARGIN * distance(limit)).max(NOISE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_figure_far_past_its_limit_is_proof() {
        assert!(misses_clearly(0.7, 0.02, false));
        assert!(!misses_clearly(0.021, 0.02, false));
        assert!(!misses_clearly(0.002, 0.0001, false));
        assert!(misses_clearly(0.5, 0.998, true));
        assert!(!misses_clearly(0.94, 0.95, true));
    }
}
