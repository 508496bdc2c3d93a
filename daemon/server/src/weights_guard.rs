//! Stops serving if the weights change on disk. They are mapped into memory, so a write to their file would reach the
//! replies.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http::is_event_stream;
use futures_util::StreamExt;
use tokio::sync::Notify;

use crate::watchdog::POLL_INTERVAL;

/// Watches the very file that is mapped, so replacing or deleting the file at its path does not count as a change.
pub struct WeightsGuard {
    path: PathBuf,
    file: File,
    original_stamp: Option<FileStamp>,
    change_noticed: Notify,
}

#[derive(PartialEq)]
struct FileStamp {
    bytes: u64,
    modified: SystemTime,
}

fn read_stamp(file: &File) -> Option<FileStamp> {
    let metadata = file.metadata().ok()?;
    Some(FileStamp { bytes: metadata.len(), modified: metadata.modified().ok()? })
}

impl WeightsGuard {
    /// This must be called before the file's digest is checked, so that no write falls between the two.
    pub fn new(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io(path))?;
        let original_stamp = read_stamp(&file);
        Ok(Arc::new(Self { path: path.into(), file, original_stamp, change_noticed: Notify::new() }))
    }

    fn has_changed(&self) -> bool {
        read_stamp(&self.file) != self.original_stamp
    }

    /// Returns `value`. If the weights have changed, it blocks until the process exits, and the gateway then tries the
    /// next replica.
    async fn pass_if_unchanged<T>(self: Arc<Self>, value: T) -> T {
        if self.has_changed() {
            self.change_noticed.notify_one();
            std::future::pending::<()>().await;
        }
        value
    }

    /// Checks the weights before a response and before each part of a stream, so nothing that was computed after a
    /// write gets out.
    async fn guard_response(self: Arc<Self>, response: Response) -> Response {
        let response = self.clone().pass_if_unchanged(response).await;
        if !is_event_stream(response.headers()) {
            return response;
        }
        response.map(|body| {
            let parts = body.into_data_stream().then(move |part| self.clone().pass_if_unchanged(part));
            Body::from_stream(parts)
        })
    }

    pub async fn wait_for_change(&self) -> Error {
        while !self.has_changed() {
            let was_notified =
                tokio::time::timeout(POLL_INTERVAL, self.change_noticed.notified()).await.is_ok();
            if was_notified {
                break;
            }
        }
        Error::new(
            ErrorClass::Retry,
            format!("{} was written to while it was served", self.path.display()),
            "leave an engine's files as they are",
        )
    }
}

/// The middleware that applies the guard to every request and response.
pub async fn block_if_changed(
    State(guard): State<Arc<WeightsGuard>>,
    request: Request,
    next: Next,
) -> Response {
    let request = guard.clone().pass_if_unchanged(request).await;
    let response = next.run(request).await;
    guard.guard_response(response).await
}

#[tokio::test]
async fn a_reply_stops_where_the_weights_are_written_to() {
    use axum::http::header::CONTENT_TYPE;
    use axum::response::IntoResponse;
    use futures_util::{FutureExt, stream};

    let file = tempfile::NamedTempFile::new().unwrap();
    let guard = WeightsGuard::new(file.path()).unwrap();
    let mut change = Box::pin(guard.wait_for_change());
    let events = Body::from_stream(stream::iter(["a", "b"].map(Ok::<_, std::io::Error>)));
    let streamed =
        guard.clone().guard_response(([(CONTENT_TYPE, "text/event-stream")], events).into_response()).await;
    let mut events = streamed.into_body().into_data_stream();
    assert_eq!(events.next().await.unwrap().unwrap(), "a");
    assert!((&mut change).now_or_never().is_none());

    std::fs::write(file.path(), "x").unwrap();
    assert!(events.next().now_or_never().is_none());
    assert!(guard.clone().guard_response("whole".into_response()).now_or_never().is_none());
    assert!(change.now_or_never().is_some());
}
