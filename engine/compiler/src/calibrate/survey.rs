//! Measures how much KL each matrix would add in each type.
//!
//! One pass backward, from noise with the spread of the model's own predictions, tells how much an error in each output
//! of each matrix costs at each token. A few rows of each matrix are then rounded in earnest.

use std::collections::{BTreeMap, HashMap};

use enginery_model::{Part, Problem, Result, Role};
use enginery_reference::{Block, Matrix, Numbers, Reference, Rounding, Scale, product_with};

use super::fold::{Fold, multiply};
use super::inputs::{self, Hessian, Input, dot};
use super::work::label;
use super::{Calibration, Method};
use crate::Format;
use crate::quantize::{Effort, Metric, round};

pub const SURVEY_TOKENS: usize = 2048;
const ROWS: usize = 32;
/// Tokens whose logits are held at once.
const HEAD_TOKENS: usize = 512;
/// In the work folder: the result, and how far the way back has come.
const SAVED: &str = "losses";
const BACK: &str = "back";

/// For each role and each type that its rows fit: the mean KL that rounding adds.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Losses(BTreeMap<String, BTreeMap<Format, f64>>);

impl Losses {
    /// Zero for an expert that no token reached.
    pub fn of(&self, role: Role, format: Format) -> f64 {
        self.0.get(&label(role)).and_then(|losses| losses.get(&format)).copied().unwrap_or(0.0)
    }
}

/// The squares of a gradient, summed for each output and for each token.
#[derive(Default)]
struct Stakes {
    outputs: Vec<f32>,
    tokens: Vec<f32>,
}

impl Stakes {
    fn add(&mut self, gradient: &Matrix) {
        self.outputs.resize(gradient.columns, 0.0);
        for row in gradient.values.chunks(gradient.columns) {
            self.outputs.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
            self.tokens.push(dot(row, row));
        }
    }
}

struct Survey<'a> {
    calibration: &'a Calibration<'a>,
    formats: &'a [Format],
    tokens: f64,
    losses: Losses,
}

impl Calibration<'_> {
    /// Goes on from where the work folder ends. `progress` counts eight for a layer: two on the way forward, and six
    /// on the way back.
    pub fn survey(&self, formats: &[Format], progress: &mut dyn FnMut(usize)) -> Result<Losses> {
        if let Some((losses, _)) = self.work.load(SAVED)? {
            return Ok(losses);
        }
        let (model, reference) = (self.weights.description(), Reference::new(self.weights));
        let all: usize = self.windows.iter().map(|ids| ids.len()).sum();
        let windows: Vec<&[u32]> =
            self.windows.iter().copied().step_by(all.div_ceil(SURVEY_TOKENS)).collect();
        let (blocks, tokens) = (2 * model.layers, windows.iter().map(|ids| model.soft_prompt + ids.len()));
        let tokens = tokens.sum::<usize>() as f64;
        let mut survey = Survey { calibration: self, formats, tokens, losses: Losses::default() };

        let resumed = self.work.load::<(usize, Losses)>(BACK)?;
        let resumed = resumed.filter(|((open, _), _)| (0..*open).all(|at| self.work.has(&input(at))));
        let (open, mut gradient) = match resumed.and_then(|(state, mut saved)| Some((state, saved.pop()?))) {
            Some(((open, losses), gradient)) => {
                survey.losses = losses;
                (open, gradient)
            }
            None => {
                let x = self.forward(&windows, progress)?;
                (blocks, reference.last_back(&x, survey.head(&reference, &reference.last(x.clone())?)?)?)
            }
        };
        for at in (0..open).rev() {
            progress(4 * blocks - 3 * (at + 1));
            let Some(x) = self.input(at)? else {
                self.work.remove(&input(at));
                return Err(Problem::new("a file of the calibration is damaged", "build again").into());
            };
            let (layer, block) = block_at(at);
            let folds = Fold::all(model, layer, block);
            gradient =
                reference.block_back((layer, block), (&x, &windows), gradient, &mut |outputs, x| {
                    let stakes = outputs.iter().map(|(role, gradient)| {
                        let mut stakes = Stakes::default();
                        stakes.add(gradient);
                        (*role, stakes)
                    });
                    survey.measure(
                        &stakes.collect::<Vec<_>>(),
                        x,
                        folds.iter().find(|fold| fold.readers.contains(&outputs[0].0)),
                    )
                })?;
            self.work.save(BACK, &(at, &survey.losses), &[&gradient])?;
            self.work.remove(&input(at));
        }
        survey.lookups(&windows, &gradient)?;
        self.work.save(SAVED, &survey.losses, &[])?;
        self.work.remove(BACK);
        Ok(survey.losses)
    }

    /// What the last layer gives. Each block's input is kept for the way back.
    fn forward(&self, windows: &[&[u32]], progress: &mut dyn FnMut(usize)) -> Result<Matrix> {
        let (blocks, reference) = (2 * self.weights.description().layers, Reference::new(self.weights));
        let last = (0..blocks).take_while(|at| self.work.has(&input(*at))).last().unwrap_or(0);
        let (first, mut x) = match self.input(last)? {
            Some(x) => (last, x),
            None => (0, reference.embed(windows)?),
        };
        for at in first..blocks {
            progress(at);
            self.work.save(&input(at), &(), &[&x])?;
            let (layer, block) = block_at(at);
            x = reference.block(layer, block, x, windows)?;
            self.require_finite(&x, layer, block)?;
        }
        Ok(x)
    }

    fn input(&self, at: usize) -> Result<Option<Matrix>> {
        Ok(self.work.load::<()>(&input(at))?.and_then(|(_, mut matrices)| matrices.pop()))
    }
}

