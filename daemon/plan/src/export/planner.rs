//! The steps that plan an export.

use enginery_artifact::export::{ExportRecipe, LaunchOptions};
use enginery_artifact::{EngineContents, NeuronFamily, TypeNames};
use enginery_compiler::calibrate::Method;
use enginery_compiler::export::{ExportLayout, FloatType, Scheme, Writer, is_portable_family};
use enginery_compiler::shard::{Axis, Split};
use enginery_model::{ModelKind, ModelLayout, Problem, Summary};
use enginery_reference::NumberType;
use enginery_runtime::Load;
use enginery_spec::Runtime;
use serde_json::json;

use super::ops::missing_op;
use super::scheme::{choose_scheme, choose_writer};
use super::split::VendorRules;
use super::vllm;
use crate::choices::{CompileChoices, CompileOutput};
use crate::compilation::{Compilation, ROUNDED_TWICE_WARNING};
use crate::inspection::{Inspection, RoundingBits, bits_per_weight};
use crate::load::choose_load;
use crate::problems::{REMOVE_IT, SpecProblems};
use crate::split::{ChosenSplit, SplitPlanner};

const NEURON_FAMILIES: [&str; 7] = ["llama", "mixtral", "granite", "phi3", "qwen2", "qwen3", "qwen3_moe"];

pub fn plan_export(compilation: &Compilation, mut warnings: Vec<String>) -> Result<Inspection, Vec<Problem>> {
    let Compilation { job, target, layout, .. } = *compilation;
    let model = &layout.description;
    let writer = choose_writer(compilation);
    let (scheme, scheme_problems) = match choose_scheme(compilation, writer) {
        Ok(scheme) => (scheme, Vec::new()),
        // The other checks go on with an unquantized scheme as a stand-in, so that one error shows all problems.
        Err(problems) => (Scheme::unquantized(FloatType::Float16), problems),
    };
    let unsplit = ExportLayout { writer, scheme, split: single_rank_split(compilation, writer) };
    check_runtime_takes_model(compilation, &unsplit)?;

    let summary = Summary { ignored_window: ignored_window(compilation), ..model.into() };
    // An export has no ggml type, so the name of that type is empty.
    let load = choose_load(job, &summary, "", &mut warnings);
    let rules = VendorRules { job, model, writer, scheme, load };
    let chosen =
        SplitPlanner { job, target, layers: model.layers.len(), rules: &rules }.choose(unsplit.split.clone());
    let mut problems =
        check_options(compilation, &unsplit, load, chosen.as_ref().ok().map(|chosen| &chosen.split));
    problems.extend(scheme_problems);
    let ChosenSplit { mut split, ranks } = match chosen {
        Ok(chosen) if problems.is_empty() => chosen,
        Ok(_) => return Err(problems),
        Err(split_problems) => return Err([problems, split_problems].concat()),
    };
    split.shares_head &= can_share_head(writer, &split);

    let mut artifact = rules.artifact(&split);
    if let Writer::HuggingFace(_) = writer {
        // The runtime splits such files itself as it loads them.
        artifact.split = Split { shares_head: split.shares_head, ..Split::default() };
    }
    let launch = launch_options(compilation, split, load);
    let export =
        ExportRecipe { runtime: target.runtime, artifact, launch, tool: target.tool_versions.cloned() };
    let mut choices = choose_calibration(compilation, &export.artifact, &mut warnings)?;
    add_target_warnings(compilation, &export, &mut warnings);

    let contents = predict_contents(layout, &export.artifact, summary);
    let bits = RoundingBits::uniform(rounding_bits(compilation, &export));
    choices.output = CompileOutput::Export { export: Box::new(export), ranks };
    Ok(Inspection { contents, choices, text: None, bits, reference: None, warnings })
}

fn single_rank_split(compilation: &Compilation, writer: Writer) -> Split {
    let options = &compilation.job.spec.target.options;
    let model = &compilation.layout.description;
    Split {
        noop_layers: options.noop_layers.clone(),
        experts_apart: matches!(writer, Writer::Megatron { .. }),
        embedding: match writer {
            Writer::TensorRt { .. } => options.parallel_embedding,
            Writer::HuggingFace(_) | Writer::Megatron { .. } => Some(Axis::Vocabulary),
        },
        shares_head: model.tied_head && options.shared_head != Some(false) && vllm::can_tie_head(model),
        vocabulary_multiple: options.vocabulary_multiple.unwrap_or(1),
        ..Split::default()
    }
}

