//! Rounds the matrices of one block. To make up for drift, it stands in the forward pass, and rounds each matrix when its turn
//! comes, on the input that the rounded model gives it.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::ops::Range;
use std::sync::Mutex;

use enginery_model::{Error, Result, Role, Weights};
use enginery_reference::{Matrix, Probe, Routed, moments, product_of, product_with};

use super::inputs::{self, Hessian, Input, dot};
use super::notes::{Note, Notes};
use super::witness::Seen;
use super::work::label;
use super::{Calibration, Method};
use crate::Format;
use crate::quantize::{Effort, Form, Metric, Span, round_within};

/// Rows that are rounded at once.
const ROWS: usize = 2048;
/// An expert with fewer tokens gets a warning.
const FEW_TOKENS: usize = 32;
/// Making up for drift moves no row by more than this share of its length. The gate relies on it.
const MAX_MOVE: f32 = 0.25;
/// The share of the drift that is made up for. The rest is likelier to be noise of this text.
const STRENGTH: f32 = 0.8;

pub struct Rounder<'a> {
    calibration: &'a Calibration<'a>,
    weights: &'a dyn Weights,
    forms: &'a HashMap<Role, Form>,
    /// The original's residual stream less the rounded model's, in units of the block's output.
    drift: Option<Matrix>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seen: HashMap<Role, Seen>,
    /// That of the latest site, which the next role may share.
    guide: Option<(Role, Guide)>,
    done: HashSet<Role>,
    notes: Vec<(Note, Role)>,
}

struct Guide {
    metric: Metric,
    steering: Option<Steering>,
}

/// With `H = XᵀX` of the rounded model's inputs, and `F` and `Y` the original's inputs and the outputs wanted.
enum Steering {
    /// `XᵀF - H`.
    Inputs(Matrix),
    /// `YᵀX`, and `H`.
    Outputs(Matrix, Matrix),
}

impl<'a> Rounder<'a> {
    pub fn new(
        calibration: &'a Calibration,
        weights: &'a dyn Weights,
        forms: &'a HashMap<Role, Form>,
        seen: HashMap<Role, Seen>,
        drift: Option<Matrix>,
    ) -> Self {
        Self { calibration, weights, forms, drift, state: Mutex::new(State { seen, ..State::default() }) }
    }

    /// Rounds those of the block's `roles` that no forward pass has reached, and keeps all that a fold has `changed`.
    pub fn finish(
        &self,
        roles: impl Iterator<Item = Role>,
        changed: impl Iterator<Item = Role>,
        notes: &mut Notes,
    ) -> Result<()> {
        let state = &mut *self.state.lock().unwrap();
        let mut rounded: Vec<Role> = roles.filter(|role| self.forms.contains_key(role)).collect();
        // Neighbours share a guide.
        rounded.sort_by_cached_key(|role| label(inputs::site(*role)));
        for role in rounded.into_iter().chain(changed) {
            if state.done.insert(role) {
                let site = inputs::site(role);
                let shared = state.guide.take().filter(|(other, _)| *other == site);
                let (_, guide) = shared.unwrap_or_else(|| (site, self.unsteered(role, state).into()));
                self.round(role, &guide, &mut state.notes, &mut drop)?;
                state.guide = Some((site, guide));
            }
        }
        notes.add(self.weights, state.notes.drain(..));
        Ok(())
    }

    /// From the original's inputs alone.
    fn unsteered(&self, role: Role, state: &mut State) -> Metric {
        let (method, seen) = (self.calibration.method, state.seen.remove(&inputs::site(role)));
        if method != Method::Rtn {
            state.notes.extend(starved(role, seen.as_ref().map_or(0, |seen| seen.input.tokens)));
        }
        match seen.filter(|_| matches!(method, Method::Awq | Method::Gptq)) {
            Some(Seen { kept: Some(x), is_output: false, .. }) => {
                let Hessian { metric, is_singular, .. } = Hessian::of(&x, &inputs::shares(&x, None));
                state.notes.extend(singular(role, is_singular));
                metric
            }
            Some(seen) => Metric::diagonal(seen.input.costs()),
            None => Metric::even(self.weights.description().shape(role).1),
        }
    }

