//! Rewrites a chat for a template that would leave out, or refuse, some of its messages.
//!
//! A template says nothing when it skips a message, so each way to write the chat is tried by a rendering in which the
//! messages carry tags. The first way that shows all tags is taken. The ways that change the chat least are tried
//! first.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::fit::TemplateFit;
use super::messages::{content, has_calls, has_role};
use crate::digest;
use crate::text::Chat;

/// This stands between the texts of messages that become one.
const SEPARATOR: &str = "\n\n";
/// This tells the model that a user's message holds a tool's result.
const RESULT_LABEL: &str = "Tool result:\n";
/// Mistral's templates insist on ids of this length.
const SHORT_ID_LENGTH: usize = 9;
/// The forms of system messages, in the order in which they are tried.
const SYSTEM_FORMS: [SystemForm; 6] = [
    SystemForm::AsSent,
    SystemForm::Joined,
    SystemForm::LaterAsUser,
    SystemForm::AllFirst,
    SystemForm::AllAsUser,
    SystemForm::AllFirstAsUser,
];

/// The forms in which the template itself writes the calls, in the order in which they are tried.
const NATIVE_CALL_FORMS: [CallForm; 5] =
    [CallForm::AsSent, CallForm::Apart, CallForm::ApartWithNull, CallForm::Gathered, CallForm::OneByOne];

/// One way to rewrite a chat. The default leaves it as it was sent.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ChatRewrite {
    system: SystemForm,
    calls: CallForm,
    /// Tools' results become the user's messages.
    results_as_user: bool,
    /// Calls' ids get the form that Mistral's templates insist on, as a chat may have begun with another model.
    short_ids: bool,
}

/// What becomes of system messages.
#[derive(Clone, Copy, Default, PartialEq)]
enum SystemForm {
    #[default]
    AsSent,
    /// System messages in a row become one.
    Joined,
    /// The system messages that start the chat become one. Each later one becomes a user's text in its place.
    LaterAsUser,
    /// All become one, at the start. This form is tried late, since a new system message then changes the whole
    /// prompt's prefix.
    AllFirst,
    /// Each becomes the user's text in its place.
    AllAsUser,
    /// All become the user's text at the start, for a template that accepts no user's message after a tool's result.
    AllFirstAsUser,
}

/// What becomes of an assistant's message with tool calls.
#[derive(Clone, Copy, Default, PartialEq)]
enum CallForm {
    #[default]
    AsSent,
    /// An assistant's text and its calls become two messages.
    Apart,
    /// Likewise, and the message with the calls has null as its content.
    ApartWithNull,
    /// This is for a template that accepts only one text of the assistant for each message of the user. A text that
    /// comes with calls is moved into the assistant's next text, so only the last text becomes a message of its own.
    Gathered,
    /// Each call becomes a message of its own, which its result follows.
    OneByOne,
    /// Calls are written into their message's text, as the model would write them.
    AsText,
}

impl ChatRewrite {
    /// Finds the first rewrite for which `attempt` succeeds. `attempt` must accept any subset of the chat's messages.
    ///
    /// The form of calls and results is chosen first, without the system messages, so that the numbers of attempts
    /// add up and do not multiply.
    pub fn search<T>(
        messages: &[Value],
        mut attempt: impl FnMut(Self, &[Value]) -> Option<T>,
    ) -> Option<(Self, T)> {
        let mut for_tools = Self::default();
        if messages.iter().any(|message| has_calls(message) || has_role(message, "tool")) {
            let turns: Vec<Value> =
                messages.iter().filter(|message| !has_role(message, "system")).cloned().collect();
            let last_resort = Self { calls: CallForm::AsText, results_as_user: true, ..Self::default() };
            let working =
                Self::tool_rewrites().into_iter().find(|rewrite| attempt(*rewrite, &turns).is_some());
            for_tools = working.unwrap_or(last_resort);
        }
        let has_system = messages.iter().any(|message| has_role(message, "system"));
        let system_forms: &[SystemForm] = if has_system { &SYSTEM_FORMS } else { &[SystemForm::AsSent] };
        for &system in system_forms {
            let rewrite = Self { system, ..for_tools };
            if let Some(result) = attempt(rewrite, messages) {
                return Some((rewrite, result));
            }
        }
        None
    }

    /// The rewrites of calls and results, in the order in which they are tried.
    fn tool_rewrites() -> Vec<Self> {
        let mut rewrites = Vec::new();
        for short_ids in [false, true] {
            for calls in NATIVE_CALL_FORMS {
                rewrites.push(Self { calls, short_ids, ..Self::default() });
            }
        }
        rewrites.push(Self { calls: CallForm::AsText, ..Self::default() });
        rewrites.push(Self { results_as_user: true, ..Self::default() });
        rewrites
    }

