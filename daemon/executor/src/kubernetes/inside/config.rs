//! What the daemon and a replica's pod have agreed on.

use enginery_runtime::Generation;
use enginery_spec::Tokenization;
use enginery_targets::tools::VendorTool;
use reqwest::header::HeaderName;
use serde::{Deserialize, Serialize};

/// The environment variable that holds a [`ReplicaConfig`] as JSON.
pub const REPLICA_CONFIG_VARIABLE: &str = "ENGINERY_POST";
/// The header in which the gateway says which group's pod it means to reach.
pub const GROUP_HEADER: HeaderName = HeaderName::from_static("x-enginery-group");
/// The route on which a pod streams the figures of each reply that it has finished.
pub const REPLY_STATS_ROUTE: &str = "/served";

/// What a replica's pod is told. An older image must still read it, so fields may only be added.
#[derive(Serialize, Deserialize)]
pub struct ReplicaConfig {
    pub group: String,
    /// The job's name and its aliases. Behind the gateway this is empty, as that has matched the name already.
    pub names: Vec<String>,
    pub defaults: Generation,
    #[serde(default, skip_serializing_if = "Tokenization::is_default")]
    pub tokenization: Tokenization,
    pub tool: Option<VendorTool>,
    /// How many nodes one replica spans.
    pub nodes: usize,
}
