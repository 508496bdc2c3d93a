//! From a checkpoint to a GGUF.

use std::fs;
use std::path::Path;

use enginery_runtime::ggml::{GgmlType, Gguf};
use enginery_runtime::llama::{LlamaContext, LlamaModel};
use enginery_runtime::{Backend, BatchEntry, KvCache, Load};
use safetensors::Dtype;

use crate::reference::{distance, variants};
use crate::support::*;

const SHORT_GATE: &str = "validate: {tokens: 128}";

fn gguf(model: &Tiny, spec: &str) -> Vec<u8> {
    let home = Home::with(model, &format!("{SHORT_GATE}\n{spec}"));
    home.build().ok();
    fs::read(home.path("out/model.gguf")).unwrap()
}

pub fn runtime_logits(gguf: &Path, ids: &[u32]) -> Vec<f32> {
    let load = Load::new(1, ids.len(), KvCache::Float32);
    let mut context = LlamaContext::new(&LlamaModel::load(gguf).unwrap(), load, 1).unwrap();
    let entry = |(position, token): (usize, &u32)| BatchEntry {
        token: *token,
        position,
        slot: 0,
        wants_logits: true,
    };
    let entries: Vec<BatchEntry> = ids.iter().enumerate().map(entry).collect();
    let mut logits = Vec::new();
    for batch in entries.chunks(context.max_entries()) {
        context.decode(batch).unwrap();
        for index in 0..batch.len() {
            logits.extend(context.logits(index).unwrap());
        }
    }
    logits
}

#[test]
fn the_float32_engine_of_every_variant_gives_the_logits_of_transformers() {
    for (name, expected) in variants() {
        let home = Home::with(&Tiny::of(expected["config"].clone()), "quantization: float32");
        home.build().ok();
        let distance =
            distance(&runtime_logits(&home.path("out/model.gguf"), &ids(&expected["ids"])), &expected);
        assert!(distance < 1e-4, "{name}: {distance}");
    }
}

#[test]
fn every_type_passes_the_gate_and_is_what_the_file_holds() {
    // With ggml's number for the type.
    let types = [
        ("float32", 0),
        ("float16", 1),
        ("bfloat16", 30),
        ("int8", 8),
        ("int6", 14),
        ("int5", 13),
        ("int4", 12),
        ("q5_0", 6),
        ("q4_1", 3),
        ("q4_0", 2),
        ("iq4_nl", 20),
        ("iq4_xs", 23),
        ("mxfp4", 39),
        ("int3", 11),
    ];
    let mut config = Tiny::granite().config;
    // An odd number of rows needs no fallback.
    (config["hidden_size"], config["intermediate_size"], config["vocab_size"]) =
        (256.into(), 256.into(), 263.into());
    let home = Home::with(&Tiny::of(config), "");
    for (name, number) in types {
        home.spec("tiny.yaml", &format!("quantization: {name}\n{SHORT_GATE}"));
        assert_eq!(home.build().json()["fallbacks"], json!([]), "{name}");
        let stored =
            Gguf::open(&home.path("out/model.gguf")).unwrap().tensor("blk.1.ffn_up_exps.weight").unwrap();
        assert!(stored.storage == GgmlType::new(number).unwrap(), "{name}");
    }
}

#[test]
fn a_row_that_does_not_divide_gets_a_type_that_fits_and_is_reported() {
    for (row, wanted, used, bits) in [(288, "q4_k", "iq4_nl", 4.5), (80, "q8_0", "f16", 16.0)] {
        let model = Tiny::with(json!({ "hidden_size": 256, "intermediate_size": row }));
        let home =
            Home::with(&model, &format!("quantization: {wanted}\nvalidate: {{tokens: 128, min_top1: 0}}"));
        let words = format!("2 tensors are {used}, not {wanted}: rows of {row} do not divide");
        assert_has(home.run(&["plan", "jobs"]).ok(), &[&words]);
        let report = home.build().json();
        let tensors = ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"];
        assert_eq!(
            report["fallbacks"],
            json!([{ "wanted": wanted, "used": used, "row_length": row, "tensors": tensors }])
        );

        let (usual, head) = if wanted == "q4_k" { (4.5, 6.5625) } else { (8.5, 8.5) };
        let sized = model.tensors.iter().map(|(name, (_, values))| {
            let kinds = [("norm", 32.0), ("down_proj", bits), ("lm_head", head), ("", usual)];
            (values.len() as f64, kinds.into_iter().find(|(kind, _)| name.contains(kind)).unwrap().1)
        });
        let (count, all) = sized.fold((0.0, 0.0), |sum, (count, bits)| (sum.0 + count, sum.1 + count * bits));
        assert!((report["bits_per_weight"].as_f64().unwrap() - all / count).abs() < 0.006, "{report}");
    }
}

