//! The keys of a spec, with one file for each section.
//!
//! The doc comments of the keys are the help text that editors show.

pub mod model;
pub mod publish;
pub mod serve;
pub mod source;
pub mod target;
pub mod validate;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::model::Model;
use self::publish::Publish;
use self::serve::Serve;
use self::target::{Auto, Parallelism, Target};
use self::validate::Validate;
use crate::labels::Labels;
use crate::quantization::{Quantization, WeightsSetting};
use crate::short_forms::ShortOrLong;

/// A model, and how Enginery is to compile, prove and serve it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Enginery job")]
pub struct Spec {
    /// The version of the spec format.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// The job's name, which requests give as `model`. Default: the file's name.
    pub name: Option<String>,
    /// A file whose spec this one is merged over; relative to the spec. Files that start with `_` are not jobs.
    pub extends: Option<String>,
    /// Names and values by which `enginery run --select` chooses its jobs.
    #[serde(default)]
    pub labels: Labels,
    /// Stops builds and new releases. The release serves on.
    #[serde(default)]
    pub suspend: bool,
    /// The checkpoint: a Hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, or a mapping.
    #[schemars(with = "ShortOrLong<String, Model>")]
    pub model: Model,
    /// Where and how the engine runs.
    #[serde(default)]
    pub target: Target,
    /// How the work is spread over devices: `auto`, or a mapping.
    #[serde(default)]
    #[schemars(with = "ShortOrLong<Auto, Parallelism>")]
    pub parallelism: Parallelism,
    /// How the weights are stored: a type such as `int4`, or a mapping. Default: int8, or as a quantized checkpoint has them.
    #[serde(default)]
    #[schemars(with = "ShortOrLong<WeightsSetting, Quantization>")]
    pub quantization: Quantization,
    /// The gate's limits. The defaults suit the model and the precision.
    #[serde(default)]
    pub validate: Validate,
    /// How the release is served. `false` builds only.
    #[serde(default = "served_by_default")]
    #[schemars(with = "ShortOrLong<bool, Serve>")]
    pub serve: Option<Serve>,
    /// Uploads each engine that passes, such as `{hub: owner/name}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish: Option<Publish>,
}

fn served_by_default() -> Option<Serve> {
    Some(Serve::default())
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            version: None,
            name: None,
            extends: None,
            labels: Labels::new(),
            suspend: false,
            model: Model::default(),
            target: Target::default(),
            parallelism: Parallelism::default(),
            quantization: Quantization::default(),
            validate: Validate::default(),
            serve: served_by_default(),
            publish: None,
        }
    }
}
