//! Turns a spec's `quantization` into the types and the method of a GGUF.

use bytesize::ByteSize;
use enginery_artifact::{AutoGoal, RoundingRecipe};
use enginery_compiler::calibrate::Method;
use enginery_compiler::gguf::{Blueprint, QuantizableTensor, TypeOverrides};
use enginery_compiler::quantize::{Granularity, PlainQuant};
use enginery_compiler::{Format, Precision, PrecisionRequest, allocate};
use enginery_model::{Problem, Role, Storage, Summary};
use enginery_spec::quantization::parse_size;

use super::split::{device_memory_for, largest_weights_within};
use super::tensor_types::assign_types;
use crate::compilation::{Compilation, ROUNDED_TWICE_WARNING};
use crate::memory::SMALLER_CACHE_HINT;

pub struct GgufQuantization {
    pub precision: Precision,
    /// The tensors whose type the spec sets.
    pub types: TypeOverrides,
    pub rounding: Option<RoundingRecipe>,
    pub windows: Vec<Vec<u32>>,
    /// With `weights: auto`, this is the largest engine that the build may choose.
    pub blueprint: Blueprint,
}

/// The size that `weights: auto` may give the weights.
struct WeightBudget {
    bytes: u64,
    limited_by: BudgetKey,
}

enum BudgetKey {
    MaxSize,
    TargetMemory,
}

pub fn choose_quantization(
    compilation: &Compilation,
    warnings: &mut Vec<String>,
) -> Result<GgufQuantization, Vec<Problem>> {
    let Compilation { job, layout, text, quantized_storage, .. } = *compilation;
    let model = &layout.description;
    let spec = &job.spec.quantization;
    let method = spec.method(compilation.checkpoint_kind());
    let plain = spec.plain_scheme();
    let needs_rounding_recipe = method != Method::Rtn || plain.is_some() || spec.is_auto();
    let precision = choose_precision(compilation, plain, needs_rounding_recipe);
    let blueprint_with = |types: &TypeOverrides| {
        Blueprint::with_overrides(model, text, precision, types, &|role| layout.storage(role))
            .map_err(|problem| vec![problem])
    };

    let mut blueprint = blueprint_with(&TypeOverrides::new())?;
    let matrices = blueprint.quantizable_tensors();
    let mut types = assign_types(compilation, &matrices, warnings)?;
    if plain.is_some() && !matrices.iter().any(|matrix| can_have_plain_groups(matrix, &types)) {
        let cause = "has plain groups or channels, but no matrix of a layer is left for them";
        let hint = "`rules` give ggml's own blocks, and rows must divide by 32";
        return Err(vec![job.key_problem("quantization", cause, hint)]);
    }

    let mut goal = None;
    if spec.is_auto() {
        // The prediction layer changes no reply, so no loss is measured for it, and it would get the coarsest type.
        for matrix in matrices.iter().filter(|matrix| model.is_in_prediction_layer(matrix.roles[0])) {
            types.entry(matrix.name.clone()).or_insert(Format::Q4K);
        }
        // The search would only find types that are larger than the stored MXFP4, or that round it again.
        for matrix in matrices.iter().filter(|matrix| matrix.format == Format::Mxfp4) {
            types.entry(matrix.name.clone()).or_insert(Format::Mxfp4);
        }
        if let Some(budget) = weight_budget(compilation) {
            let smallest = fill_types(&matrices, &types, |matrix| allocate::smallest_format(matrix.columns));
            check_budget(compilation, &budget, blueprint_with(&smallest)?.bytes())?;
            goal = Some(AutoGoal::Size(budget.bytes));
        } else {
            // The build fills in the digest of the gate's limits.
            goal = Some(AutoGoal::Gate(String::new()));
        }
        blueprint = blueprint_with(&fill_types(&matrices, &types, |_| Format::F16))?;
    } else if !types.is_empty() {
        blueprint = blueprint_with(&types)?;
    }

    let mut windows = Vec::new();
    if method != Method::Rtn || goal.is_some() {
        windows = compilation.calibration_windows(warnings)?;
    }
    add_rounding_warnings(compilation, plain, warnings);
    let keeps_all = precision.keeps_mxfp4 && blueprint.requantized_tensors().is_none();
    if needs_rounding_recipe && quantized_storage.is_some() && !keeps_all {
        warnings.push(ROUNDED_TWICE_WARNING.into());
    }
    let rounding = if needs_rounding_recipe {
        Some(compilation.rounding_recipe(method, plain, &windows, goal))
    } else {
        None
    };
    Ok(GgufQuantization { precision, types, rounding, windows, blueprint })
}

