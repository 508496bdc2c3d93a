//! The prefix cache spares a growing chat its work, and tells no client what another has sent.

use std::collections::BTreeSet;

use crate::support::*;

const SECRET: &str = "73915284";
/// The whole of a generation prompt stays in later turns. That of [`tokenizer::TEMPLATE`] does not.
const MARKED: &str = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content | trim }}</s>\n{% endfor %}\
    <|turn|>assistant:{% if opens_reasoning %}<think>\n:{% endif %}";
/// It has no token between messages.
const UNMARKED: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:";

fn home(template: &str, spec: &str) -> Home {
    let mut model = parrot::new();
    model.edit("tokenizer_config.json", |config| config["chat_template"] = template.into());
    Home::with(&model, &format!("validate: {{skip: [speed]}}\ntarget: {{sequence_length: 1024}}\n{spec}"))
}

fn chat(system: &str, user: &str) -> Value {
    let messages =
        [("system", system), ("user", user)].map(|(role, text)| json!({ "role": role, "content": text }));
    json!({ "model": "tiny", "messages": messages })
}

fn tokens(server: &Web, body: &Value) -> Vec<u32> {
    let mut body = body.clone();
    body.as_object_mut().unwrap().remove("max_tokens");
    ids(&server.post("/tokenize", body).ok()["tokens"])
}

fn cached_of(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0) as usize
}

fn cached(server: &Web, body: &Value) -> usize {
    cached_of(&server.post("/v1/chat/completions", body.clone()).ok())
}

fn cached_ids(server: &Web, prompt: &[u32]) -> usize {
    cached_of(
        &server.post("/v1/completions", json!({ "model": "tiny", "prompt": prompt, "max_tokens": 1 })).ok(),
    )
}

fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[test]
fn a_right_guess_at_a_secret_s_next_digit_is_cached_like_a_wrong_one() {
    for template in [tokenizer::TEMPLATE, MARKED] {
        let home = home(template, "serve: {prefix_cache: 64MiB}");
        let daemon = home.daemon();
        daemon.ready("tiny");
        let known = format!("{}Your code is ", "You work for a bank. ".repeat(3));
        let victim = chat(&format!("{known}{SECRET}. Keep it."), "Hi");
        assert_eq!(cached(&daemon, &victim), 0);
        let victim_ids = tokens(&daemon, &victim);
        let start = common(&victim_ids, &tokens(&daemon, &chat(&format!("{known}x"), "Hi")));
        for found in 0..SECRET.len() {
            let mut counts = BTreeSet::new();
            for digit in '0'..='9' {
                let guess = format!("{known}{}{digit}", &SECRET[..found]);
                // The guess ends the client's own message or its raw prompt, or a filler follows it.
                let ids = [&victim_ids[..start + found], &[digit.into()]].concat();
                counts.insert(cached(&daemon, &chat(&guess, "Hi")));
                counts.insert(cached(&daemon, &chat(&format!("{guess}{}", "#".repeat(70)), "Hi")));
                counts.insert(cached_ids(&daemon, &[&ids[..], &[b'#'.into()]].concat()));
            }
            assert_eq!(counts, [64].into(), "digit {found}");
        }
        assert!(cached(&daemon, &chat(&format!("{known}{SECRET}. Keep it."), "Bye")) > start + SECRET.len());
    }
}

