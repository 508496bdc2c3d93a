//! The part of a grammar that holds calls to the model's own syntax and to their tools' schemas.

use enginery_base::http::Rejection;
use enginery_model::text::reply::{
    ArgumentSyntax, CallSyntax, Hole, PairSyntax, Part, Pattern, ReplyShape, Schema, Spelling, Tool,
    ValueKind,
};
use serde_json::{Value, json};

use super::lark::{LarkBuilder, OPTIONAL_SPACE, one_of};
use crate::fields::invalid_field;

pub struct CallRules<'a> {
    /// Each tool's name, with the rule for its arguments.
    tools: Vec<(&'a str, String)>,
    /// What follows the first call's arguments: any further calls, and the end.
    rest: String,
}

impl<'a> CallRules<'a> {
    pub fn new(
        shape: &'a ReplyShape,
        syntax: &CallSyntax,
        lark: &mut LarkBuilder,
    ) -> Result<Self, Rejection> {
        let mut rules = Self { tools: Vec::new(), rest: lark.markup(&syntax.end) };
        for tool in &shape.tools {
            let arguments = match &syntax.arguments {
                ArgumentSyntax::Json => lark.json(arguments_schema(tool)),
                ArgumentSyntax::Pairs(pairs) => pair_arguments(tool, pairs, lark)?,
            };
            rules.tools.push((&tool.name, arguments));
        }
        if let Some(between) = &syntax.between
            && !shape.is_one_call
        {
            // The end stands apart as a call's own, so that the model decides after it whether another call follows.
            let close = between.common_prefix(&syntax.end);
            let next = between.strip_prefix(&close).unwrap_or_default();
            let end = syntax.end.strip_prefix(&close).unwrap_or_default();
            let close = lark.markup(&close);
            rules.rest = format!("{close} ({} {close})* {}", rules.call(&next, lark), lark.markup(&end));
        }
        Ok(rules)
    }

    /// Matches all calls of a reply, from its start or from the end of its reasoning.
    pub fn at_start(&self, opener: &Pattern, lark: &mut LarkBuilder) -> String {
        let space = if opener.leading_space().is_empty() { "" } else { OPTIONAL_SPACE };
        format!("{space} {} {}", self.call(&without_leading_space(opener), lark), self.rest)
    }

    /// Matches any text and then all calls. The opener's first tag commits the model to a call.
    pub fn after_text(&self, opener: &Pattern, lark: &mut LarkBuilder) -> String {
        let opener = without_leading_space(opener);
        let parts = opener.parts();
        let first_hole = parts.iter().position(|part| matches!(part, Part::Hole(_))).unwrap_or(parts.len());
        let length = parts[..first_hole].iter().position(Part::is_tag).map_or(first_hole, |tag| tag + 1);
        let text = lark.text_until(&Pattern::from_parts(&parts[..length]));
        format!("{text} {} {}", self.call(&Pattern::from_parts(&parts[length..]), lark), self.rest)
    }

    /// Matches one call of any tool, from `opener` to the end of its arguments.
    fn call(&self, opener: &Pattern, lark: &mut LarkBuilder) -> String {
        // The markup is translated once for all tools, which takes a pass of the tokenizer.
        let around_names = opener.parts().split(|part| *part == Part::Hole(Hole::Name));
        let around_names: Vec<String> =
            around_names.map(|parts| lark.markup(&Pattern::from_parts(parts))).collect();
        let mut alternatives = Vec::new();
        for (name, arguments) in &self.tools {
            let name = format!(" {} ", json!(name));
            alternatives.push(format!("{name} {} {arguments}", around_names[1..].join(&name)));
        }
        lark.rule(&format!("{} {}", around_names[0], one_of(&alternatives)))
    }
}

