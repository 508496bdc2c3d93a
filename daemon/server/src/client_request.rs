//! A request for text in a form that all APIs share, and how it becomes a request to the runtime.

use enginery_base::http::Rejection;
use enginery_model::text::reply::{AnswerFinder, ReplyParser, ReplyShape};
use enginery_model::text::{ChatFormat, Tokenizer};
use enginery_runtime::{Generation, Grammar, ReasoningBudget, Request};
use serde_json::Value;

use crate::conversation::Conversation;
use crate::fields::invalid_field;
use crate::grammar::build_grammar;
use crate::prompt::{Prompt, PromptBuilder};
use crate::tools::{ToolChoice, callable_tools};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;

pub enum PromptInput {
    Chat(Conversation),
    /// Each of these prompts gets its own replies.
    Raw(Vec<RawPrompt>),
}

/// A prompt that no template renders.
pub enum RawPrompt {
    Text(String),
    Ids(Vec<u32>),
    /// This asks for the text between the two.
    Infill {
        prefix: String,
        suffix: String,
    },
}

impl RawPrompt {
    /// An empty suffix leaves the text a plain prompt.
    pub fn with_suffix(text: String, suffix: &str) -> Self {
        if suffix.is_empty() {
            Self::Text(text)
        } else {
            Self::Infill { prefix: text, suffix: suffix.into() }
        }
    }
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
    pub stream: bool,
    pub user: Option<String>,
}

/// The runtime's request for each prompt, and a parser for a reply to any of them.
pub struct PreparedRequest {
    pub requests: Vec<Request>,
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
            stream: false,
            user: None,
        }
    }

    fn conversation(&self) -> Option<&Conversation> {
        match &self.input {
            PromptInput::Chat(conversation) => Some(conversation),
            PromptInput::Raw(_) => None,
        }
    }

    /// Renders and tokenizes the input, which blocks. With `tool_choice: none`, it first removes the chat's tools.
    pub fn build_prompts(&mut self, builder: &PromptBuilder) -> Result<Vec<Prompt>, Rejection> {
        let conversation = match &mut self.input {
            PromptInput::Raw(prompts) => return prompts.iter().map(|raw| builder.raw_prompt(raw)).collect(),
            PromptInput::Chat(conversation) => conversation,
        };
        if self.tool_choice == ToolChoice::None {
            conversation.tools.clear();
        }
        let chat = conversation.to_chat(builder.text.format());
        Ok(vec![builder.chat_prompt(&chat, &conversation.prefill, self.request.cache_salt.as_ref())?])
    }

    /// Builds the prompts, the grammar and the reply's parser. The call blocks. `defaults` are the spec's settings.
    pub fn prepare(
        &mut self,
        builder: &PromptBuilder,
        defaults: &Generation,
    ) -> Result<PreparedRequest, Rejection> {
        let prompts = self.build_prompts(builder)?;
        let tokenizer = &builder.text.tokenizer;
        let format = match self.input {
            PromptInput::Chat(_) => builder.text.format(),
            PromptInput::Raw(_) => None,
        };
        let has_prefill = self.conversation().is_some_and(|conversation| !conversation.prefill.is_empty());
        let shape = self.reply_shape(format, &prompts[0].text)?;
        let grammar = build_grammar(&shape, tokenizer)?;
        if let Some(grammar) = &grammar {
            self.check_grammar(grammar, has_prefill)?;
        }
        let shared = Request {
            settings: self.request.settings.clone().with_defaults(defaults),
            is_chat: format.is_some(),
            grammar,
            visible_special_tokens: shape.markup_tokens(tokenizer),
            answer_finder: AnswerFinder::new(&shape),
            reasoning_budget: self.reasoning_budget(&shape, tokenizer),
            ..self.request.clone()
        };
        let requests = prompts.into_iter().map(|prompt| prompt.into_request(shared.clone())).collect();
        // A chat reply is a text of its own, so it loses the space that the tokenizer puts before a text.
        let strips_space = format.is_some() && tokenizer.strips_first_space && !has_prefill;
        Ok(PreparedRequest { requests, parser: ReplyParser::new(shape, strips_space) })
    }

    fn check_grammar(&self, grammar: &Grammar, has_prefill: bool) -> Result<(), Rejection> {
        if grammar.0.len() > MAX_GRAMMAR_BYTES {
            return Err(Rejection::invalid("the schemas are larger than the limit of 1 MiB"));
        }
        if has_prefill {
            let cause = "cannot end with the assistant's if the reply is held to a format or to tools";
            return Err(invalid_field("messages", cause).hint("leave that message out"));
        }
        if self.request.min_new_tokens.is_some_and(|count| count > 0) {
            let cause = "cannot apply to a reply that is held to a format or to tools";
            return Err(invalid_field("min_tokens", cause).hint("leave it out"));
        }
        Ok(())
    }

    fn reply_shape(
        &mut self,
        format: Option<&ChatFormat>,
        prompt_text: &str,
    ) -> Result<ReplyShape, Rejection> {
        let definitions = self.conversation().map_or(&[][..], |conversation| &conversation.tools);
        let tools = callable_tools(definitions, &self.tool_choice)?;
        if let Some(tool) = tools.iter().find(|tool| !prompt_text.contains(&tool.name)) {
            let cause =
                format!("has `{}`, which this model's chat template leaves out of this chat", tool.name);
            return Err(invalid_field("tools", &cause)
                .hint("name another template in the spec's `model.chat_template`"));
        }
        let names_a_tool = matches!(self.tool_choice, ToolChoice::Named(_));
        let without_tools = format.map(|format| ReplyShape::after_prompt(format.syntax.clone(), prompt_text));
        Ok(ReplyShape {
            tools,
            must_call: names_a_tool || self.tool_choice == ToolChoice::Required,
            is_one_call: self.is_one_call || names_a_tool,
            format: self.format.take(),
            ..without_tools.unwrap_or_default()
        })
    }

    /// Returns the limit on the tokens of reasoning, if the model can be made to end it.
    fn reasoning_budget(&self, shape: &ReplyShape, tokenizer: &Tokenizer) -> Option<ReasoningBudget> {
        let tokens = self.conversation()?.reasoning.max_tokens()?;
        let markup = shape.reasoning.as_ref()?.close.to_string();
        let close = tokenizer.encode(&markup).ok()?;
        // Tokens that do not spell the markup would be forced again and again.
        (tokenizer.spelling_of(&close).trim_start() == markup).then_some(ReasoningBudget { tokens, close })
    }
}
