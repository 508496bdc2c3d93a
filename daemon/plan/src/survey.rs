//! What an engine will hold, from each kind of input.

use std::collections::BTreeMap;

use enginery_artifact::{Contents, Goal, Types, hundredths};
use enginery_base::error::{Error, Result};
use enginery_compiler::gguf::{self, Blueprint, Ready, Stack};
use enginery_compiler::{Format, Request};
use enginery_gate::Limits;
use enginery_model::files::CONFIG;
use enginery_model::header::gguf::Table;
use enginery_model::text::{Template, Templates, Text};
use enginery_model::{Changes, Description, Layout, Parts, Problem, RopeScaling, Storage, Summary};
use enginery_runtime::ggml::Type;
use enginery_runtime::llama::Model;
use enginery_spec::Job;
use serde_json::json;

use crate::load::sequence_length;
use crate::prebuilt::Prebuilt;
use crate::sources::{Sources, within};
use crate::{Aim, Choices, Chooser, context, derived_text};

/// All that a plan learns from its input.
pub struct Survey {
    pub contents: Contents,
    pub choices: Choices,
    /// `None` where only the runtime can read the tokenizer.
    pub text: Option<Text>,
    /// The bits of the engine's weights, and those of the coarsest rounding between the reference and them.
    pub bits: (u32, u32),
    pub reference: Option<Summary>,
    pub warnings: Vec<String>,
}

/// The bits whose default limits suit the rounding of the stacks that `count`. A type that holds a sixteenth of the
/// weights counts as a bit more, and so on: their errors may cost several times their share, but hardly sixteen.
fn mixed_bits(stacks: &[Stack], count: impl Fn(&Stack) -> bool) -> u32 {
    let mut weights = BTreeMap::<u32, usize>::new();
    for stack in stacks.iter().filter(|stack| count(stack)) {
        *weights.entry(stack.format.bits()).or_default() += stack.weights;
    }
    let all: usize = stacks.iter().map(|stack| stack.weights).sum();
    let bits = weights.into_iter().scan(0, |coarser, (bits, weights)| {
        *coarser += weights;
        Some(bits + (all / (*coarser).max(1)).max(1).ilog(16))
    });
    bits.min().unwrap_or(32)
}

/// Adds LongRoPE's long factors to the changes, if sequences of this length call for them.
fn layout_for(
    length: Option<usize>,
    parts: &Parts,
    changes: &mut Changes<&Parts>,
) -> Result<Layout, Vec<Problem>> {
    let layout = Layout::of(parts, changes)?;
    let model = &layout.description;
    if model.rope.as_ref().is_some_and(|rope| matches!(rope.scaling, RopeScaling::LongRope { .. }))
        && length.is_some_and(|length| length + model.soft_prompt > model.positions)
    {
        changes.long_context = true;
        return Layout::of(parts, changes);
    }
    Ok(layout)
}

impl Survey {
    pub fn of_sources(job: &Job, aim: &Aim, sources: &Sources) -> Result<Self> {
        let mut changes = sources.changes.with(sources.changes.adapters().map(|adapter| &adapter.parts));
        let mut survey = match tables(&sources.model.parts)[..] {
            [] => Self::of_checkpoint(job, aim, sources, &mut changes)?,
            ref tables => Self::of_gguf(job, &sources.model.parts, tables)?,
        };
        survey.choices.derives_text = match &survey.text {
            Some(text) if survey.choices.is_compiled() => {
                derived_text::of_checkpoint(sources, text, survey.choices.export.is_some())?
            }
            _ => job.template.is_none() && derived_text::of_gguf(&sources.model.parts.files)?,
        };
        if let Some(reference) = &sources.reference {
            let named = within("validate.reference");
            // A ready GGUF has both sets of LongRoPE's factors, whatever length is served.
            let length = (!survey.choices.is_compiled())
                .then(|| sequence_length(job, &survey.contents.summary, &mut Vec::new()));
            let mut layout = layout_for(length, &reference.parts, &mut changes);
            survey.choices.long_context = changes.long_context;
            // The way out for a model is none for a reference.
            for Problem { hint, .. } in layout.as_mut().err().into_iter().flatten() {
                *hint =
                    hint.replace("name a ready GGUF of it in `model.file`", "remove `validate.reference`");
            }
            let original = layout.map_err(|all| named(all.into()))?.description;
            if !survey.choices.is_compiled() {
                context::limit_to_original(&mut survey.contents.summary, &original);
            }
            survey.reference = Some((&original).into());
            if survey.text.is_none() {
                let template = template(job.template.as_deref(), &sources.model.parts)?;
                survey.text = Some(
                    Text::load(&reference.parts.files, template.as_deref())
                        .map_err(|error| named(error.into()))?
                        .fitted(survey.contents.summary.vocabulary),
                );
            }
        }
        Ok(survey)
    }

