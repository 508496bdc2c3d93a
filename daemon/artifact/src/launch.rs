//! The settings that a replica is started with.

use enginery_runtime::{Generation, Load, Serving, Tuning};
use enginery_spec::Tokenization;
use serde::{Deserialize, Serialize};

use crate::attached::Attachments;
use crate::placement::Placement;
use crate::pod::InPod;
use crate::report::Report;

/// All that a replica depends on. Releases with equal launches share one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub engine: String,
    /// Of the weights that were gated.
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
    pub pod: Option<InPod>,
}

impl Launch {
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

    pub fn folders(&self) -> impl Iterator<Item = &String> {
        self.attached.all().map(|attached| &attached.id).chain([&self.engine])
    }
}
