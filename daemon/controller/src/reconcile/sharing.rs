//! Puts every release's engine into the artifact store. No release waits for that.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enginery_artifact::Artifacts;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use enginery_executor::JobId;
use tokio::sync::Notify;

use super::Daemon;
use super::decide::backoff;
use crate::store::{Recorded, has_engine};

#[derive(Default)]
pub struct Sharing {
    wake: Notify,
    /// By build. It is not recorded: a restart checks the store again.
    outcomes: Mutex<HashMap<i64, Result<()>>>,
    /// Jobs that were asked to rebuild, perhaps because the store's copy is damaged.
    to_mend: Mutex<Vec<JobId>>,
}

impl Sharing {
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    /// `None` while the upload is under way.
    pub fn outcome(&self, build: i64) -> Option<Result<(), Error>> {
        self.outcomes.lock().unwrap().get(&build).cloned()
    }

    pub fn mend(&self, job: JobId) {
        let mut jobs = self.to_mend.lock().unwrap();
        jobs.retain(|other| *other != job);
        jobs.push(job);
    }
}

pub async fn share(daemon: Arc<Daemon>, store: Artifacts) {
    let mut failures = 0;
    loop {
        match daemon.share_all(&store).await {
            Ok(()) => {
                failures = 0;
                daemon.sharing.wake.notified().await;
            }
            Err(_) => {
                failures += 1;
                let pause = Duration::from_millis(backoff(failures) as u64);
                let _ = tokio::time::timeout(pause, daemon.sharing.wake.notified()).await;
            }
        }
    }
}

impl Daemon {
    async fn share_all(&self, store: &Artifacts) -> Result<()> {
        let (sharing, state, mut result) = (&self.sharing, &self.builder.state, Ok(()));
        for Recorded { job, release, .. } in self.store.all_recorded().await? {
            let Some((release, _)) = release else { continue };
            if release.refutation.is_some() || !has_engine(state, &release.report.engine) {
                continue;
            }
            let (before, engine, claims) =
                (sharing.outcome(release.build), &release.report.engine, Claims::default());
            if before == Some(Ok(())) {
                continue;
            }
            claims.add(state, engine).await;
            // A pod has done that itself.
            let is_ours = !release.report.is_adopted() && release.report.pod.is_none();
            let mend = is_ours && sharing.to_mend.lock().unwrap().contains(&job.id);
            let outcome = store.put(&state.engine(engine), &release.report, mend).await;
            match &outcome {
                Ok(()) => sharing.to_mend.lock().unwrap().retain(|other| *other != job.id),
                Err(_) if before.as_ref() == Some(&outcome) => {}
                Err(error) => {
                    self.log(job.id, &job.name, None, &format!("warning: {error}\nhint: {}", error.hint()))
                        .await
                }
            }
            result = result.and(outcome.clone());
            sharing.outcomes.lock().unwrap().insert(release.build, outcome);
        }
        result
    }
}
