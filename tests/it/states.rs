//! Serving models whose sequences have a state: recurrent layers, or a sliding window.

use std::thread;

use crate::support::*;

/// ggml takes GELU from a table of float16.
const TOLERANCE: f64 = 0.01;

#[track_caller]
fn assert_near(ours: &[f64], theirs: &[f64]) {
    let is_near = ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < TOLERANCE);
    assert!(is_near && ours.len() == theirs.len() && !ours.is_empty(), "{ours:?} is not {theirs:?}");
}

fn numbers(values: &Value) -> Vec<f64> {
    list(values).iter().filter_map(Value::as_f64).collect()
}

fn complete(web: &Web, fields: &Value, more: Value) -> Value {
    let mut body = json!({ "model": "tiny", "logprobs": 0, "ignore_eos": true, "temperature": 0 });
    for added in [fields, &more] {
        body.as_object_mut().unwrap().extend(added.as_object().unwrap().clone());
    }
    web.post("/v1/completions", body).ok()
}

fn logprobs(choice: &Value) -> Vec<f64> {
    numbers(&choice["logprobs"]["token_logprobs"])
}

fn cached_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
}

/// Checks each choice against `transformers`, and returns how many tokens came from the prefix cache.
#[track_caller]
fn assert_reply(web: &Web, expected: &Value, more: Value) -> u64 {
    let reply = complete(web, &expected["fields"], more);
    for choice in list(&reply["choices"]) {
        assert_near(&logprobs(choice), &numbers(&expected["logprobs"]));
    }
    cached_tokens(&reply)
}

#[test]
fn replies_equal_those_of_transformers_from_saved_states_together_and_after_a_cancelled_request() {
    Case::each("states", "", |case| {
        case.untuned_spec("serve: {prefix_cache: 16MiB}");
        let daemon = case.home.daemon();
        daemon.ready("tiny");
        let web = &*daemon;
        let cached = |name: &str| assert_reply(web, &case.expected[name], json!({}));
        // These go on from nothing, from the end of a reply, from a last block, and from the end of a prompt.
        assert_eq!(["first", "longer", "first", "first"].map(cached), [0, 640, 576, 601]);
        // A state is saved where a prompt has branched off.
        assert_eq!(["branch", "branch"].map(cached), [0, 256]);
        assert_eq!(assert_reply(web, &case.expected["first"], json!({ "cache_salt": "other" })), 0);

        let mut stream = daemon.stream_completion("a", json!({ "ignore_eos": true, "max_tokens": 900 }));
        stream.next().unwrap();
        drop(stream);
        // More replies than slots take turns.
        assert_reply(web, &case.expected["branch"], json!({ "n": 20 }));
        thread::scope(|scope| {
            for salt in ["a", "b"] {
                for name in ["first", "beams", "longer", "branch"] {
                    scope.spawn(move || {
                        assert_reply(web, &case.expected[name], json!({ "cache_salt": salt }))
                    });
                }
            }
        });
    });
}

/// The tenth turn of a chat reuses over 90% of its prompt, and gets the same reply as without the cache.
pub fn assert_tenth_turn_is_cached(case: &Case, spec: &str) {
    case.untuned_spec(spec);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let system = "You answer for the help desk of a small town. ".repeat(8);
    let mut messages = vec![json!({ "role": "system", "content": system })];
    for turn in 1..=10 {
        messages.push(json!({ "role": "user", "content": format!("And what about {turn}?") }));
        let ask = |salt: String| {
            let body = json!({
                "model": "tiny", "messages": messages, "cache_salt": salt,
                "max_tokens": 6, "ignore_eos": true, "temperature": 0, "logprobs": true,
            });
            daemon.post("/v1/chat/completions", body).ok()
        };
        let reply = ask("chat".into());
        assert_eq!(cached_tokens(&reply) > 0, turn > 1);
        if turn == 10 {
            let prompt_tokens = reply["usage"]["prompt_tokens"].as_u64().unwrap();
            assert!(10 * cached_tokens(&reply) > 9 * prompt_tokens, "{}", reply["usage"]);
            let uncached = ask("alone".into());
            assert_eq!(cached_tokens(&uncached), 0);
            let [ours, theirs] = [&reply, &uncached].map(|reply| {
                let tokens = list(&reply["choices"][0]["logprobs"]["content"]);
                tokens.iter().map(|token| token["logprob"].as_f64().unwrap()).collect::<Vec<_>>()
            });
            assert_near(&ours, &theirs);
        }
        messages.push(reply["choices"][0]["message"].clone());
        if turn == 1 {
            let other_chat = json!([messages[0], { "role": "user", "content": "Hello" }]);
            let body =
                json!({ "model": "tiny", "messages": other_chat, "cache_salt": "chat", "max_tokens": 1 });
            assert!(cached_tokens(&daemon.post("/v1/chat/completions", body).ok()) > 64);
        }
    }
}

#[test]
fn a_chat_s_tenth_turn_reuses_nine_tenths_of_its_prompt_with_the_default_cache() {
    Case::each("states", "", |case| assert_tenth_turn_is_cached(case, ""));
}

/// With each of these values of `serve`, drafts are both accepted and rejected, and the replies stay the same.
pub fn assert_drafts_change_no_reply(case: &Case, spec: &str, serves: &[&str]) {
    // The reply repeats one token until the penalty lets another in. So drafts are often right, and sometimes wrong.
    let biased = |step: u32| {
        let logit_bias = json!({ "40": 60, "41": 50, "42": 40, "43": 35 });
        json!({ "logit_bias": logit_bias, "frequency_penalty": 0.2 * f64::from(step), "max_tokens": 200 })
    };
    let fields = &json!({ "prompt": Vec::from_iter(50..250) });
    case.untuned_spec(&format!("{spec}\nserve: {{lookup: false}}"));
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let web = &*daemon;
    let plain = &[1, 2].map(|step| logprobs(&complete(web, fields, biased(step))["choices"][0]));
    let assert_same = |step: u32| {
        let reply = complete(web, fields, biased(step));
        assert_near(&logprobs(&reply["choices"][0]), &plain[step as usize - 1]);
        reply
    };

    for serve in serves {
        case.untuned_spec(&format!("{spec}\nserve: {serve}"));
        daemon.ready("tiny");
        let details = &assert_same(1)["usage"]["completion_tokens_details"];
        for count in ["accepted_prediction_tokens", "rejected_prediction_tokens"] {
            assert!(details[count].as_u64() > Some(0), "{serve}: {details}");
        }
        // These draft side by side, after a prefix from the cache.
        thread::scope(|scope| {
            for step in [1, 2, 1] {
                scope.spawn(move || assert!(cached_tokens(&assert_same(step)) > 0));
            }
        });
    }
}

#[test]
fn rejected_draft_tokens_leave_no_trace_in_a_state() {
    Case::each("states", "", |case| assert_drafts_change_no_reply(case, "", &["{}"]));
}

#[test]
fn what_needs_more_than_a_state_allows_is_refused_by_the_plan() {
    for (name, serve, words) in [
        ("lfm2", "{attention_sinks: 4}", "`serve.attention_sinks` has no effect with recurrent layers"),
        ("lfm2", "{defaults: {num_beams: 5}}", "a slot for each, and has 4"),
        ("gemma3", "{defaults: {num_beams: 16}}", "a slot for each, and has 13"),
    ] {
        Case::new(&format!("states/{name}"), &format!("serve: {serve}")).assert_plan_fails(&[words]);
    }
}
