//! Qwen3.5 and Qwen3-Next.

use enginery_model::{BlockId, DeltaNet, Op, ValueHeadOrder};
use enginery_reference::{Reference, Stream};
use enginery_runtime::ggml::Gguf;

use super::*;
use crate::compile::runtime_logits;
use crate::gate::{Bent, assert_refused};

fn qwen(name: &str) -> Case {
    Case::new(&format!("family_qwen/{name}"), "")
}

#[test]
fn qwen3_5_is_served_as_in_transformers() {
    assert_served_as_in_transformers(&qwen("dense"));
    assert_served_as_in_transformers(&qwen("moe"));
}

#[test]
fn qwen3_next_is_served_as_in_transformers() {
    assert_served_as_in_transformers(&qwen("next"));
}

#[test]
fn qwens_other_forms_and_its_adapters_agree_with_transformers() {
    for name in ["text", "moe-fp8", "moe-gptq", "dense-lora", "next-lora"] {
        println!("{name}");
        let case = qwen(name);
        case.spec("quantization: float32");
        assert_agrees(&case);
    }
}

#[test]
fn qwen_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&qwen("moe"));
    assert_calibrates(&qwen("next"));
}

#[test]
#[ignore = "slow"]
fn every_qwen_passes_in_every_precision() {
    for name in ["dense", "next", "moe-fp8", "dense-lora"] {
        assert_passes_in_every_precision(&qwen(name));
    }
}

#[test]
fn qwens_integers_are_kept_while_its_value_heads_move() {
    let report = qwen("moe-gptq").home.build().json();
    assert_eq!(report["precision"]["weights"], "q4_0");
    // Rounding to four bits again would cost a hundred times as much.
    assert!(report["kl_mean"].as_f64().unwrap() < 1e-3, "{}", report["kl_mean"]);
}

#[test]
fn an_unmerged_adapter_fits_a_calibrated_qwen() {
    let case = qwen("next-lora");
    case.spec(
        "model: {lora: []}\nquantization: {method: smoothquant, calibration: {tokens: 256}}\n\
         serve: {adapters: {own: {path: ../adapter}}}",
    );
    assert_eq!(check(&case.home.build().json(), "adapter")["passed"], true);
}

#[test]
fn qwens_gradients_are_those_of_pytorch() {
    let case = qwen("moe");
    let checkpoint = golden::open(&case);
    let reference = Reference::new(&checkpoint);
    let tokens = ids(&case.expected["gradients"]["ids"]);
    let stream = Stream::new(reference.embed(&[&tokens]).unwrap());
    for (layer, expected) in list(&case.expected["gradients"]["by_layer"]).iter().enumerate() {
        let block = BlockId { layer, index: 0 };
        let gradient = reference
            .block_backward(block, &stream, &[&tokens], stream.clone(), &mut |_, _| Ok(()))
            .unwrap()
            .hidden;
        let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
        assert_eq!(gradient.values.len(), expected.len());
        for (actual, expected) in gradient.values.iter().zip(expected) {
            assert!((actual - expected).abs() < 1e-4, "layer {layer}: {actual} is not {expected}");
        }
    }
}

#[test]
fn faults_in_qwens_linear_attention_are_refused() {
    let case = qwen("moe");
    let judge_changed = |fault: fn(&mut DeltaNet)| {
        judge_misdescribed(&case, |model| {
            let Op::DeltaNet(op) = &mut model.layers[0].blocks[0].op else { panic!("it is a DeltaNet") };
            fault(op);
        })
    };
    // The compiler then leaves the value heads in the checkpoint's order.
    assert_refused_by(&judge_changed(|op| op.head_order = ValueHeadOrder::Tiled), CheckName::Weights);
    assert_refused_by(&judge_miswritten(&case, Part::Convolution, <[f32]>::reverse), CheckName::Weights);
    let negated = |values: &mut [f32]| values.iter_mut().for_each(|value| *value = -*value);
    assert_refused_by(&judge_miswritten(&case, Part::DecayLog, negated), CheckName::Weights);

    let wholly_rotated = judge_misdescribed(&case, |model| model.rope.as_mut().unwrap().features = 32);
    assert_refused_by(&wholly_rotated, CheckName::Conversion);
}