    fn of_checkpoint(job: &Job, aim: &Aim, sources: &Sources, changes: &mut Changes<&Parts>) -> Result<Self> {
        let parts = &sources.model.parts;
        let layout = layout_for(job.spec.target.sequence_length, parts, changes);
        let files = parts.files.with_text_of(changes.adapters().map(|adapter| &adapter.files));
        let (layout, text) = both(layout, Text::load(&files, job.template.as_deref()))?;
        let (model, stored) = (&layout.description, most_stored(&layout));
        let mut warnings = layout.warnings.clone();
        let samples = job.samples.as_deref().or(sources.dataset.as_ref().map(|(_, samples)| &samples[..]));
        if files != parts.files {
            warnings.push("the adapter's tokenizer or chat template replaces the model's".into());
        }
        if changes.long_context && !aim.runtime.is_embedded() {
            warnings.push(
                "`target.sequence_length` calls for LongRoPE's long factors, and short prompts get them too"
                    .into(),
            );
        }
        let chooser = Chooser { job, aim, layout: &layout, text: &text, stored, samples };
        if !aim.runtime.is_embedded() {
            let survey = chooser.export(warnings)?;
            let choices = Choices { long_context: changes.long_context, ..survey.choices };
            return Ok(Self { choices, text: Some(text), ..survey });
        }
        let (choices, blueprint) = chooser.choose(&mut warnings)?;
        let precision = choices.precision.expect("a checkpoint gets one");
        let twice = blueprint.rounded_twice().filter(|_| choices.tuning.is_none());
        if let Some((count, format)) = twice {
            let why = match job.request() {
                Request::Nothing => "no ggml type holds them as they are stored",
                _ => "without `quantization` they would lose least",
            };
            warnings.push(format!("{count} quantized tensors are rounded a second time, to {format}: {why}"));
        }
        // Where the integers are kept, only the kernels' rounding of activations is left. The conversion
        // check allows that more than int8's limits would.
        let mut contents = Contents::compiled(model, (precision, &choices.types), &blueprint);
        let stacks = blueprint.stacks();
        let own = match choices.goal() {
            Some(goal) => foresee(&mut contents, goal, job, &blueprint),
            None if !choices.types.is_empty() => mixed_bits(&stacks, |_| true),
            None if stacks.iter().any(|stack| stack.format.bits() < 4) => precision.weights.bits(),
            None => precision.weights.bits().max(4),
        };
        let loss = match stored {
            Some(stored) if job.reference.is_some() => own.min(stored.bits()),
            Some(_) if own < 8 && precision.as_stored => {
                mixed_bits(&stacks, |stack| choices.types.contains_key(&stack.name)).min(Format::Q6K.bits())
            }
            _ => own,
        };
        contents.keeps_integers =
            choices.tuning.is_none() && stored.is_some_and(|stored| precision.weights.holds(stored));
        Ok(Self {
            contents,
            choices: Choices { long_context: changes.long_context, ..choices },
            text: Some(text),
            bits: (own, loss),
            reference: None,
            warnings,
        })
    }

