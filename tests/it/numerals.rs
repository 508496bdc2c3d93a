//! Numbers keep Python's spelling and arithmetic from a request's JSON to the prompt.

use enginery_model::exact_json;
use enginery_model::text::{Chat, TemplateDate, TemplateDefinition, jinja};
use reqwest::Method;

use crate::support::*;

/// The bodies are written as text, since `serde_json` would round their integers.
#[test]
fn a_template_prints_a_requests_numbers_as_transformers_does() {
    let case = read_json(cases_folder().join("numerals/case.json"));
    let mut model = parrot::new();
    model.edit("tokenizer_config.json", |config| config["chat_template"] = case["template"].clone());
    let home = Home::with(&model, "target: {sequence_length: 8192}\nvalidate: {skip: [generation, speed]}");
    let daemon = home.daemon();
    daemon.ready("tiny");

    let call =
        json!({ "id": "a", "type": "function", "function": { "name": "f", "arguments": case["arguments"] } });
    let body = json!({
        "model": "tiny",
        "messages": [{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "", "tool_calls": [call] }],
        "tools": [{ "type": "function", "function": { "name": "f", "parameters": "SCHEMA" } }],
        "chat_template_kwargs": { "listed": "LISTED" },
    });
    let body = body.to_string().replace("\"SCHEMA\"", text(&case["schema"]));
    let body = body.replace("\"LISTED\"", text(&case["listed"]));
    let found = daemon.send(Method::POST, "/tokenize", body).ok();
    let expected = daemon.post("/tokenize", json!({ "model": "tiny", "prompt": case["text"] })).ok();
    let spell =
        |reply: &Value| -> String { ids(&reply["tokens"]).into_iter().filter_map(char::from_u32).collect() };
    // A plain prompt gets a start token, which this template does not write.
    assert_eq!(spell(&found), spell(&expected).chars().skip(1).collect::<String>());
}

#[test]
fn a_long_integer_in_a_models_call_keeps_its_digits() {
    const NUMBER: &str = "123456789012345678901234567890";
    let call = format!(r#"{{"arguments": {{"n": {NUMBER}}}, "name": "count"}}"#);
    let template = "{{ tools | tojson }}{# <tool_call> #}{{ messages[0].content }}:";
    let home = Home::with(&parrot::scripted(&["<tool_call>", &call, "</tool_call>"], template), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    let body = json!({
        "model": "tiny", "max_tokens": 9, "messages": [{ "role": "user", "content": "Hi" }],
        "tools": [{ "name": "count", "input_schema": { "type": "object" } }],
    });
    let reply = daemon.post_for_text("/v1/messages", body);
    assert_has(reply, &[&format!(r#""input":{{"n":{NUMBER}}}"#)]);
}

/// `variables` is a JSON object, as a client writes it.
fn render(source: &str, variables: &str) -> Result<String, String> {
    let definition = TemplateDefinition { source: source.into(), for_tools: None, named: Default::default() };
    let variables = exact_json::parse(variables).unwrap().as_object().unwrap().clone();
    let render = jinja::compile(&definition).map_err(|problem| problem.message)?;
    render(&Chat { variables, ..Chat::default() }, TemplateDate::Fixed).map_err(|problem| problem.message)
}

#[test]
fn a_template_computes_with_a_requests_numbers_as_transformers_does() {
    for case in list(&expected("computations")["cases"]) {
        let found = render(text(&case["template"]), text(&case["variables"]));
        assert_eq!(found.as_deref(), Ok(text(&case["text"])), "{case}");
    }
}

#[test]
fn an_integer_in_a_template_has_at_most_the_digits_that_python_allows() {
    let variables = |digits: usize| format!(r#"{{"n": {}}}"#, "9".repeat(digits));
    assert_eq!(render("{{ n }}", &variables(4300)), Ok("9".repeat(4300)));
    for (source, digits) in [("{{ n }}", 4301), ("{{ n * n }}", 4000), ("{{ n ** 4000000000 }}", 50)] {
        assert_has(render(source, &variables(digits)).unwrap_err(), &["limit of 4300 digits"]);
    }
}

/// The long integer makes each of a template's operators a filter.
#[test]
#[ignore = "slow"]
fn a_long_integer_changes_nothing_else_under_the_templates_that_come_with_llama_cpp() {
    let folder = std::path::Path::new(&std::env::var("PEER").unwrap()).join("models/templates");
    let chat = r#""bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": true,
        "tools": [{"type": "function", "function": {"name": "f", "description": "g", "parameters":
            {"type": "object", "properties": {"n": {"type": "number", "description": "h", "minimum": 1e-7}}}}}],
        "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls":
            [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"n": 1e-7}}}]},
            {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "b"}]"#;
    let mut rendered = 0;
    for name in names(&folder).iter().filter(|name| name.ends_with(".jinja")) {
        let source = std::fs::read_to_string(folder.join(name)).unwrap();
        let native = render(&source, &format!("{{{chat}}}"));
        let exact = render(&source, &format!(r#"{{{chat}, "unused": {}}}"#, "9".repeat(50)));
        assert!(!native.as_ref().is_err_and(|cause| cause.contains("cannot be read")), "{name}: {native:?}");
        assert_eq!(native.as_ref().ok(), exact.as_ref().ok(), "{name}: {exact:?}");
        assert!(!native.as_ref().is_ok_and(|prompt| prompt.contains("0.0000001")), "{name}: {native:?}");
        rendered += usize::from(native.is_ok());
    }
    assert!(rendered > 60, "{rendered}");
}

/// Printing looks for floats in a value, which must end for any value.
#[test]
fn a_value_without_end_is_refused_when_it_is_printed() {
    let ring = "{% set n = namespace() %}{% set n.a = n %}{{ n }}";
    assert_has(render(ring, "{}").unwrap_err(), &["nested deeper than the limit"]);
    let doubled = "{% set n = namespace(a=[]) %}{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}{{ n.a }}";
    assert_has(render(doubled, "{}").unwrap_err(), &["longer than the limit"]);
}

#[test]
fn a_list_is_never_ordered_wrongly_by_a_long_integer_within_its_items() {
    let variables =
        format!(r#"{{"items": [{{"n": -{}, "name": "b"}}, {{"n": 1, "name": "a"}}]}}"#, "9".repeat(50));
    let by_name = render("{{ items | sort(attribute='name') | map(attribute='name') | join }}", &variables);
    assert_eq!(by_name.unwrap(), "ab");
    for filter in
        ["sort(attribute='n')", "sort(attribute='name,n')", "min(attribute='n')", "max(attribute='n')"]
    {
        let refusal = render(&format!("{{{{ items | {filter} }}}}"), &variables).unwrap_err();
        assert_has(refusal, &["an integer past 128 bits"]);
    }
    assert_has(render("{{ [[items[0].n], [1]] | sort }}", &variables).unwrap_err(), &["a list of numbers"]);
}
