//! Embedding models, against `sentence-transformers`.

use enginery_model::text::TextProcessor;
use enginery_model::{Files, Weights};
use enginery_reference::Reference;

use crate::reference::open;
use crate::support::*;

pub fn vectors(value: &Value) -> Vec<Vec<f32>> {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn embed(server: &Web, input: &Value) -> Vec<Vec<f32>> {
    let reply = server
        .post("/v1/embeddings", json!({ "model": "tiny", "input": input, "truncate_prompt_tokens": -1 }))
        .ok();
    vectors(&list(&reply["data"]).iter().map(|item| item["embedding"].clone()).collect())
}

/// The largest distance between two values, as a share of the largest value.
pub fn distance(ours: &[Vec<f32>], theirs: &[Vec<f32>]) -> f32 {
    let (ours, theirs) = (ours.concat(), theirs.concat());
    assert_eq!(ours.len(), theirs.len());
    let largest =
        |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    largest(&mut ours.iter().zip(&theirs).map(|(a, b)| a - b)) / largest(&mut theirs.iter().copied())
}

#[test]
fn every_pooling_gives_the_vectors_of_sentence_transformers() {
    Case::each("embeddings", "quantization: float32", |case| {
        let (checkpoint, expected) = (open(&case.home.path("model")), vectors(&case.expected["vectors"]));
        let words = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None).unwrap();
        let (reference, embedding) =
            (Reference::new(&checkpoint), checkpoint.description().embedding.as_ref().unwrap());
        let ours = list(&case.expected["texts"]).iter().map(|sample| {
            let ids = words.tokenizer.encode_for_embedding(&embedding.prepare(text(sample)), 200).unwrap();
            reference.embedding_vector(&reference.states(&[&ids], &mut |_| ()).unwrap()[0]).unwrap()
        });
        let off = distance(&ours.collect::<Vec<_>>(), &expected);
        assert!(off < 1e-5, "the reference is off by {off}");
        case.home.build().ok();
        let off = distance(
            &embed(&Daemon::start(&case.home, &["serve", "out"]), &case.expected["texts"]),
            &expected,
        );
        // ggml has GELU in its tanh form, in a table of float16.
        assert!(off < 2e-3, "the engine is off by {off}");
    });
}

#[test]
fn the_real_minilm_gives_its_vectors_to_the_openai_client() {
    let (home, expected) = (Home::online(), expected("minilm"));
    home.write("jobs/tiny.yaml", format!("model: {}\nquantization: float32", expected["model"]));
    home.write("jobs/usual.yaml", format!("model: {}", expected["model"]));
    let daemon = home.daemon();
    daemon.ready("tiny");
    daemon.ready("usual");
    let off = distance(&embed(&daemon, &expected["texts"]), &vectors(&expected["vectors"]));
    assert!(off < 2e-3, "{off}");
    python(
        "openai_embeddings.py",
        &[&daemon.url, &project("tests/expected/minilm.json").display().to_string()],
    );
}

#[test]
fn the_gate_is_on_cosine_similarity() {
    let case = Case::new("embeddings/bert-mean", "");
    let report = case.home.build().json();
    let checks: Vec<_> = list(&report["checks"]).iter().map(|check| text(&check["name"])).collect();
    assert_eq!(
        checks,
        ["weights", "finite", "tokenizer", "settings", "context", "cosine", "generation", "speed"]
    );
    assert!((0.998..1.0).contains(&report["cosine"].as_f64().unwrap()), "{report}");
    case.spec("quantization: int4\nvalidate: {min_cosine: 0.9999}");
    case.home.build().fails(1, &["cosine: the lowest cosine similarity", "below the minimum of 0.9999"]);
}

#[test]
fn an_embedding_engine_serves_as_a_ready_gguf_and_from_its_folder() {
    let case = Case::new("embeddings/roberta-mean", "quantization: float32");
    case.home.build().ok();
    std::fs::create_dir(case.home.path("alone")).unwrap();
    std::fs::copy(case.home.path("out/model.gguf"), case.home.path("alone/e.gguf")).unwrap();
    let daemon = case.home.daemon();
    for model in ["../alone/e.gguf", "../out"] {
        case.home.write("jobs/tiny.yaml", format!("model: {model}"));
        daemon.ready("tiny");
        assert!(
            distance(&embed(&daemon, &case.expected["texts"]), &vectors(&case.expected["vectors"])) < 2e-3
        );
    }
}

