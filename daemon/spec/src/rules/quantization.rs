//! The rules for keys under `quantization` that do not go together, or that the runtime could not follow.

use enginery_compiler::calibrate::Method;

use super::violations::{HUB_ID_HINT, REMOVE_IT, REMOVE_ONE, REVISION_HINT, Violations};
use crate::keys::Spec;
use crate::keys::target::RuntimeKind;
use crate::names::{is_hub_id, is_revision};
use crate::quantization::{
    CalibrationKeys, CheckpointKind, Quantization, WeightsSetting, parse_size, samples,
};

const FLOAT_HINT: &str = "remove it, or choose an integer type";

pub fn check(spec: &Spec, violations: &mut Violations) {
    check_size("quantization.max_size", spec.quantization.max_size.as_deref(), violations);
    check_size("target.memory", spec.target.memory.as_deref(), violations);
    check_method(spec, violations);
    check_max_size(spec, violations);
    check_groups(spec, violations);
    check_activations(spec, violations);
    for (key, weights) in spec.quantization.tensor_types() {
        if weights == WeightsSetting::Auto {
            let hint = "name a type; `weights: auto` chooses for every tensor that has none";
            violations.add(&key, "cannot be `auto`", hint);
        }
    }
    if let Some(calibration) = &spec.quantization.calibration {
        check_calibration_dataset(calibration, violations);
    }
    match spec.target.runtime().kind() {
        RuntimeKind::Embedded => check_embedded(spec, violations),
        // What an export can use depends on the model and on the vendor's tool, so the plan checks that.
        RuntimeKind::Export => {}
    }
}

fn check_size(key: &str, text: Option<&str>, violations: &mut Violations) {
    if let Some(text) = text
        && parse_size(text).is_none()
    {
        violations.add_wrong_form(key, "a size", text, "write it as 900MiB or 8GB");
    }
}

/// Whether every matrix that a method could round stays a float.
fn has_only_float_matrices(quantization: &Quantization) -> bool {
    let is_float = |weights: WeightsSetting| weights.format().bits() >= 16;
    quantization.weights.is_some_and(is_float)
        && quantization.lm_head.is_none_or(is_float)
        && quantization.rules.iter().all(|rule| is_float(rule.weights))
}

/// Whether the weights are int8, which is also the default.
fn is_int8(quantization: &Quantization) -> bool {
    matches!(quantization.weights, None | Some(WeightsSetting::Int8))
}

fn check_method(spec: &Spec, violations: &mut Violations) {
    let quantization = &spec.quantization;
    // The checkpoint is not known here, so the default method is that for a text generator with float weights.
    let method = quantization.method(CheckpointKind::Floats);
    let is_float = has_only_float_matrices(quantization);
    if is_float && quantization.method.is_some() {
        violations.add("quantization.method", "has no effect on float weights", FLOAT_HINT);
    }
    if quantization.alpha.is_some() && method != Method::Smoothquant {
        violations.add("quantization.alpha", "has no effect without `method: smoothquant`", REMOVE_IT);
    }
    if quantization.correct_drift.is_some() && (method != Method::Gptq || is_float) {
        violations.add("quantization.correct_drift", "has no effect without `gptq`", REMOVE_IT);
    }
}

fn check_max_size(spec: &Spec, violations: &mut Violations) {
    let quantization = &spec.quantization;
    if quantization.max_size.is_some() && !quantization.is_auto() {
        violations.add(
            "quantization.max_size",
            "has no effect without `weights: auto`",
            "set that, or remove the key",
        );
    }
}

fn check_groups(spec: &Spec, violations: &mut Violations) {
    let quantization = &spec.quantization;
    if let Some(group_size) = quantization.group_size {
        if ![-1, 32, 64, 128, 256].contains(&group_size) {
            let hint = "-1 gives each channel one scale";
            violations.add("quantization.group_size", "must be 32, 64, 128, 256 or -1", hint);
        }
        if !is_int8(quantization) && quantization.weights != Some(WeightsSetting::Int4) {
            let hint = "remove it: the other types have blocks of their own";
            violations.add("quantization.group_size", "is for `weights: int4` or `int8`", hint);
        }
    }
}

fn check_activations(spec: &Spec, violations: &mut Violations) {
    let quantization = &spec.quantization;
    if quantization.quantizes_activations()
        && !is_int8(quantization)
        && quantization.weights != Some(WeightsSetting::Fp8)
    {
        let key = if quantization.activations.is_some() {
            "quantization.activations"
        } else {
            "quantization.method"
        };
        let hint = "set that, or choose `method: gptq` or `awq` without `activations`";
        violations.add(key, "rounds activations, which needs `weights: int8`", hint);
    }
    let Some(activations) = quantization.activations else { return };
    if activations.per_channel.is_some() && quantization.group_size.is_some() {
        violations.add(
            "quantization.activations.per_channel",
            "has no effect beside `group_size`",
            REMOVE_ONE,
        );
    }
}

/// Checks the rules that hold only for the embedded runtime.
fn check_embedded(spec: &Spec, violations: &mut Violations) {
    let quantization = &spec.quantization;
    if quantization.calibration.is_some() {
        if has_only_float_matrices(quantization) {
            violations.add("quantization.calibration", "has no effect on float weights", FLOAT_HINT);
        }
        if quantization.method(CheckpointKind::Floats) == Method::Rtn && !quantization.is_auto() {
            violations.add("quantization.calibration", "has no effect on `method: rtn`", REMOVE_ONE);
        }
    }
    let has_limit = spec.validate.max_kl.is_some() || spec.validate.max_score_error.is_some();
    let has_goal = quantization.max_size.is_some() || spec.target.memory.is_some() || has_limit;
    if quantization.is_auto() && !has_goal {
        let hint = "give `quantization.max_size`, `target.memory` or `validate.max_kl` (`max_score_error` for a reranker)";
        violations.add("quantization.weights", "is `auto`, but has no goal", hint);
    }
    if quantization.symmetric.is_some() && quantization.group_size.is_none() {
        violations.add("quantization.symmetric", "has no effect without `group_size`", REMOVE_IT);
    }
    if quantization.symmetric == Some(false) && is_int8(quantization) {
        violations.add(
            "quantization.symmetric",
            "is false, but the embedded runtime has no int8 with zero points",
            "the nearest form is `symmetric: true`; the runtime vllm has this one",
        );
    }
    if quantization.activations.is_some_and(|activations| activations.per_token == Some(false)) {
        violations.add(
            "quantization.activations.per_token",
            "is false, but the embedded runtime has no static scales for activations",
            "the nearest form is `per_token: true`; the runtimes vllm and tensorrt-llm have static scales",
        );
    }
}

fn check_calibration_dataset(calibration: &CalibrationKeys, violations: &mut Violations) {
    let Some(dataset) = &calibration.hub else {
        if calibration.revision.is_some() {
            violations.add("quantization.calibration.revision", "has no effect without `hub`", REMOVE_IT);
        }
        return;
    };
    if !is_hub_id(dataset) {
        violations.add("quantization.calibration.hub", "is not the id of a dataset on the Hub", HUB_ID_HINT);
    } else if !calibration.revision.as_deref().is_none_or(is_revision) {
        violations.add("quantization.calibration.revision", "is not a valid revision", REVISION_HINT);
    } else if !calibration.file.as_deref().is_some_and(samples::is_dataset_file_name) {
        let predicate = "must name a .txt, .jsonl or .json file within the dataset";
        violations.add("quantization.calibration.file", predicate, samples::BINARY_FORMAT_HINT);
    }
}