fn check_runtime_takes_model(compilation: &Compilation, artifact: &ExportLayout) -> Result<(), Vec<Problem>> {
    let model = &compilation.layout.description;
    let runtime = compilation.target.runtime;
    let reason = if model.embedding.is_some() {
        Some(format!("{} is not exported", ModelKind::of(model.embedding.as_ref())))
    } else if runtime == Runtime::Vllm {
        artifact.incompatibility(model).or_else(|| vllm::ignored_setting(model))
    } else if let Some(reason) = missing_op(model) {
        Some(reason)
    } else if runtime == Runtime::OptimumNeuron && !NEURON_FAMILIES.contains(&model.family) {
        Some(format!("it takes {}, but this is a {} model", NEURON_FAMILIES.join(", "), model.family))
    } else if matches!(artifact.writer, Writer::HuggingFace(_)) && !is_portable_family(model) {
        Some(format!("its export does not know the family {}", model.family))
    } else {
        artifact.incompatibility(model)
    };
    let Some(reason) = reason else { return Ok(()) };
    let cause = format!("is {runtime}, which cannot take this model: {reason}");
    let hint = "choose another runtime or `quantization`; docs/targets.md lists what each takes";
    Err(vec![compilation.job.key_problem("target.runtime", &cause, hint)])
}

/// Returns the model's sliding window if the runtime does not apply it. Only vLLM applies sliding windows.
fn ignored_window(compilation: &Compilation) -> Option<usize> {
    let model = &compilation.layout.description;
    let size = model.window.as_ref()?.size;
    if compilation.target.runtime != Runtime::Vllm && size < model.positions { Some(size) } else { None }
}

/// Checks the options that depend on the model, the split or the load. `split` is `None` if the spec's split has
/// problems of its own.
fn check_options(
    compilation: &Compilation,
    artifact: &ExportLayout,
    load: Load,
    split: Option<&Split>,
) -> Vec<Problem> {
    let model = &compilation.layout.description;
    let options = &compilation.job.spec.target.options;
    let mut problems = SpecProblems::new(compilation.job);
    if options.shared_head == Some(true) {
        let key = "target.options.shared_head";
        if !model.tied_head {
            problems.refuse(key, "is true, but the model's head differs from its embedding", REMOVE_IT);
        }
        if split.is_some_and(|split| !can_share_head(artifact.writer, split)) {
            let hint = "remove it, or have one stage and `parallel_embedding: vocabulary`";
            problems.refuse(key, "is true, but no rank would have the same part of both", hint);
        }
    }
    if artifact.scheme.head && !model.vocabulary.is_multiple_of(artifact.shard_alignment().rows) {
        let cause = "cannot be packed, as the model's vocabulary does not fill whole words";
        problems.refuse("quantization.lm_head", cause, REMOVE_IT);
    }
    if options.max_input_length.is_some_and(|length| length >= load.sequence_length) {
        let hint = "lower it, or raise `target.sequence_length`";
        problems.refuse("target.options.max_input_length", "leaves no room for a reply", hint);
    }
    problems.into_vec()
}

/// Whether the head and the embedding can be one tensor. TensorRT-LLM allows that only where each rank has the same
/// part of both.
fn can_share_head(writer: Writer, split: &Split) -> bool {
    match writer {
        Writer::TensorRt { .. } => {
            split.pipeline == 1 && (split.tensor == 1 || split.embedding == Some(Axis::Vocabulary))
        }
        Writer::HuggingFace(_) | Writer::Megatron { .. } => true,
    }
}

fn launch_options(compilation: &Compilation, split: Split, load: Load) -> LaunchOptions {
    let Compilation { job, target, .. } = *compilation;
    let serve = job.spec.serve.clone().unwrap_or_default();
    let mut family = None;
    if target.runtime == Runtime::OptimumNeuron {
        family = Some(target.device.and_then(|entry| entry.device.family).unwrap_or(NeuronFamily::Inf2));
    }
    LaunchOptions {
        split,
        batch_size: load.batch_size,
        sequence_length: load.sequence_length,
        options: job.spec.target.options.clone(),
        family,
        defaults: serve.defaults,
        use_cache: serve.use_cache.unwrap_or(true),
        flash_attention: job.flash_attention().unwrap_or(false),
    }
}

