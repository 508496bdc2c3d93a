//! A request for text in a form that all APIs share, and how it becomes a request to the runtime.

use enginery_base::http::Rejection;
use enginery_model::text::marks::{ReasoningTags, ToolCallFormat};
use enginery_model::text::{Chat, Template, Tokenizer};
use enginery_runtime::{ReasoningBudget, Request};
use serde_json::Value;

use crate::fields::invalid_field;
use crate::markup::{ReplyParser, ReplyShape, build_grammar};
use crate::prompt::{Prompt, PromptBuilder};
use crate::tools::{Tool, ToolChoice, callable_tools};

pub const MAX_MESSAGES: usize = 4096;
const MAX_GRAMMAR_BYTES: usize = 256 << 10;

pub enum PromptInput {
    Chat(Chat),
    Text(String),
    Ids(Vec<u32>),
}

pub struct ClientRequest {
    pub model: String,
    pub input: PromptInput,
    /// The runtime's request, still without its prompt and its grammar.
    pub request: Request,
    /// A JSON Schema for the answer.
    pub format: Option<Value>,
    pub tool_choice: ToolChoice,
    /// Whether the reply may have at most one tool call.
    pub is_one_call: bool,
    /// The most tokens of reasoning.
    pub reasoning_tokens: Option<usize>,
    /// The start of the answer, which the model is to continue.
    pub prefill: String,
    pub stream: bool,
    pub user: Option<String>,
}

/// The runtime's request, and a parser for a reply to it.
pub struct PreparedRequest {
    pub request: Request,
    pub parser: ReplyParser,
}

impl ClientRequest {
    pub fn new(model: String, input: PromptInput) -> Self {
        Self {
            model,
            input,
            request: Request::default(),
            format: None,
            tool_choice: ToolChoice::Auto,
            is_one_call: false,
            reasoning_tokens: None,
            prefill: String::new(),
            stream: false,
            user: None,
        }
    }

    /// Renders and tokenizes the input, which blocks. With `tool_choice: none`, it first removes the chat's tools.
    pub fn build_prompt(&mut self, builder: &PromptBuilder) -> Result<Prompt, Rejection> {
        match &mut self.input {
            PromptInput::Ids(ids) => Ok(builder.ids_prompt(ids.clone())),
            PromptInput::Text(text) => builder.text_prompt(text),
            PromptInput::Chat(chat) => {
                if self.tool_choice == ToolChoice::None {
                    chat.tools = Value::Null;
                }
                builder.chat_prompt(chat, &self.prefill)
            }
        }
    }

    /// Builds the prompt, the grammar and the reply's parser. The call blocks.
    pub fn prepare(&mut self, builder: &PromptBuilder) -> Result<PreparedRequest, Rejection> {
        let prompt = self.build_prompt(builder)?;
        let tokenizer = &builder.text.tokenizer;
        let template = match self.input {
            PromptInput::Chat(_) => builder.text.template.as_ref(),
            PromptInput::Text(_) | PromptInput::Ids(_) => None,
        };
        let shape = self.reply_shape(template, &prompt.text)?;
        let grammar = build_grammar(&shape, tokenizer);
        if let Some(grammar) = &grammar {
            if grammar.0.len() > MAX_GRAMMAR_BYTES {
                return Err(Rejection::invalid("the schemas are larger than the limit of 256 KiB"));
            }
            if !self.prefill.is_empty() {
                let cause = "cannot end with the assistant's if the reply is held to a format or to tools";
                return Err(invalid_field("messages", cause).hint("leave that message out"));
            }
        }
        let request = Request {
            prompt: prompt.ids,
            boundaries: prompt.boundaries,
            next_turn_start: prompt.next_turn_start,
            preamble_length: prompt.preamble_length,
            is_chat: template.is_some(),
            grammar,
            visible_special_tokens: shape.tag_tokens(tokenizer),
            reasoning_budget: self.reasoning_budget(&shape, tokenizer)?,
            ..self.request.clone()
        };
        // A chat reply is a text of its own, so it loses the space that the tokenizer puts before a text.
        let strips_space = template.is_some() && tokenizer.strips_first_space && self.prefill.is_empty();
        Ok(PreparedRequest { request, parser: ReplyParser::new(shape, strips_space) })
    }

    fn reply_shape(
        &mut self,
        template: Option<&Template>,
        prompt_text: &str,
    ) -> Result<ReplyShape, Rejection> {
        let definitions = match &self.input {
            PromptInput::Chat(Chat { tools: Value::Array(definitions), .. }) => definitions.as_slice(),
            _ => &[],
        };
        let tools = callable_tools(definitions, &self.tool_choice)?;
        let names_a_tool = matches!(self.tool_choice, ToolChoice::Named(_));
        let must_call = names_a_tool || self.tool_choice == ToolChoice::Required;
        let call_syntax = match template {
            Some(template) if !tools.is_empty() => {
                Some(find_call_syntax(template, &tools, prompt_text, must_call)?)
            }
            _ => None,
        };
        let reasoning_tags = template.and_then(|template| ReasoningTags::detect(&template.source));
        Ok(ReplyShape {
            starts_in_reasoning: reasoning_tags
                .is_some_and(|tags| prompt_text.trim_end().ends_with(tags.open)),
            is_one_call: self.is_one_call
                || names_a_tool
                || call_syntax.is_some_and(|syntax| syntax.allows_only_one_call()),
            format: self.format.take(),
            reasoning_tags,
            call_syntax,
            tools,
            must_call,
        })
    }

    /// Returns the limit on the tokens of reasoning. Enforcing one needs a model whose reasoning tags are single
    /// tokens. Any other model is taken not to reason, so only a budget of 0 is accepted for it.
    fn reasoning_budget(
        &self,
        shape: &ReplyShape,
        tokenizer: &Tokenizer,
    ) -> Result<Option<ReasoningBudget>, Rejection> {
        let Some(tokens) = self.reasoning_tokens else { return Ok(None) };
        match shape.reasoning_tags.and_then(|tags| tokenizer.id(tags.open).zip(tokenizer.id(tags.close))) {
            Some((open, close)) => {
                let open = if shape.starts_in_reasoning { None } else { Some(open) };
                Ok(Some(ReasoningBudget { tokens, open, close }))
            }
            None if tokens == 0 => Ok(None),
            None => Err(invalid_field("thinking", "needs a model that reasons").hint("leave it out")),
        }
    }
}

/// How the model writes a call. If that is unknown, a call that is required can still be enforced as bare JSON.
fn find_call_syntax(
    template: &Template,
    tools: &[Tool],
    prompt_text: &str,
    must_call: bool,
) -> Result<ToolCallFormat, Rejection> {
    let prompt_has_tools =
        template.tools_source.contains("tools") && tools.iter().all(|tool| prompt_text.contains(&tool.name));
    if !prompt_has_tools {
        let hint = "set the spec's `model.chat_template` to one that writes them, or use `response_format`";
        return Err(invalid_field("tools", "has no place in this model's chat template").hint(hint));
    }
    match ToolCallFormat::detect(&template.tools_source) {
        Some(syntax) => Ok(syntax),
        None if must_call => Ok(ToolCallFormat::BARE),
        None => {
            let cause = "cannot be left to this model: its way to write a call is not known";
            Err(invalid_field("tools", cause).hint("require a call with `tool_choice`"))
        }
    }
}
