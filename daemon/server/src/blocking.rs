//! Parses and tokenizes requests away from the threads that carry other replies.

use std::sync::LazyLock;

use enginery_base::error::Error;
use enginery_base::host;
use enginery_base::http::Rejection;
use tokio::sync::Semaphore;

/// Limits the blocking threads. Each has a heap of its own, so a burst of requests must not start hundreds.
static THREADS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(host::threads().clamp(4, 16)));

/// Runs `work` on a blocking thread, as soon as few enough others are running.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Rejection> + Send + 'static,
) -> Result<T, Rejection> {
    let permit = THREADS.acquire().await;
    let task = tokio::task::spawn_blocking(move || {
        // The thread holds the permit, because the work goes on even if the client leaves.
        let _permit = permit;
        work()
    });
    task.await.map_err(Error::from)?
}
