//! How models mark their reasoning and their tool calls. The chat template tells which way a model has learnt.

mod grammar;
mod reader;

use enginery_model::exact_json;
use enginery_model::text::Tokenizer;
pub use reader::{Reader, Said};
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Thoughts {
    pub open: &'static str,
    pub close: &'static str,
}

#[derive(Clone, Copy)]
pub struct Calls {
    /// The first is the template's own.
    opens: &'static [&'static str],
    close: Option<&'static str>,
    layout: Layout,
    /// The key of a call's arguments.
    key: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// An object for each call, each with its marks.
    Objects,
    /// One list of all the objects.
    List,
    /// One object, which needs no mark at the start of a reply.
    Bare,
    /// The name, [`ARGUMENTS`], and the arguments.
    Named,
}

const ARGUMENTS: &str = "[ARGS]";

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Value,
    pub is_strict: bool,
}

/// What a reply may hold.
#[derive(Clone, Default)]
pub struct Shape {
    pub thoughts: Option<Thoughts>,
    /// The prompt has opened the reasoning.
    pub is_thinking: bool,
    pub calls: Option<Calls>,
    pub tools: Vec<Tool>,
    /// The answer must be a call.
    pub is_forced: bool,
    pub is_one_call: bool,
    /// A JSON Schema for an answer that is no call.
    pub format: Option<Value>,
}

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

    fn open(&self) -> &'static str {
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

    /// Mistral's templates refuse any other id than nine letters and digits.
    pub fn id(&self, prefix: &str) -> String {
        let letters = |count| {
            rand::distr::SampleString::sample_string(&rand::distr::Alphanumeric, &mut rand::rng(), count)
        };
        if self.opens == ["[TOOL_CALLS]"] { letters(9) } else { format!("{prefix}_{}", letters(24)) }
    }
}

impl Shape {
    /// The marks that are tokens, which a reply would not show if they are special.
    pub fn spelled(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let thoughts = self.thoughts.iter().flat_map(|own| [own.open, own.close]);
        let calls =
            self.calls.iter().flat_map(|own| own.opens.iter().copied().chain(own.close).chain([ARGUMENTS]));
        thoughts.chain(calls).filter_map(|mark| tokenizer.id(mark)).collect()
    }
}
