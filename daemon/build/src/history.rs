//! What a job's earlier builds add to its spec.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::{HubPin, Report};

use crate::regate::Regate;

#[derive(Default)]
pub struct BuildHistory {
    /// The commits that earlier builds resolved, by the origin that the spec names.
    pub pins: BTreeMap<String, HubPin>,
    /// When a rebuild was last requested. No report from before then is used again.
    pub rebuilt_at: Option<i64>,
    /// The report of the current release, which `validate.eval` compares with.
    pub release: Option<Arc<Report>>,
    /// The report of an earlier build of the same spec and sources that passed, as when a commit is reverted.
    pub passed: Option<Report>,
    /// Set if the build is only to gate a release's engine again.
    pub regate: Option<Regate>,
}
