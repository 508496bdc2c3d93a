//! All that a build's pod is told. The CLI and the artifact store call this an order.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::{HubPin, PodConditions, Report};
use enginery_build::Regate;
use enginery_model::digest;
use enginery_spec::{EnginePin, Job};
use enginery_targets::devices::Device;
use enginery_targets::tools::VendorTool;
use serde::{Deserialize, Serialize};

/// A pod takes only requests from its own version of Enginery.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// In the artifact store, a request's name is this and the digest of its JSON.
pub const REQUESTS_FOLDER: &str = "orders/";

/// The release that `validate.eval` compares with.
#[derive(Serialize, Deserialize)]
pub struct BaselineRelease {
    pub report: Arc<Report>,
    pub pin: EnginePin,
}

#[derive(Serialize, Deserialize)]
pub struct BuildRequest {
    pub version: String,
    /// The job, reduced to one replica and fixed to the hardware that was planned for.
    pub job: Job,
    /// The revisions on the Hub that the plan has resolved, by origin.
    pub pins: BTreeMap<String, HubPin>,
    /// When a rebuild was last asked for.
    pub rebuilt_at: Option<i64>,
    pub baseline: Option<BaselineRelease>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub regate: Option<Regate>,
    pub conditions: PodConditions,
    pub tool: Option<VendorTool>,
    /// The name and the catalog's entry of `target.device`, since the pod lacks the operator's own catalog.
    pub device: Option<(String, Device)>,
}

impl BuildRequest {
    /// Returns a digest that is the same for all requests that would give the same report, whichever job they are for.
    pub fn key(&self) -> String {
        // The tool is left out, as `conditions` has its digest.
        let Self { version, job, pins, rebuilt_at, baseline, regate, conditions, device, tool: _ } = self;
        // A published model card quotes the whole spec, so then all of that matters.
        let model_card = if job.spec.publish.is_some() { Some((&job.name, &job.spec)) } else { None };
        let baseline = baseline.as_ref().map(|baseline| (&baseline.pin, baseline.report.load.kv_cache));
        let key = digest::of_value(&(
            version,
            job.inputs_digest(),
            pins,
            rebuilt_at,
            baseline,
            conditions,
            device,
            model_card,
        ));
        match regate {
            Some(regate) => digest::of_value(&(key, regate)),
            None => key,
        }
    }
}
