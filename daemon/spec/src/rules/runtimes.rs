//! The rules for keys that the spec's runtime cannot use. The plan refuses what also depends on the model or the tool.

use enginery_runtime::KvCache;
use serde::Serialize;
use serde_json::{Value, json};

use super::violations::{REMOVE_ONE, Violations};
use crate::keys::Spec;
use crate::keys::serve::Serve;
use crate::keys::target::{Hardware, Parallelism, Runtime, RuntimeKind, Target};
use crate::location::excerpt;
use crate::quantization::{ActivationType, WeightsSetting};
use crate::sdk::VersionRequirement;

const EMBEDDED_ONLY_HINT: &str = "remove it: only the embedded runtime has it";

pub fn check(spec: &Spec, violations: &mut Violations) {
    check_target(&spec.target, violations);
    check_auto_layout(&spec.parallelism, violations);
    match spec.target.runtime().kind() {
        RuntimeKind::Embedded => check_embedded(spec, violations),
        RuntimeKind::Export => check_exported(spec, violations),
    }
}

fn check_target(target: &Target, violations: &mut Violations) {
    let runtime = target.runtime();
    if let Some(hardware) = target.hardware
        && hardware != Hardware::Auto
        && !runtime.supported_hardware().contains(&hardware)
    {
        let hint = format!("set `target.runtime` to {}", hardware.runtime_choices());
        violations.add("target.hardware", &format!("is {hardware}, on which {runtime} does not run"), &hint);
    }
    if let Some(sdk) = &target.sdk
        && sdk.parse::<VersionRequirement>().is_err()
    {
        let predicate = format!("must name versions, but it is `{}`", excerpt(sdk));
        violations.add("target.sdk", &predicate, "write it as \">=2.16\", \">=1.2,<1.3\" or \"1.2\"");
    }
    for option in keys_that_are_set(&target.options) {
        let supporting_runtimes = runtimes_with_option(&option);
        if !supporting_runtimes.contains(&runtime) {
            let names: Vec<String> = supporting_runtimes.iter().map(Runtime::to_string).collect();
            let hint = format!("remove it; it is for {}", names.join(", "));
            refuse_unused(&format!("target.options.{option}"), runtime, &hint, violations);
        }
    }
}

/// Returns the runtimes that have this key under `target.options`.
fn runtimes_with_option(option: &str) -> &'static [Runtime] {
    match option {
        "workers" | "shared_head" => &Runtime::EXPORTED,
        "packing" => &[Runtime::Vllm],
        "noop_layers" | "vocabulary_multiple" | "grouped_gemm" | "transformer_engine" | "task" => {
            &[Runtime::Mindspeed]
        }
        _ => &[Runtime::TensorrtLlm],
    }
}

fn check_auto_layout(parallelism: &Parallelism, violations: &mut Violations) {
    if parallelism.layout.is_none() {
        return;
    }
    for key in parallelism.splitting_keys() {
        if key != "layout" {
            violations.add(&format!("parallelism.{key}"), "has no effect beside `layout: auto`", REMOVE_ONE);
        }
    }
}

fn check_embedded(spec: &Spec, violations: &mut Violations) {
    let unused = "has no effect on the embedded runtime";
    if spec.target.sdk.is_some() {
        violations.add("target.sdk", unused, "remove it: this runtime needs no tool");
    }
    if spec.target.dtype.is_some() {
        violations.add(
            "target.dtype",
            unused,
            "remove it: `quantization`, `lm_head` and `embedding` give the types",
        );
    }

    let quantization = &spec.quantization;
    let mut refuse_fp8 = |key: &str| {
        let hint = "the nearest form is `int8`; the runtimes vllm and tensorrt-llm have FP8";
        violations.add(key, "is `fp8`, but the embedded runtime has no FP8", hint);
    };
    if quantization.weights == Some(WeightsSetting::Fp8) {
        refuse_fp8("quantization.weights");
    }
    for (key, weights) in quantization.tensor_types() {
        if weights == WeightsSetting::Fp8 {
            refuse_fp8(&key);
        }
    }
    if quantization.kv_cache == Some(KvCache::Fp8) {
        refuse_fp8("quantization.kv_cache");
    }
    if quantization.activations.is_some_and(|activations| activations.kind == Some(ActivationType::Fp8)) {
        refuse_fp8("quantization.activations.type");
    }
    if quantization.kv_cache == Some(KvCache::Bfloat16) {
        let predicate = "is `bfloat16`, which the embedded runtime lacks";
        violations.add("quantization.kv_cache", predicate, "use `float16`, or `float32` for its range");
    }
}

