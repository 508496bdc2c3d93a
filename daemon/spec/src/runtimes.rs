//! Keys that a spec's runtime has no use for. The plan refuses what also depends on the model or on the tool.

use enginery_runtime::KvCache;
use serde_json::{Value, json};

use crate::check::excerpt;
use crate::quantization::{ActivationType, Weights};
use crate::sdk::Requirement;
use crate::{Hardware, Runtime, Spec};

type Refuse<'a> = &'a mut dyn FnMut(&str, String, &str);

/// The runtimes that have each key under `target.options`.
fn users(option: &str) -> &'static [Runtime] {
    match option {
        "workers" | "shared_head" => &Runtime::OTHERS,
        "packing" => &[Runtime::Vllm],
        "noop_layers" | "vocabulary_multiple" | "grouped_gemm" | "transformer_engine" | "task" => {
            &[Runtime::Mindspeed]
        }
        _ => &[Runtime::TensorrtLlm],
    }
}

/// The keys of `serve.defaults` that a launch command can carry.
pub fn launched_defaults(runtime: Runtime) -> &'static [&'static str] {
    match runtime {
        // It would take `max_new_tokens` as a limit for all requests.
        Runtime::Vllm => &["temperature", "top_k", "top_p", "min_p", "repetition_penalty"],
        Runtime::Mindspeed => {
            &["temperature", "top_k", "top_p", "seed", "max_new_tokens", "max_length", "stop_token_ids"]
        }
        _ => &[],
    }
}

fn keys(section: Value) -> Vec<String> {
    section.as_object().into_iter().flatten().map(|(key, _)| key.clone()).collect()
}

pub fn faults(spec: &Spec, refuse: Refuse) {
    let (target, runtime) = (&spec.target, spec.target.runtime());
    if let Some(hardware) =
        target.hardware.filter(|own| *own != Hardware::Auto && !runtime.hardware().contains(own))
    {
        let hint = format!("set `target.runtime` to {}", hardware.runtimes());
        refuse(
            "target.hardware",
            format!("`target.hardware` is {hardware}, on which {runtime} does not run"),
            &hint,
        );
    }
    if let Some(sdk) = target.sdk.as_ref().filter(|sdk| sdk.parse::<Requirement>().is_err()) {
        let message = format!("`target.sdk` must name versions, but it is `{}`", excerpt(sdk));
        refuse("target.sdk", message, "write it as \">=2.16\", \">=1.2,<1.3\" or \"1.2\"");
    }
    for option in keys(json!(target.options)).iter().filter(|option| !users(option).contains(&runtime)) {
        let (key, all) = (format!("target.options.{option}"), users(option).iter().map(Runtime::to_string));
        let hint = format!("remove it; it is for {}", all.collect::<Vec<_>>().join(", "));
        refuse(&key, format!("`{key}` has no effect on the runtime {runtime}"), &hint);
    }
    let splits = spec.parallelism.splits();
    for key in splits.iter().filter(|key| **key != "layout" && splits.contains(&"layout")) {
        let key = format!("parallelism.{key}");
        refuse(&key, format!("`{key}` has no effect beside `layout: auto`"), "remove one of the two");
    }
    if runtime.is_embedded() { embedded(spec, refuse) } else { exported(spec, runtime, refuse) }
}

fn embedded(spec: &Spec, refuse: Refuse) {
    let (target, all) = (&spec.target, &spec.quantization);
    let idle = [
        ("target.sdk", target.sdk.is_some(), "remove it: this runtime needs no tool"),
        (
            "target.dtype",
            target.dtype.is_some(),
            "remove it: `quantization`, `lm_head` and `embedding` give the types",
        ),
    ];
    for (key, _, hint) in idle.into_iter().filter(|(_, is_set, _)| *is_set) {
        refuse(key, format!("`{key}` has no effect on the embedded runtime"), hint);
    }
    let types = [("weights", all.weights), ("lm_head", all.lm_head), ("embedding", all.embedding)];
    let types = types.map(|(key, weights)| (key.to_owned(), weights));
    let rules = all
        .rules
        .iter()
        .enumerate()
        .map(|(index, rule)| (format!("rules.{index}.weights"), Some(rule.weights)));
    let others = [
        ("kv_cache".to_owned(), all.kv_cache == Some(KvCache::Fp8)),
        (
            "activations.type".to_owned(),
            all.activations.is_some_and(|own| own.kind == Some(ActivationType::Fp8)),
        ),
    ];
    let all_keys = types
        .into_iter()
        .chain(rules)
        .map(|(key, weights)| (key, weights == Some(Weights::Fp8)))
        .chain(others);
    for (key, _) in all_keys.filter(|(_, is_fp8)| *is_fp8) {
        let key = format!("quantization.{key}");
        let hint = "the nearest form is `int8`; the runtimes vllm and tensorrt-llm have FP8";
        refuse(&key, format!("`{key}` is `fp8`, but the embedded runtime has no FP8"), hint);
    }
    if all.kv_cache == Some(KvCache::Bfloat16) {
        let message = "`quantization.kv_cache` is `bfloat16`, which the embedded runtime lacks";
        refuse("quantization.kv_cache", message.into(), "use `float16`, or `float32` for its range");
    }
}