/// The right ids are those of the `tokenizers` library, once its vocabulary has another name for the token.
#[test]
fn roberta_s_padding_token_is_plain_text_in_an_input() {
    let texts = ["<pad>", "The town <pad> stands", "the<pad><pad>river</s> and <mask> too", "a ＜pad＞ b"];
    let case = Case::new("embeddings/roberta-mean", "quantization: float32\nserve: {token_ids: model}");
    case.home.build().ok();
    let definition = std::fs::read_to_string(case.home.path("model/tokenizer.json")).unwrap();
    case.home.write("renamed/tokenizer.json", definition.replace("\"<pad>\"", "\"<never spelt>\""));
    let renamed = TextProcessor::load(&Files::in_folder(&case.home.path("renamed")).unwrap(), None).unwrap();
    let right = texts.map(|text| renamed.tokenizer.encode_for_embedding(text, 200).unwrap());
    let checkpoint = open(&case.home.path("model"));
    let reference = Reference::new(&checkpoint);
    let vector = |ids: &Vec<u32>| {
        reference.embedding_vector(&reference.states(&[ids], &mut |_| ()).unwrap()[0]).unwrap()
    };
    let expected: Vec<Vec<f32>> = right.iter().map(vector).collect();
    assert!(reference.states(&[&[0, 1, 2]], &mut |_| ()).is_err());

    case.home.write("alone/e.gguf", std::fs::read(case.home.path("out/model.gguf")).unwrap());
    let daemon = case.home.daemon();
    for model in ["../model\nquantization: float32", "../alone/e.gguf"] {
        case.home.write("jobs/tiny.yaml", format!("model: {model}\nserve: {{token_ids: model}}"));
        daemon.ready("tiny");
        for (text, right) in texts.iter().zip(&right) {
            let reply = daemon.post("/tokenize", json!({ "model": "tiny", "prompt": text })).ok();
            assert_eq!(&ids(&reply["tokens"]), right, "{model}: {text}");
        }
        let off = distance(&embed(&daemon, &json!(texts)), &expected);
        assert!(off < 2e-3, "{model}: {off}");
        let padded = daemon.post("/v1/embeddings", json!({ "model": "tiny", "input": [0, 9, 2, 1] }));
        padded.refused(400, &["padding token"]);
    }
}

#[test]
fn an_embedding_engine_may_have_more_slots_than_a_text_has_tokens() {
    let case = Case::new("embeddings/bert-mean", "target: {batch_size: 256, sequence_length: 32}");
    assert_eq!(case.home.build().json()["load"]["batch_size"], 256);
}

#[test]
fn keys_without_effect_are_refused_in_an_edit_that_needs_no_build() {
    let (case, _hub) = Case::new("embeddings/bert-mean", "model: acme/model").on_hub(&["model"]);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    for (spec, key) in [
        ("model: {hub: acme/model, follow: 1h}", "`model.follow`"),
        ("model: acme/model\nserve: {defaults: {temperature: 0}}", "`serve.defaults`"),
    ] {
        case.spec(spec);
        daemon.cli(&["wait", "tiny"]).fails(1, &[key, "has no effect on an embedding model"]);
        assert_eq!(embed(&daemon, &json!(["It serves on."])).len(), 1);
    }
}

#[test]
fn what_has_no_effect_on_an_embedding_model_is_refused() {
    let (case, _hub) = Case::new("embeddings/bert-mean", "").on_hub(&["model"]);
    for (spec, words) in [
        (
            "model: {hub: acme/model, follow: 1h}",
            "tiny.yaml:2: `model.follow`: new weights of an embedding model",
        ),
        ("validate: {max_kl: 0.1}", "`validate.max_kl` has no effect on an embedding model"),
        ("serve: {defaults: {temperature: 0}}", "`serve.defaults` has no effect"),
    ] {
        case.spec(spec);
        case.assert_plan_fails(&[words]);
    }
    case.spec("");
    case.edit_json("model/1_Pooling/config.json", json!({ "pooling_mode": "weightedmean" }));
    case.assert_plan_fails(&["the pooling [\"weightedmean\"] cannot be served"]);
    case.home.write(
        "model/modules.json",
        r#"[{"type": "x.Transformer"}, {"type": "x.Pooling"}, {"type": "x.Dense"}]"#,
    );
    case.assert_plan_fails(&["the modules Transformer, Pooling, Dense"]);
    Case::new("families/llama3", "validate: {min_cosine: 0.5}")
        .assert_plan_fails(&["`validate.min_cosine` has no effect"]);
}

