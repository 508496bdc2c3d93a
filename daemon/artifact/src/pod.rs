//! What a report records of a build in Kubernetes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where in a cluster an engine was gated. Its replicas run under the same conditions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodReport {
    #[serde(flatten)]
    pub conditions: PodConditions,
    /// The spec's `target.device`.
    pub device: Option<String>,
    /// The SHA-256 of what the pod has left in the artifact store.
    pub delivery: String,
    /// The size of the files that a replica fetches.
    pub bytes: u64,
}

/// The parts of the daemon's config that a gate's verdict depends on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodConditions {
    pub image: String,
    /// How many nodes one replica spans.
    pub nodes: usize,
    /// A digest of the nodes' labels, the cores, the variables and the tool.
    pub settings: String,
}
