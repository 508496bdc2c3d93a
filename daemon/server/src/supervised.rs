//! What passes between a replica and the process that started it.

use std::path::PathBuf;
use std::sync::OnceLock;

use enginery_artifact::LaunchSettings;
use enginery_base::child;
use enginery_targets::tools::VendorTool;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

/// What a supervised `enginery serve` reads from its standard input. The replica answers with a `Result<()>`.
#[derive(Serialize, Deserialize)]
pub struct ReplicaRequest {
    pub launch: LaunchSettings,
    pub socket: PathBuf,
    /// The folder with the locks by which processes lease GPUs.
    pub device_leases: PathBuf,
    /// The vendor's tool, if the engine is for another runtime.
    pub tool: Option<VendorTool>,
}

/// The counts and times that a replica reports for each finished reply.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReplyStats {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// The time from the request's arrival at the gateway to the first token.
    pub first_token_seconds: f64,
    /// The time from the first token to the last. It is 0 if they came together.
    pub decode_seconds: f64,
}

static LISTENERS: OnceLock<broadcast::Sender<ReplyStats>> = OnceLock::new();

impl ReplyStats {
    /// Sends all later reports to the returned channel, for a replica whose gateway is not its parent process.
    pub fn redirect_to_channel() -> broadcast::Sender<Self> {
        LISTENERS.get_or_init(|| broadcast::Sender::new(4096)).clone()
    }

    /// Sends this report to the channel if there is one, or else to the parent process.
    pub(crate) fn publish(self) {
        match LISTENERS.get() {
            // Sending fails only if nobody listens.
            Some(listeners) => _ = listeners.send(self),
            None => child::send_to_parent(&self),
        }
    }
}
