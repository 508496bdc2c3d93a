//! Looks for newer commits of the jobs' models on the Hub, after a webhook or as `model.follow` asks.

use std::sync::Arc;
use std::time::Duration;

use enginery_artifact::{Journal, Pin};
use enginery_base::clock::now;
use enginery_base::engine_files::{MANIFEST, published_folder};
use enginery_base::error::{Class, Result};
use enginery_build::checkpoint;
use enginery_model::files::Wanted;
use enginery_spec::Origin;
use futures_util::future::join_all;

use super::Daemon;
use crate::store::{BuildState, Look};

const AFTER_FAILURE_MILLISECONDS: i64 = 60_000;
const RESCAN: Duration = Duration::from_secs(60);

pub async fn follow(daemon: Arc<Daemon>) {
    loop {
        let rest = daemon.look_upstream().await.unwrap_or_else(|error| {
            tracing::error!("{error}");
            Duration::from_secs(5)
        });
        let _ = tokio::time::timeout(rest, daemon.upstream.notified()).await;
    }
}

impl Daemon {
    /// Returns how long there is nothing to do.
    async fn look_upstream(self: &Arc<Self>) -> Result<Duration> {
        let (due, later): (Vec<_>, Vec<_>) = self
            .store
            .looks(AFTER_FAILURE_MILLISECONDS)
            .await?
            .into_iter()
            .partition(|look| look.due_at <= now());
        if due.is_empty() {
            let soonest =
                later.first().map(|look| Duration::from_millis((look.due_at - now()).max(0) as u64));
            return Ok(soonest.unwrap_or(RESCAN).min(RESCAN));
        }
        // Together, so that jobs of one model share the Hub's answer.
        join_all(due.iter().map(|look| self.look(look))).await.into_iter().collect::<Result<()>>()?;
        Ok(Duration::ZERO)
    }

    async fn look(self: &Arc<Self>, look: &Look) -> Result<()> {
        let found =
            Journal::keep(|journal| async move { self.newer(look, &journal).await }, |_| async {}).await;
        let (pin, line) = match found {
            Err(error) => {
                let line = format!("warning: the Hub cannot be asked for a newer commit: {error}");
                self.log(look.job, &look.name, None, &line).await;
                return self.store.look_later(look, AFTER_FAILURE_MILLISECONDS).await;
            }
            Ok(None) => return self.store.looked(look, None, false).await.map(drop),
            Ok(Some(pin)) => {
                let line = format!("the Hub has the commit {:.12} of `{}`", pin.commit, pin.repo);
                (pin, line)
            }
        };
        let mut changed = pin.files.keys().chain(look.pin.iter().flat_map(|old| old.files.keys()));
        let changed = changed
            .find(|name| look.pin.as_ref().and_then(|old| old.files.get(*name)) != pin.files.get(*name));
        if self.store.looked(look, Some(&pin), changed.is_some()).await? {
            let effect = changed
                .map_or("no file that the job uses has changed".into(), |name| format!("{name} has changed"));
            self.log(look.job, &look.name, None, &format!("{line}: {effect}")).await;
            self.wake(look.job);
        }
        Ok(())
    }

    /// With only the files that a build would use.
    async fn newer(&self, look: &Look, journal: &Journal) -> Result<Option<Pin>> {
        let Origin::Hub { repo, revision, file } = &look.origin else { return Ok(None) };
        let recorded = self.store.recorded(look.job).await?;
        if recorded.release.is_some_and(|(release, _)| release.report.limits.min_cosine.is_some()) {
            let line = "an embedding model stays at its commit, as new weights would not match your index; `enginery rebuild` takes the newest";
            self.log(look.job, &look.name, None, line).await;
            return Ok(None);
        }

        // A first build that has yet to ask the Hub needs no second one.
        if look.pin.is_none()
            && look.due_at > 0
            && recorded.build.is_none_or(|build| build.state != BuildState::Failed)
        {
            return Ok(None);
        }
        let pin = Pin { file: file.clone(), ..self.builder.hub.resolve(repo, revision, journal).await? };
        let is_known = |old: &Pin| {
            old.commit == pin.commit && old.files.iter().all(|(name, file)| pin.files.get(name) == Some(file))
        };
        if look.pin.as_ref().is_some_and(is_known) {
            return Ok(None);
        }
        let manifest = file.as_deref().unwrap_or(MANIFEST);
        let was_engine = look.pin.as_ref().is_some_and(|old| old.files.contains_key(manifest));
        if let Some(folder) = published_folder(manifest).filter(|_| was_engine || file.is_some()) {
            return Ok(Some(pin.within(folder)));
        }
        match checkpoint::on_hub(pin.clone(), Wanted::model(file.as_deref()), &self.builder.hub, journal)
            .await
        {
            Ok(checkpoint) => Ok(checkpoint.pin),
            // The build fails in the same way, and there it is seen.
            Err(error) if error.class == Class::Stall => Ok(Some(pin)),
            Err(error) => Err(error),
        }
    }
}
