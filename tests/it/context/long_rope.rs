//! LongRoPE keeps the prefix cache and speculation, and neither mixes the two sets of factors. The checkpoint's original
//! length is 600.

use crate::support::*;

/// The job `tiny` has `serve`, and the job `plain` has neither a prefix cache nor speculation.
fn case_with(serve: &str) -> Case {
    let case = Case::new("long/longrope", "");
    case.untuned_spec(&format!("quantization: float32\nserve: {serve}"));
    let plain = "extends: ../_short.yaml\nquantization: float32\nserve: {prefix_cache: 0, lookup: false}";
    case.home.write("jobs/plain.yaml", plain);
    case
}

/// Each is the start of all longer ones, and of the prompts that `transformers` has answered.
fn prompt(length: usize) -> Vec<usize> {
    (0..length).map(|index| (41 * index + 7) % 300).collect()
}

fn complete(daemon: &Daemon, model: &str, fields: &Value) -> Value {
    daemon.ready(model);
    let mut body =
        json!({ "model": model, "max_tokens": 12, "temperature": 0, "logprobs": 0, "ignore_eos": true });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    daemon.post("/v1/completions", body).ok()
}

fn count(reply: &Value, details: &str, key: &str) -> u64 {
    reply["usage"][details][key].as_u64().unwrap_or(0)
}

fn cached(reply: &Value) -> u64 {
    count(reply, "prompt_tokens_details", "cached_tokens")
}

#[track_caller]
fn assert_logprobs(choice: &Value, wanted: &Value) {
    let [found, wanted] = [&choice["logprobs"]["token_logprobs"], wanted]
        .map(|numbers| serde_json::from_value::<Vec<f64>>(numbers.clone()).unwrap());
    let agrees = found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 2e-3);
    assert!(agrees && !found.is_empty() && found.len() == wanted.len(), "{found:?}, not {wanted:?}");
}

/// Gives the reply of `tiny`.
#[track_caller]
fn assert_same_as_plain(daemon: &Daemon, fields: Value) -> Value {
    let (reply, plain) = (complete(daemon, "tiny", &fields), complete(daemon, "plain", &fields));
    assert_eq!(reply["choices"][0]["text"], plain["choices"][0]["text"]);
    assert_logprobs(&reply["choices"][0], &plain["choices"][0]["logprobs"]["token_logprobs"]);
    reply
}

#[test]
fn a_growing_chat_is_read_again_only_in_the_turn_that_passes_the_original_length() {
    let case = case_with("{}");
    let daemon = case.home.daemon();
    for (length, reused) in [(200, 0), (400, 192), (580, 384), (640, 0), (800, 640), (1000, 768)] {
        let reply = assert_same_as_plain(&daemon, json!({ "prompt": prompt(length) }));
        assert_eq!(cached(&reply), reused, "{length}");
    }
}

#[test]
fn cached_keys_give_the_replies_of_transformers_in_any_order_of_lengths() {
    let case = case_with("{prefix_cache: 64MiB}");
    let daemon = case.home.daemon();
    let [within, across, past] = [0, 1, 2].map(|index| &case.expected["replies"][index]);
    // A reply that has crossed leaves keys with the long factors. Its prompt has left keys with the short ones.
    let growing = [(within, 0), (across, 64), (past, 576), (within, 100), (across, 594), (past, 700)];
    let shrinking = [(past, 0), (across, 0), (within, 64)];
    for (salt, turns) in [("growing", &growing[..]), ("shrinking", &shrinking[..])] {
        for (expected, reused) in turns {
            let reply =
                complete(&daemon, "tiny", &json!({ "prompt": expected["prompt"], "cache_salt": salt }));
            assert_eq!(cached(&reply), *reused, "{salt}");
            assert_logprobs(&reply["choices"][0], &expected["logprobs"]);
        }
    }
}

#[test]
fn lookup_changes_no_reply_on_either_side_of_the_original_length_or_across_it() {
    let case = case_with("{lookup: true}");
    let daemon = case.home.daemon();
    for length in [100, 570, 597, 599, 600, 700] {
        assert_same_as_plain(&daemon, json!({ "prompt": prompt(length), "max_tokens": 60 }));
        // A reply that repeats one token is guessed right, in runs that would reach over the original length.
        let forced = json!({ "prompt": vec![7; length], "max_tokens": 60, "logit_bias": { "7": 100 } });
        let reply = assert_same_as_plain(&daemon, forced);
        let accepted = count(&reply, "completion_tokens_details", "accepted_prediction_tokens");
        assert!(accepted > 30, "{length}: {}", reply["usage"]);
    }
}

#[test]
fn a_draft_changes_no_reply_on_either_side_of_the_original_length_or_across_it() {
    // A draft with LongRoPE would itself end at the original length.
    let draft = Case::new("long/linear", "");
    let case =
        case_with(&format!("{{lookup: false, draft: {{path: {}}}}}", draft.home.path("model").display()));
    let daemon = case.home.daemon();
    for length in [100, 520, 700] {
        let reply = assert_same_as_plain(&daemon, json!({ "prompt": prompt(length), "max_tokens": 200 }));
        let guessed = ["accepted_prediction_tokens", "rejected_prediction_tokens"]
            .map(|key| count(&reply, "completion_tokens_details", key));
        assert_ne!(guessed, [0, 0], "{length}");
    }
}

#[test]
fn many_replies_and_beams_fit_both_pools() {
    let case = case_with("{}");
    // One token past the original length, the pool for long texts is barely larger than the other.
    case.home.write("jobs/narrow.yaml", "extends: plain.yaml\ntarget: {sequence_length: 601}");
    case.home.write("jobs/uncached.yaml", "extends: plain.yaml\nserve: {use_cache: false}");
    let daemon = case.home.daemon();
    let across = &case.expected["replies"][1];
    let reply = complete(&daemon, "tiny", &json!({ "prompt": across["prompt"], "n": 16 }));
    assert_eq!(list(&reply["choices"]).len(), 16);
    for choice in list(&reply["choices"]) {
        assert_logprobs(choice, &across["logprobs"]);
    }
    // These would fit the pool for long texts all at once, but not the one that they are in.
    let reply = complete(&daemon, "tiny", &json!({ "prompt": prompt(100), "n": 12, "max_tokens": 400 }));
    assert_eq!(reply["usage"]["completion_tokens"], 12 * 400);

    let reply = complete(&daemon, "narrow", &json!({ "prompt": across["prompt"], "max_tokens": 7 }));
    assert_logprobs(&reply["choices"][0], &json!(list(&across["logprobs"])[..7]));
    for length in [594, 600] {
        let beams = json!({ "prompt": prompt(length), "num_beams": 4 });
        let [ours, uncached] = ["tiny", "uncached"].map(|model| complete(&daemon, model, &beams));
        assert_logprobs(&ours["choices"][0], &uncached["choices"][0]["logprobs"]["token_logprobs"]);
    }
}

#[test]
fn sinks_are_refused_for_a_ready_gguf_with_both_sets_of_factors() {
    let case = Case::new("long/longrope", "quantization: float32");
    case.home.build().ok();
    case.home.write("ready/both.gguf", std::fs::read(case.home.path("out/model.gguf")).unwrap());
    case.home.write("jobs/tiny.yaml", "model: ../ready/both.gguf\nserve: {attention_sinks: 4}");
    case.assert_plan_fails(&["cannot shift the positions of YaRN or LongRoPE"]);
}
