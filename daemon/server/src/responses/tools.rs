//! The tools of `/v1/responses`. The model sees each as a plain function.

use std::collections::{HashMap, HashSet};

use enginery_base::http::Rejection;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::conversation::function_tool;
use crate::fields::{Fields, invalid_field};
use crate::tools::ToolChoice;

/// A custom tool takes free text, which the model gives as this one argument.
pub const CUSTOM_INPUT: &str = "input";

#[derive(Deserialize)]
struct Definition {
    #[serde(rename = "type")]
    _kind: String,
    name: String,
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
    /// Only a custom tool has this.
    format: Option<Value>,
    /// Only a namespace has these.
    #[serde(default)]
    tools: Vec<Map<String, Value>>,
    /// The model sees every tool from the start.
    #[serde(rename = "defer_loading")]
    _defer_loading: Option<bool>,
}

/// What the client calls a tool.
#[derive(Clone)]
pub struct ToolOrigin {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    /// These are in the format of chat templates.
    pub functions: Vec<Value>,
    /// The keys are the names of the functions.
    pub origins: HashMap<String, ToolOrigin>,
}

/// The name under which the model sees a tool.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}__{name}"),
        None => name.into(),
    }
}

impl Tools {
    /// Adds the definitions of a request, or of one of its namespaces. Hosted tools are left out.
    pub fn add_all(
        &mut self,
        definitions: Vec<Map<String, Value>>,
        namespace: Option<&str>,
        path: &str,
        fields: &mut Fields,
    ) -> Result<(), Rejection> {
        for (index, definition) in definitions.into_iter().enumerate() {
            let path = format!("{path}[{index}]");
            let Some(kind) = definition.get("type").and_then(Value::as_str).map(String::from) else {
                return Err(invalid_field(&path, "must have a `type`"));
            };
            match kind.as_str() {
                "function" | "custom" => {
                    let definition = fields.parse_value(definition.into(), &path)?;
                    self.add(definition, namespace, kind == "custom", fields)?;
                }
                "namespace" if namespace.is_none() => {
                    let Definition { name, tools, .. } = fields.parse_value(definition.into(), &path)?;
                    self.add_all(tools, Some(&name), &format!("{path}.tools"), fields)?;
                }
                _ => fields.ignored.add(&format!("{path}.type={kind}")),
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        definition: Definition,
        namespace: Option<&str>,
        is_custom: bool,
        fields: &mut Fields,
    ) -> Result<(), Rejection> {
        let name = flat_name(namespace, &definition.name);
        let mut parameters = json!(definition.parameters);
        if is_custom {
            let mut input = json!({ "type": "string" });
            if let Some(grammar) = definition.format.as_ref().and_then(|format| format["definition"].as_str())
            {
                input["description"] = format!("The text must follow this grammar:\n{grammar}").into();
                // The model is shown the grammar, but is not held to it.
                fields.ignored.add("tools[].format");
            }
            parameters = json!({ "type": "object", "properties": { CUSTOM_INPUT: input }, "required": [CUSTOM_INPUT] });
        }
        let description = definition.description.as_deref();
        self.functions.push(function_tool(&name, description, parameters, definition.strict));

        let origin = ToolOrigin { namespace: namespace.map(String::from), name: definition.name, is_custom };
        if self.origins.insert(name.clone(), origin).is_some() {
            return Err(invalid_field("tools", &format!("has two tools that are called `{name:.200}`")));
        }
        Ok(())
    }

    /// Parses `tool_choice`. If it lists the allowed tools, the others are removed.
    pub fn apply_choice(&mut self, choice: &Value) -> Result<ToolChoice, Rejection> {
        let name_of = |tool: &Value| Some(flat_name(tool["namespace"].as_str(), tool["name"].as_str()?));
        let parsed = match (choice.as_str(), choice["type"].as_str()) {
            (Some(mode), _) => ToolChoice::from_mode(mode),
            (_, Some("function" | "custom")) => name_of(choice).map(ToolChoice::Named),
            (_, Some("allowed_tools")) => {
                let allowed = choice["tools"].as_array().into_iter().flatten().filter_map(name_of);
                let allowed: HashSet<String> = allowed.collect();
                self.functions.retain(|tool| {
                    tool["function"]["name"].as_str().is_some_and(|name| allowed.contains(name))
                });
                choice["mode"].as_str().and_then(ToolChoice::from_mode)
            }
            _ => None,
        };
        parsed.ok_or_else(|| {
            invalid_field(
                "tool_choice",
                "must be `none`, `auto`, `required`, or name function or custom tools",
            )
            .hint("this server runs no hosted tools")
        })
    }
}
