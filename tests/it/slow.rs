//! The larger models, and stock llama.cpp.

use std::path::Path;
use std::process::Command;

use enginery_gate::CheckName;

use crate::exports::assert_transformers_agrees;
use crate::gate::{Subject, assert_refused};
use crate::golden::{misrendered, tolerance};
use crate::real::{SMOLLM2, assert_float32_engine_agrees, assert_reference_agrees};
use crate::splits::assert_splits_agree;
use crate::support::*;

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const SMOLLM3: &str = "HuggingFaceTB/SmolLM3-3B";

/// Also prints rows of the table in docs/gate.md.
fn assert_all_pass(cases: &[(&str, &[&str])]) {
    let mut refused = Vec::new();
    for (model, quantizations) in cases {
        let home = Home::online();
        for quantization in *quantizations {
            home.write("jobs/tiny.yaml", format!("model: {model}\nquantization: {quantization}"));
            let ran = home.build();
            refused.extend((ran.code != 0).then_some(ran.err));
            let report = read_json(home.path("out/report.json"));
            let figures = ["conversion", "context", "kl", "kl_p99", "top1", "perplexity"];
            let figures =
                figures.map(|name| format!("{:.4}", check(&report, name)["value"].as_f64().unwrap()));
            println!("| {model} | {quantization} | {} |", figures.join(" | "));
            std::fs::remove_dir_all(home.path("state/engines")).unwrap();
        }
    }
    assert_eq!(refused, [""; 0]);
}

fn stock(tool: &str, gguf: &Path, arguments: &[&str]) -> String {
    let tools = std::env::var("PEER_BIN").expect("run the slow suite with scripts/test --slow");
    let output =
        Command::new(Path::new(&tools).join(tool)).arg("-m").arg(gguf).args(arguments).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
    said
}

#[test]
#[ignore = "slow"]
fn engines_of_every_model_pass_the_default_limits() {
    assert_all_pass(&[
        (SMOLLM2, &["int8", "int4", "q4_k", "float32", "bfloat16", "float16", "int6", "q5_k", "q4_0"]),
        (SMOLLM2, &["{kv_cache: int8}", "{kv_cache: int4}", "{method: smoothquant}"]),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", &["int8", "q4_k"]),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", &["int8", "int6", "q4_k"]),
        (GRANITE, &["int8", "int6", "q5_k", "q4_k", "q4_0", "q3_k", "bfloat16"]),
    ]);
}

#[test]
#[ignore = "slow"]
fn gpt2_passes_the_default_limits() {
    assert_all_pass(&[("openai-community/gpt2", &["int8", "q4_k"])]);
}

#[test]
#[ignore = "slow"]
fn a_real_mixture_of_experts_passes_calibrated() {
    assert_all_pass(&[(GRANITE, &["{weights: int4, calibration: {tokens: 2048}}"])]);
}

#[test]
#[ignore = "slow"]
fn granite_agrees_with_transformers() {
    assert_reference_agrees(&expected("granite"));
    assert_float32_engine_agrees(&expected("granite"));
}

/// The float32 engine needs about 13 GB of disk, and as much memory.
#[test]
#[ignore = "slow"]
fn smollm3_gives_the_logits_and_the_greedy_replies_of_transformers() {
    assert_reference_agrees(&expected("smollm3"));
    assert_float32_engine_agrees(&expected("smollm3"));
}

#[test]
#[ignore = "slow"]
fn smollm3_passes_at_int8_and_as_calibrated_int4() {
    assert_all_pass(&[(SMOLLM3, &["int8", "{weights: int4, calibration: {tokens: 2048}}"])]);
}

#[test]
#[ignore = "slow"]
fn granite_calls_a_tool_and_answers_from_its_result() {
    let home = Home::online();
    home.write("jobs/tiny.yaml", format!("model: {GRANITE}\nvalidate: {{tokens: 512}}"));
    let daemon = home.daemon();
    daemon.ready("tiny");
    let city =
        json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] });
    let function = json!({ "name": "get_weather", "description": "Get the current weather in a city", "parameters": city });
    let mut body = json!({
        "model": "tiny", "max_tokens": 80, "tools": [{ "type": "function", "function": function }],
        "messages": [{ "role": "user", "content": "What is the weather in Oslo right now?" }],
    });
    let [message, _] = ["auto", "required"].map(|choice| {
        body["tool_choice"] = choice.into();
        let message = daemon.post("/v1/chat/completions", body.clone()).ok()["choices"][0]["message"].take();
        assert_has(&message["tool_calls"][0]["function"], &["get_weather", "Oslo"]);
        message
    });
    let result = json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "17 degrees, rain" });
    (body["messages"], body["tool_choice"]) = (json!([body["messages"][0], message, result]), "auto".into());
    assert_has(daemon.post("/v1/chat/completions", body).said(), &["17"]);
}

