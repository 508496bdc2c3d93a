//! Keeps the reports of gates that passed, so that the same engine is not gated twice under the same conditions.

use std::path::{Path, PathBuf};

use enginery_artifact::{Journal, Report, engine};
use enginery_base::error::Result;
use enginery_base::state::{StateFolder, write_atomically};
use enginery_plan::Plan;
use enginery_spec::Job;
use tokio::sync::Semaphore;

pub struct ReportCache<'a> {
    pub state: &'a StateFolder,
    pub reader_permits: &'a Semaphore,
}

impl ReportCache<'_> {
    /// Returns the cached report if its engines are intact. Another job may have written it, so it gets this job's
    /// name, provenance and serving settings.
    pub async fn find(&self, key: &str, job: &Job, plan: &Plan, journal: &Journal) -> Option<Report> {
        let bytes = tokio::fs::read(self.path(key)).await.ok()?;
        let report: Report = serde_json::from_slice(&bytes).ok()?;
        if !self.engines_are_intact(&report, journal).await {
            return None;
        }
        let provenance = plan.provenance.clone();
        Some(Report {
            job: job.name.clone(),
            model: provenance.model,
            commit: provenance.commit,
            reference: provenance.reference,
            changes: provenance.changes,
            license: provenance.license,
            serve_memory_bytes: plan.serve_memory_for(report.bytes),
            serving: plan.serving,
            export: plan.kind.export_summary().cloned(),
            text_sha256: job.gate_text_sha256(),
            ..report
        })
    }

    pub fn store(&self, key: &str, report: &Report) -> Result<()> {
        write_atomically(&self.path(key), serde_json::json!(report).to_string().as_bytes())
    }

    /// Whether the report's engine, adapters and draft still have the bytes that were gated.
    pub async fn engines_are_intact(&self, report: &Report, journal: &Journal) -> bool {
        let engines = self.state.engines();
        let owned_report = report.clone();
        let _permit = self.reader_permits.acquire().await;
        let verified = tokio::task::spawn_blocking(move || verify_engines(&engines, &owned_report)).await;
        let are_intact = matches!(verified, Ok(Ok(())));
        if are_intact {
            journal.log(format!("the engine {} has passed this gate before", report.engine));
        }
        are_intact
    }

    fn path(&self, key: &str) -> PathBuf {
        self.state.cache("reports").join(key)
    }
}

fn verify_engines(engines: &Path, report: &Report) -> Result<()> {
    engine::verify(&engines.join(&report.engine), Some(&report.engine_sha256))?;
    for attached in report.attached.all() {
        attached.verified_path(engines)?;
    }
    Ok(())
}
