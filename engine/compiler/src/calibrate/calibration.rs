//! The settings of a calibration, and the check that its activations stay finite.

use std::fmt;

use enginery_model::{BlockId, Problem, Result, Weights};
use enginery_reference::Matrix;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::work::WorkFolder;
use crate::Format;
use crate::quantize::UnrepresentableWeight;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Rtn,
    Awq,
    Gptq,
    Smoothquant,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub struct Calibration<'a> {
    pub weights: &'a dyn Weights,
    pub method: Method,
    /// How much of the activations' outliers `smoothquant` moves into the weights.
    pub alpha: f32,
    /// Whether `gptq` compensates for the errors of earlier layers, which takes twice the time.
    pub corrects_drift: bool,
    /// The calibration text. Without any, `rtn` still rounds to plain integers or FP8.
    pub windows: &'a [&'a [u32]],
    pub work: &'a WorkFolder,
}

impl Calibration<'_> {
    /// Fails if a block's `output` has NaN or infinity. The error names a damaged tensor if there is one.
    pub(super) fn require_finite(&self, output: &Matrix, block: BlockId) -> Result<()> {
        if output.is_finite() {
            return Ok(());
        }
        let model = self.weights.description();
        for role in
            model.roles().filter(|role| role.layer().is_none_or(|role_layer| role_layer == block.layer))
        {
            if let Some(value) = self.weights.read_all(role)?.into_iter().find(|value| !value.is_finite()) {
                return Err(UnrepresentableWeight(value)
                    .into_problem(&self.weights.name(role), Format::F32)
                    .into());
            }
        }
        let message = format!("on the calibration text, {} gives NaN or infinity", model.block_name(block));
        Err(Problem::new(message, "the checkpoint overflows even in float32; check it and its config.json")
            .into())
    }
}
