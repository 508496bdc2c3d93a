//! The generation settings of a checkpoint take effect as in `transformers`, or are refused.

use crate::support::case::files_in;
use crate::support::*;

/// Gives each of the `variants` a job `vN`, whose model has the variant's files.
fn add_jobs(case: &Case, variants: &[Value]) {
    for (index, variant) in variants.iter().enumerate() {
        for (name, bytes) in files_in(&case.home.path("model")) {
            case.home.write(&format!("v{index}/{name}"), bytes);
        }
        for (name, contents) in variant["files"].as_object().unwrap() {
            case.home.write(&format!("v{index}/{name}"), contents.to_string());
        }
        let spec = format!(
            "extends: ../_short.yaml\nmodel: {{path: ../v{index}}}\nquantization: float32\ntarget: {{sequence_length: 128}}"
        );
        case.home.write(&format!("jobs/v{index}.yaml"), spec);
    }
}

/// Each choice's log-probabilities.
fn logprobs(web: &Web, body: Value) -> Vec<Vec<f64>> {
    let reply = web.post("/v1/completions", body).ok();
    let of_choice = |choice: &Value| serde_json::from_value(choice["logprobs"]["token_logprobs"].clone());
    list(&reply["choices"]).iter().map(|choice| of_choice(choice).unwrap()).collect()
}

#[test]
fn each_key_of_a_generation_config_gives_the_reply_of_transformers() {
    let case = Case::new("decoding/llama3", "");
    case.untuned_spec("serve: false");
    let variants = list(&case.expected["replies"]);
    add_jobs(&case, variants);
    let daemon = case.home.daemon();
    for (index, variant) in variants.iter().enumerate() {
        let job = format!("v{index}");
        daemon.ready(&job);
        let length = &case.expected["length"];
        let body = json!({ "model": job, "prompt": variant["prompt"], "logprobs": 0, "max_tokens": length });
        let found = logprobs(&daemon, body).remove(0);
        let expected = list(&variant["logprobs"]);
        let is_near =
            found.iter().zip(expected).all(|(ours, theirs)| (ours - theirs.as_f64().unwrap()).abs() < 1e-3);
        assert!(found.len() == expected.len() && is_near, "{found:?} is not {variant}");
    }
}

#[test]
fn each_cutoff_of_a_generation_config_gives_the_distribution_of_transformers() {
    let case = Case::new("decoding/llama3", "");
    case.untuned_spec("serve: false");
    let variants = list(&case.expected["draws"]);
    add_jobs(&case, variants);
    let daemon = case.home.daemon();
    for (index, variant) in variants.iter().enumerate() {
        let job = format!("v{index}");
        daemon.ready(&job);
        let draw = |seed| {
            let prompt = &variant["prompt"];
            logprobs(
                &daemon,
                json!({ "model": job, "prompt": prompt, "logprobs": 0, "max_tokens": 1, "n": 128, "seed": seed }),
            )
        };
        let draws: Vec<f64> = (0..6).flat_map(draw).flatten().collect();
        let shares: Vec<(f64, f64)> = serde_json::from_value(variant["shares"].clone()).unwrap();
        let mut known = 0;
        for (logprob, share) in shares {
            let count = draws.iter().filter(|draw| (*draw - logprob).abs() < 1e-4).count();
            let mean = share * draws.len() as f64;
            assert!(
                (count as f64 - mean).abs() < 4.0 * (mean * (1.0 - share)).sqrt(),
                "{count} of {share} in {variant}"
            );
            known += count;
        }
        assert_eq!(known, draws.len(), "{variant}");
    }
}

fn parrot_with(keys: Value) -> Tiny {
    let mut model = parrot::new();
    model.edit("generation_config.json", |config| {
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    });
    model
}

