//! How models mark their reasoning and their tool calls. The chat template tells which way a model has learnt.

use serde_json::Value;

use crate::exact_json;

/// The tags between which a model writes its reasoning.
#[derive(Clone, Copy)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

/// How a model writes its tool calls.
#[derive(Clone, Copy)]
pub struct ToolCallFormat {
    /// The tags that can open a call. The first is the one that the template writes.
    pub opens: &'static [&'static str],
    pub close: Option<&'static str>,
    pub layout: ToolCallLayout,
    /// The key under which a call's JSON has the arguments.
    pub arguments_key: &'static str,
}

/// What stands between the tags of tool calls.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolCallLayout {
    /// Each call is a JSON object between tags of its own.
    Objects,
    /// All calls are one list of JSON objects.
    List,
    /// The call is one JSON object, which needs no tag at the start of a reply.
    Bare,
    /// Each call is the function's name, then [`ARGUMENTS`], and then the arguments.
    Named,
}

/// Mistral's tag between a function's name and its arguments.
pub const ARGUMENTS: &str = "[ARGS]";

impl ReasoningTags {
    /// The tags that a template's source or a prompt uses, if any.
    pub fn detect(text: &str) -> Option<Self> {
        let known =
            [Self { open: "<think>", close: "</think>" }, Self { open: "[THINK]", close: "[/THINK]" }];
        known.into_iter().find(|tags| text.contains(tags.open) || text.contains(tags.close))
    }
}

impl ToolCallFormat {
    /// A JSON object without any tags.
    pub const BARE: Self =
        Self { opens: &[], close: None, layout: ToolCallLayout::Bare, arguments_key: "arguments" };

    /// The format that a template's source teaches, if it is one that can be parsed.
    pub fn detect(template: &str) -> Option<Self> {
        if template.contains("<|tool_call|>") {
            // This is Granite 3, which often leaves out the vertical bars.
            let opens = &["<|tool_call|>", "<tool_call>"];
            Some(Self { opens, close: Some("</tool_call>"), layout: ToolCallLayout::List, ..Self::BARE })
        } else if template.contains("[TOOL_CALLS]") {
            let layout =
                if template.contains(ARGUMENTS) { ToolCallLayout::Named } else { ToolCallLayout::List };
            Some(Self { opens: &["[TOOL_CALLS]"], layout, ..Self::BARE })
        } else if template.contains("<function=") || template.contains("<arg_key>") {
            // These models put XML between Qwen's tags.
            None
        } else if template.contains("<tool_call>") {
            Some(Self {
                opens: &["<tool_call>"],
                close: Some("</tool_call>"),
                layout: ToolCallLayout::Objects,
                ..Self::BARE
            })
        } else if template.contains("ipython") {
            Some(Self { opens: &["<|python_tag|>"], arguments_key: "parameters", ..Self::BARE })
        } else {
            None
        }
    }

    /// The opening tag that the template writes, which may be empty.
    pub fn open(&self) -> &'static str {
        self.opens.first().copied().unwrap_or_default()
    }

    /// Whether a turn can have only one call. Llama 3's templates refuse a turn with several.
    pub fn allows_only_one_call(&self) -> bool {
        self.layout == ToolCallLayout::Bare
    }

    /// Writes calls in OpenAI's format as the model would have written them.
    pub fn write(&self, calls: &[Value]) -> String {
        let texts: Vec<String> = calls.iter().map(|call| self.write_call(call)).collect();
        if self.layout == ToolCallLayout::List {
            format!("{}[{}]", self.open(), texts.join(", "))
        } else {
            texts.join("\n")
        }
    }

    fn write_call(&self, call: &Value) -> String {
        let open = self.open();
        let name = &call["function"]["name"];
        let arguments = exact_json::to_string(&call["function"]["arguments"]);
        let object = format!(r#"{{"name": {name}, "{}": {arguments}}}"#, self.arguments_key);
        match self.layout {
            ToolCallLayout::Objects => format!("{open}\n{object}\n{}", self.close.unwrap_or_default()),
            ToolCallLayout::Named => {
                format!("{open}{}{ARGUMENTS}{arguments}", name.as_str().unwrap_or_default())
            }
            ToolCallLayout::List | ToolCallLayout::Bare => object,
        }
    }
}
