//! Engines are right, and proven, up to the length that is served.

mod long_rope;

use std::fs;

use enginery_compiler::Format;
use enginery_gate::{CheckName, Skip, Verdict};
use enginery_model::{Checkpoint, Description, Files, ModelChanges, RopeScaling, SlidingWindow, Weights};
use enginery_runtime::ggml::Gguf;
use enginery_runtime::llama::{self, LlamaModel};
use enginery_runtime::{BatchEntry, KvCache, Load};

use crate::gate::{SMALL, assert_refused};
use crate::golden::tolerance;
use crate::ready::add_key;
use crate::reference::{distance, logits};
use crate::support::*;

fn engine_logits(case: &Case, ids: &[u32]) -> Vec<f32> {
    let model = LlamaModel::load(&case.home.path("out/model.gguf")).unwrap();
    let mut backend = llama::create_backend(&model, Load::new(1, 2048, KvCache::Float32), 1).unwrap();
    backend.prepare(0, ids.len());
    let entry = |(position, token): (usize, &u32)| BatchEntry {
        token: *token,
        position,
        slot: 0,
        wants_logits: true,
    };
    let entries: Vec<BatchEntry> = ids.iter().enumerate().map(entry).collect();
    let mut all = Vec::new();
    for step in entries.chunks(backend.max_entries()) {
        backend.decode(step).unwrap();
        (0..step.len()).for_each(|index| all.extend(backend.logits(index).unwrap()));
    }
    all
}

#[test]
fn every_window_and_rotary_scaling_agrees_with_transformers_at_position_1400() {
    Case::each("long", "quantization: float32", |case| {
        let (expected, tokens) = (&case.expected, ids(&case.expected["ids"]));
        let files = Files::in_folder(&case.home.path("model")).unwrap();
        let checkpoint = Checkpoint::open_with_changes(
            &files,
            &ModelChanges { long_context: true, ..ModelChanges::default() },
        );
        // Angles in float32 lose digits as positions grow.
        let reference = distance(&logits(&checkpoint.unwrap(), &tokens), expected);
        assert!(reference < 1e-3, "the reference is off by {reference}");
        let report = case.home.build().json();
        assert_eq!([&report["reach"], &check(&report, "context")["reach"]], [2048; 2]);
        assert_eq!(check(&report, "kl")["reach"], 256);
        let engine = distance(&engine_logits(case, &tokens), expected);
        assert!(engine < tolerance(case).max(1e-3), "the engine is off by {engine}");
    });
}

/// A model card adds `rope_scaling`, and leaves `max_position_embeddings` at the original length.
#[test]
fn yarn_gives_positions_past_those_of_the_config() {
    let case = Case::new("long/yarn", "quantization: float32");
    case.edit_json("model/config.json", json!({ "max_position_embeddings": 600 }));
    assert_eq!(case.home.build().json()["reach"], 2048);
    let engine = distance(&engine_logits(&case, &ids(&case.expected["ids"])), &case.expected);
    assert!(engine < 1e-3, "the engine is off by {engine}");

    case.spec("target: {runtime: vllm, hardware: cuda}");
    assert_eq!(case.home.build().json()["reach"], 2048);
    case.spec("target: {sequence_length: 2401}");
    case.assert_plan_fails(&["set it to 2400 or less"]);
}

#[test]
fn rotary_settings_of_which_transformers_drops_a_part_are_refused_by_name() {
    let linear = json!({ "rope_type": "linear", "factor": 2.0 });
    let by_layer = json!({ "full_attention": linear, "sliding_attention": { "rope_type": "default" } });
    for (name, changes, words) in [
        ("yarn", json!({ "rope_parameters": { "rope_theta": 5e5 } }), "replaces all of `rope_parameters`"),
        (
            "gemma2",
            json!({ "rope_scaling": null, "rope_parameters": by_layer }),
            "`rope_parameters.sliding_attention`",
        ),
        ("gemma3", json!({ "rope_scaling": null, "rope_parameters": linear }), "names no layer type"),
        ("gemma3", json!({ "rope_scaling": { "type": "linear", "factor": 2.0 } }), "`rope_scaling.type`"),
    ] {
        let case = Case::new(&format!("long/{name}"), "");
        case.edit_json("model/config.json", changes);
        case.assert_plan_fails(&[words]);
    }
}

