//! What a report records of a build in Kubernetes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where in a cluster an engine was gated. Its replicas run on the same.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InPod {
    #[serde(flatten)]
    pub conditions: Conditions,
    /// The spec's `target.device`.
    pub device: Option<String>,
    /// The SHA-256 of what the pod has left in the artifact store.
    pub delivery: String,
    /// What a replica fetches.
    pub bytes: u64,
}

/// What of the daemon's config a gate's verdict depends on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conditions {
    pub image: String,
    /// Of one replica.
    pub nodes: usize,
    /// A digest of the nodes' labels, the cores, the variables and the tool.
    pub settings: String,
}
