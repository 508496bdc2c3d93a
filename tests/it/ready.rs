//! GGUFs that another tool made.

use std::fs;

use crate::support::*;

const SPLIT: &str = "parts/split-00002-of-00003.gguf";

fn case(family: &str, spec: &str) -> Case {
    let case = Case::new(&format!("ready/{family}"), "");
    case.home.write("jobs/tiny.yaml", spec);
    case
}

fn assert_serves_as_transformers(case: &Case, server: &Daemon) {
    let reply =
        server.complete(text(&case.expected["prompt"]), json!({ "max_tokens": 16, "temperature": 0 }));
    assert_eq!(reply.said(), case.expected["reply"]);
    let tokens = |key: &str, input: &Value| {
        server.post("/tokenize", json!({ "model": "tiny", key: input })).ok()["tokens"].take()
    };
    list(&case.expected["texts"])
        .iter()
        .for_each(|sample| assert_eq!(tokens("prompt", &sample["text"]), sample["ids"]));
    assert_eq!(
        tokens("messages", &json!([{ "role": "user", "content": "Hi" }])),
        tokens("prompt", &json!("user: Hi\nassistant:"))
    );
}

#[test]
fn an_architecture_that_is_not_compiled_is_served_from_its_gguf_without_a_reference() {
    let case = case("olmo", "model: ../original");
    case.assert_plan_fails(&[
        "the architecture `olmo` is not supported",
        "name a ready GGUF of it in `model.file`",
    ]);
    case.home.write("jobs/tiny.yaml", "model: ../model");
    case.assert_plan_fails(&["name one of these in `model.file`: whole.gguf"]);

    case.home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
    let report = case.home.build().json();
    assert_eq!([&report["kl_mean"], &report["reference"]], [&Value::Null; 2]);
    assert_eq!(check(&report, "kl")["detail"], "there was no reference");
    assert!(
        fs::read(case.home.path("out/model.gguf")).unwrap()
            == fs::read(case.home.path("model/whole.gguf")).unwrap()
    );
    assert_serves_as_transformers(&case, &Daemon::start(&case.home, &["serve", "out"]));

    // As an engine from elsewhere.
    case.home.write("jobs/tiny.yaml", "model: ../out");
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    assert_serves_as_transformers(&case, &daemon);
}

#[test]
fn a_split_gguf_on_the_hub_is_planned_from_its_headers_and_joined() {
    let (case, hub) = case("olmo", &format!("model: {{hub: acme/model, file: {SPLIT}}}")).on_hub(&["model"]);
    let plan = case.plan();
    assert_eq!((&plan["architecture"]["family"], hub.downloads().len()), (&json!("olmo"), 0));
    let daemon = case.home.daemon();
    let split = daemon.ready("tiny")["release"].clone();
    assert_serves_as_transformers(&case, &daemon);
    assert!(
        hub.downloads().len() == 3
            && hub.downloads().iter().all(|request| request.path.contains("/parts/split-"))
    );
    let gguf = case.home.path(&format!("state/engines/{}/model.gguf", text(&split)));
    assert_eq!(plan["engine_bytes"], gguf.metadata().unwrap().len());

    case.home.write("jobs/tiny.yaml", "model: {hub: acme/model, file: whole.gguf}");
    assert_ne!(daemon.ready("tiny")["release"], split);
    drop(daemon);
    let case = Case { home: case.home.set("HF_HUB_OFFLINE", "1"), ..case };
    case.home.write("jobs/tiny.yaml", format!("model: {{hub: acme/model, file: {SPLIT}}}"));
    assert_eq!(case.home.build().json()["engine"], split);
}

#[test]
fn a_reference_proves_a_gguf_or_shows_it_to_be_another_model() {
    let case = case("llama", "model: ../model/whole.gguf\nvalidate: {reference: {path: ../original}}");
    let report = case.home.build().json();
    assert!(
        report["kl_mean"].as_f64().unwrap() < 1e-6 && check(&report, "tokenizer")["passed"] == true,
        "{report}"
    );
    case.edit_json("original/config.json", json!({ "rope_theta": 100 }));
    case.home
        .build()
        .fails(1, &["settings: `llama.rope.freq_base` is missing, which means 10000", "kl: mean KL"]);
}

#[test]
fn keys_that_cannot_apply_to_a_gguf_are_refused() {
    let case = case("llama", "");
    for (spec, words) in [
        (
            "model: ../model/whole.gguf\nquantization: int4",
            "tiny.yaml:2: `quantization.weights` has no effect on a ready GGUF",
        ),
        ("model: {path: ../model/whole.gguf, overrides: {rope_theta: 5}}", "`model.overrides` has no effect"),
        ("model: ../model/whole.gguf\nvalidate: {max_kl: 0.1}", "`validate.max_kl` needs a reference"),
        ("model: {path: ../model, file: ../model/whole.gguf}", "`model.file` cannot be"),
        ("model: {path: ../model, file: hole.gguf}", "name one of these in `model.file`: whole.gguf"),
    ] {
        case.home.write("jobs/tiny.yaml", spec);
        case.assert_plan_fails(&[words]);
    }
    case.home.write("jobs/tiny.yaml", format!("model: {{path: ../model, file: {SPLIT}}}"));
    fs::remove_file(case.home.path("model/parts/split-00003-of-00003.gguf")).unwrap();
    case.assert_plan_fails(&["has no file `parts/split-00003-of-00003.gguf`"]);
    fs::rename(case.home.path("model/parts/split-00001-of-00003.gguf"), case.home.path("model/whole.gguf"))
        .unwrap();
    case.home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
    case.assert_plan_fails(&["the GGUF is split"]);
}

