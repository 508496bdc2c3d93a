//! The keys under `publish`.
//!
//! The doc comments of the keys are the help text that editors show.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Publish {
    /// The repository on the Hugging Face Hub that gets each engine that passes, as `owner/name`. It is created if it is missing.
    pub hub: String,
    /// A folder within it, such as `q4`. Default: its root.
    pub path: Option<String>,
    /// Only `false` makes a public repository, or uploads to one. Default: true.
    pub private: Option<bool>,
    /// The Hub's name of the licence, such as `apache-2.0`. Default: that in the model's own card.
    pub license: Option<String>,
}
