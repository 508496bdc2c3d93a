//! The daemon's background tasks, which all stop together.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone, Default)]
pub struct BackgroundTasks {
    stopping: CancellationToken,
    tracker: TaskTracker,
}

impl BackgroundTasks {
    /// Runs `task` until it ends or [`Self::stop`] drops it.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    /// Awaits `work` in the caller's task. Returns `None` if the daemon stops first.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stopping.run_until_cancelled(work).await
    }

    /// Cancels all tasks, and waits until they have ended.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