pub fn without_leading_space(pattern: &Pattern) -> Pattern {
    let start = usize::from(!pattern.leading_space().is_empty());
    Pattern::from_parts(&pattern.parts()[start..])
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

/// Matches the declared arguments in their order, of which the optional ones may be left out.
fn pair_arguments(tool: &Tool, pairs: &PairSyntax, lark: &mut LarkBuilder) -> Result<String, Rejection> {
    let schema = Schema::new(&tool.parameters);
    if tool.is_strict && schema.is_combination() {
        let cause =
            format!("has a strict `{}` whose arguments as a whole are a choice of schemas", tool.name);
        let hint = "this model writes arguments one by one: list them as `properties`, or leave out `strict`";
        return Err(invalid_field("tools", &cause).hint(hint));
    }
    let required = schema.required();
    let mut keys = schema.keys();
    keys.extend(required.iter().map(|key| key.to_string()));
    let mut seen = std::collections::HashSet::new();
    keys.retain(|key| seen.insert(key.clone()));

    // From the last key to the first: the arguments from here on if none came before, and if one did.
    let separator = lark.markup(&pairs.separator);
    let mut as_first = String::new();
    let mut as_later = String::new();
    for key in keys.iter().rev() {
        let argument = argument(key, schema.property(key), tool, pairs, lark);
        let starting_here = format!("{argument} {as_later}");
        if required.contains(&key.as_str()) {
            as_first = starting_here;
            as_later = lark.rule(&format!("{separator} {argument} {as_later}"));
        } else {
            let body = if as_first.is_empty() {
                format!("({starting_here})?")
            } else {
                one_of(&[starting_here, as_first])
            };
            as_first = lark.rule(&body);
            as_later = lark.rule(&format!("({separator} {argument})? {as_later}"));
        }
    }
    Ok(as_first)
}

fn argument(key: &str, schema: Schema, tool: &Tool, pairs: &PairSyntax, lark: &mut LarkBuilder) -> String {
    // The key is a client's text, so it is kept apart from the markup, where special tokens are looked for.
    let markup = |pattern: &Pattern, lark: &LarkBuilder| {
        let around_keys = pattern.parts().split(|part| *part == Part::Hole(Hole::Key));
        let around_keys: Vec<String> =
            around_keys.map(|parts| lark.markup(&Pattern::from_parts(parts))).collect();
        around_keys.join(&format!(" {} ", json!(key)))
    };
    let string = pairs.string_form();
    let other = pairs.other_form();
    let spelling = if pairs.has_raw_strings() { schema.spelling() } else { Spelling::Json };
    let string_value = match &spelling {
        Spelling::AnyText => {
            // The parser ends a string at its closing tag with or without the white space around that.
            let text = lark.text_until(&string.close.trimmed().with(Hole::Key, key));
            Some(format!("{text} {}", lark.markup(&Pattern::new(string.close.trailing_space()))))
        }
        Spelling::OneOf(texts) => {
            let texts: Vec<String> = texts.iter().map(|text| json!(text).to_string()).collect();
            Some(format!("{} {}", one_of(&texts), markup(&string.close, lark)))
        }
        Spelling::Json => None,
    };
    let other_value = if spelling == Spelling::Json {
        Some(lark.json(with_definitions(schema.value, &tool.parameters)))
    } else if schema.allows("null") && (string.kind != ValueKind::Untyped || spelling != Spelling::AnyText) {
        Some(json!("null").to_string())
    } else {
        None
    };

    let mut alternatives = Vec::new();
    if let Some(value) = string_value {
        alternatives.push(format!("{} {value}", markup(&string.open, lark)));
    }
    if let Some(value) = other_value {
        alternatives.push(format!("{} {value} {}", markup(&other.open, lark), markup(&other.close, lark)));
    }
    lark.rule(&one_of(&alternatives))
}

/// An argument's schema by itself, with the definitions that it may refer to.
fn with_definitions(schema: &Value, root: &Value) -> Value {
    let mut schema = if schema.is_null() { json!({}) } else { schema.clone() };
    if schema.to_string().contains("$ref") {
        for key in ["$defs", "definitions"] {
            if let Some(definitions) = root.get(key) {
                schema[key] = definitions.clone();
            }
        }
    }
    schema
}
