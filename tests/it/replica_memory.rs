//! The plan's memory against what llama.cpp and a whole replica really take.

use std::fs;

use enginery_model::Summary;
use enginery_model::header::gguf::GgufMetadata;
use enginery_runtime::llama::{LlamaContext, LlamaModel};
use enginery_runtime::{Backend, BatchEntry, KvCache, Load};

use crate::support::*;

const SHORT_GATE: &str = "validate: {tokens: 16, max_kl: 10, skip: [generation, top1, speed, context]}";

#[test]
fn the_ops_and_a_gguf_s_header_state_what_llama_cpp_keeps_of_a_sequence() {
    for name in [
        "states/gemma3",
        "family_gemma/31b",
        "family_qwen/dense",
        "family_mamba/granite-moe",
        "family_mamba/nemotron",
        "family_gpt_oss/floats",
        "family_deepseek/deepseek-v3",
    ] {
        let case = Case::new(name, &format!("quantization: float32\n{SHORT_GATE}"));
        case.home.build().ok();
        let gguf = case.home.path("out/model.gguf");
        let manifest = read_json(case.home.path("out/manifest.json"));
        let described: Summary = serde_json::from_value(manifest["contents"]["summary"].clone()).unwrap();
        let sizes = described.state_sizes();
        let from_header = Summary::from_gguf(name, &[&GgufMetadata::open(&gguf).unwrap()]).unwrap();
        assert_eq!(from_header.state_sizes(), sizes, "{name}");

        // Between the two types of KV cache, only the keys and values differ in size.
        const TOKENS: usize = 200;
        let model = LlamaModel::load(&gguf).unwrap();
        let [float32, float16] = [KvCache::Float32, KvCache::Float16].map(|kv_cache| {
            let load = Load { flash_attention: Some(true), ..Load::new(1, 256, kv_cache) };
            let mut context = LlamaContext::new(&model, load, 1).unwrap();
            let entry = |position| BatchEntry { token: 7, position, slot: 0, wants_logits: false };
            context.decode(&(0..TOKENS).map(entry).collect::<Vec<_>>()).unwrap();
            let state_bytes = context.save_state(0).unwrap().len() as u64;
            (context.saved_bytes(0), state_bytes)
        });
        let window = sizes.window.unwrap_or(TOKENS).min(TOKENS);
        let values = sizes.full_values * TOKENS as u64 + sizes.windowed_values * window as u64;
        assert_eq!(float32.0 - float16.0, 2 * values, "{name}");
        if sizes.is_recurrent() {
            let header_bytes = float32.1 - 4 * sizes.recurrent_values;
            assert!(header_bytes < 64 + 24 * described.layers as u64, "{name}");
        }
    }
}

/// Serves the job, fills its prefix cache and its slots, and compares the replica's peak with the plan.
fn assert_peak_is_planned(home: &Home, name: &str) {
    let planned =
        home.run(&["plan", "jobs", "--json"]).json()["jobs"][0]["serve_memory_bytes"].as_f64().unwrap();
    let daemon = home.daemon();
    let replica = daemon.ready("tiny")["replica"].as_u64().unwrap();
    let web = &*daemon;
    let complete = |token: u32, length: usize, reply_length: usize| {
        // The reply repeats itself, so that lookups draft it.
        let body = json!({
            "model": "tiny", "prompt": vec![token; length], "max_tokens": reply_length,
            "ignore_eos": true, "logit_bias": { token.to_string(): 100 },
        });
        web.post("/v1/completions", body).ok();
    };
    complete(40, 520, 2);
    std::thread::scope(|scope| {
        for token in 41..45 {
            scope.spawn(move || complete(token, 270, 40));
        }
    });

    let status = fs::read_to_string(format!("/proc/{replica}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = 1024.0 * line.trim().trim_end_matches(" kB").parse::<f64>().unwrap();
    let comparison = format!("{name}: planned {:.0} MB, measured {:.0} MB", planned / 1e6, peak / 1e6);
    println!("{comparison}");
    assert!((planned / peak - 1.0).abs() < 0.1, "{comparison}");
}

#[test]
fn a_replica_s_peak_is_within_a_tenth_of_the_plan() {
    Case::each("wide_states", SHORT_GATE, |case| {
        let config = read_json(case.home.path("model/config.json"));
        assert_peak_is_planned(&case.home, text(&config["model_type"]));
    });
}

#[test]
fn a_replica_holds_repacked_weights_once() {
    let model = Tiny::with(
        json!({ "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3, "max_position_embeddings": 1024 }),
    );
    let home = Home::with(
        &model,
        &format!("quantization: {{weights: q4_0, method: rtn}}\nserve: {{prefix_cache: 0}}\n{SHORT_GATE}"),
    );
    assert_peak_is_planned(&home, "q4_0");
}