fn check_exported(spec: &Spec, violations: &mut Violations) {
    let runtime = spec.target.runtime();
    let serve = spec.serve.clone().unwrap_or_default();
    if spec.target.host_experts {
        refuse_unused("target.host_experts", runtime, EMBEDDED_ONLY_HINT, violations);
    }
    if spec.model.prompt_tuning.is_some() {
        let hint = "remove it; tensorrt-llm takes soft prompts with each request, given `target.options.prompt_table_size`";
        refuse_unused("model.prompt_tuning", runtime, hint, violations);
    }
    let one_form_hint = "remove it: all the layers' matrices get one form, and the embedding stays a float";
    if !spec.quantization.rules.is_empty() {
        refuse_unused("quantization.rules", runtime, one_form_hint, violations);
    }
    if spec.quantization.embedding.is_some() {
        refuse_unused("quantization.embedding", runtime, one_form_hint, violations);
    }
    if spec.validate.eval.is_some() {
        refuse_unused(
            "validate.eval",
            runtime,
            "remove it, or put the cases into `validate.prompts`",
            violations,
        );
    }
    if let Some(index) = spec.validate.prompts.iter().position(|prompt| !prompt.tools.is_empty()) {
        let hint = "remove it: only the embedded runtime's gate offers tools";
        refuse_unused(&format!("validate.prompts.{index}.tools"), runtime, hint, violations);
    }
    if runtime == Runtime::Mindspeed {
        check_mindspeed(spec, &serve, violations);
    }
    check_exported_serve(&serve, runtime, violations);
    if spec.model.is_ready_gguf() {
        let message = format!("`model.file`: a ready GGUF cannot be built for {runtime}");
        violations.add_message("model.file", message, "name the checkpoint that it was made from");
    }
}

fn check_mindspeed(spec: &Spec, serve: &Serve, violations: &mut Violations) {
    let mut refuse_server_key =
        |key: &str| refuse_unused(key, Runtime::Mindspeed, "remove it: MindSpeed has no server", violations);
    if spec.parallelism.data.is_some_and(|replicas| replicas > 1) {
        refuse_server_key("parallelism.data");
    }
    if !serve.aliases.is_empty() {
        refuse_server_key("serve.aliases");
    }
    if serve.idle_unload.is_some() {
        refuse_server_key("serve.idle_unload");
    }
    if spec.validate.min_tokens_per_second.is_some() {
        refuse_server_key("validate.min_tokens_per_second");
    }
    if serve.special_tokens.is_some() {
        refuse_server_key("serve.special_tokens");
    }
    if serve.pinned {
        refuse_server_key("serve.pinned");
    }
    if serve.use_cache == Some(false) && serve.flash_attention == Some(true.into()) {
        violations.add(
            "serve.flash_attention",
            "needs the KV cache, and `serve.use_cache` is false",
            REMOVE_ONE,
        );
    }
}

fn check_exported_serve(serve: &Serve, runtime: Runtime, violations: &mut Violations) {
    if serve.token_ids.is_some() {
        refuse_unused("serve.token_ids", runtime, EMBEDDED_ONLY_HINT, violations);
    }
    if serve.system.is_some() {
        refuse_unused("serve.system", runtime, EMBEDDED_ONLY_HINT, violations);
    }
    if serve.truncate.is_some() {
        refuse_unused("serve.truncate", runtime, EMBEDDED_ONLY_HINT, violations);
    }
    for key in serve.gated_keys() {
        let hint = match key {
            "flash_attention" | "use_cache" if runtime == Runtime::Mindspeed => continue,
            "attention_sinks" if runtime == Runtime::TensorrtLlm => "use `target.options.streaming`",
            "adapters" => "merge an adapter with `model.lora`",
            _ => EMBEDDED_ONLY_HINT,
        };
        refuse_unused(&format!("serve.{key}"), runtime, hint, violations);
    }

    let supported_keys = defaults_in_launch_command(runtime);
    let hint = match supported_keys {
        [] => "remove it, and send it with each request".into(),
        _ => format!("remove it; its launch command takes {}", supported_keys.join(", ")),
    };
    for key in keys_that_are_set(&serve.defaults) {
        if !supported_keys.contains(&key.as_str()) {
            refuse_unused(&format!("serve.defaults.{key}"), runtime, &hint, violations);
        }
    }
}

/// Returns the keys of `serve.defaults` that the runtime's launch command can carry.
fn defaults_in_launch_command(runtime: Runtime) -> &'static [&'static str] {
    match runtime {
        // `max_new_tokens` is left out, because vLLM would take it as a limit for all requests and not as a default.
        Runtime::Vllm => &["temperature", "top_k", "top_p", "min_p", "repetition_penalty"],
        Runtime::Mindspeed => {
            &["temperature", "top_k", "top_p", "seed", "max_new_tokens", "max_length", "stop_token_ids"]
        }
        Runtime::Embedded | Runtime::TensorrtLlm | Runtime::OptimumNeuron => &[],
    }
}

fn refuse_unused(key: &str, runtime: Runtime, hint: &str, violations: &mut Violations) {
    violations.add(key, &format!("has no effect on the runtime {runtime}"), hint);
}

/// Returns the keys that are set in a section which leaves unset keys out of its JSON.
fn keys_that_are_set(section: &impl Serialize) -> Vec<String> {
    match json!(section) {
        Value::Object(fields) => fields.keys().cloned().collect(),
        _ => Vec::new(),
    }
}
