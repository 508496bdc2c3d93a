//! GLM-4.5 to 4.7, DeepSeek V3 and Kimi K2.

use enginery_gate::Skip;
use enginery_model::text::{Message, TemplateDate, TextProcessor};
use enginery_model::{LatentAttention, Op, RopeScaling, Routing, YarnRamp};

use super::*;

fn case(name: &str) -> Case {
    Case::new(&format!("family_deepseek/{name}"), "")
}

fn change_ops(model: &mut Description, change: impl Fn(&mut Op)) {
    model.layers.iter_mut().flat_map(|layer| &mut layer.blocks).for_each(|block| change(&mut block.op));
}

fn change_routing(model: &mut Description, change: impl Fn(&mut Routing)) {
    change_ops(model, |op| {
        if let Op::Moe(moe) = op {
            change(&mut moe.routing);
        }
    });
}

fn drop_score_factor(model: &mut Description) {
    change_ops(model, |op| {
        if let Op::LatentAttention(attention) = *op {
            *op = Op::LatentAttention(LatentAttention { score_factor: 1.0, ..attention });
        }
    });
}

fn drop_ramp(model: &mut Description) {
    let RopeScaling::Yarn { ramp, .. } = &mut model.rope.as_mut().unwrap().scaling else { panic!() };
    *ramp = YarnRamp::USUAL;
}

#[test]
fn glm_deepseek_and_kimi_are_served_as_in_transformers() {
    for name in ["glm4.5", "deepseek-v3", "kimi-k2"] {
        assert_served_as_in_transformers(&case(name));
    }
}

#[test]
fn every_form_and_setting_agrees_with_transformers() {
    for name in [
        "glm4.5v",
        "glm4.5-stacked-fp8",
        "glm4.7-flash",
        "glm4.7-flash-lora",
        "deepseek-unusual",
        "kimi-k2.5",
    ] {
        println!("{name}");
        let case = case(name);
        case.untuned_spec("quantization: {weights: float32, kv_cache: float32}");
        assert_agrees(&case);
    }
}

#[test]
fn glm_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&case("glm4.5"));
    assert_calibrates(&case("glm4.5"));
}

#[test]
fn latent_attention_passes_in_every_precision_and_calibrated() {
    assert_passes_in_every_precision(&case("deepseek-v3"));
    assert_calibrates(&case("glm4.7-flash"));
}

#[test]
fn latent_attention_passes_with_a_quantized_cache_and_with_a_merged_lora() {
    gated_kl(&case("glm4.7-flash"), "{kv_cache: int8}");
    gated_kl(&case("glm4.7-flash-lora"), "int8");
    gated_kl(&case("deepseek-unusual"), "{weights: auto, max_size: 1MB, calibration: {tokens: 256}}");
}

#[test]
fn latent_attentions_way_back_gives_the_slopes_of_its_way_forward() {
    crate::simulation::assert_backward_gives_the_slopes_of_forward(&case("kimi-k2"));
}

#[test]
fn the_prediction_layer_gives_the_logits_of_transformers() {
    for name in ["glm4.5", "glm4.7-flash"] {
        assert_predicts_as_in_transformers(&case(name));
    }
}

#[test]
fn a_chat_has_the_makers_tokens_and_ends_with_the_turn() {
    for (name, last, end) in [
        ("glm4.5", "<|assistant|>", "<|user|>"),
        ("deepseek-v3", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
        ("kimi-k2", "<|im_middle|>", "<|im_end|>"),
    ] {
        let case = case(name);
        let text = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None).unwrap();
        let spell = |id: &u32| text.tokenizer.piece(*id).unwrap().spelling.clone();
        let prompt = text.chat_prompt(&[Message::new("user", "People")], TemplateDate::Fixed).unwrap();
        assert_eq!(spell(prompt.last().unwrap()), last);
        assert!(text.generation.end_tokens.iter().any(|id| spell(id) == end), "{name}");
    }
}

#[test]
fn faults_in_latent_attention_and_in_the_routing_are_refused() {
    let deepseek = case("deepseek-v3");
    for part in [Part::KeyUp, Part::RotaryKey, Part::SelectionBias] {
        assert_refused_by(&judge_miswritten(&deepseek, part, <[f32]>::reverse), CheckName::Weights);
    }
    assert_refused_by(&judge_misdescribed(&deepseek, drop_score_factor), CheckName::Conversion);
    let too_heavy =
        judge_misdescribed(&deepseek, |model| change_routing(model, |routing| routing.scale *= 16.0));
    assert_refused_by(&too_heavy, CheckName::Conversion);
}

#[test]
fn the_settings_check_names_a_wrong_key() {
    let assert_names = |name: &str, key: &str, fault: fn(&mut Description)| {
        let case = case(name);
        let subject = Subject::new(case.home.path("model"));
        let mut faulty = subject.bent(|role, first_row, out| subject.checkpoint.read(role, first_row, out));
        fault(&mut faulty.model);
        let engine = subject.compile(&faulty, Format::Q8_0);
        let verdict = subject.judge_skipping(&subject.checkpoint, &engine, Format::Q8_0, &[Skip::Context]);
        crate::gate::assert_refused(&verdict, CheckName::Settings, &[key]);
    };
    assert_names("kimi-k2", "yarn_beta_fast", drop_ramp);
    assert_names("deepseek-v3", "yarn_log_multiplier", drop_score_factor);
    assert_names("deepseek-v3", "expert_group_count", |model| {
        change_routing(model, |routing| routing.groups = None)
    });
    assert_names("glm4.5", "expert_weights_norm", |model| {
        change_routing(model, |routing| routing.normalizes = false)
    });
}

#[test]
fn what_llama_cpp_would_compute_otherwise_is_refused() {
    let deepseek = case("deepseek-v3");
    for (overrides, words) in [
        ("rope_interleave: false", "`rope_interleave` is false"),
        ("attention_bias: true", "`attention_bias` is true"),
        ("scoring_func: softmax", "`scoring_func` is \"softmax\""),
        ("num_hidden_layers: 27", "llama.cpp ignores it in a model of 27 layers"),
        ("rope_scaling: {type: linear, factor: 2}", "does not go with latent attention"),
        ("topk_group: 5", "from 5 of 4 groups"),
        ("first_k_dense_replace: 2", "no layer has experts"),
    ] {
        deepseek.spec(&format!("model: {{overrides: {{{overrides}}}}}"));
        deepseek.assert_plan_fails(&[words]);
    }

    let adapted = case("glm4.7-flash-lora");
    adapted.spec("model: {lora: []}\nserve: {adapters: {a: {path: ../adapter}}}");
    adapted.assert_plan_fails(&["llama.cpp would ignore its LoRA", "`model.lora`"]);

    let (glm, tuned) = (case("glm4.5"), Case::new("adapters/prompt-llama3", ""));
    glm.spec(&format!("model: {{prompt_tuning: {{path: {}}}}}", tuned.home.path("adapter").display()));
    glm.assert_plan_fails(&["takes no soft prompt for a glm4_moe model"]);
}
