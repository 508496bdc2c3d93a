//! The weights are mapped, so a write to their file would reach the replies.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::error::{Class, Error, Result};

const POLL: Duration = Duration::from_millis(200);

/// It holds the very file that is mapped, so a new or a deleted one does not break it.
pub struct Seal {
    path: PathBuf,
    file: File,
    stamp: Option<(u64, SystemTime)>,
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let now = file.metadata().ok()?;
    Some((now.len(), now.modified().ok()?))
}

impl Seal {
    /// Before the file's digest is checked.
    pub fn on(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Arc::new(Self { path: path.into(), stamp: stamp(&file), file }))
    }

    fn holds(&self) -> bool {
        stamp(&self.file) == self.stamp
    }

    pub async fn broken(&self) -> Error {
        while self.holds() {
            tokio::time::sleep(POLL).await;
        }
        Error::new(
            Class::Retry,
            format!("{} was written to while it was served", self.path.display()),
            "leave an engine's files as they are",
        )
    }
}

/// Behind a broken seal a request waits for the process's end, and the gateway then asks the next replica.
pub async fn guard(State(seal): State<Arc<Seal>>, request: Request, next: Next) -> Response {
    if seal.holds() { next.run(request).await } else { std::future::pending().await }
}
