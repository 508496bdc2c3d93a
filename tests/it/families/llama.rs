//! Llama, on which the other families' tests are modelled.

use super::*;

fn llama() -> Case {
    Case::new("families/llama3", "")
}

#[test]
fn llama_is_served_as_in_transformers() {
    assert_served_as_in_transformers(&llama());
}

#[test]
fn llama_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&llama());
    assert_calibrates(&llama());
}

#[test]
fn faults_in_llamas_attention_are_refused() {
    let wrong_base = judge_misdescribed(&llama(), |model| model.rope.as_mut().unwrap().base = 100.0);
    assert_refused_by(&wrong_base, CheckName::Conversion);
    let reversed_keys = judge_miswritten(&llama(), Part::Key, <[f32]>::reverse);
    assert_refused_by(&reversed_keys, CheckName::Weights);
}
