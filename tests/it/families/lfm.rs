//! LFM2, and with it the gate's checks for a model with a recurrent state.

use enginery_model::{Op, Scoring, SlidingWindow};

use super::*;

fn case(name: &str) -> Case {
    Case::new(&format!("family_lfm/{name}"), "")
}

#[test]
fn lfm2_is_served_as_in_transformers() {
    for name in ["lfm2", "lfm2-moe"] {
        assert_served_as_in_transformers(&case(name));
    }
}

#[test]
fn lfm2_agrees_with_vision_and_with_a_merged_lora() {
    for name in ["lfm2-with-vision", "lfm2-lora"] {
        assert_agrees(&Case::new(&format!("family_lfm/{name}"), "quantization: float32"));
    }
}

#[test]
fn lfm2_passes_in_every_precision_and_calibrated() {
    for name in ["lfm2", "lfm2-moe"] {
        assert_passes_in_every_precision(&case(name));
        assert_calibrates(&case(name));
    }
}

#[test]
fn the_convolutions_backward_pass_gives_the_slopes_of_its_forward_pass() {
    crate::simulation::assert_backward_gives_the_slopes_of_forward(&case("lfm2"));
}

#[test]
fn faults_in_lfm2s_convolution_are_refused() {
    let reversed_taps = judge_miswritten(&case("lfm2"), Part::ShortConvKernel, |kernel| {
        kernel.chunks_mut(3).for_each(<[f32]>::reverse);
    });
    assert_refused_by(&reversed_taps, CheckName::Weights);

    let case = case("lfm2");
    let subject = Subject::new(case.home.path("model"));
    let swapped_gates = subject.bent(|role: Role, first_row, out| {
        let role = match role.part() {
            Some(Part::ShortConvInputGate) => role.with_part(Part::ShortConvOutputGate),
            Some(Part::ShortConvOutputGate) => role.with_part(Part::ShortConvInputGate),
            _ => role,
        };
        subject.checkpoint.read(role, first_row, out)
    });
    assert_refused_by(&subject.judge_converter(&swapped_gates), CheckName::Weights);
}

#[test]
fn lfm2s_router_must_score_by_sigmoids() {
    let verdict = judge_against(&case("lfm2-moe"), |model| {
        for block in model.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            if let Op::Moe(moe) = &mut block.op {
                moe.routing.scoring = Scoring::Softmax;
            }
        }
    });
    assert_refused_by(&verdict, CheckName::Conversion);
}

#[test]
fn a_hybrid_is_proven_to_its_last_position_and_over_a_long_text() {
    let case = Case::new("family_lfm/lfm2", "quantization: {weights: float32, kv_cache: float32}");
    let report = case.home.build().json();
    let context = check(&report, "context");
    assert_has(&context["detail"], &["spread over 2048 positions", "over 1280 tokens in a row"]);
    assert!(context["value"].as_f64().unwrap() < 1e-6 && report["reach"] == 2048, "{report}");

    case.home.write("ready/own.gguf", std::fs::read(case.home.path("out/model.gguf")).unwrap());
    case.home.write("jobs/tiny.yaml", "model: ../ready/own.gguf\nvalidate: {skip: [generation]}");
    let report = case.home.build().json();
    let words = ["with no reference", "spread over 2048 positions", "over 1280 tokens in a row"];
    assert_has(&check(&report, "context")["detail"], &words);
}

#[test]
fn a_hybrid_that_is_wrong_only_past_1500_positions_is_refused() {
    let verdict = judge_against(&case("lfm2"), |model| {
        model.window = Some(SlidingWindow { size: 1500, rope: None });
        model.layers[1].attention_mut().unwrap().is_windowed = true;
    });
    assert_refused_by(&verdict, CheckName::Context);
}

#[test]
fn what_the_runtime_cannot_compute_of_lfm2_is_refused_by_name() {
    for (name, changes, words) in [
        ("lfm2", json!({ "conv_bias": true }), "`conv_bias` is true"),
        ("lfm2", json!({ "conv_L_cache": 1 }), "at least 2 tokens"),
        ("lfm2", json!({ "full_attn_idxs": [] }), "layers of both types"),
        ("lfm2", json!({ "layer_types": ["conv", "mamba", "conv"] }), "3 of full_attention or conv"),
        ("lfm2-moe", json!({ "routed_scaling_factor": 2.5 }), "`routed_scaling_factor` is 2.5"),
        ("lfm2-moe", json!({ "norm_topk_prob": false }), "`norm_topk_prob` is false"),
        ("lfm2-moe", json!({ "use_expert_bias": false }), "`use_expert_bias` is false"),
    ] {
        let case = case(name);
        case.edit_json("model/config.json", changes);
        case.assert_plan_fails(&[words]);
    }
}

#[test]
fn a_recurrent_model_takes_no_soft_prompt() {
    let case = Case::new("family_lfm/lfm2", "model: {prompt_tuning: {path: ../adapter}}");
    for (name, bytes) in
        crate::support::case::files_in(&cases_folder().join("adapters/prompt-llama3/adapter"))
    {
        case.home.write(&format!("adapter/{name}"), bytes);
    }
    case.assert_plan_fails(&["recurrent layers takes no soft prompt"]);
}
