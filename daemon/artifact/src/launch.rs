//! The settings that a replica is started with.

use enginery_runtime::{Generation, Load, Serving, Tuning};
use enginery_spec::Tokenization;
use serde::{Deserialize, Serialize};

use crate::attached::Attachments;
use crate::placement::Placement;
use crate::pod::PodReport;
use crate::report::Report;

/// All that a replica depends on. Releases with equal settings share a replica.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchSettings {
    /// The name of the engine's folder.
    pub engine: String,
    /// The digest of the weights that were gated.
    pub sha256: String,
    pub load: Load,
    pub defaults: Generation,
    #[serde(default, skip_serializing_if = "Tokenization::is_default")]
    pub tokenization: Tokenization,
    #[serde(default)]
    pub serving: Serving,
    #[serde(default)]
    pub tuning: Option<Tuning>,
    #[serde(default)]
    pub attached: Attachments,
    #[serde(default)]
    pub placement: Placement,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodReport>,
}

impl LaunchSettings {
    /// `defaults` and `tokenization` come from the spec, as they can change without a new gate.
    pub fn new(report: &Report, defaults: Generation, tokenization: Tokenization) -> Self {
        Self {
            engine: report.engine.clone(),
            sha256: report.engine_sha256.clone(),
            load: report.load,
            defaults,
            tokenization,
            serving: report.serving,
            tuning: report.tuning.clone(),
            attached: report.attached.clone(),
            placement: report.placement.clone(),
            pod: report.pod.clone(),
        }
    }

    /// Lists the names of all the folders that the replica reads.
    pub fn folders(&self) -> impl Iterator<Item = &String> {
        self.attached.all().map(|attached| &attached.id).chain([&self.engine])
    }
}
