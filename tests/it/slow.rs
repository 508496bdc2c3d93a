//! The larger models, and stock llama.cpp.

use std::path::Path;
use std::process::Command;

use enginery_gate::Name;

use crate::gate::{Subject, assert_refused};
use crate::real::{SMOLLM2, assert_float32_engine_agrees, assert_reference_agrees};
use crate::support::*;

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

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
            let figures = ["conversion", "kl", "kl_p99", "top1", "perplexity"];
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
        (SMOLLM2, &["int8", "int4", "float32", "bfloat16", "float16", "int6", "int5", "q4_0"]),
        (SMOLLM2, &["{kv_cache: int8}", "{kv_cache: int4}"]),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", &["int8", "int4"]),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", &["int8", "int6", "int4"]),
        (GRANITE, &["int8", "int6", "int5", "int4", "q4_0", "bfloat16"]),
    ]);
}

#[test]
#[ignore = "slow"]
fn granite_agrees_with_transformers() {
    assert_reference_agrees(&expected("granite"));
    assert_float32_engine_agrees(&expected("granite"));
}

#[test]
#[ignore = "slow"]
fn faults_in_a_real_mixture_of_experts_are_refused() {
    let granite = Subject::new(Home::online().fetch(GRANITE));
    assert_refused(&granite.with_swapped_experts(), Name::Weights, &["expert 2 in `blk.1."]);
    assert_refused(&granite.with_rotary_base(1e4), Name::Conversion, &["times the limit"]);
}

#[test]
#[ignore = "slow"]
fn stock_llama_cpp_tokenizes_as_the_model_does_and_reads_english_well() {
    for expected in [expected("smollm2"), expected("granite")] {
        let home = Home::online();
        home.write(
            "jobs/tiny.yaml",
            format!("model: {}\nquantization: int4\nvalidate: {{tokens: 512}}", expected["model"]),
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
