//! What is done from time to time, and for no job in particular.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::Daemon;
use crate::retention;

const PAUSE: Duration = Duration::from_secs(60);
const BETWEEN_COLLECTIONS: Duration = Duration::from_secs(3600);

pub async fn keep_up(daemon: Arc<Daemon>, retain: Duration) {
    let between = (retain / 2).clamp(Duration::from_secs(1), BETWEEN_COLLECTIONS);
    let state = &daemon.builder.state;
    let (mut engines, mut collected) = (state.engine_names(), Instant::now());
    loop {
        tokio::time::sleep(PAUSE.min(between)).await;
        state.trim_ballast();
        // No event tells of an engine that was deleted by hand.
        let before = std::mem::replace(&mut engines, state.engine_names());
        if !before.is_subset(&engines) {
            daemon.wake_all().await.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        if collected.elapsed() >= between {
            collected = Instant::now();
            match retention::collect(state, &daemon.store, retain, false).await {
                Ok(found) => found.removed.iter().for_each(|item| {
                    tracing::info!(
                        "removed the {} {} ({}), which nothing has needed for a while",
                        item.kind,
                        item.name,
                        ByteSize(item.bytes)
                    );
                }),
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}
