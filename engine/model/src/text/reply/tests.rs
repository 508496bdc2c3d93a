use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;
use crate::Files;
use crate::text::{ChatFormat, Template, ToolSupport};

/// A template that lists the tools, and writes an assistant's message as `turn` says.
fn format_with(turn: &str, response_template: &Value) -> ChatFormat {
    let source = format!(
        "{{{{ tools | tojson }}}}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{% if m.role == 'assistant' %}}{turn}\
         {{% else %}}{{{{ m.content }}}}{{% endif %}}<|stop|>{{% endfor %}}\
         {{% if add_generation_prompt %}}<|assistant|>{{% endif %}}"
    );
    let template = Template::load(&Files::default(), Some(&source), &BTreeMap::new()).unwrap().unwrap();
    ChatFormat::probe(&template, response_template, &["<|stop|>".into()])
}

/// A template that writes no calls, and has these marks in a comment.
fn mentioning(marks: &str) -> ChatFormat {
    format_with(&format!("{{# {marks} #}}{{{{ m.content }}}}"), &Value::Null)
}

fn xml() -> ChatFormat {
    let turn = "{{ m.content }}{% for call in m.tool_calls or [] %}<call>\n<function={{ call.function.name }}>\n\
        {% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n\
        {{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</call>{% endfor %}";
    format_with(turn, &Value::Null)
}

fn channels() -> ChatFormat {
    let turn = "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}\
        {% if m.tool_calls %}{% set call = m.tool_calls[0].function %} to=functions.{{ call.name }}\
        <|channel|>commentary json<|message|>{{ call.arguments | tojson }}\
        {% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}";
    format_with(turn, &Value::Null)
}

fn parser(format: &ChatFormat) -> ReplyParser {
    let properties = json!({
        "in": { "type": "string" },
        "days": { "type": "integer" },
        "note": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "at": { "$ref": "#/$defs/hours" },
        "odd: key": { "type": "boolean" },
    });
    let parameters = json!({ "properties": properties, "$defs": { "hours": { "type": "array" } } });
    let tools = vec![Tool::new("rain", parameters), Tool::new("rain_all", json!({}))];
    ReplyParser::new(ReplyShape { tools, ..ReplyShape::after_prompt(format.syntax.clone(), "") }, false)
}

/// The result has reasoning in capitals, and `@` before a call.
fn show(segments: Vec<Segment>) -> String {
    let show = |segment| match segment {
        Segment::Reasoning(text) => text.to_uppercase().replace(' ', "_"),
        Segment::Call(name) => format!("@{name}"),
        Segment::Text(text) | Segment::Arguments(text) => text,
    };
    segments.into_iter().map(show).collect()
}

/// Parses a reply, and checks that every size of chunk gives the same result.
fn parse(format: &ChatFormat, reply: &str) -> String {
    let parsed = show(parser(format).push(reply, true));
    let characters: Vec<char> = reply.chars().collect();
    for chunk_size in 1..characters.len() {
        let mut parser = parser(format);
        let mut segments = Vec::new();
        for chunk in characters.chunks(chunk_size) {
            segments.extend(parser.push(&String::from_iter(chunk), false));
        }
        segments.extend(parser.push("", true));
        assert_eq!(show(segments), parsed, "in chunks of {chunk_size}");
    }
    parsed
}

#[test]
fn a_template_that_writes_no_calls_is_known_by_its_marks() {
    let call = r#"{"name": "rain", "arguments": {"in": "Tromsø \"}", "at": [1]}}"#;
    let expected = r#"@rain{"in": "Tromsø \"}", "at": [1]}"#;
    let hermes = format!("Look.\n<tool_call>\n{call}\n</tool_call>\n<tool_call>\n{call}\n</tool_call>\n");
    assert_eq!(parse(&mentioning("<tool_call>"), &hermes), format!("Look.{expected}{expected}"));
    let granite = mentioning("<|tool_call|>");
    assert_eq!(parse(&granite, &format!("<|tool_call|>[{call}, {call}]")), expected.repeat(2));
    assert_eq!(parse(&granite, &format!("<tool_call>[{call}]</tool_call>")), expected);
    let with_id = r#"[TOOL_CALLS] [{"name": "rain", "arguments": {}, "id": "7"}]"#;
    assert_eq!(parse(&mentioning("[TOOL_CALLS]"), with_id), "@rain{}");
    let named = "[TOOL_CALLS]rain[ARGS]{}[TOOL_CALLS]rain_all[ARGS]{}";
    assert_eq!(parse(&mentioning("[TOOL_CALLS][ARGS]"), named), "@rain{}@rain_all{}");
    assert_eq!(parse(&mentioning("ipython"), &call.replace("arguments", "parameters")), expected);
}

