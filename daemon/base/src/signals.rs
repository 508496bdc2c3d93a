//! Receives the Unix signals that stop or reload a server.

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

/// Tracks SIGTERM and SIGINT. The first signal asks the server to drain, and a second one to stop at once.
pub struct ShutdownSignals {
    /// This token is cancelled at the first signal.
    pub drain: CancellationToken,
    /// This token is cancelled at the second signal.
    pub(crate) force_stop: CancellationToken,
}

impl ShutdownSignals {
    pub fn listen() -> Result<Self> {
        let mut terminate = subscribe(SignalKind::terminate())?;
        let mut interrupt = subscribe(SignalKind::interrupt())?;
        let signals = Self { drain: CancellationToken::new(), force_stop: CancellationToken::new() };
        let tokens_in_order = [signals.drain.clone(), signals.force_stop.clone()];
        tokio::spawn(async move {
            for token in tokens_in_order {
                tokio::select! {
                    _ = terminate.recv() => token.cancel(),
                    _ = interrupt.recv() => token.cancel(),
                }
            }
        });
        Ok(signals)
    }
}

pub fn subscribe(kind: SignalKind) -> Result<Signal> {
    signal(kind)
        .map_err(|cause| Error::stall(format!("cannot install a signal handler: {cause}"), "try again"))
}