fn exported(spec: &Spec, runtime: Runtime, refuse: Refuse) {
    let (all, serve) = (&spec.quantization, spec.serve.clone().unwrap_or_default());
    let mut idle =
        |key: &str, hint: &str| refuse(key, format!("`{key}` has no effect on the runtime {runtime}"), hint);
    let is_mindspeed = runtime == Runtime::Mindspeed;
    let one_form = "remove it: all the layers' matrices get one form, and the embedding stays a float";
    let keys_and_hints = [
        (
            "model.prompt_tuning",
            spec.model.prompt_tuning.is_some(),
            "remove it; tensorrt-llm takes soft prompts with each request, given `target.options.prompt_table_size`",
        ),
        ("quantization.rules", !all.rules.is_empty(), one_form),
        ("quantization.embedding", all.embedding.is_some(), one_form),
        (
            "validate.eval",
            spec.validate.eval.is_some(),
            "remove it, or put the cases into `validate.prompts`",
        ),
        (
            "parallelism.data",
            is_mindspeed && spec.parallelism.data > Some(1),
            "remove it: MindSpeed has no server",
        ),
        ("serve.aliases", is_mindspeed && !serve.aliases.is_empty(), "remove it: MindSpeed has no server"),
        (
            "serve.idle_unload",
            is_mindspeed && serve.idle_unload.is_some(),
            "remove it: MindSpeed has no server",
        ),
        (
            "validate.min_tokens_per_second",
            is_mindspeed && spec.validate.min_tokens_per_second.is_some(),
            "remove it: MindSpeed has no server",
        ),
        (
            "serve.special_tokens",
            is_mindspeed && serve.special_tokens.is_some(),
            "remove it: MindSpeed has no server",
        ),
        ("serve.token_ids", serve.token_ids.is_some(), "remove it: only the embedded runtime has it"),
        ("serve.pinned", is_mindspeed && serve.pinned, "remove it: MindSpeed has no server"),
    ];
    keys_and_hints.into_iter().filter(|(_, is_set, _)| *is_set).for_each(|(key, _, hint)| idle(key, hint));
    for key in serve.gated_keys() {
        match key {
            "flash_attention" | "use_cache" if is_mindspeed => {}
            "attention_sinks" if runtime == Runtime::TensorrtLlm => {
                idle("serve.attention_sinks", "use `target.options.streaming`")
            }
            "adapters" => idle("serve.adapters", "merge an adapter with `model.lora`"),
            _ => idle(&format!("serve.{key}"), "remove it: only the embedded runtime has it"),
        }
    }
    let carried = launched_defaults(runtime);
    for key in keys(json!(serve.defaults)).iter().filter(|key| !carried.contains(&key.as_str())) {
        let hint = match carried {
            [] => "remove it, and send it with each request".into(),
            _ => format!("remove it; its launch command takes {}", carried.join(", ")),
        };
        idle(&format!("serve.defaults.{key}"), &hint);
    }
    if serve.use_cache == Some(false) && serve.flash_attention == Some(true.into()) && is_mindspeed {
        let message = "`serve.flash_attention` needs the KV cache, and `serve.use_cache` is false";
        refuse("serve.flash_attention", message.into(), "remove one of the two");
    }
    if spec.model.folder_and_file().1.is_some_and(|file| file.ends_with(".gguf")) {
        let message = format!("`model.file`: a ready GGUF cannot be built for {runtime}");
        refuse("model.file", message, "name the checkpoint that it was made from");
    }
}
