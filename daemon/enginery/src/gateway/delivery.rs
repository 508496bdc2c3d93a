//! Carries a reply from its replica to the client, and gives up on a client that has stopped reading.
//!
//! A reply holds its replica, and so that replica's memory. The server polls a body only while the client takes
//! bytes, so the hold lives in a task of its own, which can end it.

use std::time::Duration;

use axum::body::Bytes;
use axum::http::StatusCode;
use enginery_base::http::Rejection;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc::{self, Permit, Sender};
use tokio::time::{Instant, timeout};

/// How long a client may take nothing while another job or release waits for the replica's memory. A client that
/// only reads slowly is not affected, as the socket's buffers hold several thousand tokens.
const STALL_WHILE_DRAINING: Duration = Duration::from_secs(15);
/// The same while nothing waits.
const STALL: Duration = Duration::from_secs(600);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Part = Result<Bytes, Rejection>;

/// What a reply holds until its last byte.
pub trait Hold: Send + Sync + 'static {
    /// Whether the replica takes no new requests, and stops once its replies have ended.
    fn is_draining(&self) -> bool;
}

/// Dropping the result drops `parts` and `hold`, which stops the generation.
pub fn deliver(
    parts: impl Stream<Item = Part> + Send + 'static,
    hold: impl Hold,
) -> impl Stream<Item = Part> {
    let (sender, mut receiver) = mpsc::channel(8);
    let task = tokio::spawn(async move {
        tokio::select! {
            outcome = forward(parts, &sender, &hold) => outcome,
            () = sender.closed() => Ok(()),
        }
    });
    // A client that comes back must learn that its reply was cut off.
    let failure = stream::once(task).filter_map(async |outcome| outcome.ok()?.err().map(Err));
    stream::poll_fn(move |context| receiver.poll_recv(context)).chain(failure)
}

async fn forward(
    parts: impl Stream<Item = Part>,
    sender: &Sender<Part>,
    hold: &impl Hold,
) -> Result<(), Rejection> {
    let mut parts = std::pin::pin!(parts);
    while let Some(part) = parts.next().await {
        let Some(room) = wait_for_room(sender, hold).await? else { break };
        room.send(part);
    }
    Ok(())
}

/// `None` if the client has left.
async fn wait_for_room<'a>(
    sender: &'a Sender<Part>,
    hold: &impl Hold,
) -> Result<Option<Permit<'a, Part>>, Rejection> {
    let start = Instant::now();
    loop {
        if let Ok(room) = timeout(CHECK_INTERVAL, sender.reserve()).await {
            return Ok(room.ok());
        }
        let limit = if hold.is_draining() { STALL_WHILE_DRAINING } else { STALL };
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
