//! What passes between a replica and the process that started it.

use std::path::PathBuf;
use std::sync::OnceLock;

use enginery_artifact::Launch;
use enginery_base::child;
use enginery_targets::tools::Tool;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

/// What a supervised `enginery serve` reads from its standard input. It answers with a `Result<()>`.
#[derive(Serialize, Deserialize)]
// RENAME: ReplicaConfig
pub struct Order {
    pub launch: Launch,
    pub socket: PathBuf,
    /// The folder with the locks by which processes lease GPUs.
    // RENAME: device_leases
    pub seats: PathBuf,
    /// The vendor's tool, if the engine is for another runtime.
    pub tool: Option<Tool>,
}

/// The counts and times that a replica reports for each finished reply.
#[derive(Clone, Serialize, Deserialize)]
// RENAME: ReplyStats
pub struct Served {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// The time from the request's arrival at the gateway to the first token.
    pub first_token_seconds: f64,
    /// The time from the first token to the last. It is 0 if they came together.
    pub decode_seconds: f64,
}

static LISTENERS: OnceLock<broadcast::Sender<Served>> = OnceLock::new();

impl Served {
    /// Sends all later reports to the returned channel, for a replica whose gateway is not its parent process.
    // RENAME: redirect_to_channel
    pub fn listen() -> broadcast::Sender<Self> {
        LISTENERS.get_or_init(|| broadcast::Sender::new(4096)).clone()
    }

    /// Sends this report to the channel if there is one, or else to the parent process.
    pub(crate) fn publish(self) {
        match LISTENERS.get() {
            Some(listeners) => _ = listeners.send(self),
            None => child::send(&self),
        }
    }
}