    /// From what the head sees in the original and, for `gptq`, in the rounded model.
    pub fn head(&self, original: Matrix, rounded: Option<Matrix>, notes: &mut Notes) -> Result<()> {
        let (model, shares) = (self.weights.description(), inputs::shares(&original, None));
        let guide = match rounded {
            // A tied head is also looked up, and must stay near its own values.
            Some(x) if !model.tied_head => steered(&x, &shares, &original, false).0,
            _ if self.calibration.method == Method::Gptq => {
                Hessian::of(rounded.as_ref().unwrap_or(&original), &shares).metric.into()
            }
            _ => Metric::diagonal(Input::of(&original, &shares, false).costs()).into(),
        };
        let mut found = Vec::new();
        self.round(model.head(), &guide, &mut found, &mut drop)?;
        notes.add(self.weights, found);
        Ok(())
    }

    fn guide(&self, role: Role, x: &Matrix, routed: Routed, state: &mut State) -> Guide {
        let mut shares = inputs::shares(x, routed);
        let (target, tokens) =
            state.seen.remove(&inputs::site(role)).map_or((None, None), |seen| (seen.kept, seen.tokens));
        let is_last = inputs::is_last(role);
        let width = if is_last { self.weights.description().hidden } else { x.columns };
        let mut target = target.unwrap_or(Matrix::zeros(0, width));
        if let Some(routed) = routed {
            // A token that the original sends elsewhere has no target.
            let (tokens, mut rows) = (tokens.unwrap_or_default(), Matrix::zeros(x.rows(), width));
            for ((row, share), (token, _)) in rows.values.chunks_mut(width).zip(&mut shares).zip(routed) {
                match tokens.binary_search(token) {
                    Ok(at) => row.copy_from_slice(target.row(at)),
                    Err(_) => *share = 0.0,
                }
            }
            target = rows;
        }
        if let Some(drift) = self.drift.as_ref().filter(|_| is_last) {
            target = target.change_rows(|row, values| {
                let drift = drift.row(routed.map_or(row, |routed| routed[row].0));
                values.iter_mut().zip(drift).for_each(|(value, drift)| *value += drift);
            });
        }
        let (guide, is_singular) = steered(x, &shares, &target, is_last);
        state.notes.extend(starved(role, x.rows()).or(singular(role, is_singular)));
        guide
    }

    /// The largest magnitude among the matrices that read the role's input.
    fn fused_peak(&self, role: Role) -> Result<f32> {
        let model = self.weights.description();
        let neighbours = role.layer().into_iter().flat_map(|layer| model.layer_weights(layer));
        let mut fused = neighbours.filter(|other| inputs::site(*other) == inputs::site(role));
        fused.try_fold(0.0, |peak: f32, role| {
            Ok(peak.max(Matrix::read(self.weights, role, 0..model.shape(role).0)?.peak()))
        })
    }

