//! gpt-oss.

use std::fs;

use enginery_model::{RopeScaling, YARN_TRUNCATE_KEY};

use super::*;
use crate::compile::runtime_logits;
use crate::quantized::second_rounding;
use crate::reference::distance;

fn case(name: &str) -> Case {
    Case::new(&format!("family_gpt_oss/{name}"), "")
}

#[test]
fn gpt_oss_is_served_as_in_transformers() {
    Case::each("family_gpt_oss", "", assert_served_as_in_transformers);
}

#[test]
fn the_experts_of_gpt_oss_stay_mxfp4() {
    let case = case("mxfp4");
    let plan = case.plan();
    assert_eq!(plan["precision"]["weights"], "mxfp4");
    assert!(!plan["warnings"].to_string().contains("second time"), "{plan}");
    assert_eq!(second_rounding(&case), 0.0);
    gated_kl(&case, "{weights: int4, calibration: {tokens: 256}}");
}

#[test]
fn gpt_oss_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&case("floats"));
    assert_calibrates(&case("floats"));
}

#[test]
fn each_stage_of_a_pipeline_has_the_rotary_frequencies_of_gpt_oss() {
    let case = case("floats");
    case.spec("quantization: float32\nparallelism: {pipeline: 2}");
    let report = case.home.build().json();
    assert_eq!(report["ranks"], 2);
    assert!(report["kl_mean"].as_f64().unwrap() < 1e-7, "{report}");
    case.spec("parallelism: {tensor: 2}");
    case.assert_plan_fails(&["not known to split rightly", "{pipeline: 2}"]);
}

/// Replaces the one place where these bytes occur.
fn patch(file: &mut [u8], old: &[u8], new: &[u8]) {
    let start = file.windows(old.len()).position(|bytes| bytes == old).unwrap();
    file[start..start + new.len()].copy_from_slice(new);
}

#[test]
fn a_ready_gguf_of_gpt_oss_gets_the_ramp_that_llama_cpp_would_round() {
    let case = case("mxfp4");
    case.spec("quantization: float32");
    case.home.build().ok();
    let ours = fs::read(case.home.path("out/model.gguf")).unwrap();
    let build_ready = |gguf: &[u8]| {
        case.home.write("ready/other.gguf", gguf);
        let validate = "{reference: {path: ../model}, tokens: 256, skip: [generation, top1, speed]}";
        case.home.write("jobs/tiny.yaml", format!("model: ../ready/other.gguf\nvalidate: {validate}"));
        let logits = runtime_logits(&case.home.path("ready/other.gguf"), &ids(&case.expected["ids"]));
        (case.home.build(), distance(&logits, &case.expected))
    };

    // Other converters write neither of these keys.
    let mut converted = ours.clone();
    patch(&mut converted, YARN_TRUNCATE_KEY.as_bytes(), b"X");
    patch(&mut converted, b"sliding_window_pattern", b"X");
    let (build, error) = build_ready(&converted);
    build.ok();
    assert!(error < 1e-4, "{error}");

    // With this, our runtime computes what stock llama.cpp does. The key is followed by the type of a boolean.
    let mut as_stock = ours;
    let entry = |value: u8| [YARN_TRUNCATE_KEY.as_bytes(), &[7, 0, 0, 0, value]].concat();
    patch(&mut as_stock, &entry(0), &entry(1));
    let (build, error) = build_ready(&as_stock);
    println!("stock llama.cpp's logits are off by up to {error}");
    build.fails(1, &["settings: ", YARN_TRUNCATE_KEY]);
    assert!(error > 1e-3, "{error}");
}

#[test]
fn faults_in_gpt_oss_are_refused() {
    let case = case("floats");
    // A rounded ramp hides in the noise of a quantized engine, where only the check of the settings finds it.
    let subject = Subject::new(case.home.path("model"));
    let mut faulty = subject.bent(|role, first_row, out| subject.checkpoint.read(role, first_row, out));
    let RopeScaling::Yarn { truncate, .. } = &mut faulty.model.rope.as_mut().unwrap().scaling else {
        panic!()
    };
    *truncate = true;
    let engine = subject.compile(&faulty, Format::F32);
    assert_refused_by(&subject.judge(&subject.checkpoint, &engine, Format::F32), CheckName::Conversion);
    let engine = subject.compile(&faulty, Format::Q4_0);
    assert_refused_by(
        &subject.judge_skipping(&subject.checkpoint, &engine, Format::Q4_0, &[]),
        CheckName::Settings,
    );

    assert_refused_by(&judge_miswritten(&case, Part::Sinks, <[f32]>::reverse), CheckName::Weights);
}

#[test]
fn settings_of_gpt_oss_that_llama_cpp_has_built_in_are_refused_by_name() {
    for (key, value) in [
        ("swiglu_limit", json!(10.0)),
        ("swiglu_alpha", json!(1.0)),
        ("attention_bias", json!(false)),
        ("tie_word_embeddings", json!(true)),
        ("sliding_window", json!(null)),
    ] {
        let case = case("mxfp4");
        case.edit_json("model/config.json", json!({ key: value }));
        case.assert_plan_fails(&[key]);
    }
}

/// The model reasons in a message of its own. The marker that ends it also ends the answers of a chat's earlier turns.
#[test]
fn a_reply_of_gpt_oss_goes_on_after_its_reasoning_and_ends_with_its_answer() {
    let script =
        ["<|channel|>", "Hmm", "<|end|>", "<|start|>", "<|message|>", "Hello", "<|return|>", "Invented"];
    let template = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}\
        {{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}\
        {% if add_generation_prompt %}:{% endif %}";
    let mut model = parrot::scripted(&script, template);
    model.edit("tokenizer.json", |tokenizer| {
        for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
            if text(&token["content"]).starts_with("<|") {
                token["special"] = true.into();
            }
        }
    });
    let home = Home::with(&model, "");
    assert_eq!(check(&home.build().json(), "turns")["passed"], true);
    let reply = Daemon::start(&home, &["serve", "out"]).chat("tiny");
    assert_eq!(reply.body["choices"][0]["finish_reason"], "stop");
    assert!(reply.said().ends_with("Hello"));
}