#[test]
#[ignore = "slow"]
fn faults_in_a_real_mixture_of_experts_are_refused() {
    let granite = Subject::new(Home::online().fetch(GRANITE));
    assert_refused(&granite.with_swapped_experts(), CheckName::Weights, &["expert 2 in `blk.1."]);
    assert_refused(&granite.with_rotary_base(1e4), CheckName::Conversion, &["times the limit"]);
}

#[test]
#[ignore = "slow"]
fn stock_llama_cpp_tokenizes_as_the_model_does_and_reads_english_well() {
    for expected in [expected("smollm2"), expected("granite")] {
        let home = Home::online();
        home.write(
            "jobs/tiny.yaml",
            format!("model: {}\nquantization: q4_k\nvalidate: {{tokens: 512}}", expected["model"]),
        );
        let (ours, gguf) = (home.build().json()["perplexity"].as_f64().unwrap(), home.path("out/model.gguf"));
        for case in list(&expected["texts"]) {
            let said = stock("llama-tokenize", &gguf, &["--ids", "--no-escape", "-p", text(&case["text"])]);
            assert_has(said, &[&format!("{:?}", ids(&case["ids"]))]);
        }
        let english = project("engine/gate/text/english.txt").display().to_string();
        let said = stock("llama-perplexity", &gguf, &["-f", &english, "-c", "256"]);
        let theirs: f64 = said.split_once("PPL = ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        // It scores other positions of the same text.
        assert!(theirs < 2.0 * ours, "{theirs} against {ours}");
    }
}

/// Builds the case, and compares what stock `llama-server`, run with these arguments, makes of the GGUF.
fn assert_stock_server_agrees(case: &Case, arguments: &[&str]) {
    let (architecture, expected) = (case.plan()["architecture"].take(), &case.expected);
    // Only Enginery applies a soft prompt.
    if architecture["soft_prompt"] != 0 {
        return;
    }
    case.home.build().ok();
    let server = Server::llama(&case.home, arguments);
    let stock = Web::new(&server.url());
    // A GGUF cannot start a text with ChatGLM's two tokens.
    let skipped = if architecture["family"] == "chatglm" { 2 } else { 0 };
    for sample in list(&expected["texts"]) {
        let reply = stock.post("/tokenize", json!({ "content": sample["text"], "add_special": true })).ok();
        assert_eq!(ids(&reply["tokens"]), ids(&sample["ids"])[skipped..], "{}", sample["text"]);
    }

    // It gives log-probabilities, which differ from logits by a constant.
    let prompt = &list(&expected["ids"])[..=ids(&expected["positions"])[2] as usize];
    let request = json!({
        "prompt": prompt, "n_predict": 1, "n_probs": architecture["vocabulary"], "temperature": 0,
        "logit_bias": [[67, 100]],
    });
    let reply = stock.post("/completion", request).ok();
    let gaps = list(&reply["completion_probabilities"][0]["top_logprobs"]).iter().filter_map(|token| {
        let id = token["id"].as_u64().filter(|id| id % 7 == 0)? as usize;
        Some(token["logprob"].as_f64()? - expected["logits"][2][id / 7].as_f64()?)
    });
    let gaps: Vec<f64> = gaps.collect();
    let spread = gaps.iter().fold(0.0f64, |spread, gap| spread.max((gap - gaps[0]).abs()));
    assert!(gaps.len() > 70 && spread < 2.0 * f64::from(tolerance(case)), "{spread} over {}", gaps.len());
}

#[test]
#[ignore = "slow"]
fn stock_llama_cpp_gives_the_ids_and_logits_of_transformers_for_every_plain_family_and_form() {
    for group in ["families", "files", "quantized", "ammo", "adapters"] {
        Case::each(group, "quantization: float32", |case| assert_stock_server_agrees(case, &[]));
    }
}

/// docs/models.md says why Kimi K2 needs an argument, and why gpt-oss agrees only with `truncate: true`.
#[test]
#[ignore = "slow"]
fn stock_llama_cpp_gives_the_ids_and_logits_of_transformers_for_the_families_with_other_ops() {
    let assert_agrees = |name: &str, arguments: &[&str]| {
        println!("{name}");
        assert_stock_server_agrees(&Case::new(name, "quantization: float32"), arguments);
    };
    for name in [
        "family_smollm3/smollm3",
        "family_mistral3/ministral3-text",
        "family_mistral3/mistral-small3",
        "family_lfm/lfm2",
        "family_lfm/lfm2-moe",
        "family_qwen/dense",
        "family_qwen/moe",
        "family_qwen/next",
        "family_gemma/31b",
        "family_gemma/26b-a4b",
        "family_gemma/everything",
        "family_gpt_oss/truncated-with-lora",
        "family_deepseek/glm4.5",
        "family_deepseek/glm4.7-flash",
        "family_deepseek/deepseek-v3",
        "family_mamba/granite-moe",
        "family_mamba/nemotron",
        "family_mamba/nemotron-moe",
    ] {
        assert_agrees(name, &[]);
    }
    assert_agrees("family_deepseek/kimi-k2", &["--yarn-beta-fast", "1"]);
}

#[test]
#[ignore = "slow"]
fn stock_llama_cpp_gives_the_vectors_of_sentence_transformers() {
    for name in ["bert-mean", "bert-cased-cls", "roberta-mean", "roberta-sentencepiece"] {
        let case = Case::new(&format!("embeddings/{name}"), "quantization: float32");
        case.home.build().ok();
        let server = Server::llama(&case.home, &["--embeddings"]);
        let reply = Web::new(&server.url())
            .post("/v1/embeddings", json!({ "input": list(&case.expected["texts"])[..5] }))
            .ok();
        for (theirs, expected) in list(&reply["data"]).iter().zip(list(&case.expected["vectors"])) {
            let [a, b] = [&theirs["embedding"], expected]
                .map(|vector| serde_json::from_value::<Vec<f64>>(vector.clone()).unwrap());
            let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
            assert!(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt() > 0.999_99, "{name}");
        }
    }
}

/// Also prints rows of the table in docs/gate.md.
#[test]
#[ignore = "slow"]
fn real_embedding_models_pass_the_default_limits() {
    let all: &[&str] = &["float32", "bfloat16", "int8", "int6", "int5", "int4"];
    for (model, quantizations) in [
        ("sentence-transformers/all-MiniLM-L6-v2", all),
        ("intfloat/e5-small-v2", &["int8", "int4"]),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", &["int8", "int4"]),
        ("FacebookAI/xlm-roberta-base", &["int8"]),
    ] {
        let home = Home::online();
        for quantization in quantizations {
            home.write("jobs/tiny.yaml", format!("model: {model}\nquantization: {quantization}"));
            println!("| {model} | {quantization} | {:.6} |", home.build().json()["cosine"].as_f64().unwrap());
        }
    }
}

#[test]
#[ignore = "slow"]
fn a_real_model_passes_as_awq_and_as_a_gguf_of_stock_llama_cpp() {
    let (home, maker) = (Home::online(), std::env::var("ENGINERY_TEST_MAKER").unwrap());
    let script = project("tests/checkpoints/real.py");
    Ran::of(Command::new(maker).arg("-B").arg(script).arg(home.fetch(SMOLLM2)).arg(home.path("awq")), "")
        .ok();
    home.write(
        "jobs/tiny.yaml",
        format!("model: {SMOLLM2}\nquantization: bfloat16\nvalidate: {{tokens: 16}}"),
    );
    home.build().ok();
    let quantize = Path::new(&std::env::var("PEER_BIN").unwrap()).join("llama-quantize");
    Ran::of(
        Command::new(quantize).args([home.path("out/model.gguf"), home.path("ready.gguf")]).arg("Q5_K_M"),
        "",
    )
    .ok();
    let reference = format!("validate: {{reference: {{hub: {SMOLLM2}}}}}");
    for (model, more) in [("awq", ""), ("awq", &*reference), ("ready.gguf", ""), ("ready.gguf", &*reference)]
    {
        home.write("jobs/tiny.yaml", format!("model: ../{model}\n{more}"));
        let report = home.build().json();
        println!(
            "| {model} | {more} | {} | {} | {} |",
            report["precision"]["weights"], report["kl_mean"], report["perplexity"]
        );
        assert!(report["perplexity"].as_f64().unwrap() < 16.0);
    }
}

#[test]
#[ignore = "slow"]
fn the_templates_that_come_with_llama_cpp_render_as_in_transformers() {
    let (home, [peer, maker]) =
        (Home::new(), ["PEER", "ENGINERY_TEST_MAKER"].map(|name| std::env::var(name).unwrap()));
    let mut make = Command::new(maker);
    make.arg("-B").arg(project("tests/checkpoints/make.py")).arg(home.path("")).arg("templates");
    Ran::of(make.env("TEMPLATES", Path::new(&peer).join("models/templates")), "").ok();
    assert_eq!(misrendered(&home.path("")), [""; 0]);
}

#[test]
#[ignore = "slow"]
fn split_engines_of_real_models_agree_with_the_unsplit_ones() {
    let splits = [("{tensor: 2}", 2), ("{tensor: 3}", 3), ("{pipeline: 4}", 4)];
    assert_splits_agree(&Home::online(), &format!("model: {SMOLLM2}"), &splits);
    assert_splits_agree(
        &Home::online(),
        &format!("model: {GRANITE}\nquantization: q4_k"),
        &[("{tensor: 2}", 2), ("{pipeline: 2}", 2)],
    );
}

#[test]
#[ignore = "slow"]
fn transformers_gives_the_gate_s_figures_for_exports_of_a_real_model() {
    let home = Home::online();
    home.write("_vllm.yaml", format!("model: {SMOLLM2}\ntarget: {{runtime: vllm}}"));
    let forms = ["int4", "int8", "{method: smoothquant}", "fp8", "{weights: fp8, kv_cache: fp8}"]
        .map(|form| format!("quantization: {form}"));
    assert_transformers_agrees(
        &home,
        ("extends: ../_vllm.yaml", home.fetch(SMOLLM2)),
        &forms.each_ref().map(String::as_str),
    );
}