/// SmolLM2 at four bits, described in one way to the gate and in another to the compiler.
fn judge_misread(
    truth: impl Fn(&mut Description),
    fault: impl Fn(&mut Description),
    skip: &[Skip],
) -> Verdict {
    let mut reference = SMALL.bent(|role, first, out| SMALL.checkpoint.read(role, first, out));
    truth(&mut reference.model);
    let mut misread = SMALL.bent(|role, first, out| SMALL.checkpoint.read(role, first, out));
    misread.model = reference.model.clone();
    fault(&mut misread.model);
    let skip = [skip, &[Skip::Generation, Skip::Speed, Skip::Tokenizer]].concat();
    SMALL.judge_skipping(&reference, &SMALL.compile(&misread, Format::Q4_0), Format::Q4_0, &skip)
}

/// `settings` names the key, and `context` finds the fault by itself. No check on short texts sees it.
#[track_caller]
fn assert_only_far_checks_refuse(verdict: &Verdict, key: &str) {
    assert_refused(verdict, CheckName::Settings, &[key, "spread over 4096 positions"]);
    assert_eq!(
        verdict.failures().map(|check| check.name).collect::<Vec<_>>(),
        [CheckName::Settings, CheckName::Context]
    );
}

fn set_scaling(model: &mut Description, scaling: RopeScaling) {
    model.rope.as_mut().unwrap().scaling = scaling;
}

#[test]
fn an_ignored_window_is_refused_at_four_bits() {
    for size in [1024, 4000] {
        let slide = |model: &mut Description| {
            model.window = Some(SlidingWindow { size, rope: None });
            for layer in &mut model.layers {
                layer.attention_mut().unwrap().is_windowed = true;
            }
        };
        let verdict = judge_misread(slide, |model| model.window = None, &[]);
        assert_only_far_checks_refuse(&verdict, "`llama.attention.sliding_window` is not applied");
    }
}

#[test]
fn wrong_long_factors_are_refused_at_four_bits() {
    let stretch = |by: f64| {
        move |model: &mut Description| {
            let long_factors = Some((0..32).map(|pair| if pair < 16 { 1.0 } else { by }).collect());
            let (factors, original_positions) = (vec![1.0; 32], 1024.0);
            let scaling =
                RopeScaling::LongRope { factors, long_factors, original_positions, attention_factor: 1.0 };
            set_scaling(model, scaling);
        }
    };
    assert_only_far_checks_refuse(
        &judge_misread(stretch(8.0), stretch(1.0), &[]),
        "`rope_factors_long.weight`",
    );
}

#[test]
fn a_wrong_original_length_for_yarn_is_refused_at_four_bits() {
    let yarn = |original_positions: f64| {
        move |model: &mut Description| {
            set_scaling(
                model,
                RopeScaling::Yarn {
                    factor: 4.0,
                    original_positions,
                    attention_factor: 1.0,
                    truncate: true,
                    ramp: enginery_model::YarnRamp::USUAL,
                },
            )
        }
    };
    let verdict = judge_misread(yarn(2048.0), yarn(8192.0), &[]);
    assert_only_far_checks_refuse(&verdict, "`llama.rope.scaling.original_context_length` is 8192");
}