#[test]
fn what_the_runtime_would_compute_otherwise_for_qwen_is_refused_by_name() {
    for (key, value) in [
        ("linear_value_head_dim", json!(64)),
        ("linear_conv_kernel_dim", json!(1)),
        ("rms_norm_eps", json!(1e-5)),
        ("output_gate_type", json!("sigmoid")),
        ("attn_output_gate", json!(false)),
        ("norm_topk_prob", json!(false)),
        ("mlp_only_layers", json!([0])),
        ("full_attention_interval", json!(1)),
        ("layer_types", json!(["linear_attention", "sliding_attention"])),
    ] {
        let case = qwen("next");
        case.edit_json("model/config.json", json!({ key: value }));
        case.assert_plan_fails(&[&format!("`{key}`"), "hint:"]);
    }
}

#[test]
fn qwens_prediction_layer_gives_the_logits_of_transformers() {
    for name in ["dense", "moe", "next", "moe-fp8"] {
        assert_predicts_as_in_transformers(&qwen(name));
    }
    let error = with_prediction_layer(&qwen("text")).err().unwrap();
    assert_has(error.to_string(), &["no prediction layer", "`mtp.fc.weight`"]);
}

#[test]
fn a_prediction_layer_is_written_only_on_request_and_changes_no_logit() {
    let case = qwen("moe");
    let subject = Subject::new(case.home.path("model"));
    let plain = subject.compile(&subject.checkpoint, Format::F32);
    let drafting = subject.compile(&with_prediction_layer(&case).unwrap(), Format::F32);
    let [plain, drafting] = [&plain, &drafting].map(|engine| engine.path().join("model.gguf"));
    let has_layer = |path| Gguf::open(path).unwrap().tensor("blk.2.nextn.eh_proj.weight").is_ok();
    assert!(!has_layer(&plain) && has_layer(&drafting));
    let tokens = &ids(&case.expected["ids"])[..40];
    assert!(runtime_logits(&plain, tokens) == runtime_logits(&drafting, tokens));
}

#[test]
fn faults_in_a_prediction_layer_are_refused() {
    let case = qwen("moe");
    let subject = Subject::new(case.home.path("model"));
    let checkpoint = &with_prediction_layer(&case).unwrap();
    let model = checkpoint.description();

    let read_with_swapped_norms = |role: Role, first_row: usize, out: &mut [f32]| match role.part() {
        Some(Part::PredictionStateNorm) => {
            checkpoint.read(role.with_part(Part::PredictionEmbeddingNorm), first_row, out)
        }
        _ => checkpoint.read(role, first_row, out),
    };
    let miswritten = Bent { model: model.clone(), true_weights: checkpoint, read: read_with_swapped_norms };
    let verdict = subject.judge(checkpoint, &subject.compile(&miswritten, Format::F32), Format::F32);
    assert_refused(&verdict, CheckName::Weights, &["blk.2.nextn.hnorm"]);

    // The runtime rotates in this layer, which would be wrong for a model that does not.
    let read = |role: Role, first_row: usize, out: &mut [f32]| checkpoint.read(role, first_row, out);
    let mut unrotated = Bent { model: model.clone(), true_weights: checkpoint, read };
    unrotated.model.prediction_layer.as_mut().unwrap().attention_mut().unwrap().skips_rope = true;
    let verdict = subject.judge(&unrotated, &subject.compile(&unrotated, Format::F32), Format::F32);
    assert_refused(&verdict, CheckName::Conversion, &["the prediction layer's"]);
}

#[test]
fn a_prediction_layer_passes_beside_calibrated_layers_of_mixed_types() {
    let case = qwen("next");
    case.spec("quantization: q5_0\nserve: {draft: mtp}");
    let size = case.plan()["engine_bytes"].take();
    let quantization = format!("{{weights: auto, max_size: {size}, calibration: {{tokens: 512}}}}");
    case.spec(&format!("quantization: {quantization}\nserve: {{draft: mtp}}"));
    let report = case.home.build().json();
    assert_has(check(&report, "conversion"), &["the prediction layer's"]);
    let tensors = list(&report["quantization"]["tensors"]);
    let input = tensors.iter().find(|tensor| tensor["name"] == "blk.2.nextn.eh_proj.weight").unwrap();
    // Its rows are too short for q4_k, which this type then replaces.
    assert_has(input, &["iq4_nl"]);
}

/// Published GGUFs have the layer whether or not it is used.
#[test]
fn a_ready_gguf_with_a_prediction_layer_matches_its_reference() {
    let case = qwen("moe");
    let subject = Subject::new(case.home.path("model"));
    let engine = subject.compile(&with_prediction_layer(&case).unwrap(), Format::Q8_0);
    case.home.write("ready/model.gguf", std::fs::read(engine.path().join("model.gguf")).unwrap());
    case.home.write("_spec.yaml", "model: ./ready/model.gguf\nvalidate: {reference: {path: ./model}}");
    assert_eq!(check(&case.home.build().json(), "settings")["passed"], true);
}