/// Returns choices that have only the rounding and the calibration text set.
fn choose_calibration(
    compilation: &Compilation,
    artifact: &ExportLayout,
    warnings: &mut Vec<String>,
) -> Result<CompileChoices, Vec<Problem>> {
    let Compilation { job, layout, quantized_storage, .. } = *compilation;
    let spec = &job.spec.quantization;
    let scheme = artifact.scheme;
    let rounds_weights = !artifact.forms(&layout.description).is_empty();
    let is_fresh_int4 =
        scheme.weights.is_some_and(|plain| plain.numbers == NumberType::Int4) && quantized_storage.is_none();
    // Static scales use a calibration text too. If the scheme has no static scales, the spec's text can only be meant
    // for the weights.
    let has_text_for_weights = spec.calibration.is_some() && !scheme.has_static_scales();
    let wants_gptq = is_fresh_int4 || spec.correct_drift.is_some() || has_text_for_weights;
    let method = spec.method.unwrap_or(if rounds_weights && wants_gptq { Method::Gptq } else { Method::Rtn });

    let wants_calibration = method != Method::Rtn || spec.correct_drift.is_some() || has_text_for_weights;
    if artifact.is_rounded_at_load() && wants_calibration {
        let cause =
            "calls for calibration, but TensorRT-LLM rounds weights per channel itself, as it loads them";
        return Err(vec![job.key_problem(
            "quantization",
            cause,
            "use `method: rtn`, or `weights: int4` in groups",
        )]);
    }
    if has_text_for_weights && method == Method::Rtn {
        let cause = "has no effect on `method: rtn`";
        return Err(vec![job.key_problem("quantization.calibration", cause, "remove one of the two")]);
    }

    let mut choices = CompileChoices::default();
    if method != Method::Rtn || scheme.has_static_scales() {
        choices.windows = compilation.calibration_windows(warnings)?;
    }
    if quantized_storage.is_some() && scheme.weights.is_some() && !scheme.as_stored {
        warnings.push(ROUNDED_TWICE_WARNING.into());
    }
    if rounds_weights || scheme.has_static_scales() {
        choices.rounding = Some(compilation.rounding_recipe(method, scheme.weights, &choices.windows, None));
    }
    Ok(choices)
}

fn add_target_warnings(compilation: &Compilation, export: &ExportRecipe, warnings: &mut Vec<String>) {
    if export.runtime == Runtime::OptimumNeuron && compilation.target.device.is_none() {
        warnings.push("it is compiled for inf2; `target.device` names another instance type".into());
    }
    let kv_heads = compilation.layout.description.attention().kv_heads;
    if export.launch.split.tensor > kv_heads {
        warnings.push(format!(
            "the {kv_heads} KV heads are repeated, so more tensor ranks do not shrink a rank's KV cache"
        ));
    }
}

fn predict_contents(layout: &ModelLayout, artifact: &ExportLayout, summary: Summary) -> EngineContents {
    let model = &layout.description;
    let scheme = artifact.scheme;
    let file_bytes = artifact.files(model, &layout.config).iter().map(|file| file.weight_bytes()).sum();
    // The files of a split repeat some tensors, so the bits are counted as if there were one rank.
    let unsplit = Split { shares_head: model.tied_head, ..Split::default() };
    let shares = unsplit.ranks().flat_map(|rank| unsplit.shares(model, rank));
    let unsplit_bytes: u64 = shares.map(|share| scheme.bytes(&share)).sum();
    let head = if scheme.head { scheme.to_string() } else { scheme.dtype.to_string() };
    EngineContents {
        architecture: json!(model),
        expert_bytes: Vec::new(),
        precision: TypeNames { weights: scheme.to_string(), head },
        bits_per_weight: bits_per_weight(unsplit_bytes, summary.parameters),
        fallbacks: Vec::new(),
        bytes: file_bytes,
        keeps_integers: scheme.as_stored,
        quantization: None,
        summary,
    }
}

/// Returns the bit width of the coarsest rounding between the gate's reference and the export.
fn rounding_bits(compilation: &Compilation, export: &ExportRecipe) -> u32 {
    if compilation.job.reference.is_none() {
        // Integers that are kept as stored lose nothing against their own checkpoint, so they get the limits of 8 bits
        // whatever their width.
        return if export.artifact.scheme.as_stored { 8 } else { export.bits_for_limits() };
    }
    match compilation.quantized_storage {
        Some(storage) => export.bits_for_limits().min(storage.bits()),
        None => export.bits_for_limits(),
    }
}