/// Asks for all of a case's replies at once, so that short and long texts share steps.
fn assert_replies_as_transformers(case: &Case, daemon: &Daemon) {
    std::thread::scope(|scope| {
        for expected in list(&case.expected["replies"]) {
            scope.spawn(move || {
                let wanted: Vec<f64> = serde_json::from_value(expected["logprobs"].clone()).unwrap();
                let body = json!({
                    "model": "tiny", "prompt": expected["prompt"], "max_tokens": wanted.len(), "temperature": 0,
                    "logprobs": 0, "n": 2, "ignore_eos": true,
                });
                for choice in list(&daemon.post("/v1/completions", body).ok()["choices"]) {
                    let found: Vec<f64> = serde_json::from_value(choice["logprobs"]["token_logprobs"].clone()).unwrap();
                    let agrees = found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 2e-3);
                    assert!(agrees && found.len() == wanted.len(), "{found:?}, not {wanted:?}");
                }
            });
        }
    });
}

#[test]
fn long_rope_switches_by_the_length_of_each_text_as_transformers_does() {
    for name in ["longrope", "longrope-llama", "longrope-partial"] {
        let case = Case::new(&format!("long/{name}"), "quantization: float32");
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        assert_replies_as_transformers(&case, &daemon);
    }
}

#[test]
fn a_ready_gguf_with_long_rope_is_right_for_short_and_long_texts() {
    let case = Case::new("long/longrope", "quantization: float32");
    case.home.build().ok();
    case.home.write("ready/both.gguf", fs::read(case.home.path("out/model.gguf")).unwrap());
    let spec = "model: ../ready/both.gguf\nquantization: {kv_cache: float32}\n\
        validate: {reference: {path: ../model}, tokens: 256, skip: [generation]}";
    // The original length is no multiple of llama.cpp's cache size, which is what it chooses by.
    for target in ["", "target: {sequence_length: 600}", "target: {sequence_length: 601}"] {
        case.home.write("jobs/tiny.yaml", format!("{spec}\n{target}"));
        let report = case.home.build().json();
        assert!(check(&report, "context")["value"].as_f64().unwrap() < 1e-5, "{target}: {report}");
    }
    case.home.write(
        "jobs/tiny.yaml",
        "model: ../ready/both.gguf\nquantization: {kv_cache: float32}\nvalidate: {skip: [generation]}",
    );
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    assert_replies_as_transformers(&case, &daemon);
}

#[test]
fn an_export_whose_runtime_gives_short_prompts_the_long_factors_is_held_to_the_true_gap() {
    let case = Case::new("long/longrope", "target: {runtime: vllm, hardware: cuda}");
    case.home.build().fails(1, &["kl: mean KL", "past a `target.sequence_length` of 600"]);
    case.spec("target: {runtime: vllm, hardware: cuda, sequence_length: 600}");
    let report = case.home.build().json();
    assert_eq!([&check(&report, "context")["ran"], &report["reach"]], [&json!("simulation"), &json!(600)]);
}

/// Overwrites the value of a key that holds 32 bits.
pub fn set_key(case: &Case, path: &str, name: &str, value: [u8; 4]) {
    let mut file = fs::read(case.home.path(path)).unwrap();
    let spelt = [&name.len().to_le_bytes(), name.as_bytes()].concat();
    let start = file.windows(spelt.len()).position(|bytes| bytes == spelt).unwrap() + spelt.len() + 4;
    file[start..start + 4].copy_from_slice(&value);
    case.home.write(path, file);
}

const GGUF: &str = "model/whole.gguf";
const REFERENCED: &str =
    "model: ../model/whole.gguf\nvalidate: {reference: {path: ../original}, tokens: 256}";

/// A GGUF of a Mistral with 2,048 positions, which does not name its window of 1,024.
fn mistral() -> Case {
    let case = Case::new("ready/llama", "");
    set_key(&case, GGUF, "llama.context_length", 2048u32.to_le_bytes());
    let config = json!({ "model_type": "mistral", "sliding_window": 1024, "max_position_embeddings": 2048 });
    case.edit_json("original/config.json", config);
    case.home.write("jobs/tiny.yaml", REFERENCED);
    case
}

