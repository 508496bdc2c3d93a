//! The weights are mapped, so a write to their file would reach the replies.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use enginery_base::error::{Class, Error, Result};
use enginery_base::http::is_event_stream;
use futures_util::StreamExt;
use tokio::sync::Notify;

use crate::LOOK;

/// It holds the very file that is mapped, so a new or a deleted one does not break it.
pub struct Seal {
    path: PathBuf,
    file: File,
    stamp: Option<(u64, SystemTime)>,
    found_broken: Notify,
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let now = file.metadata().ok()?;
    Some((now.len(), now.modified().ok()?))
}

impl Seal {
    /// Before the file's digest is checked.
    pub fn on(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Arc::new(Self { path: path.into(), stamp: stamp(&file), file, found_broken: Notify::new() }))
    }

    fn holds(&self) -> bool {
        stamp(&self.file) == self.stamp
    }

    /// Behind a broken seal all waits for the process's end, and the gateway then asks the next replica.
    async fn pass<T>(self: Arc<Self>, what: T) -> T {
        if !self.holds() {
            self.found_broken.notify_one();
            std::future::pending::<()>().await;
        }
        what
    }

    /// Nothing that was computed after a write gets out.
    async fn release(self: Arc<Self>, response: Response) -> Response {
        let response = self.clone().pass(response).await;
        if !is_event_stream(response.headers()) {
            return response;
        }
        response
            .map(|body| Body::from_stream(body.into_data_stream().then(move |part| self.clone().pass(part))))
    }

    pub async fn broken(&self) -> Error {
        while self.holds() && tokio::time::timeout(LOOK, self.found_broken.notified()).await.is_err() {}
        Error::new(
            Class::Retry,
            format!("{} was written to while it was served", self.path.display()),
            "leave an engine's files as they are",
        )
    }
}

pub async fn guard(State(seal): State<Arc<Seal>>, request: Request, next: Next) -> Response {
    let response = next.run(seal.clone().pass(request).await).await;
    seal.release(response).await
}

#[tokio::test]
async fn a_reply_stops_where_the_weights_are_written_to() {
    use axum::http::header::CONTENT_TYPE;
    use axum::response::IntoResponse;
    use futures_util::{FutureExt, stream};

    let file = tempfile::NamedTempFile::new().unwrap();
    let seal = Seal::on(file.path()).unwrap();
    let mut broken = Box::pin(seal.broken());
    let events = Body::from_stream(stream::iter(["a", "b"].map(Ok::<_, std::io::Error>)));
    let streamed =
        seal.clone().release(([(CONTENT_TYPE, "text/event-stream")], events).into_response()).await;
    let mut events = streamed.into_body().into_data_stream();
    assert_eq!(events.next().await.unwrap().unwrap(), "a");
    assert!((&mut broken).now_or_never().is_none());

    std::fs::write(file.path(), "x").unwrap();
    assert!(events.next().now_or_never().is_none());
    assert!(seal.clone().release("whole".into_response()).now_or_never().is_none());
    assert!(broken.now_or_never().is_some());
}
