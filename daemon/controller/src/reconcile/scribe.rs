use std::sync::Arc;

use enginery_artifact::Event;
use enginery_executor::JobId;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Daemon, Live, crash};

/// Records what a build tells.
pub struct Scribe {
    pub daemon: Arc<Daemon>,
    pub live: Arc<Live>,
    pub job: JobId,
    pub name: String,
    pub build: i64,
    pub rebuilt_at: Option<i64>,
}

impl Scribe {
    pub async fn record(self, mut events: UnboundedReceiver<Event>) {
        let store = &self.daemon.store;
        let log = |line: String| {
            let this = &self;
            async move { this.daemon.log(this.job, &this.name, Some(this.build), &line).await }
        };
        while let Some(event) = events.recv().await {
            let recorded = match event {
                Event::Progress(progress) => {
                    *self.live.progress.lock().unwrap() = Some(progress);
                    Ok(())
                }
                Event::Began(step) => {
                    *self.live.progress.lock().unwrap() = None;
                    crash::point("before", &step);
                    store.begin_step(self.build, &step).await.inspect(|()| crash::point("during", &step))
                }
                Event::Ended(step) => {
                    log(format!("{} took {:.1} s", step.name, step.seconds)).await;
                    self.daemon.metrics.step(&step);
                    store.end_step(self.build, &step).await.inspect(|()| crash::point("after", &step.name))
                }
                Event::Log(line) => {
                    log(line).await;
                    Ok(())
                }
                Event::Pinned(pin) => store.pin(self.job, &pin, self.rebuilt_at).await,
            };
            if let Err(error) = recorded {
                tracing::warn!("{}: {error}", self.name);
            }
        }
    }
}