#[test]
fn both_spellings_of_the_rotary_settings_give_one_file() {
    let old = json!({ "rope_theta": 1_000_000, "rope_scaling": { "type": "linear", "factor": 2.0 } });
    let new = json!({ "rope_parameters": { "rope_theta": 1e6, "rope_type": "linear", "factor": 2 } });
    let [old, new, plain] = [old, new, json!({})].map(|changes| gguf(&Tiny::with(changes), ""));
    assert!(old == new && old != plain);
}

#[test]
fn neither_shards_nor_the_stored_type_change_the_file() {
    let expected = gguf(&Tiny::llama(), "");
    // The config's word is wrong on purpose: each tensor's header decides.
    for (dtype, key, shards) in [(Dtype::BF16, "torch_dtype", 1), (Dtype::F16, "dtype", 4)] {
        assert!(gguf(&Tiny { dtype, shards, ..Tiny::with(json!({ key: "float32" })) }, "") == expected);
    }
}

#[test]
fn the_bytes_are_the_same_at_any_thread_count() {
    let model = Tiny::with(json!({ "hidden_size": 256, "intermediate_size": 1024 }));
    let [one, five] = ["1", "5"].map(|threads| {
        let home = Home::with(&model, "quantization: int4\nvalidate: {tokens: 16, min_top1: 0}");
        let report = home.set("RAYON_NUM_THREADS", threads).build().json();
        [report["engine"].clone(), report["engine_sha256"].clone()]
    });
    assert_eq!(one, five);
}

#[test]
fn a_weight_that_the_type_cannot_hold_is_named() {
    const TENSOR: &str = "model.layers.1.mlp.up_proj.weight";
    let mut model = Tiny { dtype: Dtype::BF16, ..Tiny::llama() };
    for (value, weights, words) in [
        (131_072.0, "float16", "131072, which is too large for f16"),
        (f32::NAN, "int8", "holds NaN"),
        (f32::INFINITY, "float32", "holds inf"),
    ] {
        model.tensor(TENSOR)[100] = value;
        let home = Home::with(&model, &format!("quantization: {weights}"));
        home.build().fails(1, &[TENSOR, words]);
        assert_eq!([names(home.path("out")), names(home.path("state/engines"))].concat(), [""; 0]);
    }
}

#[test]
fn the_gguf_tokenizes_as_a_sentence_piece_model_does() {
    let mut model = Tiny::llama();
    model.companions.insert("tokenizer.json".into(), tokenizer::sentence_piece().to_string());
    let home = Home::with(&model, SHORT_GATE);
    assert_eq!(check(&home.build().json(), "tokenizer")["passed"], true);
    let ids = LlamaModel::load(&home.path("out/model.gguf")).unwrap().tokenize("a aé");
    assert_eq!(ids, [tokenizer::BOS, 258, 258, 0xc3, 0xa9]);
}

#[test]
fn a_template_in_its_own_file_or_in_the_spec_is_embedded_and_used() {
    let hub = hub::Hub::with(&Tiny::llama());
    let mut model = parrot::new();
    model.edit("tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    model.companions.insert("chat_template.jinja".into(), "{{ messages[0].content }}1".into());
    hub.push("acme/tiny", "main", model.files());
    let home = Home::using(&hub);
    home.write("jobs/own.jinja", "{{ messages[0].content }}4");

    for (key, end, reply) in [("", "}}1", "END."), (", chat_template: own.jinja", "}}4", "K")] {
        home.write("jobs/tiny.yaml", format!("model: {{hub: acme/tiny{key}}}"));
        home.build().ok();
        let embedded = String::from_utf8_lossy(&fs::read(home.path("out/model.gguf")).unwrap()).into_owned();
        assert!(embedded.contains(&format!("{{{{ messages[0].content {end}")));
        assert_eq!(Daemon::start(&home, &["serve", "out"]).chat("tiny").said(), reply);
    }
}

#[test]
fn gemma_2_may_have_no_sliding_window() {
    let case = Case::new("families/gemma2", "quantization: float32");
    case.edit_json("model/config.json", json!({ "layer_types": vec!["full_attention"; 4] }));
    let report = case.home.build().json();
    assert!(report["kl_mean"].as_f64().unwrap() < 1e-5, "{report}");
}

#[test]
fn a_vocabulary_that_would_abort_llama_cpp_is_mended_or_refused() {
    // In a GGUF, `##ó` is spelt as this token is.
    let case = Case::new("embeddings/bert-mean", "");
    let mut added = read_json(case.home.path("model/tokenizer.json"))["added_tokens"].take();
    let token = json!({
        "id": 324, "content": "ó", "special": false, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false,
    });
    added.as_array_mut().unwrap().push(token);
    case.edit_json("model/tokenizer.json", json!({ "added_tokens": added }));
    case.home.build().ok();

    let case = Case::new("families/llama2", "");
    let file = std::fs::read_to_string(case.home.path("model/tokenizer.json")).unwrap();
    case.home.write("model/tokenizer.json", file.replace("<0xF0>", "<gone>"));
    case.assert_plan_fails(&["lacks the token `<0xF0>`"]);
}
