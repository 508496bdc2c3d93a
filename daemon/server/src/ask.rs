//! What a client asks for, in whichever API, and the runtime's request for it.

use enginery_base::http::Rejection;
use enginery_model::text::Chat;
use enginery_model::text::marks::{Calls, Thoughts};
use enginery_runtime::{Budget, Request};
use serde_json::{Value, json};

use crate::fields::invalid;
use crate::markup::{Reader, Shape, Tool};
use crate::prompt::{Prompt, Prompter};

pub const MAX_MESSAGES: usize = 4096;
const MAX_TOOLS: usize = 128;
const MAX_GRAMMAR_BYTES: usize = 256 << 10;

pub enum Input {
    Chat(Chat),
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Default, PartialEq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

pub struct Ask {
    pub model: String,
    pub input: Input,
    /// As yet without its prompt and its grammar.
    pub request: Request,
    /// A JSON Schema for the answer.
    pub format: Option<Value>,
    pub tool_choice: ToolChoice,
    pub is_one_call: bool,
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
    /// The start of the answer, which the model is to go on with.
    pub opening: String,
    pub stream: bool,
    pub user: Option<String>,
}

impl Ask {
    pub fn new(model: String, input: Input) -> Self {
        let (request, format, tool_choice, is_one_call, budget, opening, stream, user) = Default::default();
        Self { model, input, request, format, tool_choice, is_one_call, budget, opening, stream, user }
    }

    /// Blocking.
    pub fn prompt(&mut self, prompter: &Prompter) -> Result<Prompt, Rejection> {
        match &mut self.input {
            Input::Ids(ids) => Ok(prompter.of_ids(ids.clone())),
            Input::Text(text) => prompter.of_text(text),
            Input::Chat(chat) => {
                if self.tool_choice == ToolChoice::None {
                    chat.tools = Value::Null;
                }
                prompter.of_chat(chat, &self.opening)
            }
        }
    }

    /// Blocking. The request, and what reads a reply to it.
    pub fn prepare(&mut self, prompter: &Prompter) -> Result<(Request, Reader), Rejection> {
        let Prompt { ids: prompt, text: written, boundaries } = self.prompt(prompter)?;
        let (text, tools) = (&prompter.text, self.tools()?);
        let template = text.template.as_ref().filter(|_| matches!(self.input, Input::Chat(_)));
        let is_forced = matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let calls = match template.filter(|_| !tools.is_empty()) {
            Some(template)
                if !tools.iter().all(|tool| written.contains(&tool.name))
                    || !template.tools_source.contains("tools") =>
            {
                let hint =
                    "set the spec's `model.chat_template` to one that writes them, or use `response_format`";
                return Err(invalid("tools", "has no place in this model's chat template").hint(hint));
            }
            Some(template) => Some(
                Calls::of(&template.tools_source).or(is_forced.then_some(Calls::BARE)).ok_or_else(|| {
                    invalid("tools", "cannot be left to this model: its way to write a call is not known")
                        .hint("require a call with `tool_choice`")
                })?,
            ),
            None => None,
        };
        let thoughts = template.and_then(|template| Thoughts::of(&template.source));
        let shape = Shape {
            is_thinking: thoughts.is_some_and(|thoughts| written.trim_end().ends_with(thoughts.open)),
            is_one_call: self.is_one_call
                || calls.is_some_and(|calls| calls.are_single())
                || matches!(self.tool_choice, ToolChoice::Named(_)),
            format: self.format.take(),
            thoughts,
            calls,
            tools,
            is_forced,
        };
        let marks = thoughts.and_then(|own| text.tokenizer.id(own.open).zip(text.tokenizer.id(own.close)));
        let budget = self.budget.filter(|tokens| *tokens > 0 || marks.is_some()).map(|tokens| {
            let (open, close) = marks
                .ok_or_else(|| invalid("thinking", "needs a model that reasons").hint("leave it out"))?;
            Ok::<_, Rejection>(Budget { tokens, open: (!shape.is_thinking).then_some(open), close })
        });
        let grammar = shape.grammar(&text.tokenizer);
        if grammar.as_ref().is_some_and(|grammar| grammar.0.len() > MAX_GRAMMAR_BYTES) {
            return Err(Rejection::invalid("the schemas are larger than the limit of 256 KiB"));
        }
        if grammar.is_some() && !self.opening.is_empty() {
            let cause = "cannot end with the assistant's if the reply is held to a format or to tools";
            return Err(invalid("messages", cause).hint("leave that message out"));
        }
        let (spelled, budget) = (shape.spelled(&text.tokenizer), budget.transpose()?);
        // A chat reply is a text of its own, so it loses the space that the tokenizer puts before a text.
        let strips_space = template.is_some() && text.tokenizer.strips_first_space && self.opening.is_empty();
        Ok((
            Request {
                prompt,
                boundaries,
                is_chat: template.is_some(),
                grammar,
                spelled,
                budget,
                ..self.request.clone()
            },
            Reader::new(shape, strips_space),
        ))
    }

    /// Those that may be called.
    fn tools(&self) -> Result<Vec<Tool>, Rejection> {
        let listed = if let Input::Chat(chat) = &self.input { chat.tools.as_array() } else { None };
        let tools = listed.into_iter().flatten().enumerate().map(|(index, tool)| {
            let (function, is_function) =
                (&tool["function"], tool["type"].is_null() || tool["type"] == "function");
            let name = function["name"].as_str().filter(|name| {
                is_function
                    && (1..=128).contains(&name.len())
                    && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
            });
            let cause = "must be a function whose `name` has 1 to 128 letters, digits, `_`, `-` or `.`";
            Ok(Tool {
                name: name.ok_or_else(|| invalid(&format!("tools[{index}]"), cause))?.into(),
                parameters: match &function["parameters"] {
                    Value::Null => json!({}),
                    schema if schema.is_object() => enginery_model::exact_json::rounded(schema),
                    _ => {
                        return Err(invalid(
                            &format!("tools[{index}]"),
                            "must have an object as `parameters`",
                        ));
                    }
                },
                is_strict: function["strict"] == true,
            })
        });
        let mut tools = tools.collect::<Result<Vec<_>, Rejection>>()?;
        if tools.len() > MAX_TOOLS {
            return Err(invalid("tools", &format!("must hold at most {MAX_TOOLS} tools")));
        }
        if let ToolChoice::Named(name) = &self.tool_choice {
            tools.retain(|tool| tool.name == *name);
        }
        match self.tool_choice {
            ToolChoice::Required if tools.is_empty() => Err(invalid("tool_choice", "needs `tools`")),
            ToolChoice::Named(_) if tools.is_empty() => {
                Err(invalid("tool_choice", "asks for a tool that `tools` does not have"))
            }
            _ => Ok(tools),
        }
    }
}
