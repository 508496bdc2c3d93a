//! `serve.draft: mtp`: drafts from a model's own prediction layer.

use std::fs;

use enginery_runtime::llama::{Devices, LlamaModel, PredictingBackend};
use enginery_runtime::{Backend, BatchEntry, KvCache, Load};

use crate::reference::distance;
use crate::states::{assert_drafts_change_no_reply, assert_tenth_turn_is_cached};
use crate::support::*;

const FLOAT: &str = "quantization: float32";
const MTP: &str = "serve: {draft: mtp}";

/// A model whose prediction layer says that each token is followed by itself. The head is tied to the embedding, so it
/// only has to pass the token's embedding on.
fn with_repeating_predictions() -> Case {
    let case = Case::new("family_qwen/dense", "");
    case.edit_tensors("model/model.safetensors", |tensors| {
        let (_, shape, bytes) = tensors.get_mut("mtp.fc.weight").unwrap();
        let weight = |index: usize| if index / shape[1] == index % shape[1] { 30.0_f32 } else { 0.0 };
        *bytes = (0..shape[0] * shape[1]).flat_map(|index| weight(index).to_le_bytes()).collect();
    });
    case
}

#[test]
fn the_runtime_s_prediction_layer_gives_the_logits_of_transformers() {
    for name in
        ["family_qwen/dense", "family_qwen/moe", "family_deepseek/glm4.5", "family_deepseek/glm4.7-flash"]
    {
        let case = Case::new(name, &format!("{FLOAT}\n{MTP}"));
        case.home.build().ok();
        let devices = Devices::default().with_prediction_layer(true);
        let model = LlamaModel::load_on(&devices, &case.home.path("out/model.gguf"), &[], 1).unwrap();
        let mut backend = PredictingBackend::new(&model, Load::new(1, 1024, KvCache::Float32), 1).unwrap();
        let mut expected = case.expected["prediction"].clone();
        let text = ids(&expected["ids"]);
        let logits = backend.prediction_logits(&text).unwrap();
        expected["ids"] = json!(text[1..]);
        let distance = distance(&logits, &expected);
        assert!(distance < 1e-3, "{name} is off by {distance}");

        // A draft starts with the likeliest token of those logits, also after a rejected token.
        backend.clear_slot(0);
        for (position, row) in logits.chunks(model.vocabulary_size()).enumerate().take(20) {
            let entry = |token, position| BatchEntry { token, position, slot: 0, wants_logits: true };
            backend.decode(&[entry(text[position], position), entry(7, position + 1)]).unwrap();
            assert_eq!(backend.truncate(0, position + 1), position + 1);
            let drafted = backend.predict(0, &text[..position + 2], 3)[0];
            assert!(row.iter().all(|logit| *logit < row[drafted as usize] + 1e-3), "{name} at {position}");
        }
    }
}

#[test]
fn predicted_tokens_change_no_reply_with_or_without_lookups() {
    let serves = ["{draft: mtp, lookup: false}", "{draft: mtp}", "{}"];
    assert_drafts_change_no_reply(&with_repeating_predictions(), FLOAT, &serves);
}

#[test]
fn deepseeks_prediction_layer_is_read_from_fp8_and_changes_no_reply() {
    let case = Case::new("family_deepseek/deepseek-v3", "");
    let daemon = case.home.daemon();
    let [plain, drafted] = ["{lookup: false}", "{draft: mtp, lookup: false}"].map(|serve| {
        case.untuned_spec(&format!("{FLOAT}\nserve: {serve}"));
        daemon.ready("tiny");
        daemon.complete("People", json!({ "max_tokens": 24, "temperature": 0, "ignore_eos": true })).ok()
    });
    assert_eq!(plain["choices"][0]["text"], drafted["choices"][0]["text"]);
    assert!(drafted["usage"]["completion_tokens_details"]["rejected_prediction_tokens"].as_u64() > Some(0));
}

#[test]
fn a_ready_gguf_drafts_with_its_prediction_layer() {
    let case = with_repeating_predictions();
    case.spec(&format!("{FLOAT}\n{MTP}"));
    case.home.build().ok();
    case.home.write("ready/model.gguf", fs::read(case.home.path("out/model.gguf")).unwrap());
    case.home.write("_spec.yaml", "model: ./ready/model.gguf");
    assert_drafts_change_no_reply(
        &case,
        "quantization: {kv_cache: float32}",
        &["{draft: mtp, lookup: false}"],
    );
}

#[test]
fn a_chat_that_drafts_and_whose_template_drops_its_reasoning_is_cached() {
    assert_tenth_turn_is_cached(&Case::new("family_qwen/dense", ""), &format!("{FLOAT}\n{MTP}"));
}

#[test]
fn a_model_without_a_prediction_layer_is_refused_by_the_plan() {
    for name in ["family_qwen/text", "family_deepseek/kimi-k2", "families/llama3", "states/lfm2"] {
        Case::new(name, MTP).assert_plan_fails(&["no prediction layer"]);
    }
    let case = Case::new("family_qwen/dense", "serve: {draft: mpt}");
    case.assert_plan_fails(&["did you mean `mtp`"]);
    case.spec(&format!("{MTP}\ntarget: {{runtime: vllm}}"));
    case.assert_plan_fails(&["`serve.draft` has no effect"]);
}

#[test]
fn the_gate_finds_each_architectures_prediction_layer_right() {
    for name in ["family_qwen/dense", "family_deepseek/glm4.5", "family_deepseek/glm4.7-flash"] {
        println!("{name}");
        let report = Case::new(name, &format!("{FLOAT}\n{MTP}")).home.build().json();
        assert_has(check(&report, "conversion"), &["the prediction layer's"]);
    }
}
