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
pub struct Order {
    pub launch: Launch,
    pub socket: PathBuf,
    pub seats: PathBuf,
    /// Of another runtime.
    pub tool: Option<Tool>,
}

/// What a replica tells of each reply that it has finished.
#[derive(Clone, Serialize, Deserialize)]
pub struct Served {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// From the request's arrival at the gateway.
    pub first_token_seconds: f64,
    /// From the first token to the last; 0 if they came together.
    pub decode_seconds: f64,
}

static LISTENERS: OnceLock<broadcast::Sender<Served>> = OnceLock::new();

impl Served {
    /// For a replica whose gateway is not its parent.
    pub fn listen() -> broadcast::Sender<Self> {
        LISTENERS.get_or_init(|| broadcast::Sender::new(4096)).clone()
    }

    pub fn tell(self) {
        match LISTENERS.get() {
            Some(listeners) => _ = listeners.send(self),
            None => child::send(&self),
        }
    }
}
