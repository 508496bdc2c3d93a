//! Embedding models other than BERT, against `sentence-transformers`.

use enginery_compiler::Format;
use enginery_gate::CheckName;
use enginery_model::{Description, Embedding, PooledPart, Role, Weights};

use crate::embeddings::{distance, embed, vectors};
use crate::gate::{Subject, assert_refused};
use crate::simulation::assert_backward_gives_the_slopes_of_forward;
use crate::support::*;

/// A mistake that a compiler makes about a model.
pub type Fault = fn(&mut Description);

/// Without this, a refusal of a planted fault could come from rounding alone.
pub fn assert_sound_engine_passes(subject: &Subject) {
    let engine = subject.compile(&subject.checkpoint, Format::Q8_0);
    assert_eq!(subject.judge_skipping(&subject.checkpoint, &engine, Format::Q8_0, &[]).refusal(), None);
}

#[test]
fn each_family_gives_the_vectors_of_sentence_transformers() {
    Case::each("embedders", "quantization: float32\nserve: {truncate: true}", |case| {
        case.home.build().ok();
        let server = Daemon::start(&case.home, &["serve", "out"]);
        let request = json!({ "model": "tiny", "input": case.expected["texts"] });
        let reply = server.post("/v1/embeddings", request).ok();
        let ours = vectors(&list(&reply["data"]).iter().map(|item| item["embedding"].clone()).collect());
        let off = distance(&ours, &vectors(&case.expected["vectors"]));
        // ggml has GELU in its tanh form, in a table of float16.
        assert!(off < 2e-3, "the engine is off by {off}");
    });
}

#[test]
fn each_family_passes_the_gate_in_the_default_precision_and_calibrated() {
    for name in ["qwen3", "gemma", "modern-bert", "nomic"] {
        let case = Case::new(&format!("embedders/{name}"), "");
        assert_eq!(check(&case.home.build().json(), "cosine")["passed"], true, "{name}");
        case.spec("quantization: {weights: int8, method: awq, calibration: {tokens: 512}}");
        assert_eq!(check(&case.home.build().json(), "cosine")["passed"], true, "{name}");
    }
}

#[test]
fn dense_modules_come_from_the_hub_and_stay_in_a_ready_gguf() {
    let spec = "model: acme/model\nquantization: float32";
    let (case, _hub) = Case::new("embedders/gemma", spec).on_hub(&["model"]);
    case.home.build().ok();
    case.home.write("alone/e.gguf", std::fs::read(case.home.path("out/model.gguf")).unwrap());
    case.home.write("jobs/tiny.yaml", "model: ../alone/e.gguf\nvalidate: {reference: {hub: acme/model}}");
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let off = distance(&embed(&daemon, &case.expected["texts"]), &vectors(&case.expected["vectors"]));
    assert!(off < 2e-3, "{off}");
}

/// Without our own key, only what stock llama.cpp reads in the file decides the vectors.
#[test]
fn the_keys_of_llama_cpp_alone_give_the_same_vectors() {
    for name in ["qwen3", "gemma"] {
        let case = Case::new(&format!("embedders/{name}"), "quantization: float32");
        let length = case.home.build().json()["load"]["sequence_length"].take();
        let mut file = std::fs::read(case.home.path("out/model.gguf")).unwrap();
        let key = Embedding::KEY.as_bytes();
        let key_start = file.windows(key.len()).position(|bytes| bytes == key).unwrap();
        file[key_start] = b'x';
        case.home.write("alone/e.gguf", file);
        case.home.write(
            "jobs/tiny.yaml",
            format!("model: ../alone/e.gguf\ntarget: {{sequence_length: {length}}}"),
        );
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        let off = distance(&embed(&daemon, &case.expected["texts"]), &vectors(&case.expected["vectors"]));
        assert!(off < 2e-3, "{name}: {off}");
    }
}

#[test]
fn the_backward_pass_gives_the_slopes_of_the_forward_pass() {
    Case::each("embedders", "", assert_backward_gives_the_slopes_of_forward);
}