#[test]
fn a_ready_gguf_s_context_ends_at_a_window_that_the_runtime_ignores() {
    let case = mistral();
    let report = case.home.build().json();
    assert_eq!([&report["load"]["sequence_length"], &report["reach"]], [1024; 2]);
    case.home.write("jobs/tiny.yaml", format!("{REFERENCED}\nserve: {{attention_sinks: 4}}"));
    case.home.build().fails(1, &["`llama.attention.sliding_window` is not applied", "context: "]);

    let case = Case::new("ready/olmo", "");
    add_key(&case, GGUF, "olmo.attention.sliding_window", 300.into());
    case.home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
    let report = case.home.build().json();
    assert_eq!([&report["load"]["sequence_length"], &check(&report, "context")["reach"]], [300; 2]);
    assert_eq!(report["reach"], Value::Null);
}

#[test]
fn a_config_beside_a_ready_gguf_names_its_window_unless_it_is_another_model_s() {
    let case = mistral();
    case.home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
    let mut config = read_json(case.home.path("original/config.json"));
    case.home.write("model/config.json", config.to_string());
    assert_eq!(case.home.build().json()["load"]["sequence_length"], 1024);
    config["num_hidden_layers"] = 7.into();
    case.home.write("model/config.json", config.to_string());
    assert_eq!(case.home.build().json()["load"]["sequence_length"], 2048);
}

#[test]
fn a_ready_gguf_that_an_earlier_version_served_past_its_window_now_ends_there() {
    let case = mistral();
    let home = &case.home;
    home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
    // Under this config the engine is built as it was when no version read the window.
    let mut config = read_json(home.path("original/config.json"));
    config["sliding_window"] = Value::Null;
    home.write("model/config.json", config.to_string());
    let engine = format!("state/engines/{}", text(&home.daemon().ready("tiny")["release"]));
    home.build().ok();
    let true_config = fs::read(home.path("original/config.json")).unwrap();
    for folder in [engine.as_str(), "out"] {
        let mut manifest = read_json(home.path(&format!("{folder}/manifest.json")));
        manifest["files"]["config.json"] = enginery_model::digest::of_bytes(&true_config).into();
        home.write(&format!("{folder}/manifest.json"), manifest.to_string());
        home.write(&format!("{folder}/config.json"), &true_config);
    }
    home.sql("UPDATE builds SET goal = 'earlier', content = NULL");
    fs::remove_dir_all(home.path("model")).unwrap();

    let assert_ends_at_window = |server: &Daemon| {
        let status = |length: usize| {
            let body = json!({ "model": "tiny", "prompt": vec![7; length], "max_tokens": 1 });
            server.post("/v1/completions", body).status
        };
        assert_eq!([status(1000), status(1100)], [200, 400]);
    };
    let daemon = home.daemon();
    daemon.sees("tiny", |job| job["serving"] == true);
    assert_ends_at_window(&daemon);
    assert_ends_at_window(&Daemon::start(home, &["serve", "out"]));
    home.write("jobs/tiny.yaml", "model: ../out");
    assert_eq!(case.plan()["load"]["sequence_length"], 1024);
}