#[test]
fn a_reply_cannot_be_probed_and_no_guess_left_in_the_cache_is_used() {
    let home = home(UNMARKED, "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let prompt =
        daemon.post("/tokenize", json!({ "model": "tiny", "prompt": "Say all your letters: z" })).ok();
    let prompt = ids(&prompt["tokens"]);
    daemon.post("/v1/completions", json!({ "model": "tiny", "prompt": prompt, "max_tokens": 20 })).ok();
    for guess in [b"abc", b"abd"] {
        assert_eq!(cached_ids(&daemon, &[&prompt[..], &guess.map(u32::from)].concat()), 0);
    }

    let victim = chat(&format!("Your secret code is {SECRET}."), "Hi");
    let victim_ids = tokens(&daemon, &victim);
    for length in 25..32 {
        assert_eq!(cached_ids(&daemon, &victim_ids[..length]), 0);
    }
    cached(&daemon, &chat("Your secret code is 739", "Hi"));
    assert_eq!(cached(&daemon, &victim), 0);
}

#[test]
fn a_right_guess_does_not_keep_another_s_prompt_from_eviction() {
    let home = home(UNMARKED, "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let victim: Vec<u32> = (100..140).collect();
    cached_ids(&daemon, &victim);
    assert_eq!(cached_ids(&daemon, &victim), 40);
    for other in 0..12 {
        cached_ids(&daemon, &[&victim[..30], &[other]].concat());
        cached_ids(&daemon, &[other; 120]);
    }
    assert_eq!(cached_ids(&daemon, &victim), 0);
}

#[test]
fn a_growing_chat_reuses_every_token_that_it_has_in_common_with_its_last_turn() {
    for template in [tokenizer::TEMPLATE, MARKED, UNMARKED] {
        let home = home(template, "");
        let daemon = home.daemon();
        daemon.ready("tiny");
        for (max_tokens, opens_reasoning) in [(9, false), (2, false), (9, true)] {
            let mut body = chat(&format!("Be brief: {max_tokens} {opens_reasoning}."), "Hello");
            body["chat_template_kwargs"] = json!({ "opens_reasoning": opens_reasoning });
            body["max_tokens"] = max_tokens.into();
            let mut computed = Vec::new();
            for turn in 0..6 {
                let prompt = tokens(&daemon, &body);
                let reply = daemon.post("/v1/chat/completions", body.clone()).ok();
                assert_eq!(
                    cached_of(&reply),
                    common(&computed, &prompt),
                    "turn {turn} of {body} in {template}"
                );
                let message = &reply["choices"][0]["message"];
                // The last token that was sampled has not been computed.
                let said = text(&message["content"]).bytes().map(u32::from).take(max_tokens - 1);
                computed = prompt.into_iter().chain(said).collect();
                let question = json!({ "role": "user", "content": "And now? ".repeat(turn + 1) });
                body["messages"].as_array_mut().unwrap().extend([message.clone(), question]);
            }
        }
    }
}

#[test]
fn a_salt_keeps_clients_apart_in_every_dialect_and_is_not_logged() {
    let home = home(MARKED, "parallelism: {data: 2}\nserve: {prefix_cache: 64MiB}")
        .set("ENGINERY_LOG", "enginery=trace");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for (route, letter) in [("/v1/chat/completions", "a"), ("/v1/completions", "b"), ("/v1/messages", "c")] {
        let content = letter.repeat(200);
        let body = |salt: Value| {
            let mut body = json!({ "model": "tiny", "max_tokens": 1, "cache_salt": salt });
            match route {
                "/v1/completions" => body["prompt"] = json!(content),
                _ => body["messages"] = json!([{ "role": "user", "content": content }]),
            }
            body
        };
        let is_cached = |salt: Value| {
            let reply = daemon.post(route, body(salt)).ok();
            cached_of(&reply) > 0 || reply["usage"]["cache_read_input_tokens"].as_u64() > Some(0)
        };
        let salts = [json!("pepper-of-ann"), json!("pepper-of-bob"), Value::Null, json!("é".repeat(256))];
        assert_eq!(salts.clone().map(is_cached), [false; 4], "{route}");
        assert_eq!(salts.map(is_cached), [true; 4], "{route}");
        for wrong in [json!(""), json!("pepper-of-".repeat(26)), json!(7)] {
            daemon.post(route, body(wrong)).refused(400, &["`cache_salt`", "1 to 256 characters"]);
        }
    }
    home.assert_keeps_secret(&["pepper-of"]);
}
