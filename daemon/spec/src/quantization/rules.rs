//! Keys under `quantization` that do not go together, or that the runtime could not follow.

use bytesize::ByteSize;
use enginery_compiler::calibrate::Method;

use super::{Calibration, Weights, samples};
use crate::{Spec, excerpt, is_hub_id, is_revision};

const SIZES: std::ops::RangeInclusive<u64> = 1..=1 << 50;

pub fn size(text: &str) -> Option<u64> {
    text.trim().parse::<ByteSize>().ok().map(|size| size.0).filter(|size| SIZES.contains(size))
}

pub fn faults(spec: &Spec, refuse: &mut impl FnMut(&str, String, &str)) {
    let all = &spec.quantization;
    for (key, text) in [("quantization.max_size", &all.max_size), ("target.memory", &spec.target.memory)] {
        if let Some(text) = text.as_ref().filter(|text| size(text).is_none()) {
            refuse(
                key,
                format!("`{key}` must be a size, but it is `{}`", excerpt(text)),
                "write it as 900MiB or 8GB",
            );
        }
    }
    let mut types = all.rules.iter().map(|rule| rule.weights).chain(all.lm_head).chain(all.weights);
    let is_float = all.weights.is_some() && types.all(|weights| weights.format().bits() >= 16);
    let method = all.method(true);
    let is_int8 = matches!(all.weights, None | Some(Weights::Int8));
    // On the other runtimes, static scales need a text whatever the method. Their plan knows which those are.
    let is_embedded = spec.target.runtime().is_embedded();
    let has_goal = all.max_size.is_some() || spec.target.memory.is_some() || spec.validate.max_kl.is_some();
    let activations = |key: fn(super::Activations) -> Option<bool>| all.activations.and_then(key);
    let any = "remove it, or choose an integer type";
    let rules = [
        ("method", is_float && all.method.is_some(), "has no effect on float weights", any),
        (
            "calibration",
            is_embedded && is_float && all.calibration.is_some(),
            "has no effect on float weights",
            any,
        ),
        (
            "calibration",
            is_embedded && method == Method::Rtn && !all.is_auto() && all.calibration.is_some(),
            "has no effect on `method: rtn`",
            "remove one of the two",
        ),
        (
            "alpha",
            all.alpha.is_some() && method != Method::Smoothquant,
            "has no effect without `method: smoothquant`",
            "remove it",
        ),
        (
            "correct_drift",
            all.correct_drift.is_some() && (method != Method::Gptq || is_float),
            "has no effect without `gptq`",
            "remove it",
        ),
        (
            "max_size",
            all.max_size.is_some() && !all.is_auto(),
            "has no effect without `weights: auto`",
            "set that, or remove the key",
        ),
        (
            "weights",
            is_embedded && all.is_auto() && !has_goal,
            "is `auto`, but has no goal",
            "give `quantization.max_size`, `target.memory` or `validate.max_kl`",
        ),
        (
            "group_size",
            all.group_size.is_some_and(|size| ![-1, 32, 64, 128, 256].contains(&size)),
            "must be 32, 64, 128, 256 or -1",
            "-1 gives each channel one scale",
        ),
        (
            "group_size",
            all.group_size.is_some() && !is_int8 && all.weights != Some(Weights::Int4),
            "is for `weights: int4` or `int8`",
            "remove it: the other types have blocks of their own",
        ),
        (
            "symmetric",
            is_embedded && all.symmetric.is_some() && all.group_size.is_none(),
            "has no effect without `group_size`",
            "remove it",
        ),
        (
            "symmetric",
            is_embedded && all.symmetric == Some(false) && is_int8,
            "is false, but the embedded runtime has no int8 with zero points",
            "the nearest form is `symmetric: true`; the runtime vllm has this one",
        ),
        (
            if all.activations.is_some() { "activations" } else { "method" },
            all.rounds_activations() && !is_int8 && all.weights != Some(Weights::Fp8),
            "rounds activations, which needs `weights: int8`",
            "set that, or choose `method: gptq` or `awq` without `activations`",
        ),
        (
            "activations.per_channel",
            activations(|all| all.per_channel).is_some() && all.group_size.is_some(),
            "has no effect beside `group_size`",
            "remove one of the two",
        ),
        (
            "activations.per_token",
            is_embedded && activations(|all| all.per_token) == Some(false),
            "is false, but the embedded runtime has no static scales for activations",
            "the nearest form is `per_token: true`; the runtimes vllm and tensorrt-llm have static scales",
        ),
    ];
    let mut refuse = |key: &str, cause: &str, hint: &str| {
        let key = format!("quantization.{key}");
        refuse(&key, format!("`{key}` {cause}"), hint)
    };
    rules
        .into_iter()
        .filter(|(_, is_broken, ..)| *is_broken)
        .for_each(|(key, _, cause, hint)| refuse(key, cause, hint));

    let rules = all
        .rules
        .iter()
        .enumerate()
        .map(|(index, rule)| (format!("rules.{index}.weights"), Some(rule.weights)));
    for (key, weights) in
        [("lm_head".into(), all.lm_head), ("embedding".into(), all.embedding)].into_iter().chain(rules)
    {
        if weights == Some(Weights::Auto) {
            refuse(
                &key,
                "cannot be `auto`",
                "name a type; `weights: auto` chooses for every tensor that has none",
            );
        }
    }
    let Some(Calibration { file, hub, revision, .. }) = &all.calibration else { return };
    let (key, cause, hint) = match (hub, file, revision) {
        (None, _, Some(_)) => ("revision", "has no effect without `hub`", "remove it"),
        (Some(id), ..) if !is_hub_id(id) => {
            ("hub", "is not the id of a dataset on the Hub", "write `owner/name`, not a URL")
        }
        (Some(_), _, Some(revision)) if !is_revision(revision) => {
            ("revision", "is no revision", "name a branch, a tag or a commit")
        }
        (Some(_), file, _) if !file.as_deref().is_some_and(samples::is_in_dataset) => {
            ("file", "must name a .txt, .jsonl or .json file within the dataset", samples::PACKED)
        }
        _ => return,
    };
    refuse(&format!("calibration.{key}"), cause, hint);
}
