//! Checks the Hub for newer commits of the jobs' models, after a webhook or as often as `model.follow` asks.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::{HubPin, Journal};
use enginery_base::clock::now;
use enginery_base::engine_files::{MANIFEST, published_folder};
use enginery_base::error::{ErrorClass, Result};
use enginery_build::checkpoint;
use enginery_hub::Hub;
use enginery_model::ModelKind;
use enginery_model::files::FolderKind;
use enginery_spec::Origin;
use futures_util::future::join_all;
use tokio::sync::Notify;

use super::registry::JobRegistry;
use crate::store::{BuildState, CheckResult, Store, UpstreamCheck};

/// A check that failed is repeated after this long.
const RETRY_MILLISECONDS: i64 = 60_000;
const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
const DELAY_AFTER_ERROR: Duration = Duration::from_secs(5);

pub struct UpstreamWatcher {
    pub store: Store,
    pub hub: Arc<Hub>,
    pub registry: Arc<JobRegistry>,
}

impl UpstreamWatcher {
    /// Runs the checks as they become due. It never returns. `wake` signals that one may have become due early.
    pub async fn run(self, wake: Arc<Notify>) {
        loop {
            let delay = self.run_due_checks().await.unwrap_or_else(|error| {
                tracing::error!("{error}");
                DELAY_AFTER_ERROR
            });
            let _ = tokio::time::timeout(delay, wake.notified()).await;
        }
    }

    /// Returns how long it is until the next check is due.
    async fn run_due_checks(&self) -> Result<Duration> {
        let checks = self.store.upstream_checks(RETRY_MILLISECONDS).await?;
        let (due, later): (Vec<_>, Vec<_>) = checks.into_iter().partition(|check| check.due_at <= now());
        if due.is_empty() {
            let Some(next) = later.first() else { return Ok(RESCAN_INTERVAL) };
            let delay = Duration::from_millis((next.due_at - now()).max(0) as u64);
            return Ok(delay.min(RESCAN_INTERVAL));
        }
        // The checks run together, so that jobs with the same model share the Hub's answer.
        for outcome in join_all(due.iter().map(|check| self.run_check(check))).await {
            outcome?;
        }
        Ok(Duration::ZERO)
    }

    async fn run_check(&self, check: &UpstreamCheck) -> Result<()> {
        let find = |journal| async move { self.find_newer_pin(check, &journal).await };
        match Journal::run(find, |_| async {}).await {
            Ok(Some(pin)) => self.move_to_pin(check, &pin).await,
            Ok(None) => self.store.finish_upstream_check(check, CheckResult::Unchanged).await.map(drop),
            Err(error) => {
                let line = format!("warning: the Hub cannot be asked for a newer commit: {error}");
                self.log(check, &line).await;
                self.store.postpone_upstream_check(check, RETRY_MILLISECONDS).await
            }
        }
    }

    /// Pins the job to a newer commit. That causes a build only if a file that the job uses has changed.
    async fn move_to_pin(&self, check: &UpstreamCheck, pin: &HubPin) -> Result<()> {
        let (result, effect) = match first_changed_file(check.pin.as_ref(), pin) {
            Some(name) => (CheckResult::NewFiles(pin), format!("{name} has changed")),
            None => (CheckResult::SameFiles(pin), "no file that the job uses has changed".into()),
        };
        if self.store.finish_upstream_check(check, result).await? {
            self.log(
                check,
                &format!("the Hub has the commit {:.12} of `{}`: {effect}", pin.commit, pin.repo),
            )
            .await;
            self.registry.wake(check.job);
        }
        Ok(())
    }

    /// Returns the Hub's newest commit, if the job should move to it. The pin lists only the files that a build would
    /// use.
    async fn find_newer_pin(&self, check: &UpstreamCheck, journal: &Journal) -> Result<Option<HubPin>> {
        let Origin::Hub { repo, revision, file } = &check.origin else { return Ok(None) };
        let recorded = self.store.job_rows(check.job).await?;
        if recorded.release.is_some_and(|current| current.release.model_kind() == ModelKind::Embedder) {
            let line = "an embedding model stays at its commit, as new weights would not match your index; `enginery rebuild` takes the newest";
            self.log(check, line).await;
            return Ok(None);
        }
        // A first build that has yet to ask the Hub will get the newest commit by itself.
        let is_after_push = check.due_at <= 0;
        let has_failed = recorded.build.is_some_and(|build| build.state == BuildState::Failed);
        if check.pin.is_none() && !is_after_push && !has_failed {
            return Ok(None);
        }

        let pin = HubPin { file: file.clone(), ..self.hub.resolve(repo, revision, journal).await? };
        let is_known = |old: &HubPin| {
            old.commit == pin.commit && old.files.iter().all(|(name, file)| pin.files.get(name) == Some(file))
        };
        if check.pin.as_ref().is_some_and(is_known) {
            return Ok(None);
        }
        // The origin may be an engine that Enginery has published, rather than a checkpoint.
        let manifest = file.as_deref().unwrap_or(MANIFEST);
        let was_engine = check.pin.as_ref().is_some_and(|old| old.files.contains_key(manifest));
        if (was_engine || file.is_some())
            && let Some(folder) = published_folder(manifest)
        {
            return Ok(Some(pin.restricted_to(folder)));
        }
        match checkpoint::locate_on_hub(pin.clone(), FolderKind::model(file.as_deref()), &self.hub, journal)
            .await
        {
            Ok(checkpoint) => Ok(checkpoint.pin),
            // The build will fail in the same way, where the user can see it.
            Err(error) if error.class == ErrorClass::Stall => Ok(Some(pin)),
            Err(error) => Err(error),
        }
    }

    async fn log(&self, check: &UpstreamCheck, line: &str) {
        self.store.log(check.job, &check.name, None, line).await;
    }
}

/// Returns a file that was added, changed or removed between the two pins.
fn first_changed_file<'a>(old: Option<&'a HubPin>, new: &'a HubPin) -> Option<&'a String> {
    let Some(old) = old else { return new.files.keys().next() };
    let mut names = new.files.keys().chain(old.files.keys());
    names.find(|name| old.files.get(*name) != new.files.get(*name))
}
