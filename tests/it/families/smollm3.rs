//! SmolLM3.

use super::*;

fn smollm3() -> Case {
    Case::new("family_smollm3/smollm3", "")
}

#[test]
fn smollm3_is_served_as_in_transformers() {
    assert_served_as_in_transformers(&smollm3());
    assert_agrees(&Case::new("family_smollm3/smollm3-lora", "quantization: float32"));
}

#[test]
fn smollm3_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&smollm3());
    assert_calibrates(&smollm3());
}

#[test]
fn an_engine_that_leaves_out_a_layers_positions_wrongly_is_refused() {
    let verdict =
        judge_against(&smollm3(), |model| model.layers[3].attention_mut().unwrap().skips_rope = false);
    assert_refused_by(&verdict, CheckName::Conversion);
}

#[test]
fn what_the_runtime_cannot_compute_of_smollm3_is_refused_by_name() {
    for (changes, words) in [
        (json!({ "no_rope_layers": [1, 0, 1, 0] }), "`no_rope_layers` is [1,0,1,0]"),
        (json!({ "no_rope_layers": null, "no_rope_layer_interval": 2 }), "`no_rope_layer_interval` is 2"),
    ] {
        let case = smollm3();
        case.edit_json("model/config.json", changes);
        case.assert_plan_fails(&[words]);
    }
    let case = Case::new("family_smollm3/smollm3", "serve: {attention_sinks: 4}");
    case.assert_plan_fails(&["the same plain attention in every layer"]);
}