    /// Writes the role's bytes. `hear` gets its rounded rows.
    fn round(
        &self,
        role: Role,
        guide: &Guide,
        notes: &mut Vec<(Note, Role)>,
        hear: &mut dyn FnMut(Matrix),
    ) -> Result<()> {
        let form = self.forms.get(&role).copied().unwrap_or(Format::F32.into());
        let effort = match (self.calibration.method, form.plain) {
            (Method::Rtn | Method::Smoothquant, Some(_)) => Effort::Cover,
            _ => Effort::Search,
        };
        let (rows, (path, mut file)) =
            (self.weights.description().shape(role).0, self.calibration.work.create(role)?);
        let step = if form.plain.is_some_and(|plain| plain.span == Span::Tensor) { rows } else { ROWS };
        let peak = form
            .plain
            .filter(|plain| plain.span == Span::Fused)
            .map(|_| self.fused_peak(role))
            .transpose()?;
        for first in (0..rows).step_by(step) {
            let range = first..rows.min(first + step);
            let mut weights = Matrix::read(self.weights, role, range.clone())?;
            if form.rounds() && weights.values.chunks(32).any(|group| group.iter().all(|x| *x == 0.0)) {
                notes.push((Note::Zeros, role));
            }
            // Floats are only encoded, so what follows must see them as they were.
            if form.rounds() {
                weights = guide.steer(weights, range);
            }
            let bytes = round_within(form, &guide.metric, effort, &mut weights, peak);
            let bytes = bytes.map_err(|unfit| unfit.problem(&self.weights.name(role), form.format))?;
            file.write_all(&bytes).map_err(Error::io(&path))?;
            hear(weights);
        }
        file.sync_data().map_err(Error::io(&path))
    }
}

impl Probe for Rounder<'_> {
    fn product(&self, role: Role, x: &Matrix, routed: Routed) -> Result<Matrix> {
        if !self.forms.contains_key(&role) {
            return product_of(self.weights, role, x);
        }
        let (state, site) = (&mut *self.state.lock().unwrap(), inputs::site(role));
        let shared = state.guide.take().filter(|(other, _)| *other == site);
        let (_, guide) = shared.unwrap_or_else(|| (site, self.guide(role, x, routed, state)));
        let mut rounded = Matrix::zeros(0, x.columns);
        self.round(role, &guide, &mut state.notes, &mut |rows| rounded.values.extend(rows.values))?;
        state.guide = (!inputs::is_last(role)).then_some((site, guide));
        state.done.insert(role);
        Ok(product_with(x, &rounded))
    }
}

/// Also tells whether the Hessian is singular.
fn steered(x: &Matrix, shares: &[f32], target: &Matrix, is_output: bool) -> (Guide, bool) {
    let Hessian { moments: own, metric, is_singular } = Hessian::of(x, shares);
    let steering = match is_output {
        true => Steering::Outputs(moments(target, x, shares), own),
        false => Steering::Inputs(moments(x, target, shares).join(&own, |a, b| a - b)),
    };
    (Guide { metric, steering: Some(steering) }, is_singular)
}

fn starved(role: Role, tokens: usize) -> Option<(Note, Role)> {
    let note = if tokens == 0 { Note::NoTokens } else { Note::FewTokens };
    (matches!(role, Role::Expert { .. }) && tokens < FEW_TOKENS && inputs::is_last(role))
        .then_some((note, role))
}

/// An expert has a warning of its own for too few tokens.
fn singular(role: Role, is_singular: bool) -> Option<(Note, Role)> {
    (is_singular && !matches!(role, Role::Expert { .. })).then_some((Note::Singular, role))
}

impl From<Metric> for Guide {
    fn from(metric: Metric) -> Self {
        Self { metric, steering: None }
    }
}

impl Guide {
    /// Moves these rows toward those that would give the original's outputs from the rounded model's inputs.
    fn steer(&self, weights: Matrix, rows: Range<usize>) -> Matrix {
        let mut change = match &self.steering {
            None => return weights,
            Some(Steering::Inputs(difference)) => product_with(&weights, difference),
            Some(Steering::Outputs(wanted, own)) => product_with(&weights, own).change_rows(|row, values| {
                values
                    .iter_mut()
                    .zip(wanted.row(rows.start + row))
                    .for_each(|(value, wanted)| *value = wanted - *value);
            }),
        };
        self.metric.solve(&mut change);
        weights.change_rows(|row, values| {
            let change = change.row(row);
            let share = (MAX_MOVE * (dot(values, values) / dot(change, change)).sqrt()).min(STRENGTH);
            values.iter_mut().zip(change).for_each(|(value, change)| *value += share * change);
        })
    }
}