/// Adds a key with a number or a flag, and one that keeps the tensors' data aligned.
pub fn add_key(case: &Case, path: &str, name: &str, value: Value) {
    let (kind, bytes) = match value.as_bool() {
        Some(flag) => (7u32, vec![flag.into()]),
        None if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        None => (4, (value.as_u64().unwrap() as u32).to_le_bytes().into()),
    };
    let key = |name: &str| [&name.len().to_le_bytes(), name.as_bytes(), &kind.to_le_bytes(), &bytes].concat();
    let filler = format!("{name}{}", "_".repeat(32 - 2 * key(name).len() % 32));
    let mut file = fs::read(case.home.path(path)).unwrap();
    file[16] += 2;
    file.splice(24..24, [key(name), key(&filler)].concat());
    case.home.write(path, file);
}

#[test]
fn a_blob_of_ollama_is_served_and_another_file_without_an_extension_is_explained() {
    let blob = format!("blobs/sha256-{}", "0a".repeat(32));
    let case = case("olmo", &format!("model: ../{blob}"));
    let bytes = fs::read(case.home.path("model/whole.gguf")).unwrap();
    case.home.write(&blob, &bytes);
    case.home.write(&format!("blobs/sha256-{}", "1b".repeat(32)), "another blob");
    case.home.build().ok();
    assert_serves_as_transformers(&case, &Daemon::start(&case.home, &["serve", "out"]));

    case.home.write("blobs/weights", &bytes);
    case.home.write("jobs/tiny.yaml", "model: ../blobs/weights");
    case.assert_plan_fails(&["is a file", "a link whose name ends in .gguf"]);
    std::os::unix::fs::symlink("weights", case.home.path("blobs/weights.gguf")).unwrap();
    case.home.write("jobs/tiny.yaml", "model: ../blobs/weights.gguf");
    case.home.run(&["plan", "jobs"]).ok();
}

#[test]
fn sinks_let_no_prompt_past_a_window_that_the_runtime_ignores() {
    let case = case("llama", "model: ../model/whole.gguf\nserve: {attention_sinks: 4}");
    add_key(&case, "model/whole.gguf", "llama.attention.sliding_window", 128.into());
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let ask = |tokens: usize| {
        daemon.post("/v1/completions", json!({ "model": "tiny", "prompt": vec![5; tokens], "max_tokens": 1 }))
    };
    ask(127).ok();
    ask(128).refused(400, &["128"]);
}

#[test]
fn keys_that_an_architecture_cannot_serve_are_refused() {
    let case = case("olmo", "model: ../model/whole.gguf\nserve: {attention_sinks: 4}");
    let mut file = fs::read(case.home.path("model/whole.gguf")).unwrap();
    while let Some(start) = file.windows(4).position(|bytes| bytes == b"olmo") {
        file.splice(start..start + 4, *b"jais");
    }
    case.home.write("model/whole.gguf", file);
    case.assert_plan_fails(&["not known to shift the keys of `jais`"]);
}

#[test]
fn a_text_s_vector_does_not_depend_on_the_texts_beside_it() {
    let case = case("llama", "model: ../model/whole.gguf");
    add_key(&case, "model/whole.gguf", "llama.attention.causal", false.into());
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let last = |input: Value| {
        let reply = daemon.post("/v1/embeddings", json!({ "model": "tiny", "input": input })).ok();
        list(&reply["data"]).last().unwrap()["embedding"].clone()
    };
    let long = "The town stands on a hill above the river";
    assert_eq!(last(json!(["The", long])), last(json!([long])));
}

#[test]
fn a_damaged_gguf_is_never_served() {
    let case = case("llama", "model: ../model/whole.gguf");
    let whole = fs::read(case.home.path("model/whole.gguf")).unwrap();
    let replace = |from: &[u8], to: &[u8]| {
        let mut bytes = whole.clone();
        let starts: Vec<_> = (0..whole.len()).filter(|at| whole[*at..].starts_with(from)).collect();
        starts.into_iter().for_each(|at| bytes[at..at + to.len()].copy_from_slice(to));
        case.home.write("model/whole.gguf", bytes);
    };
    replace(b"llama", b"llamb");
    case.assert_plan_fails(&["the runtime does not know the architecture `llamb`"]);
    replace(b"blk.1.ffn_up", b"cls.output.b");
    case.assert_plan_fails(&["another tool's GGUF of a reranker"]);
    replace(b"blk.1.ffn_up", b"blk.1.ffn_uq");
    case.home.build().fails(1, &["the gate refused", "blk.1.ffn_up.weight"]);
    case.home.write("model/whole.gguf", [&whole[..whole.len() - 4], &f32::NAN.to_le_bytes()].concat());
    case.home.build().fails(1, &["`output.weight` holds NaN"]);
    case.home.write("model/whole.gguf", &whole[..whole.len() - 4]);
    case.assert_plan_fails(&["`output.weight` lies beyond the end of the file"]);
}
