//! A request for text in a form that all APIs share, and how it becomes a request to the runtime.

use enginery_base::http::Rejection;
use enginery_model::text::marks::{ReasoningTags, ToolCallFormat};
use enginery_model::text::{Template, Tokenizer};
use enginery_runtime::{Generation, Grammar, ReasoningBudget, Request};
use serde_json::Value;

use crate::conversation::Conversation;
use crate::fields::invalid_field;
use crate::markup::{ReplyParser, ReplyShape, build_grammar};
use crate::prompt::{Prompt, PromptBuilder};
use crate::tools::{Tool, ToolChoice, callable_tools};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;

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
        let mut prompt = builder.chat_prompt(&conversation.to_chat(), &conversation.prefill);
        // A template may refuse an effort that it does not know, and the effort only advises.
        if prompt.is_err() && conversation.reasoning.effort.take().is_some() {
            prompt = builder.chat_prompt(&conversation.to_chat(), &conversation.prefill);
        }
        Ok(vec![prompt?])
    }

    /// Builds the prompts, the grammar and the reply's parser. The call blocks. `defaults` are the spec's settings.
    pub fn prepare(
        &mut self,
        builder: &PromptBuilder,
        defaults: &Generation,
    ) -> Result<PreparedRequest, Rejection> {
        let prompts = self.build_prompts(builder)?;
        let tokenizer = &builder.text.tokenizer;
        let template = match self.input {
            PromptInput::Chat(_) => builder.text.template.as_ref(),
            PromptInput::Raw(_) => None,
        };
        let has_prefill = self.conversation().is_some_and(|conversation| !conversation.prefill.is_empty());
        let shape = self.reply_shape(template, &prompts[0].text)?;
        let grammar = build_grammar(&shape, tokenizer);
        if let Some(grammar) = &grammar {
            self.check_grammar(grammar, has_prefill)?;
        }
        let shared = Request {
            settings: self.request.settings.clone().with_defaults(defaults),
            is_chat: template.is_some(),
            grammar,
            visible_special_tokens: shape.tag_tokens(tokenizer),
            reasoning_budget: self.reasoning_budget(&shape, tokenizer),
            ..self.request.clone()
        };
        let requests = prompts.into_iter().map(|prompt| prompt.into_request(shared.clone())).collect();
        // A chat reply is a text of its own, so it loses the space that the tokenizer puts before a text.
        let strips_space = template.is_some() && tokenizer.strips_first_space && !has_prefill;
        Ok(PreparedRequest { requests, parser: ReplyParser::new(shape, strips_space) })
    }

    fn check_grammar(&self, grammar: &Grammar, has_prefill: bool) -> Result<(), Rejection> {
        if grammar.0.len() > MAX_GRAMMAR_BYTES {
            return Err(Rejection::invalid("the schemas are larger than the limit of 256 KiB"));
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
        template: Option<&Template>,
        prompt_text: &str,
    ) -> Result<ReplyShape, Rejection> {
        let definitions = self.conversation().map_or(&[][..], |conversation| &conversation.tools);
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
    /// tokens. Any other model is taken not to reason.
    fn reasoning_budget(&self, shape: &ReplyShape, tokenizer: &Tokenizer) -> Option<ReasoningBudget> {
        let tokens = self.conversation()?.reasoning.max_tokens()?;
        let tags = shape.reasoning_tags?;
        let open = tokenizer.id(tags.open)?;
        let close = tokenizer.id(tags.close)?;
        Some(ReasoningBudget {
            tokens,
            open: if shape.starts_in_reasoning { None } else { Some(open) },
            close,
        })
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
