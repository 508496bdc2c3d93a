//! What the families with Mamba2 layers read and name alike.

use serde_json::json;

use super::TensorLocation;
use crate::config::Config;
use crate::{Description, Part, Role};

pub const MAX_STATE_SIZE: usize = 1024;
pub const MAX_TAPS: usize = 64;

/// Refuses a range for the step size, because llama.cpp does not clamp it.
pub fn require_unlimited_steps(config: &mut Config) {
    let Some(limits) = config.get("time_step_limit") else { return };
    // transformers 5 writes infinity as an object. The `Infinity` of older configs is read as the largest float.
    let has_no_maximum =
        limits[1] == json!({ "__float__": "Infinity" }) || limits[1].as_f64() >= Some(f32::MAX.into());
    if limits[0].as_f64() != Some(0.0) || !has_no_maximum {
        config.refuse_ignored("time_step_limit", &limits, &"no limit".into());
    }
}

/// Finds a role of a Mamba2 block within the block's module. Returns `None` for any other role.
pub fn locate(model: &Description, role: Role, block: &str) -> Option<TensorLocation> {
    let module = |name: &str| TensorLocation::whole(model, role, format!("{block}.{name}"));
    let parameter = |name: &str| TensorLocation::named(model, role, format!("{block}.{name}"));
    Some(match role.part()? {
        Part::StateInput => module("in_proj"),
        Part::Convolution => module("conv1d"),
        Part::StepBias => parameter("dt_bias"),
        Part::DecayLog => parameter("A_log"),
        Part::StateSkip => parameter("D"),
        Part::StateNorm => module("norm"),
        Part::StateOutput => module("out_proj"),
        _ => return None,
    })
}
