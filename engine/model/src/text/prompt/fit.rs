//! Gives messages the keys and forms in which a template reads them, and describes tools for a template that has none.

use std::sync::Arc;

use serde_json::{Value, json};

use super::messages::{content, has_role};
use super::rewrite::ChatRewrite;
use super::trace::TaggedMessages;
use crate::exact_json;
use crate::text::probe::{
    ANSWER, CallEncoding, IDS, INSTRUCTION, NAMES, Prober, REASONING_KEYS, RESULT, THOUGHT, VALUE, question,
};
use crate::text::reply::{CallSyntax, ReplySyntax};
use crate::text::{Chat, TemplateDate};

/// A chat has an assistant's reasoning under this key.
const REASONING_KEY: &str = REASONING_KEYS[0];

#[derive(Clone)]
pub struct TemplateFit {
    syntax: Arc<ReplySyntax>,
    pub describes_tools: bool,
    pub has_system_role: bool,
    /// The rewrite that a chat with system messages, calls and results needed.
    pub(super) usual_rewrite: ChatRewrite,
    encoding: CallEncoding,
    reasoning: ReasoningPlace,
    /// Whether the template refuses an assistant's message that has no key for reasoning.
    needs_reasoning: bool,
    /// Whether the template needs in a result the name of its tool.
    names_results: bool,
}

/// Where a template reads an assistant's earlier reasoning.
#[derive(Clone, Copy, PartialEq)]
enum ReasoningPlace {
    Key(&'static str),
    /// It stands between its tags, at the start of the message's text.
    InText,
}

impl TemplateFit {
    pub(in crate::text) fn probe(
        prober: &Prober,
        syntax: Arc<ReplySyntax>,
        encoding: CallEncoding,
        has_learnt_calls: bool,
    ) -> Self {
        let values = [VALUE.into(), VALUE.into()];
        let tools = Prober::tools(&values);
        let system = json!({ "role": "system", "content": INSTRUCTION });
        let shows = |chat: Chat, word: &str| {
            prober.template.render_chat(&chat, TemplateDate::Fixed).is_ok_and(|text| text.contains(word))
        };
        let with_tools = prober.template.render_probe(prober.chat(json!([question()]), &tools, true));
        let lists_tools = with_tools.is_some_and(|prompt| prompt.contains(NAMES[0]));
        let mut fit = Self {
            describes_tools: !(lists_tools && has_learnt_calls),
            has_system_role: shows(prober.chat(json!([system, question()]), &Value::Null, true), INSTRUCTION),
            encoding,
            needs_reasoning: prober.needs_reasoning,
            ..Self::unchanged(syntax)
        };

        let call = json!({ "role": "assistant", "content": ANSWER, "tool_calls": Prober::calls(&values, 1) });
        let result = json!({ "role": "tool", "tool_call_id": IDS[0], "content": RESULT });
        let answer = json!({ "role": "assistant", "content": ANSWER });
        let chat = prober.chat(Value::Null, &tools, true);
        let render = |fit: &Self, rewrite: ChatRewrite, messages: &[Value]| {
            prober.template.render_chat(&rewrite.apply(&chat, messages, fit), TemplateDate::Fixed).ok()
        };

        let exchange = [question(), call.clone(), result.clone()];
        let with_names = Self { names_results: true, ..fit.clone() };
        let named = render(&with_names, ChatRewrite::default(), &exchange);
        // A template that has more to write around a name takes it as optional, and needs none.
        fit.names_results = match (named, render(&fit, ChatRewrite::default(), &exchange)) {
            (Some(named), Some(unnamed)) => named != unnamed && named.len() <= unnamed.len() + NAMES[0].len(),
            (named, _) => named.is_some(),
        };

        let history = [system.clone(), question(), call, result, answer, system, question()];
        let found = ChatRewrite::search(&history, |rewrite, messages| {
            let tagged = TaggedMessages::new(messages);
            tagged.read(&render(&fit, rewrite, &tagged.messages)?).missing.is_none().then_some(())
        });
        fit.usual_rewrite = found.map(|(rewrite, ())| rewrite).unwrap_or_default();

        let mut reasoned = exchange;
        reasoned[1]["content"] = "".into();
        reasoned[1][REASONING_KEY] = THOUGHT.into();
        let mut places = REASONING_KEYS.map(ReasoningPlace::Key).into_iter().chain([ReasoningPlace::InText]);
        let is_shown = |reasoning: &ReasoningPlace| {
            let candidate = Self { reasoning: *reasoning, ..fit.clone() };
            render(&candidate, fit.usual_rewrite, &reasoned).is_some_and(|prompt| prompt.contains(THOUGHT))
        };
        fit.reasoning = places.find(is_shown).unwrap_or(fit.reasoning);
        fit
    }