fn block_at(at: usize) -> (usize, Block) {
    (at / 2, Block::BOTH[at % 2])
}

fn input(at: usize) -> String {
    format!("input-{at}")
}

impl Survey<'_> {
    /// The gradient of what the head sees.
    fn head(&mut self, reference: &Reference, states: &Matrix) -> Result<Matrix> {
        let model = self.calibration.weights.description();
        if model.embedding.is_some() {
            // The loss is then the squared error of a state of length one.
            return Ok(states.clone().change_rows(|token, row| {
                let size = dot(row, row).max(1e-30).sqrt().recip();
                row.iter_mut().enumerate().for_each(|(column, value)| *value = size * sign(token, column));
            }));
        }
        let (mut gradient, mut stakes) = (Matrix::zeros(0, states.columns), Stakes::default());
        for part in states.values.chunks(HEAD_TOKENS * states.columns) {
            let (first, logits) =
                (gradient.rows(), Matrix { values: reference.logits(part)?, columns: model.vocabulary });
            let noise = logits.change_rows(|token, row| noise(first + token, row, model.caps.logits));
            let noise = noise.scaled(1.0 / model.scales.logits.unwrap_or(1.0));
            stakes.add(&noise);
            let part = Matrix { values: part.to_vec(), columns: states.columns };
            gradient
                .values
                .extend(reference.back(&[(model.head(), &noise)], &part, &mut |_, _| Ok(()))?.values);
        }
        self.measure(&[(model.head(), stakes)], states, None)?;
        Ok(gradient)
    }

    fn measure(&mut self, readers: &[(Role, Stakes)], x: &Matrix, fold: Option<&Fold>) -> Result<()> {
        let Calibration { weights, method, .. } = *self.calibration;
        if readers[0].0.part() == Some(Part::Router) {
            return Ok(());
        }
        let (mut x, shares) = (x.clone(), inputs::shares(x, None));
        let mut input = Input::of(&x, &shares, method == Method::Awq);
        let forms: HashMap<_, _> =
            readers.iter().map(|(role, _)| (*role, Format::Iq4Nl.fitting(x.columns).into())).collect();
        let scales = fold.map(|fold| self.calibration.scales(fold, &input, &forms)).transpose()?.flatten();
        let scales = scales.unwrap_or(vec![1.0; x.columns]);
        inputs::divide(&mut x, &scales);
        input.divide(&scales);
        let metric = match method {
            Method::Gptq => {
                // Half of the tokens are unseen, so that the gain of feedback is not overrated.
                let seen = Matrix::of_rows(
                    x.columns,
                    x.values
                        .chunks(x.columns)
                        .enumerate()
                        .filter(|(token, _)| token / 64 % 2 == 0)
                        .map(|(_, row)| row),
                );
                Hessian::of(&seen, &inputs::shares(&seen, None)).metric
            }
            Method::Awq => Metric::diagonal(input.costs()),
            Method::Rtn | Method::Smoothquant => Metric::even(x.columns),
        };
        let mut noises = HashMap::new();
        for (role, stakes) in readers {
            let (mut rows, mut counts) = self.sample(*role, &stakes.outputs)?;
            multiply(&mut rows.values, &scales);
            counts
                .iter_mut()
                .for_each(|count| *count /= stakes.outputs.iter().sum::<f32>().max(f32::MIN_POSITIVE));
            let tied = (*role == Role::Embedding).then(|| label(*role));
            for &format in
                self.formats.iter().filter(|format| x.columns.is_multiple_of(format.block_weights()))
            {
                let mut rounded = rows.clone();
                round(format.into(), &metric, Effort::Search, &mut rounded)
                    .map_err(|unfit| unfit.problem(&weights.name(*role), format))?;
                let errors = rounded.clone().join(&rows, |a, b| a - b);
                if let Some(label) = &tied {
                    // For the lookups: how much feedback has raised the errors themselves.
                    let share = dot(&errors.values, &errors.values)
                        / dot(&rows.values, &rows.values).max(f32::MIN_POSITIVE);
                    self.losses.0.entry(format!("{label}-error")).or_default().insert(format, share.into());
                }
                let mut outputs = product_with(&x, &errors);
                // ggml's kernels round the input of a quantized matrix too.
                if let block @ 2.. = format.block_weights() {
                    let rounding = Rounding { numbers: Numbers::Int8, scale: Scale::Block(block) };
                    let noise = noises
                        .entry(block)
                        .or_insert_with(|| rounding.apply(x.clone()).join(&x, |a, b| a - b));
                    outputs = outputs.plus(&product_with(noise, &rounded));
                }
                let tokens = outputs.values.chunks(outputs.columns).zip(&stakes.tokens);
                let losses = tokens.map(|(errors, stake)| {
                    f64::from(
                        stake
                            * errors
                                .iter()
                                .zip(&counts)
                                .map(|(error, count)| count * error * error)
                                .sum::<f32>(),
                    )
                });
                self.add(*role, format, losses.sum())?;
            }
        }
        Ok(())
    }

    /// Rows drawn in proportion to what is at stake in them, each with the sum of the stakes that it stands for.
    fn sample(&self, role: Role, stakes: &[f32]) -> Result<(Matrix, Vec<f32>)> {
        let weights = self.calibration.weights;
        let (count, width) = weights.description().shape(role);
        let mut squares = Vec::new();
        for first in (0..count).step_by(4096) {
            squares.extend(
                Matrix::read(weights, role, first..count.min(first + 4096))?
                    .values
                    .chunks(width)
                    .map(|row| dot(row, row)),
            );
        }
        let ends = squares.iter().zip(stakes).scan(0.0, |end, (square, stake)| {
            *end += f64::from(square * stake);
            Some(*end)
        });
        let ends: Vec<f64> = ends.collect();
        let (step, mut rows, mut counts) =
            (ends[count - 1] / ROWS as f64, Matrix::zeros(ROWS, width), Vec::new());
        for (index, out) in rows.values.chunks_mut(width).enumerate() {
            let row = ends.partition_point(|end| *end < (index as f64 + 0.5) * step).min(count - 1);
            weights.read(role, row, out)?;
            counts.push(step as f32 / squares[row].max(f32::MIN_POSITIVE));
        }
        Ok((rows, counts))
    }

    /// Adds what the embedding's errors cost where its rows are looked up.
    fn lookups(&mut self, windows: &[&[u32]], gradient: &Matrix) -> Result<()> {
        let (weights, model) = (self.calibration.weights, self.calibration.weights.description());
        let entering = Reference::new(weights).embed(windows)?;
        let stake = |token| {
            f64::from(
                dot(gradient.row(token), gradient.row(token)) * dot(entering.row(token), entering.row(token)),
            )
        };
        let stake = (0..gradient.rows()).map(stake).sum::<f64>() / model.hidden as f64;
        let (rows, _) = self.sample(Role::Embedding, &vec![1.0; model.vocabulary])?;
        let fed = self.losses.0.remove(&format!("{}-error", label(Role::Embedding))).unwrap_or_default();
        for &format in
            self.formats.iter().filter(|format| model.hidden.is_multiple_of(format.block_weights()))
        {
            let mut rounded = rows.clone();
            let name = weights.name(Role::Embedding);
            round(format.into(), &Metric::even(model.hidden), Effort::Search, &mut rounded)
                .map_err(|unfit| unfit.problem(&name, format))?;
            let errors = rounded.join(&rows, |a, b| a - b).values;
            let plain = dot(&errors, &errors) / dot(&rows.values, &rows.values).max(f32::MIN_POSITIVE);
            self.add(Role::Embedding, format, stake * fed.get(&format).copied().unwrap_or(plain.into()))?;
        }
        Ok(())
    }

    fn add(&mut self, role: Role, format: Format, sum: f64) -> Result<()> {
        if !sum.is_finite() {
            let place = self.calibration.weights.place(role);
            let message = format!("the survey of {place} gives NaN or infinity");
            return Err(
                Problem::new(message, "check the checkpoint, or name a type in place of `auto`").into()
            );
        }
        *self.losses.0.entry(label(role)).or_default().entry(format).or_default() +=
            sum / (2.0 * self.tokens);
        Ok(())
    }
}

/// Replaces logits with a gradient whose covariance is their Fisher matrix.
fn noise(token: usize, logits: &mut [f32], cap: Option<f64>) {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let mut roots: Vec<f32> = logits.iter().map(|logit| ((logit - peak) / 2.0).exp()).collect();
    let length = dot(&roots, &roots).sqrt();
    roots.iter_mut().for_each(|root| *root /= length);
    let shift: f32 = roots.iter().enumerate().map(|(column, root)| root * sign(token, column)).sum();
    for (column, (logit, root)) in logits.iter_mut().zip(roots).enumerate() {
        let slope = cap.map_or(1.0, |cap| 1.0 - (*logit / cap as f32).powi(2));
        *logit = slope * root * (sign(token, column) - root * shift);
    }
}

/// A coin that always falls the same way for one token and column.
fn sign(token: usize, column: usize) -> f32 {
    let mixed = ((token as u64) << 32 | column as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    if (mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 63 == 0 { 1.0 } else { -1.0 }
}
