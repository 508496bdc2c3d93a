//! Periodic housekeeping that belongs to no job: reserving disk space for the database, noticing deleted engines, and
//! collecting garbage.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use enginery_base::state::StateFolder;

use super::registry::JobRegistry;
use crate::retention;
use crate::store::Store;

const CHECK_INTERVAL: Duration = Duration::from_secs(60);
const MIN_COLLECTION_INTERVAL: Duration = Duration::from_secs(1);
const MAX_COLLECTION_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Upkeep {
    pub store: Store,
    pub state: StateFolder,
    pub registry: Arc<JobRegistry>,
    /// How long engines and downloads that no job needs are kept.
    pub retain: Duration,
}

impl Upkeep {
    /// Does the housekeeping at regular intervals. It never returns.
    pub async fn run(self) {
        let collection_interval = (self.retain / 2).clamp(MIN_COLLECTION_INTERVAL, MAX_COLLECTION_INTERVAL);
        let mut engines = self.state.engine_names();
        let mut collected_at = Instant::now();
        loop {
            tokio::time::sleep(CHECK_INTERVAL.min(collection_interval)).await;
            self.state.update_ballast();
            // An engine that is deleted by hand raises no event, so the jobs must be woken to notice it.
            let previous_engines = std::mem::replace(&mut engines, self.state.engine_names());
            if !previous_engines.is_subset(&engines)
                && let Err(error) = self.registry.wake_all().await
            {
                tracing::warn!("{error}");
            }
            if collected_at.elapsed() >= collection_interval {
                collected_at = Instant::now();
                self.collect_garbage().await;
            }
        }
    }

    async fn collect_garbage(&self) {
        let dry_run = false;
        match retention::collect_garbage(&self.state, &self.store, self.retain, dry_run).await {
            Ok(collected) => {
                for item in collected.removed {
                    tracing::info!(
                        "removed the {} {} ({}), which nothing has needed for a while",
                        item.kind,
                        item.name,
                        ByteSize(item.bytes)
                    );
                }
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
}
