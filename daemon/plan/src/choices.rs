//! From a spec's `quantization` and a checkpoint to the types and the method of a recipe.

use bytesize::ByteSize;
use enginery_artifact::export::Export;
use enginery_artifact::{Goal, Tuning};
use enginery_base::error::Result;
use enginery_compiler::allocate;
use enginery_compiler::calibrate::{self, Method, Sample};
use enginery_compiler::gguf::{Blueprint, Stack, Types};
use enginery_compiler::quantize::{Plain, Span};
use enginery_compiler::{Format, Precision};
use enginery_model::text::Text;
use enginery_model::{Layout, Problem, Role, Storage, Summary, digest};
use enginery_spec::Job;
use enginery_spec::quantization::size;

use crate::aim::Aim;
use crate::embedded;
use crate::layout::Rank;
use crate::load::SMALLER_CACHE;

const ALPHA: f32 = 0.5;
/// A text with fewer gets a warning, unless the spec asks for so few.
const FEW_TOKENS: usize = 512;

#[derive(Debug, Clone, Default)]
pub struct Choices {
    /// The embedded runtime's weights come from a checkpoint that is quantized already.
    pub from_quantized: bool,
    /// `None` for a ready GGUF, and for an export.
    pub precision: Option<Precision>,
    /// Whether LongRoPE's long factors are taken.
    pub long_context: bool,
    /// As in the recipe.
    pub derives_text: bool,
    pub types: Types,
    pub tuning: Option<Tuning>,
    /// The calibration's token ids.
    pub windows: Vec<Vec<u32>>,
    /// With what each of its ranks needs.
    pub export: Option<(Export, Vec<Rank>)>,
}

pub struct Chooser<'a> {
    pub job: &'a Job,
    pub aim: &'a Aim<'a>,
    pub layout: &'a Layout,
    pub text: &'a Text,
    /// How most of a quantized checkpoint is held.
    pub stored: Option<Storage>,
    /// In place of the built-in calibration text.
    pub samples: Option<&'a [Sample]>,
}

impl Choices {
    pub fn is_compiled(&self) -> bool {
        self.precision.is_some() || self.export.is_some()
    }

    pub fn goal(&self) -> Option<&Goal> {
        self.tuning.as_ref()?.goal.as_ref()
    }

    pub fn tokens(&self) -> usize {
        self.windows.iter().map(Vec::len).sum()
    }
}

