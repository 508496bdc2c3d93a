//! Models whose layers are more than plain attention and feed-forward blocks. Only vLLM's export takes them.

use super::*;

const FLOATS: &str = "quantization: float32";
/// vLLM has no linear attention in float32.
const FLOAT16: &str = "quantization: float16";
const INT4: &str = "quantization: {weights: int4, calibration: {tokens: 512}}";
const FP8: &str = "quantization: fp8";
const EVERY_FORM: &[&str] = &[FLOATS, INT4, FP8];

fn export_for_vllm(case: &Case, form: &str) -> PathBuf {
    println!("{form}");
    let validate = format!("{{file: {}, tokens: 256, skip: [generation, top1]}}", project(TEXT).display());
    let spec = format!("extends: ../_spec.yaml\nvalidate: {validate}\ntarget: {{runtime: vllm}}\n{form}");
    case.home.write("jobs/tiny.yaml", spec);
    build(&case.home)
}

/// Each case comes with its forms, of which the first is floats. `transformers` must give the original's logits for
/// that one, and the gate's KL for the others.
fn assert_transformers_reads(cases: &[(&str, &[&str])]) {
    let mut arguments = vec![project(TEXT), "256".into()];
    let mut exported = Vec::new();
    for (name, forms) in cases {
        println!("{name}");
        let case = Case::new(name, "");
        let gate_kls: Vec<f64> = forms.iter().map(|form| kl(&export_for_vllm(&case, form))).collect();
        arguments.push(case.home.path(""));
        exported.push((case, gate_kls));
    }
    let results = read_with("families_in_transformers.py", &arguments);
    for (index, (name, forms)) in cases.iter().enumerate() {
        let (_, gate_kls) = &exported[index];
        let result = &results[index];
        println!("{name}: {gate_kls:?} in the gate, {result} in transformers");
        let max_distance = if forms[0] == FLOAT16 { 0.03 } else { 1e-4 };
        assert!(result["distance"].as_f64().unwrap() < max_distance, "{name}");
        for ((form, ours), theirs) in forms.iter().zip(gate_kls).zip(list(&result["kl"])).skip(1) {
            // An activation that lies between two numbers may go to either, and all that follows with it.
            let slack = if *form == FP8 { 0.1 } else { 0.01 };
            assert!((theirs.as_f64().unwrap() / ours - 1.0).abs() < slack, "{name}: {form}");
        }
    }
}

#[test]
fn transformers_reads_the_exports_of_qwen_lfm_gemma_and_mistral() {
    assert_transformers_reads(&[
        ("family_qwen/dense-lora", &[FLOAT16, INT4]),
        ("family_qwen/moe", &[FLOAT16, FP8]),
        ("family_qwen/next", &[FLOAT16, INT4, FP8]),
        ("family_lfm/lfm2-with-vision", &[FLOATS, FP8]),
        ("family_gemma/e2b", EVERY_FORM),
        ("family_gemma/26b-a4b", EVERY_FORM),
        ("family_gemma/12b", &[FLOATS]),
        ("family_smollm3/smollm3", &[FLOATS]),
        ("family_mistral3/ministral3-lora", &[FLOATS, FP8]),
        ("family_mistral3/mistral-small3", &[FLOATS]),
    ]);
}

#[test]
fn transformers_reads_the_exports_of_gpt_oss_deepseek_and_mamba() {
    assert_transformers_reads(&[
        ("family_gpt_oss/floats", &[FLOATS]),
        ("family_deepseek/glm4.5v", &[FLOATS, INT4]),
        ("family_deepseek/glm4.7-flash", EVERY_FORM),
        ("family_deepseek/kimi-k2.5", &[FLOATS]),
        ("family_mamba/granite-moe", EVERY_FORM),
        ("family_mamba/nemotron-moe", EVERY_FORM),
    ]);
}

