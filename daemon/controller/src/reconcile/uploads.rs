//! Uploads the engine of every release to the artifact store, in the background. No release waits for its upload.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_artifact::ArtifactStore;
use enginery_base::error::Result;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::Claims;
use enginery_executor::JobId;
use tokio::sync::Notify;

use super::policy::backoff;
use crate::store::{CurrentRelease, JobRecord, JobRows, Release, Store, has_engine};

/// The state of the uploads. It is not recorded, so a restart checks the artifact store again.
#[derive(Default)]
pub struct Uploads {
    wake: Notify,
    /// The outcome of the last attempt, by the release's build.
    outcomes: Mutex<HashMap<i64, Result<()>>>,
    jobs_to_overwrite: Mutex<HashSet<JobId>>,
}

impl Uploads {
    /// Makes the uploader look for new releases.
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    /// Returns how the upload of this build's engine went, or `None` while it is under way.
    pub fn outcome(&self, build: i64) -> Option<Result<()>> {
        self.outcomes.lock().unwrap().get(&build).cloned()
    }

    /// Makes the job's next upload replace the artifact store's copy. A user may have asked for a rebuild because
    /// that copy is damaged.
    pub fn overwrite_next_upload(&self, job: JobId) {
        self.jobs_to_overwrite.lock().unwrap().insert(job);
    }
}

pub struct Uploader {
    pub store: Store,
    pub state: StateFolder,
    pub artifacts: ArtifactStore,
    pub uploads: Arc<Uploads>,
}

impl Uploader {
    /// Uploads after each wake, and retries failures with a backoff. It never returns.
    pub async fn run(self) {
        let mut failures = 0;
        loop {
            if self.upload_all().await.is_ok() {
                failures = 0;
                self.uploads.wake.notified().await;
            } else {
                failures += 1;
                let delay = Duration::from_millis(backoff(failures) as u64);
                let _ = tokio::time::timeout(delay, self.uploads.wake.notified()).await;
            }
        }
    }

    /// Tries every release that is not uploaded yet, and returns the first failure.
    async fn upload_all(&self) -> Result<()> {
        let mut result = Ok(());
        for JobRows { job, release, .. } in self.store.all_job_rows().await? {
            let Some(CurrentRelease { release, .. }) = release else { continue };
            let is_sound = release.refutation.is_none() && has_engine(&self.state, &release.report.engine);
            if is_sound && self.uploads.outcome(release.build) != Some(Ok(())) {
                let outcome = self.upload(&job, &release).await;
                result = result.and(outcome);
            }
        }
        result
    }

    async fn upload(&self, job: &JobRecord, release: &Release) -> Result<()> {
        let report = &release.report;
        let previous_outcome = self.uploads.outcome(release.build);
        let claims = Claims::default();
        claims.add(&self.state, &report.engine).await;
        // Only an engine that was built here may replace the stored one. A build pod does that itself for the engine
        // that it builds.
        let is_built_here = !report.is_adopted() && report.pod.is_none();
        let overwrite = is_built_here && self.uploads.jobs_to_overwrite.lock().unwrap().contains(&job.id);
        let outcome = self.artifacts.put_engine(&self.state.engine(&report.engine), report, overwrite).await;
        match &outcome {
            Ok(()) => {
                self.uploads.jobs_to_overwrite.lock().unwrap().remove(&job.id);
            }
            // A failure that repeats is logged once.
            Err(_) if previous_outcome.as_ref() == Some(&outcome) => {}
            Err(error) => {
                let text = format!("warning: {error}\nhint: {}", error.hint());
                self.store.log(job.id, &job.name, None, &text).await;
            }
        }
        self.uploads.outcomes.lock().unwrap().insert(release.build, outcome.clone());
        outcome
    }
}