/// Random weights lose more to rounding than trained ones, so only the checks that are free of it decide here.
#[test]
#[ignore = "slow"]
fn embedding_models_and_rerankers_convert_in_other_precisions() {
    for group in ["embedders", "rerankers"] {
        Case::each(group, "", |case| {
            let awq = "{weights: int4, method: awq, calibration: {tokens: 512}}";
            for quantization in ["bfloat16", "int5", awq] {
                let skip = "validate: {skip: [cosine, scores, order]}";
                case.spec(&format!("quantization: {quantization}\n{skip}"));
                assert_eq!(check(&case.home.build().json(), "context")["passed"], true, "{quantization}");
            }
        });
    }
}

/// Each fault is found in the engine's behaviour, as the check `settings` is skipped.
#[test]
fn a_planted_fault_is_refused() {
    let faults: [(&str, Fault); 5] = [
        ("qwen3", |model| model.embedding.as_mut().unwrap().is_causal = false),
        ("gemma", |model| model.window.as_mut().unwrap().size /= 2),
        ("modern-bert", |model| model.window.as_mut().unwrap().size *= 2),
        ("modern-bert", |model| model.window.as_mut().unwrap().rope = model.rope.clone()),
        ("nomic", |model| model.rope.as_mut().unwrap().base = 10.0),
    ];
    for (name, plant) in faults {
        let subject = Subject::new(cases_folder().join(format!("embedders/{name}/model")));
        let mut faulty = subject.bent(|role, first, out| subject.checkpoint.read(role, first, out));
        assert_sound_engine_passes(&subject);
        plant(&mut faulty.model);
        let verdict =
            subject.judge(&subject.checkpoint, &subject.compile(&faulty, Format::Q8_0), Format::Q8_0);
        assert!(verdict.failures().any(|check| check.name == CheckName::Cosine), "{name}: {verdict:#?}");
    }

    let subject = Subject::new(cases_folder().join("embedders/gemma/model"));
    let swapped = subject.bent(|role, first, out| {
        subject.checkpoint.read(role, first, out)?;
        if role == Role::Pooled(PooledPart::Output) {
            out.swap(0, 1);
        }
        Ok(())
    });
    let verdict = subject.judge(&subject.checkpoint, &subject.compile(&swapped, Format::Q8_0), Format::Q8_0);
    assert_refused(&verdict, CheckName::Weights, &["dense_3"]);
}

#[test]
fn what_the_runtime_would_compute_otherwise_is_refused() {
    let tanh = json!({ "activation_function": "torch.nn.modules.activation.Tanh" });
    for (name, file, keys, words) in [
        ("gemma", "2_Dense/config.json", tanh, "an activation function"),
        ("gemma", "3_Dense/config.json", json!({ "bias": true }), "a bias"),
        ("gemma", "1_Pooling/config.json", json!({ "pooling_mode": "max" }), "max pooling"),
        ("modern-bert", "config.json", json!({ "norm_bias": true }), "`norm_bias`"),
        ("modern-bert", "config.json", json!({ "hidden_activation": "relu" }), "\"relu\""),
        ("nomic", "config.json", json!({ "prenorm": true }), "`prenorm`"),
        ("nomic", "config.json", json!({ "moe_every_n_layers": 2 }), "`moe_every_n_layers`"),
        ("qwen3", "config.json", json!({ "is_causal": false }), "`is_causal`"),
    ] {
        let case = Case::new(&format!("embedders/{name}"), "");
        case.edit_json(&format!("model/{file}"), keys);
        case.assert_plan_fails(&[words]);
    }
    let case = Case::new("embedders/gemma", "");
    std::fs::remove_file(case.home.path("model/3_Dense/model.safetensors")).unwrap();
    case.assert_plan_fails(&["lacks tensors", "3_Dense.linear.weight"]);
    Case::new("embedders/qwen3", "target: {device: l4, runtime: vllm}\nserve: false")
        .assert_plan_fails(&["an embedding model is not exported"]);
}