impl Chooser<'_> {
    /// For `weights: auto`, the blueprint is the largest that it may choose.
    pub fn choose(&self, warnings: &mut Vec<String>) -> Result<(Choices, Blueprint), Vec<Problem>> {
        let (model, asked) = (&self.layout.description, &self.job.spec.quantization);
        let (method, plain) =
            (asked.method(self.stored.is_none() && model.embedding.is_none()), asked.plain());
        let is_tuned = method != Method::Rtn || plain.is_some() || asked.is_auto();
        let head =
            self.layout.storage(if model.embedding.is_some() { Role::Embedding } else { model.head() });
        let precision = match plain.and_then(Plain::holder) {
            Some(holder) => Precision::new(holder),
            None => Precision::choose(self.job.request(), self.stored.filter(|_| !is_tuned), head),
        }
        .suiting(model);
        let blueprint = |types: &Types| {
            Blueprint::of(model, self.text, (precision, types), &|role| self.layout.storage(role))
                .map_err(|problem| vec![problem])
        };
        let usual = blueprint(&Types::new())?;
        let (stacks, mut choices) =
            (usual.stacks(), Choices { precision: Some(precision), ..Choices::default() });
        choices.from_quantized = self.stored.is_some();
        choices.types = self.types(&stacks, warnings)?;
        let is_free = |stack: &Stack| {
            stack.roles[0].layer().is_some()
                && stack.format.bits() < 16
                && !choices.types.contains_key(&stack.name)
        };
        if plain.is_some() && !stacks.iter().any(is_free) {
            let cause = "has plain groups or channels, but no matrix of a layer is left for them";
            return Err(vec![self.problem(
                "quantization",
                cause,
                "`rules` give ggml's own blocks, and rows must divide by 32",
            )]);
        }
        let all_at = |format: &dyn Fn(&Stack) -> Format| {
            blueprint(
                &stacks
                    .iter()
                    .map(|stack| (stack.name.clone(), format(stack)))
                    .chain(choices.types.clone())
                    .collect(),
            )
        };
        let (goal, largest) = match (asked.is_auto(), self.room(&model.into())) {
            (false, _) if choices.types.is_empty() => (None, usual),
            (false, _) => (None, blueprint(&choices.types)?),
            (true, None) => (Some(Goal::Gate(String::new())), all_at(&|_| Format::F16)?),
            (true, Some((key, room))) => {
                let least = all_at(&|stack| allocate::smallest(stack.columns))?.bytes();
                if room < least {
                    let is_memory = key == "target.memory";
                    let needed = if is_memory {
                        embedded::least_memory(self.job, self.aim.hardware, &model.into(), least)
                    } else {
                        least
                    };
                    let needed = needed.div_ceil(1 << 20);
                    let cause = format!(
                        "leaves {} for the weights, but they take at least {}",
                        ByteSize(room),
                        ByteSize(least)
                    );
                    let or = if is_memory { format!(", or {SMALLER_CACHE}") } else { String::new() };
                    return Err(vec![self.problem(
                        key,
                        &cause,
                        &format!("set it to {needed}MiB or more{or}"),
                    )]);
                }
                (Some(Goal::Size(room)), all_at(&|_| Format::F16)?)
            }
        };
        if method != Method::Rtn || goal.is_some() {
            choices.windows = self.windows()?;
            warnings.extend(self.text_warnings(choices.tokens()));
        }
        warnings.extend(self.warnings(plain, is_tuned));
        choices.tuning = is_tuned.then(|| self.tuning(method, plain, &choices.windows, goal));
        Ok((choices, largest))
    }

    pub(super) fn tuning(
        &self,
        method: Method,
        plain: Option<Plain>,
        windows: &[Vec<u32>],
        goal: Option<Goal>,
    ) -> Tuning {
        let asked = &self.job.spec.quantization;
        Tuning {
            method,
            plain,
            alpha: (method == Method::Smoothquant).then(|| asked.alpha.unwrap_or(ALPHA)),
            corrects_drift: method == Method::Gptq && asked.correct_drift.unwrap_or(plain.is_none()),
            text: (!windows.is_empty()).then(|| digest::of_value(&windows)),
            goal,
        }
    }

    pub(super) fn problem(&self, key: &str, cause: &str, hint: &str) -> Problem {
        self.job.refusal(key, cause, hint)
    }

    /// The key that limits the size most, and what it leaves for the weights.
    fn room(&self, model: &Summary) -> Option<(&'static str, u64)> {
        let given = |text: &Option<String>| size(text.as_ref()?);
        let by_size = given(&self.job.spec.quantization.max_size).map(|room| ("quantization.max_size", room));
        let by_memory = given(&self.job.spec.target.memory)
            .map(|memory| ("target.memory", embedded::room(self.job, self.aim.hardware, model, memory)));
        by_size.into_iter().chain(by_memory).min_by_key(|(_, room)| *room)
    }

    fn asked_tokens(&self) -> Option<usize> {
        self.job.spec.quantization.calibration.as_ref()?.tokens
    }

    pub(super) fn windows(&self) -> Result<Vec<Vec<u32>>, Vec<Problem>> {
        let model = &self.layout.description;
        let samples = match self.samples {
            Some(samples) => samples,
            None => &calibrate::built_in(self.text),
        };
        let (positions, embeds) =
            (model.positions.saturating_sub(model.soft_prompt), model.embedding.is_some());
        let windows = calibrate::windows(self.text, samples, self.asked_tokens(), positions, embeds);
        windows.map_err(|Problem { message, hint }| {
            let cause = format!("names a text that cannot be used: {message}");
            vec![self.problem("quantization.calibration", &cause, &hint)]
        })
    }

    pub(super) fn text_warnings(&self, tokens: usize) -> impl Iterator<Item = String> {
        let short = match self.asked_tokens() {
            Some(asked) => (tokens < asked).then(|| format!("not the {asked} of `calibration.tokens`")),
            None => (tokens < FEW_TOKENS).then(|| "and thousands would give a closer engine".into()),
        };
        let (spec, gate) = (&self.job.spec, self.job.gate_text.as_deref().map(str::trim));
        let file = spec.quantization.calibration.as_ref().and_then(|own| own.file.as_ref());
        let is_seen = gate.is_some_and(|gate| {
            let has_it = |sample: &Sample| matches!(sample, Sample::Text(text) if text.contains(gate));
            file == spec.validate.file.as_ref()
                || self.samples.is_some_and(|samples| samples.iter().any(has_it))
        });
        let seen = "the calibration text holds `validate.file`, so the gate's figures will be better than on new text";
        let short = short.map(|rest| format!("the calibration text has only {tokens} tokens, {rest}"));
        short.into_iter().chain(is_seen.then(|| seen.into()))
    }

    fn warnings(&self, plain: Option<Plain>, is_tuned: bool) -> Vec<String> {
        let held = plain.filter(|plain| plain.span != Span::Group(32)).and_then(Plain::holder).map(|holder| {
            format!("the groups are stored in {holder}, which repeats their scale every 32 weights: the file is no smaller for them")
        });
        let others = [
            (
                self.job.spec.quantization.rounds_activations(),
                "the embedded runtime scales each 32 activations of a token apart, which is finer than `per_token`",
            ),
            (
                is_tuned && self.stored.is_some(),
                "the checkpoint is quantized already, and is rounded a second time",
            ),
        ];
        held.into_iter()
            .chain(others.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.into()))
            .collect()
    }
}

/// How many engines are tried for the smallest that passes, and how much of its limits one must use to end the search.
pub const ROUNDS: usize = 4;