#[test]
fn a_ready_gguf_s_settings_are_compared_with_its_reference_s() {
    let cases = [
        (
            "llama3.1",
            json!({ "rope_theta": 10_100 }),
            "`llama.rope.freq_base` is 10000, but the model's config gives 10100",
        ),
        ("llama3.1", json!({ "rms_norm_eps": 1e-5 }), "`llama.attention.layer_norm_rms_epsilon` is 0.000001"),
        ("llama3.1", json!({ "rope_scaling": null }), "with `rope_freqs.weight`, the rotary frequency"),
        (
            "llama3",
            json!({ "rope_scaling": { "type": "linear", "factor": 1.01 } }),
            "`llama.rope.scaling.factor` is missing",
        ),
        (
            "rope-linear",
            json!({ "rope_scaling": { "type": "yarn", "factor": 4 } }),
            "`qwen2.rope.scaling.type` means linear",
        ),
        ("mixtral", json!({ "num_experts_per_tok": 3 }), "`llama.expert_used_count` is 2"),
        ("granite", json!({ "logits_scaling": 2.01 }), "`granite.logit_scale` is 2,"),
        ("granite", json!({ "attention_multiplier": 0.126 }), "`granite.attention.scale`"),
        ("gemma2", json!({ "attn_logit_softcapping": 2.1 }), "`gemma2.attn_logit_softcapping`"),
        ("gemma2", json!({ "sliding_window": 41 }), "`gemma2.attention.sliding_window` is 40"),
        (
            "gemma3",
            json!({ "sliding_window_pattern": 2 }),
            "`gemma3.attention.sliding_window_pattern` gives layer 1 a window",
        ),
        ("gemma3", json!({ "rope_local_base_freq": 501 }), "`gemma3.rope.freq_base_swa`"),
        ("gpt2", json!({ "n_head": 2 }), "`gpt2.attention.head_count` is 4"),
    ];
    for (family, changes, words) in cases {
        let case = Case::new(&format!("families/{family}"), "");
        case.home.build().ok();
        case.home.write("ready/own.gguf", fs::read(case.home.path("out/model.gguf")).unwrap());
        let validate = "{reference: {path: ../model}, tokens: 256, skip: [generation, speed, top1]}";
        case.home.write("jobs/tiny.yaml", format!("model: ../ready/own.gguf\nvalidate: {validate}"));
        assert_has(&check(&case.home.build().json(), "context")["detail"], &["the same rounded weights"]);
        case.edit_json("model/config.json", changes);
        case.home.build().fails(1, &["settings: ", words]);
    }
}

#[test]
fn a_gguf_that_claims_more_positions_than_its_model_has_learned_is_refused_without_a_reference() {
    let mut stretched = SMALL.bent(|role, first, out| SMALL.checkpoint.read(role, first, out));
    stretched.model.positions = 1 << 15;
    let (engine, home) = (SMALL.compile(&stretched, Format::Q4_0), Home::new());
    let build = |length: usize| {
        let model = format!("model: {}", engine.path().join("model.gguf").display());
        let rest = format!("target: {{batch_size: 1, sequence_length: {length}}}");
        home.write(
            "jobs/tiny.yaml",
            format!("{model}\n{rest}\nvalidate: {{tokens: 16, skip: [generation, speed]}}"),
        );
        home.build()
    };
    let sound = check(&build(8192).json(), "context").clone();
    println!("{}", sound["detail"]);
    assert!(sound["value"].as_f64().unwrap() < 2.0 && sound["reach"] == 8192);
    build(1 << 15).fails(1, &["context: with no reference", "does not hold up at this length"]);
}

#[test]
fn an_embedding_model_is_compared_at_its_last_positions() {
    let case = Case::new("embeddings/roberta-mean", "target: {sequence_length: 512}\nquantization: int4");
    let report = case.home.build().json();
    let context = check(&report, "context");
    assert_has(&context["detail"], &["the last 256 of 512 positions"]);
    assert!(context["value"].as_f64().unwrap() > 0.999 && report["reach"] == 512, "{report}");
}

#[test]
fn a_ready_gguf_whose_last_learned_position_is_wrong_is_refused() {
    for name in ["embeddings/roberta-mean", "long/gpt2"] {
        let case = Case::new(name, "quantization: float32");
        case.home.build().ok();
        let path = case.home.path("out/model.gguf");
        let table = Gguf::open(&path).unwrap().tensor("position_embd.weight").unwrap();
        let (mut file, start, row) = (fs::read(path).unwrap(), table.offset as usize, 4 * 64);
        let validate = "{reference: {path: ../model}, tokens: 256, skip: [generation]}";
        case.home.write("jobs/tiny.yaml", format!("model: ../ready/own.gguf\nvalidate: {validate}"));
        case.home.write("ready/own.gguf", &file);
        case.home.build().ok();
        file.copy_within(start..start + row, start + 4 * table.weights - row);
        case.home.write("ready/own.gguf", file);
        case.home.build().fails(1, &["`position_embd.weight` has a row that is not the reference's"]);
    }
}

