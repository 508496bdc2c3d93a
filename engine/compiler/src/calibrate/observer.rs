//! Records the activations while a block of the original model runs.

use std::collections::HashMap;
use std::sync::Mutex;

use enginery_model::{Part, Result, Role};
use enginery_reference::{Matrix, Probe, Routed, matmul_by_role};

use super::calibration::{Calibration, Method};
use super::inputs::{InputStats, divide_columns, token_weights};

pub struct ActivationObserver<'a> {
    calibration: &'a Calibration<'a>,
    corrects_drift: bool,
    observations: Mutex<Observations>,
}

#[derive(Default)]
pub struct Observations {
    /// Each input is stored under its owner, which stands for all matrices that read it.
    pub inputs: HashMap<Role, ObservedInput>,
    /// The largest magnitude of each feature of the keys and the values that went into the KV cache.
    pub cache_peaks: HashMap<Role, Vec<f32>>,
}

pub struct ObservedInput {
    pub stats: InputStats,
    /// Only `gptq` keeps whole activations.
    pub activations: Option<ActivationStatistics>,
    /// For an expert, the token that each row belongs to.
    pub routed_tokens: Option<Vec<usize>>,
}

pub enum ActivationStatistics {
    Input(Matrix),
    /// Drift correction steers a block's last matrix toward its original output, which is narrower than its input.
    Output(Matrix),
}

impl<'a> ActivationObserver<'a> {
    pub fn new(calibration: &'a Calibration<'a>, corrects_drift: bool) -> Self {
        Self { calibration, corrects_drift, observations: Mutex::default() }
    }

    pub fn finish(self) -> Observations {
        self.observations.into_inner().unwrap()
    }
}

impl Probe for ActivationObserver<'_> {
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix> {
        let Calibration { weights, method, .. } = *self.calibration;
        let output = matmul_by_role(weights, role, x)?;
        let model = weights.description();
        if model.input_owner(role) != role {
            return Ok(output);
        }
        let stats = InputStats::for_method(method, x, &token_weights(x, routed));
        let activations = if method != Method::Gptq || !role.is_quantizable() {
            None
        } else if self.corrects_drift && model.ends_block(role) {
            Some(ActivationStatistics::Output(output.clone()))
        } else {
            Some(ActivationStatistics::Input(x.clone()))
        };
        let routed_tokens = routed.map(|routed| routed.iter().map(|route| route.token).collect());
        self.observations
            .lock()
            .unwrap()
            .inputs
            .insert(role, ObservedInput { stats, activations, routed_tokens });
        Ok(output)
    }

    fn cached(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        // Only the peaks are needed, and they ignore the rows' weights, so those can be zeros.
        let peaks = InputStats::new(&values, &vec![0.0; values.rows()]).peaks;
        self.observations.lock().unwrap().cache_peaks.insert(Role::Weight { layer, part }, peaks);
        values
    }
}

impl ObservedInput {
    /// Rescales the observation to what it would have been with `scales` folded into the model.
    pub fn divide_columns(&mut self, scales: &[f32]) {
        self.stats.divide_columns(scales);
        if let Some(ActivationStatistics::Input(input)) = &mut self.activations {
            divide_columns(input, scales);
        }
    }
}
