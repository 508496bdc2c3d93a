//! The hybrids of Mamba2 and attention: Granite 4 and Nemotron-H.

use enginery_model::Op;

use super::*;
use crate::simulation::assert_backward_gives_the_slopes_of_forward;

fn case(name: &str) -> Case {
    Case::new(&format!("family_mamba/{name}"), "")
}

#[test]
fn the_mamba_hybrids_are_served_as_in_transformers() {
    Case::each("family_mamba", "", assert_served_as_in_transformers);
}

#[test]
fn the_backward_passes_of_mamba2_and_of_clamped_experts_give_their_slopes() {
    for name in ["family_mamba/granite-moe", "family_mamba/nemotron", "family_gpt_oss/floats"] {
        assert_backward_gives_the_slopes_of_forward(&Case::new(name, ""));
    }
}

#[test]
fn granite_4_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&case("granite-moe"));
    assert_calibrates(&case("granite-moe"));
}

#[test]
fn nemotron_h_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&case("nemotron-moe"));
    assert_calibrates(&case("nemotron"));
    assert_calibrates(&case("nemotron-latent-as-saved-with-lora"));
}

#[test]
fn faults_in_mamba2_are_refused() {
    let case = case("nemotron-moe");
    for part in [Part::DecayLog, Part::StepBias, Part::StateSkip, Part::Convolution] {
        assert_refused_by(&judge_miswritten(&case, part, <[f32]>::reverse), CheckName::Weights);
    }
    // With one group of twice the size, every tensor keeps its length.
    let one_group = judge_misdescribed(&case, |model| {
        for layer in &mut model.layers {
            if let Op::Mamba2(mamba) = &mut layer.blocks[0].op {
                mamba.groups = 1;
                mamba.state_size *= 2;
            }
        }
    });
    assert_refused_by(&one_group, CheckName::Conversion);
}

#[test]
fn settings_of_mamba2_that_llama_cpp_lacks_are_refused_by_name() {
    for (name, key, value) in [
        ("granite-moe", "time_step_limit", json!([0.01, 100.0])),
        ("granite-moe", "mamba_expand", json!(4)),
        ("granite-moe", "mamba_conv_bias", json!(false)),
        ("granite-moe", "mamba_proj_bias", json!(true)),
        ("granite-moe", "layer_types", json!(["mamba", "mamba", "mamba"])),
        ("granite-moe", "layer_types", json!(["attention", "attention", "attention"])),
    ] {
        let case = case(name);
        case.edit_json("model/config.json", json!({ key: value }));
        case.assert_plan_fails(&[key]);
    }
    // This config has `Infinity`, which is no JSON, so it is changed through overrides.
    for (key, value) in
        [("hybrid_override_pattern", "ME*-M"), ("mlp_hidden_act", "silu"), ("mlp_bias", "true")]
    {
        let case = case("nemotron-moe");
        case.spec(&format!("model: {{overrides: {{{key}: {value}}}}}"));
        case.assert_plan_fails(&[key]);
    }
}
