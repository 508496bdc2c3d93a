//! The grammar of a reply whose shape is enforced. Users' text enters it only as JSON.

use enginery_model::text::marks::{ARGUMENTS, ToolCallFormat, ToolCallLayout};
use enginery_model::text::{PieceKind, Tokenizer};
use enginery_runtime::Grammar;
use serde_json::{Value, json};

use super::shape::ReplyShape;
use crate::tools::Tool;

const ANY_TEXT: &str = r"/(?s:.*)/";
/// Text that does not start like a JSON object, and so cannot be taken for a bare call.
const TEXT_WITHOUT_BRACE: &str = r"/\s*[^{\s](?s:.*)/";

/// Collects a grammar's rules. Its methods return expressions in Lark.
struct GrammarBuilder<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
}

/// The grammar for a reply of this shape, or `None` if the model may write what it likes.
pub fn build_grammar(shape: &ReplyShape, tokenizer: &Tokenizer) -> Option<Grammar> {
    let allows_text = !shape.must_call && shape.format.is_none();
    if allows_text && !shape.tools.iter().any(|tool| tool.is_strict) {
        return None;
    }
    let mut builder = GrammarBuilder { tokenizer, rules: Vec::new() };
    let mut answers = Vec::new();
    if !shape.must_call
        && let Some(schema) = &shape.format
    {
        answers.push(builder.json(schema));
    }
    if let Some(syntax) = shape.call_syntax {
        let calls = builder.calls(shape, syntax);
        if syntax.layout == ToolCallLayout::Bare {
            answers.push(calls);
            if allows_text {
                answers.push(TEXT_WITHOUT_BRACE.into());
            }
        } else if allows_text {
            for open in syntax.opens {
                answers.push(format!("{} {calls}", builder.text_until(open)));
            }
            answers.push("TEXT".into());
        } else {
            answers.push(format!("{} {calls}", builder.tag(syntax.open())));
        }
    }
    let mut reasoning = String::new();
    if let Some(tags) = shape.reasoning_tags {
        reasoning = format!(r"{} /\s{{1,4}}/?", builder.text_until(tags.close));
        if !shape.starts_in_reasoning {
            reasoning = format!("({} {reasoning})?", builder.tag(tags.open));
        }
    }
    let start = format!("start: {reasoning} ({})", answers.join(" | "));
    Some(Grammar(format!("{start}\nTEXT: {ANY_TEXT}\n{}", builder.rules.join("\n"))))
}

impl GrammarBuilder<'_> {
    /// Adds a rule, and returns its name.
    fn rule(&mut self, options: &str, body: String) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}"));
        name
    }

    /// Matches JSON of this schema. White space is limited, or a confused model could fill the context with it.
    fn json(&mut self, schema: &Value) -> String {
        let mut schema = schema.clone();
        schema["x-guidance"] =
            json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        self.rule("", format!("%json {schema}"))
    }

    fn special_token(&self, tag: &str) -> Option<String> {
        let id = self.tokenizer.id(tag)?;
        let is_special = self.tokenizer.piece(id)?.kind == PieceKind::Special;
        if is_special { Some(format!("<[{id}]>")) } else { None }
    }

    /// Matches a tag, as a special token if it is one, and otherwise as text.
    fn tag(&self, tag: &str) -> String {
        self.special_token(tag).unwrap_or_else(|| json!(tag).to_string())
    }

    /// Matches any text, and then the tag.
    fn text_until(&mut self, tag: &str) -> String {
        match self.special_token(tag) {
            Some(token) => format!("TEXT? {token}"),
            None => self.rule("[lazy]", format!("TEXT {}", json!(tag))),
        }
    }

    /// Matches one call of this tool, without the tags around it.
    fn call(&mut self, tool: &Tool, syntax: ToolCallFormat) -> String {
        let arguments = self.json(&arguments_schema(tool));
        let name = json!(tool.name);
        if syntax.layout == ToolCallLayout::Named {
            return format!("{name} {} {arguments}", self.tag(ARGUMENTS));
        }
        let object_start = json!(format!(r#"{{"name": {name}, "{}": "#, syntax.arguments_key));
        format!(r#"{object_start} {arguments} "}}""#)
    }

    /// Matches all calls of a reply, starting after the first opening tag.
    fn calls(&mut self, shape: &ReplyShape, syntax: ToolCallFormat) -> String {
        let alternatives: Vec<String> = shape.tools.iter().map(|tool| self.call(tool, syntax)).collect();
        let call = self.rule("", alternatives.join(" | "));
        let open = self.tag(syntax.open());
        let repeated = |next: String| if shape.is_one_call { String::new() } else { format!("({next})*") };
        match (syntax.layout, syntax.close) {
            (ToolCallLayout::Bare, _) => call,
            (ToolCallLayout::List, _) => {
                format!(r#"" "? "[" {call} {} "]""#, repeated(format!(r#"", " {call}"#)))
            }
            (_, Some(close)) => {
                let closed_call = format!(r#""\n" {call} "\n" {}"#, self.tag(close));
                format!("{closed_call} {}", repeated(format!(r#""\n" {open} {closed_call}"#)))
            }
            (_, None) => format!("{call} {}", repeated(format!("{open} {call}"))),
        }
    }
}

/// The tool's schema, limited to the arguments that it declares, unless it allows more.
fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters.clone();
    let may_allow_more = ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf"]
        .iter()
        .any(|key| schema.get(key).is_some());
    if !may_allow_more && (schema.get("properties").is_some() || schema == json!({})) {
        schema["additionalProperties"] = false.into();
    }
    schema["type"] = "object".into();
    schema
}
