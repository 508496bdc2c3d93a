//! A later gate can show that an engine which passed an earlier one is a wrong model. Its releases then end.
//! That can be an outage, so only a refusal counts that no noise, host or edit explains.

use enginery_gate::{Check, Name};
use sqlx::types::Json;
use sqlx::{FromRow, SqliteConnection, query, query_as, query_scalar};

use super::{Content, JobId, Store};
use crate::build::Report;
use crate::error::{Error, Result};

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
}

/// Marks the passed builds that `report`, which is of the spec of `build`, shows to be wrong.
pub(super) async fn refute(
    connection: &mut SqliteConnection,
    build: i64,
    report: &Report,
    content: &Content,
) -> Result<()> {
    let faults: Vec<&Check> = report.verdict.failures().filter(|check| is_proof(check, report)).collect();
    let Some(refusal) = report.verdict.refusal() else { return Ok(()) };
    if faults.is_empty() {
        return Ok(());
    }
    let sql = "SELECT job, inputs FROM builds WHERE id = ?";
    let (job, inputs): (JobId, Option<String>) =
        query_as(sql).bind(build).fetch_one(&mut *connection).await?;
    let sql = "SELECT rebuilt_at FROM jobs WHERE id = ?";
    let rebuilt_at: Option<i64> = query_scalar(sql).bind(job).fetch_one(&mut *connection).await?;
    let sql = "SELECT id, inputs, content, started_at, report ->> 'runtime' AS runtime FROM builds \
               WHERE job = ? AND state = 'passed' ORDER BY id DESC";
    let passed: Vec<Passed> = query_as(sql).bind(job).fetch_all(&mut *connection).await?;

    let only_adapters = faults.iter().all(|check| check.name == Name::Adapter);
    let has_fault =
        |other: &Content| other.model == content.model && (!only_adapters || other.is_same(content));
    let is_contradicted = |earlier: &Passed| {
        // A rebuild asks the Hub anew, so the reference may be another model by now.
        let reference_may_differ = report.reference.is_some() && rebuilt_at > Some(earlier.started_at);
        // Pods keep the image that they were gated on, so a fault of another image does not reach them.
        let only_image_differs = report.pod.is_some() && earlier.runtime == report.runtime;
        inputs.is_some()
            && earlier.inputs == inputs
            && earlier.content.has_same_engine(content)
            && has_fault(&earlier.content)
            && !reference_may_differ
            && !only_image_differs
    };
    // Later builds have passed under another spec, such as a shorter context, which may be sound.
    let contradicted = passed.iter().skip_while(|earlier| !is_contradicted(earlier));
    let error = Error::from(refusal);
    for earlier in contradicted.filter(|earlier| has_fault(&earlier.content)) {
        let sql = "UPDATE builds SET refutation = ? WHERE id = ?";
        query(sql).bind(Json(&error)).bind(earlier.id).execute(&mut *connection).await?;
    }
    Ok(())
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
