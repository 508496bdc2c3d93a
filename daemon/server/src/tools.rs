//! Checks the tools that a request offers to the model.

use enginery_base::http::Rejection;
use enginery_model::exact_json;
use enginery_model::text::reply::Tool;
use serde_json::{Value, json};

use crate::fields::invalid_field;

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;

#[derive(Default, PartialEq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

impl ToolChoice {
    /// Parses OpenAI's word for a choice that names no tool.
    pub fn from_mode(mode: &str) -> Option<Self> {
        match mode {
            "none" => Some(Self::None),
            "auto" => Some(Self::Auto),
            "required" => Some(Self::Required),
            _ => None,
        }
    }
}

/// Checks tools in OpenAI's format, and returns those that `choice` lets the model call.
pub fn callable_tools(definitions: &[Value], choice: &ToolChoice) -> Result<Vec<Tool>, Rejection> {
    let mut tools = Vec::new();
    for (index, definition) in definitions.iter().enumerate() {
        tools.push(parse_tool(definition).map_err(|cause| invalid_field(&format!("tools[{index}]"), cause))?);
    }
    if tools.len() > MAX_TOOLS {
        return Err(invalid_field("tools", &format!("must hold at most {MAX_TOOLS} tools")));
    }
    if let ToolChoice::Named(name) = choice {
        tools.retain(|tool| tool.name == *name);
    }
    match choice {
        ToolChoice::Required if tools.is_empty() => {
            Err(invalid_field("tool_choice", "needs `tools` that the client runs"))
        }
        ToolChoice::Named(_) if tools.is_empty() => Err(invalid_field(
            "tool_choice",
            "asks for a tool that `tools` does not have, or for a hosted one",
        )),
        _ => Ok(tools),
    }
}

fn parse_tool(definition: &Value) -> Result<Tool, &'static str> {
    let is_function = definition["type"].is_null() || definition["type"] == "function";
    let function = &definition["function"];
    let name = function["name"].as_str().unwrap_or_default();
    let has_valid_name = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if !is_function || !has_valid_name {
        return Err("must be a function whose `name` has 1 to 128 letters, digits, `_`, `-` or `.`");
    }
    let parameters = match &function["parameters"] {
        Value::Null => json!({}),
        schema if schema.is_object() => exact_json::rounded(schema),
        _ => return Err("must have an object as `parameters`"),
    };
    Ok(Tool { name: name.into(), parameters, is_strict: function["strict"] == true })
}