#[test]
fn a_request_that_cannot_be_met_is_refused_and_no_text_is_cut_unasked() {
    let case = Case::new("embeddings/bert-mean", "serve: {token_ids: model}");
    parrot::new().save(case.home.path("parrot"));
    case.home.write("jobs/parrot.yaml", "model: ../parrot");
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    daemon.ready("parrot");
    for (fields, words) in [
        (json!({ "input": ["a", "a ".repeat(300)] }), "`input[1]` has 302 tokens, but the limit is 200"),
        (json!({ "input": [] }), "1 to 2048 texts"),
        (json!({ "input": vec!["a"; 2049] }), "1 to 2048 texts"),
        (json!({ "input": [[5, 9999]] }), "ids below"),
        (json!({ "input": "a", "dimensions": 8 }), "`dimensions` can only be 64"),
        (json!({ "input": "a", "encoding_format": "int8" }), "`encoding_format`"),
        (json!({ "input": "a", "truncate_prompt_tokens": 2 }), "from 3 to 200"),
        (json!({ "input": "a", "input_type": "query" }), "`input_type` is not supported"),
        (json!({ "input": "a", "model": "parrot" }), "gives no embeddings"),
        (json!({}), "`input` is missing"),
    ] {
        let mut request = json!({ "model": "tiny" });
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        daemon.post("/v1/embeddings", request).refused(400, &[words]);
    }
    daemon.chat("tiny").refused(400, &["this is an embedding model"]);
    let ids = daemon.post("/tokenize", json!({ "model": "tiny", "prompt": "a town" })).ok()["tokens"].take();
    assert_eq!(embed(&daemon, &ids), embed(&daemon, &json!("a town")));
    let long = "a ".repeat(300);
    let ids = daemon.post("/tokenize", json!({ "model": "tiny", "prompt": long })).ok()["tokens"].take();
    assert_eq!(embed(&daemon, &ids), embed(&daemon, &json!(long)));
}

#[test]
fn token_ids_are_refused_until_the_spec_says_whose_they_are() {
    // LangChain's `OpenAIEmbeddings` sends these for the texts.
    let texts = json!(["The town stands.", "Größe <|endoftext|> 🙂"]);
    let sent = json!([[791, 6424, 13656, 13], [6600, 80040, 83739, 8862, 728, 428, 91, 29, 28584]]);
    let case = Case::new("embeddings/bert-mean", "");
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    for input in [&sent, &json!([5, 6])] {
        let refusal =
            daemon.post("/v1/embeddings", json!({ "model": "tiny", "input": input })).refused(400, &[]);
        assert_has(
            &refusal.body["error"]["message"],
            &["serve.token_ids", "check_embedding_ctx_length=False"],
        );
    }
    case.spec("serve: {token_ids: openai}");
    daemon.ready("tiny");
    assert_eq!(list(&daemon.get("/api/v1/jobs/tiny/history").ok()["builds"]).len(), 1);
    case.home.build().ok();
    for server in [&daemon, &Daemon::start(&case.home, &["serve", "out"])] {
        assert_eq!(embed(server, &sent), embed(server, &texts));
        assert_eq!(embed(server, &sent[0]), embed(server, &texts[0]));
    }
    // The first byte of an emoji, and 128 spaces.
    assert_eq!(embed(&daemon, &json!([172])), embed(&daemon, &json!("\u{fffd}")));
    for (input, words) in
        [(json!([[5], [200_000]]), "`input[1]` has the id 200000"), (json!(vec![58040; 40_000]), "4 MiB")]
    {
        daemon.post("/v1/embeddings", json!({ "model": "tiny", "input": input })).refused(400, &[words]);
    }
}

#[test]
fn a_push_to_the_hub_does_not_change_an_embedding_model() {
    let (case, hub) = Case::new("embeddings/bert-mean", "model: acme/model").on_hub(&["model"]);
    let case = Case { home: case.home.set("ENGINERY_WEBHOOK_SECRET", "secret"), ..case };
    let daemon = case.home.daemon();
    let first = daemon.ready("tiny");
    case.edit_tensors("model/model.safetensors", |all| all.values_mut().next().unwrap().2[..4].fill(0));
    hub.push("acme/model", "main", case::files_in(&case.home.path("model")));
    let push = json!({ "event": { "scope": "repo.content", "action": "update" }, "repo": { "type": "model", "name": "acme/model" } });
    daemon.with("x-webhook-secret", "secret").post("/hooks/huggingface", push).ok();
    until(|| daemon.log(), |log| log.contains("an embedding model stays at its commit"));
    let later = daemon.ready("tiny");
    assert_eq!([&later["release"], &later["upstream"]], [&first["release"], &first["upstream"]]);
}
