//! Ministral 3 and Mistral Small 3.

use enginery_model::Files;
use enginery_model::text::TextProcessor;

use super::*;
use crate::ready::add_key;

fn case(name: &str) -> Case {
    Case::new(&format!("family_mistral3/{name}"), "")
}

#[test]
fn ministral3_and_mistral_small3_are_served_as_in_transformers() {
    for name in ["ministral3-text", "mistral-small3"] {
        assert_served_as_in_transformers(&case(name));
    }
}

#[test]
fn ministral3_agrees_in_fp8_and_with_a_merged_lora() {
    for name in ["ministral3-fp8", "ministral3-lora"] {
        assert_agrees(&Case::new(&format!("family_mistral3/{name}"), "quantization: float32"));
    }
}

#[test]
fn ministral3s_rounding_of_activations_is_measured() {
    let report = case("ministral3-fp8").home.build().json();
    assert_eq!(check(&report, "activations")["passed"], true);
}

#[test]
fn ministral3_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&case("ministral3-text"));
    assert_calibrates(&case("ministral3-text"));
}

#[test]
fn a_ministral3_without_its_query_temperature_is_refused() {
    let verdict = judge_misdescribed(&case("ministral3-text"), |model| {
        for layer in &mut model.layers {
            layer.attention_mut().unwrap().temperature = None;
        }
    });
    assert!(verdict.failures().any(|check| check.name == CheckName::Context));
}

/// llama.cpp's converter states YaRN's factor by `yarn_log_multiplier`, and Enginery by `attn_factor`.
#[test]
fn a_ready_ministral3_may_state_yarns_factor_by_either_key_but_not_by_both() {
    const GGUF: &str = "ready/own.gguf";
    let case = case("ministral3-text");
    case.home.build().ok();
    case.home.write(GGUF, std::fs::read(case.home.path("out/model.gguf")).unwrap());
    let validate = "{reference: {path: ../model}, tokens: 256, skip: [generation, speed, top1]}";
    case.home.write("jobs/tiny.yaml", format!("model: ../{GGUF}\nvalidate: {validate}"));
    add_key(&case, GGUF, "mistral3.rope.scaling.yarn_log_multiplier", 1.0.into());
    case.home.build().fails(1, &["`mistral3.rope.scaling.attn_factor`"]);
    crate::context::set_key(&case, GGUF, "mistral3.rope.scaling.attn_factor", 1f32.to_le_bytes());
    case.home.build().ok();
}

#[test]
fn mistral_small3s_wrong_pattern_is_corrected_unless_its_settings_keep_it() {
    let case = case("wrong-pattern");
    let encode = || {
        let processor = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None);
        processor.unwrap().tokenizer.encode_prompt(text(&case.expected["text"])).unwrap()
    };
    assert_ne!(case.expected["corrected"], case.expected["as_stored"]);
    assert_eq!(encode(), ids(&case.expected["corrected"]));
    case.edit_json("model/tokenizer_config.json", json!({ "fix_mistral_regex": false }));
    assert_eq!(encode(), ids(&case.expected["as_stored"]));
}

#[test]
fn a_tekken_file_is_read_as_transformers_converts_it() {
    let case = Case::new("family_mistral3/mistral-small3.2", "quantization: float32");
    assert_agrees(&case);

    case.edit_json("model/tekken.json", json!({ "special_tokens": [{ "rank": 10, "token_str": "<s>" }] }));
    case.assert_plan_fails(&["tekken.json: the special token 10 is not among its 10"]);
    case.edit_json("model/tekken.json", json!({ "special_tokens": null }));
    case.assert_plan_fails(&["tekken.json: this old form", "add a tokenizer.json"]);
}

#[test]
fn another_language_model_inside_mistral3_is_refused_by_name() {
    let case = case("mistral-small3");
    let mut text_config = read_json(case.home.path("model/config.json"))["text_config"].take();
    text_config["model_type"] = "mistral4".into();
    case.edit_json("model/config.json", json!({ "text_config": text_config }));
    case.assert_plan_fails(&["\"mistral4\" in `text_config` is not supported", "ready GGUF"]);
}
