//! A later gate can show that an engine which passed an earlier one is a wrong model. Its releases then end.
//! That can be an outage, so only a refusal counts that no noise, host or edit explains.

use enginery_artifact::{Report, runtime_identity};
use enginery_base::error::{Error, Result};
use enginery_executor::JobId;
use enginery_gate::{Check, Name};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::{Content, Release, Store};

/// Another processor or another text moves a figure a little, so it must miss its limit by this factor.
const MARGIN: f64 = 2.0;
/// Sound kernels differ by up to this much, however tight a spec's limit is.
const NOISE: f64 = 0.005;

#[derive(FromRow)]
struct Passed {
    id: i64,
    inputs: Option<String>,
    #[sqlx(json)]
    content: Content,
    started_at: i64,
    runtime: String,
}

impl Store {
    /// For a gate that has run again on the spec of this passed build, outside the job's own builds.
    pub async fn refute_again(&self, build: i64, report: &Report, content: &Content) -> Result<()> {
        let mut transaction = self.write().await?;
        refute(&mut transaction, build, report, content).await?;
        Ok(transaction.commit().await?)
    }

    /// For a gate that has run on this very release, against the files that it came from.
    pub async fn judge_again(&self, release: &Release, report: &Report) -> Result<()> {
        let mut transaction = self.write().await?;
        if report.verdict.passed {
            let sql = "UPDATE builds SET regated_on = ? WHERE id = ?";
            query(sql).bind(runtime_identity().0).bind(release.build).execute(&mut *transaction).await?;
        } else if let Some(proof) = Proof::of(report, &release.content) {
            let passed = passed_builds(&mut transaction, release.build).await?;
            proof
                .mark(&mut transaction, passed.iter().filter(|earlier| earlier.id <= release.build).collect())
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// A refusal that shows this content to be a wrong model.
struct Proof<'a> {
    refusal: Error,
    content: &'a Content,
    only_adapters: bool,
}

impl<'a> Proof<'a> {
    fn of(report: &Report, content: &'a Content) -> Option<Self> {
        let faults: Vec<&Check> = report.verdict.failures().filter(|check| is_proof(check, report)).collect();
        let refusal = report.verdict.refusal()?.into();
        let only_adapters = faults.iter().all(|check| check.name == Name::Adapter);
        (!faults.is_empty()).then_some(Self { refusal, content, only_adapters })
    }

    fn holds_for(&self, other: &Content) -> bool {
        other.model == self.content.model && (!self.only_adapters || other.is_same(self.content))
    }

    /// Marks those of the builds that have the fault.
    async fn mark(&self, connection: &mut SqliteConnection, builds: Vec<&Passed>) -> Result<()> {
        for build in builds {
            if self.holds_for(&build.content) {
                let sql = "UPDATE builds SET refutation = ? WHERE id = ?";
                query(sql).bind(Json(&self.refusal)).bind(build.id).execute(&mut *connection).await?;
            }
        }
        Ok(())
    }
}

/// Those of the job that has this build, the newest first.
async fn passed_builds(connection: &mut SqliteConnection, build: i64) -> Result<Vec<Passed>> {
    let sql = "SELECT id, inputs, content, started_at, report ->> 'runtime' AS runtime FROM builds \
               WHERE job = (SELECT job FROM builds WHERE id = ?) AND state = 'passed' ORDER BY id DESC";
    Ok(query_as(sql).bind(build).fetch_all(connection).await?)
}

/// Marks the passed builds that `report`, which is of the spec of `build`, shows to be wrong.
pub(super) async fn refute(
    connection: &mut SqliteConnection,
    build: i64,
    report: &Report,
    content: &Content,
) -> Result<()> {
    let Some(proof) = Proof::of(report, content) else { return Ok(()) };
    let sql = "SELECT job, inputs FROM builds WHERE id = ?";
    let (job, inputs): (JobId, Option<String>) =
        query_as(sql).bind(build).fetch_one(&mut *connection).await?;
    let sql = "SELECT rebuilt_at FROM jobs WHERE id = ?";
    let rebuilt_at: Option<i64> = query_scalar(sql).bind(job).fetch_one(&mut *connection).await?;
    let passed = passed_builds(connection, build).await?;

    let is_contradicted = |earlier: &Passed| {
        // A rebuild asks the Hub anew, so the reference may be another model by now.
        let reference_may_differ = report.reference.is_some() && rebuilt_at > Some(earlier.started_at);
        // Pods keep the image that they were gated on, so a fault of another image does not reach them.
        let only_image_differs = report.pod.is_some() && earlier.runtime == report.runtime;
        inputs.is_some()
            && earlier.inputs == inputs
            && earlier.content.has_same_engine(content)
            && proof.holds_for(&earlier.content)
            && !reference_may_differ
            && !only_image_differs
    };
    // Later builds have passed under another spec, such as a shorter context, which may be sound.
    let contradicted = passed.iter().skip_while(|earlier| !is_contradicted(earlier));
    proof.mark(connection, contradicted.collect()).await
}

/// Whether a failed check shows that the engine answers as another model would.
fn is_proof(check: &Check, report: &Report) -> bool {
    match check.name {
        // These judge the machine or the model's merit.
        Name::Speed | Name::Eval => false,
        // Other kernels can flip a near tie between two tokens.
        Name::Prompt | Name::Top1 => false,
        // It is about the GGUF's own vocabulary, which only other programs read.
        Name::Tokenizer => false,
        // A ready GGUF also fails it if it cannot be loaded later on, which a lack of memory can cause.
        Name::Weights => report.steps.iter().all(|step| step.name != "compare"),
        Name::Finite | Name::Generation => true,
        _ => match (check.value, check.limit) {
            (Some(value), Some(limit)) => misses_clearly(value, limit, report.limits.min_cosine.is_some()),
            _ => true,
        },
    }
}

/// The figures of an embedding model are similarities, and all others are distances.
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