    /// A fit that leaves messages and tools as they are.
    pub(super) fn unchanged(syntax: Arc<ReplySyntax>) -> Self {
        Self {
            syntax,
            describes_tools: false,
            has_system_role: true,
            usual_rewrite: ChatRewrite::default(),
            encoding: CallEncoding::default(),
            reasoning: ReasoningPlace::Key(REASONING_KEY),
            needs_reasoning: false,
            names_results: false,
        }
    }

    /// The fit for a server that converts messages for the template by itself.
    pub fn for_vendor(&self) -> Self {
        Self::unchanged(self.syntax.clone())
    }

    pub(super) fn syntax(&self) -> &ReplySyntax {
        &self.syntax
    }

    pub(super) fn calls(&self) -> &CallSyntax {
        self.syntax.calls.as_ref().expect("a chat's format has a syntax of calls")
    }

    /// The first step, while messages still have the roles that they were sent with.
    pub(super) fn before_rewrite(&self, tools: &Value, messages: &mut Vec<Value>) {
        if self.describes_tools && !tools.is_null() {
            self.add_tool_description(tools, messages);
        }
        if self.reasoning == ReasoningPlace::InText {
            // Models learn to see only the reasoning since the user's last message.
            let last_question = messages.iter().rposition(|message| has_role(message, "user")).unwrap_or(0);
            for message in messages[..last_question].iter_mut().filter_map(Value::as_object_mut) {
                message.shift_remove(REASONING_KEY);
            }
        }
    }

    pub(super) fn after_rewrite(&self, messages: &mut [Value]) {
        if self.names_results {
            name_results(messages);
        }
        for message in messages.iter_mut().filter(|message| has_role(message, "assistant")) {
            self.place_reasoning(message);
        }
        self.encoding.apply(messages);
    }

    fn place_reasoning(&self, message: &mut Value) {
        let reasoning = message[REASONING_KEY].as_str().unwrap_or_default().to_owned();
        if reasoning.is_empty() && !self.needs_reasoning {
            return;
        }
        match (self.reasoning, self.syntax.reasoning.first()) {
            (ReasoningPlace::Key(key), _) => message[key] = reasoning.into(),
            (ReasoningPlace::InText, Some(tags)) if tags.is_pair_of_tags() => {
                message["content"] =
                    format!("{}\n{reasoning}\n{}\n{}", tags.open, tags.close, content(message)).into();
            }
            (ReasoningPlace::InText, _) => {}
        }
    }

    fn add_tool_description(&self, tools: &Value, messages: &mut Vec<Value>) {
        let functions = tools.as_array().into_iter().flatten();
        let lines: Vec<String> = functions.map(|tool| exact_json::to_string(&tool["function"])).collect();
        let example =
            json!({ "function": { "name": "TOOL_NAME", "arguments": { "ARGUMENT_NAME": "VALUE" } } });
        let description = format!(
            "You can call tools. Each of these lines is one tool, with the JSON Schema of its arguments:\n\n{}\n\n\
             To call a tool, write this, with the tool's name and your arguments, and then wait for the result:\n\n{}\n\n\
             If you need no tool, answer as usual.",
            lines.join("\n"),
            self.calls().write(&[example]).trim(),
        );
        match messages.first_mut() {
            Some(first) if has_role(first, "system") => {
                first["content"] = format!("{}\n\n{description}", content(first)).into();
            }
            Some(first) if !self.has_system_role => {
                first["content"] = format!("{description}\n\n{}", content(first)).into();
            }
            _ => messages.insert(0, json!({ "role": "system", "content": description })),
        }
    }
}

/// Gives each result that has no name the name of the tool in its call.
fn name_results(messages: &mut [Value]) {
    let mut latest_calls = Vec::new();
    for message in messages {
        if let Some(calls) = message["tool_calls"].as_array() {
            latest_calls =
                calls.iter().map(|call| (call["id"].clone(), call["function"]["name"].clone())).collect();
        } else if has_role(message, "tool")
            && message.get("name").is_none()
            && let Some((_, name)) = latest_calls.iter().find(|(id, _)| *id == message["tool_call_id"])
        {
            message["name"] = name.clone();
        }
    }
}
