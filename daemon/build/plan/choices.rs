//! From a spec's `quantization` and a checkpoint to the types and the method of a recipe.

use bytesize::ByteSize;
use enginery_compiler::calibrate::{self, Method, Sample};
use enginery_compiler::gguf::{Blueprint, Stack, Types};
use enginery_compiler::quantize::{Plain, Span};
use enginery_compiler::{Format, Precision, allocate};
use enginery_model::text::Text;
use enginery_model::{Layout, Problem, Role, Storage, Summary, digest};
use wildmatch::WildMatch;

use super::load::{load, memory};
use crate::build::recipe::{Goal, Tuning};
use crate::spec::quantization::size;
use crate::spec::{Job, excerpt};

const ALPHA: f32 = 0.5;

#[derive(Debug, Clone, Default)]
pub struct Choices {
    /// `None` for a ready GGUF.
    pub precision: Option<Precision>,
    /// Whether LongRoPE's long factors are taken.
    pub long_context: bool,
    pub types: Types,
    pub tuning: Option<Tuning>,
    /// The calibration's token ids.
    pub windows: Vec<Vec<u32>>,
}

pub struct Chooser<'a> {
    pub job: &'a Job,
    pub layout: &'a Layout,
    pub text: &'a Text,
    /// How most of a quantized checkpoint is held.
    pub stored: Option<Storage>,
    /// In place of the built-in calibration text.
    pub samples: Option<&'a [Sample]>,
}

impl Choices {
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
        choices.types = self.types(&stacks)?;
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
            (true, Some((key, beside, room))) => {
                let least = all_at(&|stack| allocate::smallest(stack.columns))?.bytes();
                if room < least {
                    let needed = (least + beside).div_ceil(1 << 20);
                    let cause = format!(
                        "leaves {} for the weights, but they take at least {}",
                        ByteSize(room),
                        ByteSize(least)
                    );
                    return Err(vec![self.problem(key, &cause, &format!("set it to {needed}MiB or more"))]);
                }
                (Some(Goal::Size(room)), all_at(&|_| Format::F16)?)
            }
        };
        if method != Method::Rtn || goal.is_some() {
            choices.windows = self.windows()?;
        }
        warnings.extend(self.warnings(plain, is_tuned));
        choices.tuning = is_tuned.then(|| Tuning {
            method,
            plain,
            alpha: (method == Method::Smoothquant).then(|| asked.alpha.unwrap_or(ALPHA)),
            corrects_drift: method == Method::Gptq && asked.correct_drift.unwrap_or(plain.is_none()),
            text: (!choices.windows.is_empty()).then(|| digest::of_value(&choices.windows)),
            goal,
        });
        Ok((choices, largest))
    }

    fn problem(&self, key: &str, cause: &str, hint: &str) -> Problem {
        self.job.place_of(key).problem(format!("`{key}` {cause}"), hint)
    }

    /// The key that limits the size most, what it covers beside the weights, and what it leaves for them.
    fn room(&self, model: &Summary) -> Option<(&'static str, u64, u64)> {
        let (spec, beside) = (&self.job.spec, memory(model, 0, load(self.job, model, "", &mut Vec::new())).1);
        let keys = [
            ("quantization.max_size", &spec.quantization.max_size, 0),
            ("target.memory", &spec.target.memory, beside),
        ];
        let rooms = keys.into_iter().filter_map(|(key, text, beside)| {
            Some((key, beside, size(text.as_ref()?)?.saturating_sub(beside)))
        });
        rooms.min_by_key(|(.., room)| *room)
    }

    /// What `lm_head`, `embedding` and `rules` say, in that order.
    fn types(&self, stacks: &[Stack]) -> Result<Types, Vec<Problem>> {
        let (model, asked) = (&self.layout.description, &self.job.spec.quantization);
        let (mut types, mut problems) = (Types::new(), Vec::new());
        for (key, weights, role) in
            [("lm_head", asked.lm_head, model.head()), ("embedding", asked.embedding, Role::Embedding)]
        {
            let Some(format) = weights.map(|weights| weights.format()) else { continue };
            let stack = stacks
                .iter()
                .find(|stack| stack.roles == [role] && (key == "embedding" || model.embedding.is_none()));
            let key = &format!("quantization.{key}");
            match stack.map(|stack| types.insert(stack.name.clone(), format)) {
                None => problems.push(self.problem(key, "has no effect on an embedding model", "remove it")),
                Some(Some(other)) if other != format => problems.push(self.problem(
                    key,
                    "differs from `lm_head`, but this model has one tensor for both",
                    "remove one of the two",
                )),
                Some(_) => {}
            }
        }
        let module = |name: String| name.strip_suffix(".weight").map_or(name.clone(), String::from);
        let names = |stack: &Stack| -> Vec<String> {
            let names = stack.roles.iter().map(|role| self.layout.name(*role)).chain([stack.name.clone()]);
            names.flat_map(|name| [module(name.clone()), name]).collect()
        };
        let named: Vec<_> =
            stacks.iter().filter(|_| !asked.rules.is_empty()).map(|stack| (stack, names(stack))).collect();
        for (index, rule) in asked.rules.iter().enumerate() {
            let (pattern, before) = (WildMatch::new(&rule.pattern), types.len());
            let matching: Vec<_> =
                named.iter().filter(|(_, names)| names.iter().any(|name| pattern.matches(name))).collect();
            for (stack, _) in &matching {
                types.entry(stack.name.clone()).or_insert(rule.weights.format());
            }
            if types.len() == before {
                let examples = named
                    .iter()
                    .skip(1)
                    .take(7)
                    .map(|(_, names)| names[0].as_str())
                    .collect::<Vec<_>>()
                    .join(", ");
                let (cause, hint) = match matching.is_empty() {
                    true => (
                        "matches no matrix",
                        format!("a pattern must match a whole name, such as {examples}"),
                    ),
                    false => (
                        "matches only matrices that have a type already",
                        "the first rule that matches counts; put this one first".into(),
                    ),
                };
                problems.push(self.problem(
                    &format!("quantization.rules[{index}]"),
                    &format!("(`{}`) {cause}", excerpt(&rule.pattern)),
                    &hint,
                ));
            }
        }
        if problems.is_empty() { Ok(types) } else { Err(problems) }
    }

    fn windows(&self) -> Result<Vec<Vec<u32>>, Vec<Problem>> {
        let (model, key) = (&self.layout.description, "quantization.calibration");
        let tokens = self.job.spec.quantization.calibration.as_ref().and_then(|own| own.tokens);
        let (samples, what) = match self.samples {
            Some(samples) => (samples, "names a text that cannot be used"),
            None => (&calibrate::built_in(self.text)[..], "asks too much of the built-in text"),
        };
        let positions = model.positions.saturating_sub(model.soft_prompt);
        let windows = calibrate::windows(self.text, samples, tokens, positions, model.embedding.is_some());
        windows.map_err(|Problem { message, hint }| {
            vec![self.problem(key, &format!("{what}: {message}"), &hint)]
        })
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