#[test]
fn a_model_s_slips_in_a_json_call_are_forgiven() {
    let hermes = mentioning("<tool_call>");
    for reply in [
        r#"<tool_call>{"name":"rain","arguments":{"days":1}}"#,
        r#"<tool_call>[{"name": "rain", "arguments": {"days":1}}]</tool_call>"#,
        r#"<tool_call>{"name": "rain", "arguments": {"days":1}</tool_call>"#,
        r#"<tool_call>{"arguments": {"days": 1}, "name": "rain"}</tool_call>"#,
        r#"<tool_call>{"name": "rain", "arguments": "{\"days\":1}"}</tool_call>"#,
    ] {
        assert_eq!(parse(&hermes, reply), r#"@rain{"days":1}"#, "{reply}");
    }
    let reply = r#"<|python_tag|>{"type": "function", "name": "rain"}"#;
    assert_eq!(parse(&mentioning("ipython"), reply), "@rain{}");
    assert_eq!(parse(&hermes, r#"<tool_call>{"name": "rain"}</tool_call> Done."#), "@rain{}Done.");
}

#[test]
fn calls_are_written_as_they_are_read() {
    let call = json!({ "function": { "name": "rain", "arguments": { "in": "O\"slo\n", "days": 2 } } });
    let marks = [
        "",
        "<|tool_call|>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|tool_list_start|>",
        "<|tool_call_argument_begin|>",
    ];
    for format in marks.map(mentioning).into_iter().chain([xml()]) {
        let written = format.syntax.calls.as_ref().unwrap().write(&[call.clone(), call.clone()]);
        let expected = Call { name: "rain".into(), arguments: call["function"]["arguments"].clone() };
        assert_eq!(parser(&format).parse_whole(&written).calls, [expected.clone(), expected], "{written}");
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for reply in [
        "a <tool_c b ",
        "Use <tool_call> for that.",
        r#"<tool_call>{"name": "snow", "arguments": {}}"#,
        "<tool_call> {\"na",
    ] {
        assert_eq!(parse(&mentioning("<tool_call>"), reply), reply);
    }
    for reply in [r#" {"name": "Ada"} is JSON"#, r#"Say {"name": "rain", "parameters": {}}"#] {
        assert_eq!(parse(&mentioning("ipython"), reply), reply);
    }
    assert_eq!(parse(&xml(), "<call>\n<function=snow>"), "<call>\n<function=snow>");
}

#[test]
fn reasoning_is_kept_apart() {
    let thinker = mentioning("</think> <tool_call>");
    assert_eq!(parse(&thinker, "<think>\nso it is\n</think>\n\nYes, it is."), "SO_IT_ISYes, it is.");
    assert_eq!(parse(&thinker, "<think>\n\n</think>\n\nNo <think></think>"), "No <think></think>");
    assert_eq!(parse(&thinker, "<think>a <tool_call> </thi"), "A_<TOOL_CALL>_</THI");
    assert_eq!(parse(&thinker, " <thin"), " <thin");
    assert_eq!(parse(&mentioning(""), "<think>a</think>"), "<think>a</think>");
}

/// A call of `rain` in XML, with these keys and texts.
fn xml_call(arguments: &[(&str, &str)]) -> String {
    let elements = arguments.iter().map(|(key, text)| format!("<parameter={key}>\n{text}\n</parameter>\n"));
    format!("<call>\n<function=rain>\n{}</function>\n</call>", elements.collect::<String>())
}

#[test]
fn arguments_in_xml_get_the_types_of_their_schema() {
    for (key, text, expected) in [
        ("in", "42", r#""42""#),
        ("in", "\n  a </parameter> b\n", r#""\n  a </parameter> b\n""#),
        ("in", "", r#""""#),
        ("days", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("days", "many", r#""many""#),
        ("note", "None", "null"),
        ("note", "[1]", r#""[1]""#),
        ("at", "[1, 'it\\'s', {'a': (True,)}]", r#"[1, "it's", {"a": [true]}]"#),
        ("odd: key", "False", "false"),
        ("unknown", "1.5", "1.5"),
        ("unknown", "\"quoted\"", r#""\"quoted\"""#),
    ] {
        assert_eq!(parse(&xml(), &xml_call(&[(key, text)])), format!("@rain{{\"{key}\": {expected}}}"));
    }
    assert_eq!(parse(&xml(), &format!("Well.\n{}", xml_call(&[]))), "Well.@rain{}");
}

#[test]
fn a_string_is_streamed_and_a_cut_call_stays_unfinished() {
    let mut parser = parser(&xml());
    let start = "<call>\n<function=rain>\n<parameter=in>\nOs\"l";
    assert_eq!(show(parser.push(start, false)), r#"@rain{"in": "Os\"l"#);
    assert_eq!(show(parser.push("o\n</parameter>\n", true)), "o\"");
    assert!(!parser.has_called());
}

#[test]
fn python_s_escapes_are_decoded() {
    let reply =
        r#"<|tool_call_start|>[rain(in='a\n\'\ud83d\ude42\d\\', days=2), rain_all()]<|tool_call_end|>"#;
    let expected = r#"@rain{"in": "a\n'🙂\\d\\", "days": 2}@rain_all{}"#;
    assert_eq!(parse(&mentioning("<|tool_list_start|>"), reply), expected);
}

#[test]
fn channels_are_read_in_the_order_that_gpt_oss_writes_and_their_marks_never_show() {
    let analysis = "<|channel|>analysis<|message|>so<|end|><|start|>assistant";
    for (rest, expected) in [
        ("<|channel|>final<|message|>Yes.", "SOYes."),
        ("<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{}", "SO@rain{}"),
        ("<|channel|>analysis to=functions.rain code<|message|>{}", "SO@rain{}"),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.rain<|channel|>commentary\
             <|message|>{}",
            "SOWait.@rain{}",
        ),
        ("<|channel|>analysis<|message|>too<|end|><|start|>", "SOTOO"),
        ("<|channel|>fin", "SO"),
    ] {
        assert_eq!(parse(&channels(), &format!("{analysis}{rest}")), expected);
    }
}

#[test]
fn the_answer_is_found_after_the_reasoning_and_its_markup() {
    let shape = ReplyShape::after_prompt(channels().syntax, "");
    let mut finder = AnswerFinder::new(&shape).unwrap();
    finder.push("<|channel|>analysis<|message|>so");
    assert!(finder.is_in_reasoning());
    finder.push("<|end|><|start|>assistant<|channel|>final");
    assert!(!finder.is_in_reasoning() && !finder.has_found_answer());
    finder.push("<|message|>\nYes");
    assert!(finder.has_found_answer());
    assert_eq!(finder.pending_bytes(), "Yes".len());
}

#[test]
fn a_checkpoint_s_response_template_gives_the_syntax_that_its_chat_template_does_not_show() {
    let thoughts = json!({ "open": "<|muse|>", "close_pattern": r"\s*<\|mused\|>" });
    let named = json!({ "type": "function", "function": { "name": "{name}", "arguments": "{content}" } });
    for (calls, reply) in [
        (
            json!({
                "open_pattern": r"\s*<do (?P<name>\w+)>", "close": "</do>", "repeats": true, "transform": named,
                "content": "xml-inline", "content_args": { "tag_pattern": r"<a (?P<key>\w+)>(?P<value>.*?)</a>" },
            }),
            "<do rain><a in>Oslo</a><a days>2</a></do>",
        ),
        (
            json!({
                "open_pattern": r"<do>(?:call:)?(?P<name>\w+)", "close": "</do>", "repeats": true, "transform": named,
                "content": "json", "content_args": { "unquoted_keys": true, "string_delims": [["<q>", "<q>"]] },
            }),
            "<do>rain{in:<q>Oslo<q>,days:2}</do>",
        ),
        (
            json!({
                "open": "<do>", "close": ["</do>", "<|stop|>"], "content": "json", "transform_each": true,
                "transform": { "function": { "name": "{tool}", "arguments": "{input}" } },
            }),
            r#"<do>[{"tool": "rain", "input": {"in": "Oslo", "days": 2}}]</do>"#,
        ),
        (
            json!({ "open": "<do>", "close": "</do>", "content": "python-call-list" }),
            "<do>[rain(in='Oslo', days=2)]</do>",
        ),
    ] {
        let fields = json!({ "thinking": thoughts, "tool_calls": calls, "content": { "close": "<|stop|>" } });
        let format = format_with("{{ m.content }}", &json!({ "fields": fields }));
        assert_eq!(format.capabilities().tools, ToolSupport::Native, "{reply}");
        let expected = r#"SOWell.@rain{"in": "Oslo", "days": 2}"#;
        assert_eq!(parse(&format, &format!("<|muse|>so<|mused|>Well.{reply}")), expected);
    }
    let fields = json!({ "tool_calls": { "open_pattern": "(?=<do>)", "content": "json" }, "mood": {} });
    let format = format_with("{{ m.content }}", &json!({ "fields": fields }));
    assert_eq!(format.unread_response_fields, ["tool_calls", "mood"]);
    assert_eq!(format.capabilities().tools, ToolSupport::Described);
}
