//! Every family and form against `transformers` and `peft`.

use enginery_model::text::{Chat, Message, Template, TemplateDate, TextProcessor};
use enginery_model::{Checkpoint, Files, ModelChanges, ScaledLora};
use enginery_runtime::llama::LlamaModel;

use crate::compile::runtime_logits;
use crate::reference::{distance, logits};
use crate::support::*;

/// The case as its spec has it.
pub fn open(case: &Case) -> Checkpoint {
    let spec = read_json(case.home.path("_spec.yaml"));
    let (model, file) = (&spec["model"], spec["model"]["file"].as_str());
    let files = |source: &Value| Files::in_folder(&case.home.path(text(&source["path"]))).unwrap();
    let lora = model["lora"].as_array().into_iter().flatten();
    let changes = ModelChanges {
        overrides: model["overrides"].as_object().cloned().unwrap_or_default(),
        lora: lora
            .map(|lora| ScaledLora { adapter: files(lora), scale: lora["scale"].as_f64().unwrap_or(1.0) })
            .collect(),
        prompt_tuning: model.get("prompt_tuning").map(files),
        long_context: spec.get("target").is_some(),
        prediction_layer: false,
    };
    let mut files = Files::in_folder_and_beside(&case.home.path("model"), file).unwrap();
    files.0.retain(|name, _| file.is_none() || !name.ends_with(".safetensors"));
    // Mistral publishes a second copy of the weights, which a build would not choose.
    files.0.remove("consolidated.safetensors");
    Checkpoint::open_with_changes(&files, &changes).unwrap()
}

/// ggml looks GELU up in a table of float16.
pub fn tolerance(case: &Case) -> f32 {
    if text(&case.plan()["architecture"]["activation"]).starts_with("gelu") { 5e-3 } else { 1e-4 }
}

pub fn assert_agrees(case: &Case) {
    let (expected, tokens) = (&case.expected, ids(&case.expected["ids"]));
    let reference = distance(&logits(&open(case), &tokens), expected);
    assert!(reference < 1e-4, "the reference is off by {reference}");
    case.home.build().ok();
    let gguf = case.home.path("out/model.gguf");
    let engine = distance(&runtime_logits(&gguf, &tokens), expected);
    assert!(engine < tolerance(case), "the engine is off by {engine}");

    // An engine is checked against its own config when it is taken from its folder.
    case.home.write("copy.yaml", "model: ./out");
    case.home.run(&["plan", "copy.yaml"]).ok();

    let (model, own) = (
        LlamaModel::load(&gguf).unwrap(),
        TextProcessor::load(&Files::in_folder(&case.home.path("out")).unwrap(), None).unwrap(),
    );
    for sample in list(&expected["texts"]) {
        let (words, ids) = (text(&sample["text"]), ids(&sample["ids"]));
        assert_eq!(own.tokenizer.encode_prompt(words).unwrap(), ids, "{words}");
        // A GGUF cannot say that a prompt starts with two tokens.
        let skipped = Some(own.tokenizer.prefix().len()).filter(|count| *count > 1).unwrap_or(0);
        assert_eq!(model.tokenize(words), ids[skipped..], "{words}");
    }
}

#[test]
fn every_family_agrees_with_transformers() {
    Case::each("families", "quantization: float32", assert_agrees);
}

#[test]
fn every_family_passes_the_gate_by_default() {
    Case::each("families", "", |case| assert_eq!(case.home.build().json()["precision"]["weights"], "q8_0"));
}

#[test]
fn gpt2_keeps_a_float_head_unless_the_spec_names_another() {
    let head = |spec| Case::new("families/gpt2", spec).plan()["precision"]["head"].take();
    assert_eq!([head(""), head("quantization: {lm_head: int8}")], ["f16", "q8_0"]);
}

#[test]
fn weights_and_tokenizers_in_every_kind_of_file_agree_with_transformers() {
    Case::each("files", "quantization: float32", assert_agrees);
}

#[test]
fn every_quantized_form_agrees_with_its_rounded_weights_in_transformers() {
    Case::each("quantized", "quantization: float32", assert_agrees);
}

#[test]
fn the_files_of_modelopt_agree_with_the_model_that_it_exported() {
    Case::each("ammo", "quantization: float32", assert_agrees);
}

#[test]
fn every_adapter_agrees_with_peft() {
    Case::each("adapters", "quantization: float32", assert_agrees);
}

#[test]
fn a_chatglm3_chat_has_its_special_tokens_and_ends_at_the_next_turn() {
    let case = Case::new("families/chatglm3", "");
    let text = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None).unwrap();
    let mut ids = text.chat_prompt(&[Message::new("user", "People")], TemplateDate::Fixed).unwrap();
    ids.retain(|id| *id >= 520);
    assert_eq!(ids, [521, 523, 526, 527]);
    assert!(text.generation.end_tokens.ends_with(&[526, 528]));
}

/// As in Gemma 3 1B, which has the tokenizer of the models that see images.
#[test]
fn a_special_token_without_weights_is_refused_only_in_a_text() {
    let case = Case::new("families/gemma3", "");
    let size = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None)
        .unwrap()
        .tokenizer
        .size();
    let add = |special: bool| {
        let tokens = (size..=544)
            .map(|id| (id.to_string(), json!({ "content": format!("<image{id}>"), "special": special })));
        case.edit_json(
            "model/tokenizer_config.json",
            json!({ "added_tokens_decoder": tokens.collect::<Value>() }),
        );
    };
    add(false);
    case.assert_plan_fails(&["the tokenizer has 545 tokens, but the embedding 544 rows"]);
    add(true);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    daemon.complete("<image543>", json!({ "max_tokens": 1 })).ok();
    let refused = daemon.complete("<image544>", json!({ "max_tokens": 1 }));
    assert_eq!(refused.status, 400);
}

#[test]
fn templates_render_as_in_transformers() {
    assert_eq!(misrendered(&cases_folder()), [""; 0]);
}

/// How each chat of the folder's templates differs from what `transformers` gives.
pub fn misrendered(folder: &std::path::Path) -> Vec<String> {
    let named =
        [("bos_token", "<s>"), ("eos_token", "</s>")].map(|(name, token)| (name.into(), token.into())).into();
    let (cases, mut wrong) = (read_json(folder.join("templates/cases.json")), Vec::new());
    for case in list(&cases) {
        let chat = Chat {
            messages: case["messages"].clone(),
            tools: case["tools"].clone(),
            generation_prompt: true,
            ..Chat::default()
        };
        let template = Template::load(&Files::default(), case["template"].as_str(), &named)
            .map_err(|error| error.to_string());
        let ours = template.and_then(|template| {
            template.unwrap().render_chat(&chat, TemplateDate::Fixed).map_err(|problem| problem.message)
        });
        let (ours, theirs) = (ours.unwrap_or_else(|error| error), text(&case["text"]));
        if let Some(same) =
            (ours != theirs).then(|| ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count())
        {
            let near = |text: &str| text.chars().skip(same.saturating_sub(20)).take(160).collect::<String>();
            wrong.push(format!("{}: {:?}, not {:?}", case["name"], near(&ours), near(theirs)));
        }
    }
    println!("{} chats were rendered", list(&cases).len());
    assert!(list(&cases).len() >= 20);
    wrong
}