#[test]
fn experts_of_mxfp4_keep_their_very_bytes() {
    let case = Case::new("family_gpt_oss/mxfp4", "");
    let out = export_for_vllm(&case, "");
    assert_eq!(read_json(out.join("config.json"))["quantization_config"]["quant_method"], "mxfp4");
    let [original, exported] =
        [case.home.path("model"), out].map(|folder| std::fs::read(folder.join("model.safetensors")).unwrap());
    let [original, exported] =
        [&original, &exported].map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
    for field in ["gate_up_proj_blocks", "gate_up_proj_scales", "down_proj_blocks", "down_proj_scales"] {
        let name = format!("model.layers.1.mlp.experts.{field}");
        assert!(original.tensor(&name).unwrap() == exported.tensor(&name).unwrap(), "{name}");
    }
}

#[test]
fn the_gate_refuses_a_config_that_vllm_would_read_as_another_model() {
    let ignore_list = "/quantization_config/ignore";
    let faults = [
        ("family_qwen/moe", FP8, ignore_list, json!(["lm_head"]), "ignore` lacks it"),
        (
            "family_mistral3/ministral3-text",
            FLOATS,
            "/llama_4_scaling",
            json!(null),
            "`llama_4_scaling.beta`",
        ),
        ("family_deepseek/kimi-k2", FLOATS, "/scoring_func", json!("softmax"), "`scoring_func`"),
    ];
    let format = ExportFormat::HuggingFace { tensor: 1, long_context: false, applies_window: true };
    for (name, form, key, value, words) in faults {
        let case = Case::new(name, "");
        let out = export_for_vllm(&case, form);
        let mut config = read_json(out.join("config.json"));
        *config.pointer_mut(key).unwrap() = value;
        std::fs::write(out.join("config.json"), config.to_string()).unwrap();
        let (check, detail) = refusal(&case, &out, &format).expect(name);
        assert!(check == CheckName::Weights && detail.contains(words), "{name}: {detail}");
    }
}

#[test]
fn the_other_runtimes_name_the_op_that_they_lack() {
    let ops = [
        ("family_qwen/moe", "tensorrt-llm", "linear attention"),
        ("family_gemma/31b", "tensorrt-llm, sdk: '>=1.3'", "attention with normalized values"),
        ("family_lfm/lfm2", "optimum-neuron", "short convolution"),
        ("family_gpt_oss/floats", "mindspeed", "attention with sinks"),
        ("family_mamba/granite-moe", "tensorrt-llm", "Mamba2 block"),
        ("family_deepseek/kimi-k2", "mindspeed", "latent attention"),
    ];
    for (name, runtime, op) in ops {
        let case = Case::new(name, &format!("target: {{runtime: {runtime}}}"));
        case.assert_plan_fails(&[&format!("cannot take this model: its export has no {op}")]);
    }
}

#[test]
fn an_lfm2_whose_head_vllm_would_replace_is_refused() {
    let case = Case::new("family_lfm/lfm2-moe", "target: {runtime: vllm}");
    case.assert_plan_fails(&["it uses the embedding as LFM2's head"]);
}

#[test]
fn the_plan_splits_each_op_and_refuses_the_forms_that_are_not_exported() {
    let case = Case::new("family_qwen/moe", "");
    let for_vllm = |more: &str| case.spec(&format!("target: {{runtime: vllm}}\n{more}"));
    let rank_bytes = |key: &str| case.plan()["ranks"][0][key].as_f64().unwrap();
    for_vllm("");
    let whole = ["weights_bytes", "kv_cache_bytes"].map(rank_bytes);
    for_vllm("parallelism: {tensor: 2}");
    assert!((0.5..0.55).contains(&(rank_bytes("weights_bytes") / whole[0])));
    assert_eq!(rank_bytes("kv_cache_bytes") / whole[1], 0.5);

    let refusals = [
        ("quantization: float32", "float32 for linear attention"),
        ("parallelism: {tensor: 4}", "2 heads do not divide by 4"),
        ("quantization: {weights: fp8, kv_cache: fp8}", "a quantized KV cache, which is not exported"),
        (
            "quantization: {weights: fp8, activations: {per_token: false, per_channel: false}}",
            "one scale for a whole",
        ),
    ];
    for (keys, words) in refusals {
        for_vllm(keys);
        case.assert_plan_fails(&[words]);
    }
}
