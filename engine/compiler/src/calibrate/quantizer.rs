//! Quantizes the matrices of one block, and writes them to the work folder.
//!
//! To correct drift, the quantizer acts as a probe in the quantized model's forward pass: each matrix is quantized when
//! the pass reaches it, for the input that it really gets.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::Mutex;

use enginery_model::{Description, Error, Part, Result, Role, Weights};
use enginery_reference::{Matrix, Probe, Routed, matmul_by_role, matmul_transposed};

use super::calibration::{Calibration, Method};
use super::guidance::Guidance;
use super::inputs::{Hessian, InputStats, token_weights};
use super::notes::{CalibrationFindings, WarningKind};
use super::observer::{ActivationStatistics, ObservedInput};
use super::roles::label;
use super::work::RoleFile;
use crate::Format;
use crate::quantize::{ErrorMetric, Granularity, QuantTarget, ScaleChoice, quantize_with_peak};

const ROWS_AT_ONCE: usize = 2048;
/// An expert that gets fewer calibration tokens than this causes a warning.
const MIN_EXPERT_TOKENS: usize = 32;

pub struct BlockQuantizer<'a> {
    calibration: &'a Calibration<'a>,
    weights: &'a dyn Weights,
    forms: &'a HashMap<Role, QuantTarget>,
    /// The original's residual stream minus the quantized model's, in units of the block's output.
    drift: Option<Matrix>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The original model's inputs, by their owners. Each is dropped once it has been used.
    inputs: HashMap<Role, ObservedInput>,
    /// The owner of the latest input, with its guidance. The next role may read the same input.
    latest_guidance: Option<(Role, Guidance)>,
    written: HashSet<Role>,
    warnings: Vec<(WarningKind, Role)>,
}

impl State {
    fn take_guidance_for(&mut self, owner: Role) -> Option<Guidance> {
        let (latest_owner, guidance) = self.latest_guidance.take()?;
        (latest_owner == owner).then_some(guidance)
    }

    fn warn_of_few_tokens(&mut self, role: Role, tokens: usize) {
        if matches!(role, Role::Expert { part: Part::Down, .. }) && tokens < MIN_EXPERT_TOKENS {
            let kind = if tokens == 0 { WarningKind::NoTokens } else { WarningKind::FewTokens };
            self.warnings.push((kind, role));
        }
    }

    /// Warns of a singular Hessian. Experts are left out, because they get the warning about too few tokens instead.
    fn warn_if_singular(&mut self, role: Role, guidance: &Guidance) {
        if guidance.is_singular && !matches!(role, Role::Expert { .. }) {
            self.warnings.push((WarningKind::Singular, role));
        }
    }
}

impl<'a> BlockQuantizer<'a> {
    pub fn new(
        calibration: &'a Calibration,
        weights: &'a dyn Weights,
        forms: &'a HashMap<Role, QuantTarget>,
        inputs: HashMap<Role, ObservedInput>,
        drift: Option<Matrix>,
    ) -> Self {
        Self { calibration, weights, forms, drift, state: Mutex::new(State { inputs, ..State::default() }) }
    }

    fn model(&self) -> &Description {
        self.weights.description()
    }

    /// Writes those of the block's `roles` that no forward pass has reached, and all roles that a fold has `rescaled`.
    pub fn finish(
        &self,
        roles: impl Iterator<Item = Role>,
        rescaled: impl Iterator<Item = Role>,
        notes: &mut CalibrationFindings,
    ) -> Result<()> {
        let state = &mut *self.state.lock().unwrap();
        let mut targeted: Vec<Role> = roles.filter(|role| self.forms.contains_key(role)).collect();
        // Roles that read one input become neighbours, so that they can share their guidance.
        targeted.sort_by_cached_key(|role| label(self.model().input_owner(*role)));
        for role in targeted.into_iter().chain(rescaled) {
            if !state.written.insert(role) {
                continue;
            }
            let guidance = state
                .take_guidance_for(self.model().input_owner(role))
                .unwrap_or_else(|| self.guidance_from_original(role, state));
            // No forward pass runs this role, so its rounded rows are dropped.
            self.write_role(role, &guidance, &mut state.warnings, &mut drop)?;
            state.latest_guidance = Some((self.model().input_owner(role), guidance));
        }
        notes.add_warnings(self.weights, state.warnings.drain(..));
        Ok(())
    }

    /// Quantizes the head, given its input in the original and, if drift is corrected, in the quantized model.
    pub fn quantize_head(
        &self,
        original: Matrix,
        quantized: Option<Matrix>,
        notes: &mut CalibrationFindings,
    ) -> Result<()> {
        let model = self.model();
        let row_weights = token_weights(&original, None);
        let guidance = match &quantized {
            // A tied head is also the embedding, and so must stay near its own values.
            Some(x) if !model.tied_head => {
                Guidance::with_drift_correction(x, &row_weights, &ActivationStatistics::Input(original))
            }
            _ if self.calibration.method == Method::Gptq => {
                Hessian::new(quantized.as_ref().unwrap_or(&original), &row_weights).into()
            }
            _ => ErrorMetric::diagonal(InputStats::new(&original, &row_weights).column_costs()).into(),
        };
        let mut warnings = Vec::new();
        self.write_role(model.head(), &guidance, &mut warnings, &mut drop)?;
        notes.add_warnings(self.weights, warnings);
        Ok(())
    }

