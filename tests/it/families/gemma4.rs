//! Gemma 4 in each of its published shapes.

use enginery_model::Files;
use enginery_model::text::TextProcessor;

use super::*;

fn gemma(shape: &str) -> Case {
    Case::new(&format!("family_gemma/{shape}"), "")
}

#[test]
fn the_dense_shapes_are_served_as_in_transformers() {
    assert_served_as_in_transformers(&gemma("31b"));
    assert_served_as_in_transformers(&gemma("12b"));
}

#[test]
fn the_dense_shape_passes_the_gate_by_default() {
    gemma("31b").home.build().ok();
}

#[test]
fn a_soft_prompt_agrees_with_peft() {
    let case = gemma("soft-prompt");
    case.spec("quantization: {weights: float32, kv_cache: float32}");
    assert_agrees(&case);
}

#[test]
fn a_reply_ends_with_its_turn_even_if_no_config_says_so() {
    let case = gemma("12b");
    case.home.write("model/generation_config.json", "{}");
    let text = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None).unwrap();
    let ends_reply = |token| text.generation.end_tokens.contains(&text.tokenizer.id(token).unwrap());
    assert_eq!(["<turn|>", "<eos>", "<channel|>"].map(ends_reply), [true, true, false]);
}
