//! The keys that say where an adapter, a draft model or a reference is stored.
//!
//! The doc comments of the keys are the help text that editors show.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct CheckpointSource {
    /// A repository on the Hugging Face Hub, as `owner/name`.
    pub hub: Option<String>,
    /// A folder, in place of `hub`; absolute, or relative to the spec.
    pub path: Option<String>,
    /// A branch, tag or commit of `hub`. It is resolved once, then pinned until `enginery rebuild`. Default: main.
    pub revision: Option<String>,
}
