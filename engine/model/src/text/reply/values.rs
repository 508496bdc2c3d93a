//! Gives an argument that was written as text the type that its schema asks for.

use serde_json::Value;

use super::calls::{PairSyntax, ValueKind};
use super::literal::literal_to_json;
use super::pattern::Hole;
use super::schema::Schema;

const MAX_ELEMENT_DEPTH: usize = 32;

/// The JSON of a whole value. One that does not fit its schema is passed on, so that the client can refuse it.
pub fn to_json(text: &str, kind: ValueKind, schema: Schema, pairs: &PairSyntax, quotes: &[String]) -> String {
    let close = &pairs.other_form().close;
    // Where the closing tag repeats the key, a list or an object is further elements, whose tags have the same prefix.
    if kind == ValueKind::Untyped
        && close.has_hole(Hole::Key)
        && let Some((prefix, _)) = close.trimmed().to_string().split_once("</")
    {
        return Elements { prefix, quotes }.to_json(text, schema, 0);
    }
    typed(text, kind, schema, quotes)
}

fn typed(text: &str, kind: ValueKind, schema: Schema, quotes: &[String]) -> String {
    let as_string = Value::from(text).to_string();
    let Some(json) = literal_to_json(text, quotes) else { return as_string };
    let found_type = match json.as_bytes()[0] {
        b'"' => "string",
        b'{' => "object",
        b'[' => "array",
        b't' | b'f' => "boolean",
        b'n' => "null",
        _ => "number",
    };
    let is_meant = match found_type {
        "string" => kind == ValueKind::Literal,
        "null" if kind == ValueKind::Literal => true,
        other => schema.allows(other) || !schema.allows("string"),
    };
    if is_meant { json } else { as_string }
}

/// Reads a value that consists of XML elements.
struct Elements<'a> {
    prefix: &'a str,
    quotes: &'a [String],
}

impl Elements<'_> {
    fn to_json(&self, text: &str, schema: Schema, depth: usize) -> String {
        let may_nest = depth < MAX_ELEMENT_DEPTH && (schema.allows("object") || schema.allows("array"));
        let children = if may_nest { self.children(text) } else { None };
        let Some(children) = children.filter(|children| !children.is_empty() || !schema.allows("string"))
        else {
            return typed(text, ValueKind::Untyped, schema, self.quotes);
        };
        let is_list = schema.allows("array") && children.iter().all(|(key, _)| *key == "item");
        let mut entries = Vec::new();
        for (key, text) in children {
            entries.push(if is_list {
                self.to_json(text, schema.items(), depth + 1)
            } else {
                format!("{}: {}", Value::from(key), self.to_json(text, schema.property(key), depth + 1))
            });
        }
        if is_list { format!("[{}]", entries.join(", ")) } else { format!("{{{}}}", entries.join(", ")) }
    }

    /// The names and contents of the elements of which a text consists.
    fn children<'t>(&self, mut text: &'t str) -> Option<Vec<(&'t str, &'t str)>> {
        let mut children = Vec::new();
        while !text.trim().is_empty() {
            let (key, rest) =
                text.trim_start().strip_prefix(self.prefix)?.strip_prefix('<')?.split_once('>')?;
            let open = format!("{}<{key}>", self.prefix);
            let close = format!("{}</{key}>", self.prefix);
            // An element of the same name within this one has a closing tag of its own.
            let mut inner_opens = rest.match_indices(&open).map(|(offset, _)| offset);
            let mut closes = rest.match_indices(&close).map(|(offset, _)| offset);
            let end = closes.find(|end| inner_opens.next().is_none_or(|start| start > *end))?;
            children.push((key, &rest[..end]));
            text = &rest[end + close.len()..];
        }
        Some(children)
    }
}
