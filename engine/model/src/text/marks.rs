//! How models mark their reasoning and their tool calls. The chat template tells which way a model has learnt.

use serde_json::Value;

use crate::exact_json;

#[derive(Clone, Copy)]
pub struct Thoughts {
    pub open: &'static str,
    pub close: &'static str,
}

#[derive(Clone, Copy)]
pub struct Calls {
    /// The first is the template's own.
    pub opens: &'static [&'static str],
    pub close: Option<&'static str>,
    pub layout: Layout,
    /// The key of a call's arguments.
    pub key: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// An object for each call, each with its marks.
    Objects,
    /// One list of all the objects.
    List,
    /// One object, which needs no mark at the start of a reply.
    Bare,
    /// The name, [`ARGUMENTS`], and the arguments.
    Named,
}

pub const ARGUMENTS: &str = "[ARGS]";

impl Thoughts {
    pub fn of(template: &str) -> Option<Self> {
        let all = [Self { open: "<think>", close: "</think>" }, Self { open: "[THINK]", close: "[/THINK]" }];
        all.into_iter().find(|own| template.contains(own.open) || template.contains(own.close))
    }
}

impl Calls {
    pub const BARE: Self = Self { opens: &[], close: None, layout: Layout::Bare, key: "arguments" };

    pub fn of(template: &str) -> Option<Self> {
        let (has, with) =
            (|mark| template.contains(mark), |opens, layout| Self { opens, layout, ..Self::BARE });
        if has("<|tool_call|>") {
            // Granite 3, which often leaves out the bars.
            Some(Self {
                close: Some("</tool_call>"),
                ..with(&["<|tool_call|>", "<tool_call>"], Layout::List)
            })
        } else if has("[TOOL_CALLS]") {
            Some(with(&["[TOOL_CALLS]"], if has(ARGUMENTS) { Layout::Named } else { Layout::List }))
        } else if has("<function=") || has("<arg_key>") {
            // These put XML between Qwen's marks.
            None
        } else if has("<tool_call>") {
            Some(Self { close: Some("</tool_call>"), ..with(&["<tool_call>"], Layout::Objects) })
        } else {
            has("ipython").then_some(Self { key: "parameters", ..with(&["<|python_tag|>"], Layout::Bare) })
        }
    }

    pub fn open(&self) -> &'static str {
        self.opens.first().copied().unwrap_or_default()
    }

    /// Llama 3's templates refuse a turn with several.
    pub fn are_single(&self) -> bool {
        self.layout == Layout::Bare
    }

    /// As the model would have written these calls of OpenAI's.
    pub fn write(&self, calls: &[Value]) -> String {
        let (open, close) = (self.open(), self.close.unwrap_or_default());
        let each = calls.iter().map(|call| {
            let name = &call["function"]["name"];
            let arguments = exact_json::to_string(&call["function"]["arguments"]);
            let object = format!(r#"{{"name": {name}, "{}": {arguments}}}"#, self.key);
            match self.layout {
                Layout::Objects => format!("{open}\n{object}\n{close}"),
                Layout::Named => format!("{open}{}{ARGUMENTS}{arguments}", name.as_str().unwrap_or_default()),
                Layout::List | Layout::Bare => object,
            }
        });
        let each: Vec<String> = each.collect();
        if self.layout == Layout::List { format!("{open}[{}]", each.join(", ")) } else { each.join("\n") }
    }
}