    fn of_gguf(job: &Job, parts: &Parts, tables: &[&Table]) -> Result<Self> {
        let (ready, summary) = (Ready(tables.into()), Summary::of_gguf(&parts.headers[0].file, tables));
        let mut summary = ready.check_parts().and(summary)?;
        summary.ignored_window = summary.lost_window_beside(&parts.files).or(summary.ignored_window);
        ready.check_header(&parts.headers[0].file, &summary)?;
        if !Model::knows(&summary.family) {
            let message = format!(
                "{}: the runtime does not know the architecture `{}`",
                parts.headers[0].file, summary.family
            );
            return Err(Error::stall(message, "a newer Enginery may; until then, choose another model"));
        }
        let (mut sizes, mut head) = (BTreeMap::<String, (u64, u64)>::new(), None);
        for (header, table) in parts.headers.iter().zip(tables) {
            for tensor in &table.tensors {
                let malformed =
                    |cause| Problem::malformed(&header.file, format!("`{:.100}` {cause}", tensor.name));
                let measured = Type::measure(tensor.ggml_type, tensor.weights(), tensor.dimensions[0]);
                let (name, bytes) = measured.ok_or_else(|| {
                    malformed("has a type that the runtime lacks, or rows that do not fit it")
                })?;
                if tensor.offset.saturating_add(bytes) > table.data.end - table.data.start {
                    return Err(malformed("lies beyond the end of the file").into());
                }
                if tensor.name == "output.weight" || (tensor.name == "token_embd.weight" && head.is_none()) {
                    head = Some(name.clone());
                }
                // A small model's embedding would outweigh its layers.
                let size = sizes.entry(name).or_default();
                if tensor.name.starts_with("blk.") {
                    *size = (size.0.saturating_add(tensor.weights()), size.1.saturating_add(bytes));
                }
            }
        }
        let most = sizes.into_iter().max_by_key(|(_, size)| *size);
        let (weights, (count, bytes)) =
            most.ok_or_else(|| Problem::malformed(&parts.headers[0].file, "it has no tensors"))?;
        let bits = (bytes.saturating_mul(8) / count.max(1)) as u32 - u32::from(weights.ends_with("_1"));
        let template = template(job.template.as_deref(), parts)?;
        Template::load(&parts.files, template.as_deref(), &BTreeMap::new())?;
        let text =
            parts.files.has_tokenizer().then(|| Text::load(&parts.files, template.as_deref())).transpose()?;
        let text = text.map(|text| text.fitted(summary.vocabulary));
        let mut warnings = Vec::new();
        if job.reference.is_none() {
            warnings.push(
                "there is no reference to compare this GGUF with; `validate.reference` can name its original"
                    .into(),
            );
        }
        let data: u64 = tables.iter().map(|table| table.data.end - table.data.start).sum();
        let contents = Contents {
            architecture: json!(summary),
            precision: Types { head: head.unwrap_or(weights.clone()), weights },
            bits_per_weight: (800.0 * data as f64 / summary.parameters.max(1) as f64).round() / 100.0,
            fallbacks: Vec::new(),
            bytes: ready.bytes(),
            keeps_integers: false,
            quantization: None,
            summary,
        };
        Ok(Self {
            contents,
            choices: Choices::default(),
            text,
            bits: (bits, bits),
            reference: None,
            warnings,
        })
    }

