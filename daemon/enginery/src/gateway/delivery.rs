//! Carries a reply from its replica to the client, and gives up on a client that has stopped reading.
//!
//! A reply keeps its replica alive, and so that replica's memory. The server polls a body only while the client takes
//! bytes, so a separate task does the copying. That task can notice a stall, and let go of the replica.

use std::time::Duration;

use axum::body::Bytes;
use axum::http::StatusCode;
use enginery_base::http::Rejection;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc::{self, Permit, Sender};
use tokio::time::{Instant, timeout};

/// How long a client may take nothing while another job or release waits for the replica's memory. A client that
/// only reads slowly is not affected, as the socket's buffers hold several thousand tokens.
const STALL_TIMEOUT_WHILE_DRAINING: Duration = Duration::from_secs(15);
/// How long a client may take nothing while nothing waits for the replica.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const QUEUED_CHUNKS: usize = 8;

type Chunk = Result<Bytes, Rejection>;

/// Keeps a replica alive until a reply's last byte.
pub trait ReplicaGuard: Send + Sync + 'static {
    /// Whether the replica takes no new requests, and stops once its replies have ended.
    fn is_draining(&self) -> bool;
}

/// Returns the stream for the client. Dropping it drops `chunks` and `guard`, which stops the generation.
pub fn deliver(
    chunks: impl Stream<Item = Chunk> + Send + 'static,
    guard: impl ReplicaGuard,
) -> impl Stream<Item = Chunk> {
    let (sender, mut receiver) = mpsc::channel(QUEUED_CHUNKS);
    let task = tokio::spawn(async move {
        tokio::select! {
            outcome = forward(chunks, &sender, &guard) => outcome,
            () = sender.closed() => Ok(()),
        }
    });
    // A client that comes back must learn that its reply was cut off.
    let failure = stream::once(task).filter_map(async |outcome| match outcome {
        Ok(Err(rejection)) => Some(Err(rejection)),
        Ok(Ok(())) | Err(_) => None,
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).chain(failure)
}

async fn forward(
    chunks: impl Stream<Item = Chunk>,
    sender: &Sender<Chunk>,
    guard: &impl ReplicaGuard,
) -> Result<(), Rejection> {
    let mut chunks = std::pin::pin!(chunks);
    while let Some(chunk) = chunks.next().await {
        let Some(permit) = wait_for_capacity(sender, guard).await? else { break };
        permit.send(chunk);
    }
    Ok(())
}

/// Waits until the client has read enough for another chunk to be queued. Returns `None` if the client has left.
async fn wait_for_capacity<'a>(
    sender: &'a Sender<Chunk>,
    guard: &impl ReplicaGuard,
) -> Result<Option<Permit<'a, Chunk>>, Rejection> {
    let start = Instant::now();
    loop {
        if let Ok(permit) = timeout(CHECK_INTERVAL, sender.reserve()).await {
            return Ok(permit.ok());
        }
        let limit = if guard.is_draining() { STALL_TIMEOUT_WHILE_DRAINING } else { STALL_TIMEOUT };
        if start.elapsed() >= limit {
            let message = format!(
                "the reply was cut off, as the client read none of it for {} seconds",
                limit.as_secs()
            );
            tracing::warn!("{message}");
            return Err(Rejection::new(StatusCode::REQUEST_TIMEOUT, message).hint("read a reply as it comes"));
        }
    }
}