fn choose_precision(
    compilation: &Compilation,
    plain: Option<PlainQuant>,
    needs_rounding_recipe: bool,
) -> Precision {
    let model = &compilation.layout.description;
    // A plain scheme has integers with a scale for each group or channel, as other runtimes do. A GGUF stores it in a
    // ggml type that can hold the same numbers.
    if let Some(holder) = plain.and_then(PlainQuant::ggml_format) {
        return Precision::new(holder).with_head_for(model);
    }
    let request = compilation.job.weights_request();
    let is_rounded = needs_rounding_recipe || request != PrecisionRequest::Unspecified;
    if is_rounded && compilation.quantized_storage == Some(Storage::Mxfp4) {
        return Precision::beside_mxfp4(request).with_head_for(model);
    }
    let head = if model.embedding.is_some() { Role::Embedding } else { model.head() };
    // A calibration, a plain scheme or `weights: auto` rounds the weights anew, so the checkpoint's own integers cannot
    // be kept.
    let storage_to_keep = if needs_rounding_recipe { None } else { compilation.quantized_storage };
    Precision::choose(request, storage_to_keep, compilation.layout.storage(head)).with_head_for(model)
}

fn can_have_plain_groups(matrix: &QuantizableTensor, fixed_types: &TypeOverrides) -> bool {
    matrix.roles[0].layer().is_some() && matrix.format.bits() < 16 && !fixed_types.contains_key(&matrix.name)
}

/// Gives a type to each tensor that the spec leaves open.
fn fill_types(
    matrices: &[QuantizableTensor],
    fixed_types: &TypeOverrides,
    format_for: impl Fn(&QuantizableTensor) -> Format,
) -> TypeOverrides {
    let mut types: TypeOverrides =
        matrices.iter().map(|matrix| (matrix.name.clone(), format_for(matrix))).collect();
    types.extend(fixed_types.clone());
    types
}

/// Returns the tighter of the budgets that `quantization.max_size` and `target.memory` give.
fn weight_budget(compilation: &Compilation) -> Option<WeightBudget> {
    let Compilation { job, target, layout, .. } = *compilation;
    let mut budgets = Vec::new();
    if let Some(bytes) = job.spec.quantization.max_size.as_deref().and_then(parse_size) {
        budgets.push(WeightBudget { bytes, limited_by: BudgetKey::MaxSize });
    }
    if let Some(memory) = job.spec.target.memory.as_deref().and_then(parse_size) {
        let bytes = largest_weights_within(job, target.hardware, &Summary::from(&layout.description), memory);
        budgets.push(WeightBudget { bytes, limited_by: BudgetKey::TargetMemory });
    }
    budgets.into_iter().min_by_key(|budget| budget.bytes)
}

fn check_budget(
    compilation: &Compilation,
    budget: &WeightBudget,
    smallest_bytes: u64,
) -> Result<(), Vec<Problem>> {
    if budget.bytes >= smallest_bytes {
        return Ok(());
    }
    let Compilation { job, target, layout, .. } = *compilation;
    let cause = format!(
        "leaves {} for the weights, but they take at least {}",
        ByteSize(budget.bytes),
        ByteSize(smallest_bytes)
    );
    let raise_to = |bytes: u64| format!("set it to {}MiB or more", bytes.div_ceil(1 << 20));
    let problem = match budget.limited_by {
        BudgetKey::MaxSize => job.key_problem("quantization.max_size", &cause, &raise_to(smallest_bytes)),
        BudgetKey::TargetMemory => {
            let model = Summary::from(&layout.description);
            let needed = device_memory_for(job, target.hardware, &model, smallest_bytes);
            job.key_problem(
                "target.memory",
                &cause,
                &format!("{}, or {SMALLER_CACHE_HINT}", raise_to(needed)),
            )
        }
    };
    Err(vec![problem])
}

/// Warns where ggml's formats differ from the groups and the activation scales that the spec asks for.
fn add_rounding_warnings(compilation: &Compilation, plain: Option<PlainQuant>, warnings: &mut Vec<String>) {
    if let Some(plain) = plain
        && plain.granularity != Granularity::Group(32)
        && let Some(holder) = plain.ggml_format()
    {
        warnings.push(format!(
            "the groups are stored in {holder}, which repeats their scale every 32 weights: the file is no smaller for them"
        ));
    }
    if compilation.job.spec.quantization.quantizes_activations() {
        let warning = "the embedded runtime scales each 32 activations of a token apart, which is finer than `per_token`";
        warnings.push(warning.into());
    }
}