    pub fn of_prebuilt(job: &Job, prebuilt: &Prebuilt) -> Result<Self> {
        let (files, precision) = (&prebuilt.files, prebuilt.manifest.recipe.precision);
        let text = files.has_tokenizer().then(|| Text::load(files, job.template.as_deref())).transpose()?;
        let mut contents = match (&prebuilt.manifest.contents, precision, &text) {
            (Some(contents), ..) => contents.clone(),
            (None, Some(precision), Some(text)) => {
                let model = Description::of_config(files.object(CONFIG)?)?;
                let blueprint = Blueprint::new(&model, text, precision)?;
                Contents::compiled(&model, (precision, &gguf::Types::new()), &blueprint)
            }
            _ => {
                return Err(Error::stall(
                    "the engine's manifest does not say what it holds",
                    "build the engine again",
                ));
            }
        };
        context::limit_to_proof(job, prebuilt, &mut contents.summary)?;
        let text = text.map(|text| text.fitted(contents.summary.vocabulary));
        let is_auto = prebuilt.manifest.recipe.tuning.as_ref().is_some_and(|tuning| tuning.goal.is_some());
        let bits = precision
            .filter(|_| !is_auto)
            .map_or(contents.bits_per_weight as u32, |precision| precision.weights.bits());
        let bits = prebuilt.manifest.recipe.export.as_ref().map_or(bits, |export| export.bits());
        let unproven = "no report came with the engine, so nothing shows that it passed a gate";
        let warnings = prebuilt.report.is_none().then(|| unproven.into()).into_iter().collect();
        Ok(Self {
            contents,
            choices: Choices::default(),
            text,
            bits: (bits, bits),
            reference: None,
            warnings,
        })
    }
}

/// The headers of a ready GGUF's parts; none for a checkpoint.
pub fn tables(parts: &Parts) -> Vec<&Table> {
    parts.headers.iter().filter_map(|header| header.gguf.as_deref()).collect()
}

/// The one chat template of a ready GGUF's engine: the spec's `own`, else that of the files beside it, else that
/// inside it. `None` if there is none, or if the files have two, which the engine then takes from them.
pub fn template(own: Option<&str>, parts: &Parts) -> Result<Option<String>> {
    if let Some(own) = own {
        return Ok(Some(own.into()));
    }
    let inside = |key: &str| Some(tables(parts).first()?.get(key).as_str()?.to_owned());
    Ok(match Templates::find(&parts.files)? {
        Some(Templates { for_tools: Some(_), .. }) => None,
        beside => beside.or_else(|| Templates::of_gguf(inside)).map(|templates| templates.default),
    })
}

/// How most of the quantized weights are stored, if any are.
fn most_stored(layout: &Layout) -> Option<Storage> {
    let (model, mut weights) = (&layout.description, BTreeMap::<Storage, usize>::new());
    for (role, stored) in
        model.roles().map(|role| (role, layout.storage(role))).filter(|(_, stored)| stored.is_quantized())
    {
        *weights.entry(stored).or_default() += model.shape(role).0 * model.shape(role).1;
    }
    weights.into_iter().max_by_key(|(_, count)| *count).map(|(stored, _)| stored)
}

/// An error holds the problems of both.
fn both(layout: Result<Layout, Vec<Problem>>, text: enginery_model::Result<Text>) -> Result<(Layout, Text)> {
    match (layout, text) {
        (Ok(layout), text) => {
            let text = text?.fitted(layout.description.vocabulary);
            Ok((layout, text))
        }
        (Err(mut problems), text) => {
            problems.extend(text.err().into_iter().flat_map(Vec::from));
            Err(problems.into())
        }
    }
}

/// For `weights: auto`, from the `largest` engine that there could be to the one that the goal suggests.
/// Returns the bits whose default limits suit that.
fn foresee(contents: &mut Contents, goal: &Goal, job: &Job, largest: &Blueprint) -> u32 {
    // Scales take half a bit.
    const SCALES: f64 = 0.5;
    contents.precision = Types { weights: "auto".into(), head: "auto".into() };
    let (bits, bytes) = match goal {
        Goal::Size(room) => ((largest.bits_within(*room) - SCALES) as u32, *room),
        Goal::Gate(_) => {
            let suits = |bits: &u32| {
                Some(Limits::defaults(&contents.summary, *bits, job.kv_cache("")).max_kl)
                    >= job.spec.validate.max_kl
            };
            let bits = [16, 8, 6, 5, 4].into_iter().find(suits).unwrap_or(3);
            (bits, largest.bytes_with(f64::from(bits) + SCALES))
        }
    };
    if bytes < contents.bytes {
        (contents.bytes, contents.bits_per_weight) = (bytes, hundredths(largest.bits_within(bytes)));
    }
    bits.clamp(3, 8)
}