#[test]
fn a_checkpoints_stop_string_ends_a_reply_beside_the_requests_own() {
    let home = Home::with(&parrot_with(json!({ "stop_strings": ["de", "x!y"] })), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for (prompt, fields, said, reason) in [
        ("a", json!({ "max_tokens": 9 }), "bc", "stop"),
        ("a", json!({ "max_tokens": 9, "stop": "zz" }), "bc", "stop"),
        ("a", json!({ "max_tokens": 9, "stop": "c" }), "b", "stop"),
        ("d", json!({ "max_tokens": 9 }), "e", "stop"),
        ("a", json!({ "max_tokens": 6, "ignore_eos": true }), "bcdefg", "length"),
    ] {
        let choice = daemon.complete(prompt, fields.clone()).ok()["choices"][0].take();
        assert_eq!([&choice["text"], &choice["finish_reason"]], [said, reason], "{prompt} {fields}");
    }
}

#[test]
fn a_generation_key_that_cannot_take_effect_is_refused_until_the_spec_names_it() {
    for (keys, name) in [
        (json!({ "guidance_scale": 1.5 }), "guidance_scale"),
        (json!({ "penalty_alpha": 0.6, "top_k": 4 }), "penalty_alpha"),
        (json!({ "num_beams": 4, "num_beam_groups": 2 }), "num_beam_groups"),
        (json!({ "force_words_ids": [[5]] }), "force_words_ids"),
        (json!({ "watermarking_config": { "bias": 2.0 } }), "watermarking_config"),
        (json!({ "token_healing": true }), "token_healing"),
        (json!({ "dola_layers": "high" }), "dola_layers"),
        (json!({ "max_time": 5.0 }), "max_time"),
        (json!({ "bad_words_ids": "no" }), "bad_words_ids"),
        (json!({ "stop_strings": [""] }), "stop_strings"),
    ] {
        let home = Home::with(&parrot_with(keys), "");
        home.run(&["plan", "jobs"]).fails(1, &[&format!("`model.ignore_generation_keys: [{name}]`")]);
    }
    let idle =
        json!({ "guidance_scale": 1.0, "penalty_alpha": 0.6, "do_sample": true, "token_healing": false });
    Home::with(&parrot_with(idle), "").run(&["plan", "jobs"]).ok();

    let home = Home::with(&parrot_with(json!({ "guidance_scale": 1.5, "min_length": 2 })), "");
    let ignoring = |keys| {
        home.write("jobs/tiny.yaml", format!("model: {{path: ../model, ignore_generation_keys: [{keys}]}}"));
    };
    ignoring("guidance_scale, min_length");
    home.run(&["plan", "jobs"]).fails(1, &["`min_length` is not a setting that would be refused"]);
    ignoring("guidance_scale");
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}

#[test]
fn an_export_is_not_served_without_the_keys_that_its_runtime_would_ignore() {
    let case = Case::new("wide/llama", "target: {hardware: cuda, runtime: vllm}");
    case.home.write("model/generation_config.json", r#"{"suppress_tokens": [7]}"#);
    case.assert_plan_fails(&["`suppress_tokens` is not applied by vllm"]);
}

#[test]
fn the_librarys_defaults_in_an_old_config_do_not_cut_replies() {
    let home = Home::with_parrot("target: {sequence_length: 128}");
    let mut config = read_json(home.path("model/config.json"));
    config["max_length"] = 20.into();
    home.write("model/config.json", config.to_string());
    std::fs::remove_file(home.path("model/generation_config.json")).unwrap();
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(daemon.complete("a", json!({})).ok()["usage"]["total_tokens"], 128);
}

#[test]
fn a_drafts_generation_settings_play_no_part() {
    let home = Home::with_parrot("serve: {draft: {path: ../draft}}");
    parrot_with(json!({ "guidance_scale": 1.5, "suppress_tokens": [b'H'] })).save(home.path("draft"));
    let daemon = home.daemon();
    daemon.ready("tiny");
    assert_eq!(daemon.chat("tiny").said(), "HI!");
}