    /// The guidance without drift correction, from the original model's input alone.
    fn guidance_from_original(&self, role: Role, state: &mut State) -> Guidance {
        let method = self.calibration.method;
        let input = state.inputs.remove(&self.model().input_owner(role));
        if method != Method::Rtn {
            state.warn_of_few_tokens(role, input.as_ref().map_or(0, |input| input.stats.tokens));
        }
        let guidance = match (method, input) {
            (Method::Rtn | Method::Smoothquant, _) | (_, None) => {
                let columns = self.model().shape(role).columns;
                ErrorMetric::uniform(columns).into()
            }
            (_, Some(ObservedInput { activations: Some(ActivationStatistics::Input(x)), .. })) => {
                Hessian::new(&x, &token_weights(&x, None)).into()
            }
            (_, Some(input)) => ErrorMetric::diagonal(input.stats.column_costs()).into(),
        };
        state.warn_if_singular(role, &guidance);
        guidance
    }

    /// The guidance with drift correction, for the input `x` that the role gets in the quantized model.
    fn guidance_from_quantized(&self, role: Role, x: &Matrix, routed: Routed, state: &mut State) -> Guidance {
        let mut row_weights = token_weights(x, routed);
        let width = if self.model().ends_block(role) { self.model().hidden } else { x.columns };
        let (mut target, original_tokens) = match state.inputs.remove(&self.model().input_owner(role)) {
            Some(ObservedInput {
                activations: Some(ActivationStatistics::Input(target) | ActivationStatistics::Output(target)),
                routed_tokens,
                ..
            }) => (target, routed_tokens.unwrap_or_default()),
            _ => (Matrix::zeros(0, width), Vec::new()),
        };
        if let Some(routed) = routed {
            let mut aligned = Matrix::zeros(x.rows(), width);
            for ((row, weight), route) in aligned.values.chunks_mut(width).zip(&mut row_weights).zip(routed) {
                match original_tokens.binary_search(&route.token) {
                    Ok(index) => row.copy_from_slice(target.row(index)),
                    // The original sends this token to other experts, so it has no target.
                    Err(_) => *weight = 0.0,
                }
            }
            target = aligned;
        }
        let target = if self.model().ends_block(role) {
            ActivationStatistics::Output(self.add_drift(target, routed))
        } else {
            ActivationStatistics::Input(target)
        };
        let guidance = Guidance::with_drift_correction(x, &row_weights, &target);
        state.warn_of_few_tokens(role, x.rows());
        state.warn_if_singular(role, &guidance);
        guidance
    }

    /// Makes the block's wanted `output` also undo the drift of the stream that it is added to.
    fn add_drift(&self, output: Matrix, routed: Routed) -> Matrix {
        let Some(drift) = &self.drift else { return output };
        output.map_rows(|row, values| {
            let token = routed.map_or(row, |routed| routed[row].token);
            for (value, drift) in values.iter_mut().zip(drift.row(token)) {
                *value += drift;
            }
        })
    }

    /// The largest magnitude among the matrices that read the role's input.
    fn fused_peak(&self, role: Role) -> Result<f32> {
        let mut peak = 0f32;
        let Some(layer) = role.layer() else { return Ok(peak) };
        for sibling in self.model().layer_weights(layer) {
            if self.model().input_owner(sibling) == self.model().input_owner(role) {
                peak = peak.max(Matrix::read_all(self.weights, sibling)?.peak());
            }
        }
        Ok(peak)
    }

    /// Writes the role's bytes, as f32 if it has no target. `on_rows` gets its rounded rows, in order.
    fn write_role(
        &self,
        role: Role,
        guidance: &Guidance,
        warnings: &mut Vec<(WarningKind, Role)>,
        on_rows: &mut dyn FnMut(Matrix),
    ) -> Result<()> {
        let form = self.forms.get(&role).copied().unwrap_or(Format::F32.into());
        let scale_choice = match (self.calibration.method, form.plain) {
            (Method::Rtn | Method::Smoothquant, Some(_)) => ScaleChoice::MinMax,
            _ => ScaleChoice::Search,
        };
        let rows = self.model().shape(role).rows;
        let RoleFile { path, mut file } = self.calibration.work.create_role_file(role)?;
        let span = form.plain.map(|plain| plain.granularity);
        let step = if span == Some(Granularity::Tensor) { rows } else { ROWS_AT_ONCE };
        let shared_peak = if span == Some(Granularity::Fused) { Some(self.fused_peak(role)?) } else { None };
        for first_row in (0..rows).step_by(step) {
            let mut weights = Matrix::read(self.weights, role, first_row..rows.min(first_row + step))?;
            // Floats are only encoded, so the layers that follow must see them unchanged.
            if form.is_quantized() {
                if weights.values.chunks(32).any(|group| group.iter().all(|weight| *weight == 0.0)) {
                    warnings.push((WarningKind::Zeros, role));
                }
                weights = guidance.correct_drift(weights, first_row);
            }
            let bytes = quantize_with_peak(form, &guidance.metric, scale_choice, &mut weights, shared_peak)
                .map_err(|weight| weight.into_problem(&self.weights.name(role), form.format))?;
            file.write_all(&bytes).map_err(Error::io(&path))?;
            on_rows(weights);
        }
        file.sync_data().map_err(Error::io(&path))
    }
}

impl Probe for BlockQuantizer<'_> {
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix> {
        if !self.forms.contains_key(&role) {
            return matmul_by_role(self.weights, role, x);
        }
        let state = &mut *self.state.lock().unwrap();
        let guidance = state
            .take_guidance_for(self.model().input_owner(role))
            .unwrap_or_else(|| self.guidance_from_quantized(role, x, routed, state));
        let mut quantized = Matrix::zeros(0, x.columns);
        self.write_role(role, &guidance, &mut state.warnings, &mut |rows| {
            quantized.values.extend(rows.values)
        })?;
        state.latest_guidance = if self.model().ends_block(role) {
            None
        } else {
            Some((self.model().input_owner(role), guidance))
        };
        state.written.insert(role);
        Ok(matmul_transposed(x, &quantized))
    }
}