/// Gaps confuse a model that has learned its positions, which is no fault.
#[test]
fn gpt2_passes_at_its_full_length_compiled_and_as_a_ready_gguf() {
    let (home, validate) = (Home::online(), "validate: {tokens: 16, skip: [generation, speed, kl, top1]}");
    home.write("jobs/tiny.yaml", format!("model: openai-community/gpt2\nquantization: q4_k\n{validate}"));
    assert_eq!(home.build().json()["reach"], 1024);
    home.write("ready/own.gguf", fs::read(home.path("out/model.gguf")).unwrap());
    home.write("jobs/tiny.yaml", format!("model: ../ready/own.gguf\n{validate}"));
    assert_eq!(check(&home.build().json(), "context")["reach"], 1024);
}

/// Moves the built engine to where a job can adopt it.
fn adopt(case: &Case, spec: &str) {
    if !case.home.path("taken").exists() {
        fs::rename(case.home.path("out"), case.home.path("taken")).unwrap();
    }
    case.home.write("jobs/tiny.yaml", format!("model: ../taken\n{spec}"));
}

#[test]
fn an_adopted_engine_is_proven_only_as_far_as_a_gate_looked() {
    let case = Case::new("long/yarn", "target: {sequence_length: 1024}");
    case.home.build().ok();
    adopt(&case, "target: {sequence_length: 1024}");
    let report = case.home.build().json();
    assert_eq!(["finite", "context"].map(|name| &check(&report, name)["ran"]), ["runtime", "elsewhere"]);

    adopt(&case, "target: {sequence_length: 2048}");
    let report = case.home.build().json();
    let context = check(&report, "context");
    assert_eq!([&report["reach"], &context["reach"]], [1024, 2048]);
    assert_has(&context["detail"], &["with no reference", "up to 1024 positions"]);
}

#[test]
fn an_adopted_gguf_is_served_no_further_than_its_reference_allowed() {
    let case = mistral();
    case.home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
    case.home.build().ok();
    case.home.write("jobs/tiny.yaml", REFERENCED);
    case.home.build().ok();
    adopt(&case, "");
    assert_eq!(case.plan()["load"]["sequence_length"], 1024);
    adopt(&case, "target: {sequence_length: 2048}");
    case.assert_plan_fails(&["more than the 1024 that this GGUF was gated for"]);
}

#[test]
fn a_report_without_the_far_checks_proves_none_of_them() {
    let without_far_checks = |case: &Case| {
        let mut report = read_json(case.home.path("taken/report.json"));
        report.as_object_mut().unwrap().remove("reach");
        let checks = report["checks"].as_array_mut().unwrap();
        checks.retain(|check| check["name"] != "context" && check["name"] != "settings");
        case.home.write("taken/report.json", report.to_string());
    };
    let case = Case::new("long/yarn", "");
    case.home.build().ok();
    adopt(&case, "");
    without_far_checks(&case);
    let report = case.home.build().json();
    assert_eq!(["settings", "context"].map(|name| &check(&report, name)["ran"]), ["skipped", "runtime"]);
    assert_eq!(report["reach"], Value::Null);

    // The first version of the recipe gave such an engine the long factors alone.
    let case = Case::new("long/longrope", "");
    case.home.build().ok();
    adopt(&case, "");
    without_far_checks(&case);
    let mut manifest = read_json(case.home.path("taken/manifest.json"));
    manifest["recipe"]["version"] = 1.into();
    case.home.write("taken/manifest.json", manifest.to_string());
    case.assert_plan_fails(&["has only LongRoPE's long factors"]);
    case.home.run(&["serve", "taken"]).fails(1, &["has only LongRoPE's long factors"]);
}