    /// Rewrites `messages`, and returns them with the tools and variables of `chat`.
    pub fn apply(&self, chat: &Chat, messages: &[Value], fit: &TemplateFit) -> Chat {
        let mut messages = messages.to_vec();
        fit.before_rewrite(&chat.tools, &mut messages);
        if matches!(self.system, SystemForm::AllFirst | SystemForm::AllFirstAsUser) {
            messages.sort_by_key(|message| !has_role(message, "system"));
        }
        if self.calls == CallForm::Gathered {
            gather_texts(&mut messages);
        }
        if self.calls == CallForm::OneByOne {
            messages = one_call_per_message(messages);
        }
        if self.short_ids {
            for message in &mut messages {
                shorten_ids(message);
            }
        }
        let mut rewritten = RewrittenChat::default();
        for message in messages {
            if has_role(&message, "system") {
                self.add_system(message, &mut rewritten);
            } else if has_role(&message, "tool") && self.results_as_user {
                rewritten.add_as_user(&format!("{RESULT_LABEL}{}", content(&message)));
            } else if has_calls(&message) {
                self.add_calls(message, fit, &mut rewritten);
            } else {
                rewritten.add(message);
            }
        }
        fit.after_rewrite(&mut rewritten.messages);
        let tools = if fit.describes_tools { Value::Null } else { chat.tools.clone() };
        let variables = chat.variables.clone();
        Chat {
            messages: rewritten.messages.into(),
            tools,
            generation_prompt: chat.generation_prompt,
            variables,
        }
    }

    fn add_system(&self, message: Value, rewritten: &mut RewrittenChat) {
        let is_first = rewritten.messages.iter().all(|earlier| has_role(earlier, "system"));
        match self.system {
            SystemForm::AsSent => rewritten.add(message),
            SystemForm::Joined | SystemForm::AllFirst => rewritten.join(message),
            SystemForm::LaterAsUser if is_first => rewritten.join(message),
            SystemForm::LaterAsUser | SystemForm::AllAsUser | SystemForm::AllFirstAsUser => {
                rewritten.add_as_user(content(&message))
            }
        }
    }

    fn add_calls(&self, mut message: Value, fit: &TemplateFit, rewritten: &mut RewrittenChat) {
        match self.calls {
            CallForm::AsSent => {}
            CallForm::Apart | CallForm::ApartWithNull | CallForm::Gathered | CallForm::OneByOne => {
                if !content(&message).trim().is_empty() {
                    rewritten.add(json!({ "role": message["role"], "content": content(&message) }));
                }
                message["content"] =
                    if self.calls == CallForm::ApartWithNull { Value::Null } else { "".into() };
            }
            CallForm::AsText => {
                let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
                let calls = calls.as_ref().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
                message["content"] = format!("{}{}", content(&message), fit.calls().write(calls)).into();
            }
        }
        rewritten.add(message);
    }
}

/// Splits each message with several calls, and puts each call's result right after it.
fn one_call_per_message(messages: Vec<Value>) -> Vec<Value> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls").map(Value::take) else {
            split.push(message);
            continue;
        };
        let mut results =
            VecDeque::from_iter(std::iter::from_fn(|| messages.next_if(|next| has_role(next, "tool"))));
        for call in calls {
            let own_result = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            message["tool_calls"] = json!([call]);
            split.push(std::mem::replace(&mut message, json!({ "role": "assistant", "content": "" })));
            split.extend(own_result.and_then(|index| results.remove(index)));
        }
        split.extend(results);
    }
    split
}

fn shorten_ids(message: &mut Value) {
    if let Some(id) = message.get_mut("tool_call_id") {
        shorten_id(id);
    }
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(id) = call.get_mut("id") {
            shorten_id(id);
        }
    }
}

/// A digest gives a call and its result the same id, and the same one in each turn of the chat.
fn shorten_id(id: &mut Value) {
    if let Value::String(text) = id
        && text.len() != SHORT_ID_LENGTH
    {
        *text = digest::of_bytes(text.as_bytes())[..SHORT_ID_LENGTH].into();
    }
}

/// Moves each text beside calls to the start of the assistant's next text, unless the user speaks in between.
fn gather_texts(messages: &mut [Value]) {
    let mut earlier: Option<usize> = None;
    for index in 0..messages.len() {
        if has_role(&messages[index], "user") {
            earlier = None;
        } else if has_role(&messages[index], "assistant") && !content(&messages[index]).trim().is_empty() {
            if let Some(earlier) = earlier
                && let Value::String(text) = std::mem::replace(&mut messages[earlier]["content"], "".into())
            {
                messages[index]["content"] = (text + SEPARATOR + content(&messages[index])).into();
            }
            earlier = has_calls(&messages[index]).then_some(index);
        }
    }
}

/// The messages of a chat as it is rewritten. Many templates want the user and the assistant to take turns, so a
/// text that becomes the user's joins the user's messages beside it.
#[derive(Default)]
struct RewrittenChat {
    messages: Vec<Value>,
    /// Whether the last message ends with a text that was not the user's at first.
    ends_with_other_role: bool,
}

impl RewrittenChat {
    fn add(&mut self, message: Value) {
        if self.ends_with_other_role && has_role(&message, "user") {
            self.join(message);
        } else {
            self.messages.push(message);
        }
        self.ends_with_other_role = false;
    }

    fn add_as_user(&mut self, text: &str) {
        self.join(json!({ "role": "user", "content": text }));
        self.ends_with_other_role = true;
    }

    /// Appends the message to the last one if they have the same role, and otherwise adds it.
    fn join(&mut self, message: Value) {
        self.ends_with_other_role = false;
        let Some(last) = self.messages.last_mut().filter(|last| last["role"] == message["role"]) else {
            return self.messages.push(message);
        };
        if let Value::String(text) = &mut last["content"] {
            text.push_str(SEPARATOR);
            text.push_str(content(&message));
        }
        if last.get("name").is_none()
            && let Some(name) = message.get("name")
        {
            last["name"] = name.clone();
        }
    }
}
