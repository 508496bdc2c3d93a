//! Anthropic's tools.

use std::collections::{HashMap, HashSet};

use enginery_base::http::Rejection;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::turns::{Blocks, ChangedTool, InputBlock, Turn};
use crate::conversation::function_tool;
use crate::fields::invalid_field;
use crate::ignored::IgnoredFields;
use crate::tools::ToolChoice;

#[derive(Clone, Deserialize, JsonSchema)]
pub struct Tool {
    #[serde(default)]
    pub name: String,
    description: Option<String>,
    input_schema: Option<Map<String, Value>>,
    strict: Option<bool>,
    /// A tool of another type than `custom` is defined or run by Anthropic, and is left out.
    r#type: Option<String>,
    #[serde(rename = "cache_control")]
    _cache_control: Option<Value>,
    /// The model sees every tool from the start.
    #[serde(rename = "defer_loading")]
    _defer_loading: Option<bool>,
    /// Arguments are always streamed.
    #[serde(rename = "eager_input_streaming")]
    _eager_input_streaming: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Use")]
pub struct ToolChoiceField {
    /// `auto`, `any`, `tool` or `none`.
    r#type: String,
    name: Option<String>,
    pub disable_parallel_tool_use: Option<bool>,
}

impl ToolChoiceField {
    pub fn to_tool_choice(&self) -> Result<ToolChoice, Rejection> {
        match (self.r#type.as_str(), &self.name) {
            ("auto", None) => Ok(ToolChoice::Auto),
            ("none", None) => Ok(ToolChoice::None),
            ("any", None) => Ok(ToolChoice::Required),
            ("tool", Some(name)) => Ok(ToolChoice::Named(name.clone())),
            _ => Err(invalid_field("tool_choice", "must be `auto`, `any`, `none`, or `tool` with a `name`")),
        }
    }
}

/// The tools that the model has after the additions and removals in the turns, in the format of chat templates.
pub fn offered_tools(
    mut tools: Vec<Tool>,
    turns: &[Turn],
    ignored: &mut IgnoredFields,
) -> Result<Vec<Value>, Rejection> {
    let mut indices: HashMap<String, usize> =
        tools.iter().enumerate().map(|(index, tool)| (tool.name.clone(), index)).collect();
    let mut removed_names = HashSet::new();
    for turn in turns {
        let Blocks::List(blocks) = &turn.content else { continue };
        for block in blocks {
            match block {
                InputBlock::ToolRemoval { tool } => {
                    removed_names.insert(tool.name());
                }
                InputBlock::ToolAddition { tool } => {
                    removed_names.remove(tool.name());
                    let ChangedTool::ToolDefinition { definition } = tool else { continue };
                    let index = *indices.entry(definition.name.clone()).or_insert(tools.len());
                    match tools.get_mut(index) {
                        Some(earlier) => *earlier = definition.clone(),
                        None => tools.push(definition.clone()),
                    }
                }
                _ => {}
            }
        }
    }

    let mut offered = Vec::new();
    for (index, tool) in tools.into_iter().enumerate() {
        if let Some(kind) = tool.r#type.filter(|kind| kind != "custom") {
            ignored.add(&format!("tools[].type={kind}"));
        } else if !removed_names.contains(tool.name.as_str()) {
            let Some(schema) = tool.input_schema else {
                return Err(invalid_field(&format!("tools[{index}].input_schema"), "is missing"));
            };
            offered.push(function_tool(&tool.name, tool.description.as_deref(), schema.into(), tool.strict));
        }
    }
    Ok(offered)
}
