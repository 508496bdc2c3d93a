//! What models are known to write although their templates do not show it.
//!
//! Some templates list the tools but leave calls to a message's text, and most leave earlier reasoning out.

use std::sync::LazyLock;

use regex::Regex;

use super::calls::{ArgumentSyntax, CallSyntax};
use super::pattern::Pattern;
use super::syntax::{Enclosure, ReplySyntax, add_alternative};

/// A way to write calls, from which samples are made.
#[derive(Clone, Copy)]
pub(super) struct CallLayout<'a> {
    pub start: &'a str,
    /// One call, in which `⟨arguments⟩` stands for its arguments.
    pub call: &'a str,
    /// It is `None` if a turn has only one call.
    pub separator: Option<&'a str>,
    pub end: &'a str,
    pub arguments: ArgumentLayout<'a>,
}

#[derive(Clone, Copy)]
pub(super) struct ArgumentLayout<'a> {
    pub string: &'a str,
    pub number: &'a str,
    pub separator: &'a str,
}

pub(super) const JSON: ArgumentLayout =
    ArgumentLayout {
        string: r#""⟨key⟩": "⟨text⟩""#, number: r#""⟨key⟩": ⟨text⟩"#, separator: ", "
    };
pub(super) const JSON_CALL: &str = r#"{"name": "⟨name⟩", "arguments": {⟨arguments⟩}}"#;

const HERMES: CallLayout = CallLayout {
    start: "",
    call: "<tool_call>\n{\"name\": \"⟨name⟩\", \"arguments\": {⟨arguments⟩}}\n</tool_call>",
    separator: Some("\n"),
    end: "",
    arguments: JSON,
};
const GRANITE_3: CallLayout =
    CallLayout { start: "<|tool_call|>[", call: JSON_CALL, separator: Some(", "), end: "]", arguments: JSON };
pub(super) const LFM: CallLayout = CallLayout {
    start: "<|tool_call_start|>[",
    call: "⟨name⟩(⟨arguments⟩)",
    separator: Some(", "),
    end: "]<|tool_call_end|>",
    arguments: ArgumentLayout {
        string: r#"⟨key⟩="⟨text⟩""#, number: "⟨key⟩=⟨text⟩", separator: ", "
    },
};
const KIMI: CallLayout = CallLayout {
    start: "<|tool_calls_section_begin|>",
    call: "<|tool_call_begin|>functions.⟨name⟩:⟨index⟩<|tool_call_argument_begin|>{⟨arguments⟩}<|tool_call_end|>",
    separator: Some(""),
    end: "<|tool_calls_section_end|>",
    arguments: JSON,
};
const COMMAND_R: CallLayout = CallLayout {
    start: "Action:\n```json\n[",
    call: r#"{"tool_name": "⟨name⟩", "parameters": {⟨arguments⟩}}"#,
    end: "]\n```",
    ..GRANITE_3
};
const MISTRAL: CallLayout =
    CallLayout { call: "[TOOL_CALLS]⟨name⟩[ARGS]{⟨arguments⟩}", separator: Some(""), ..HERMES };
const LLAMA_3: CallLayout =
    CallLayout {
        call: r#"{"name": "⟨name⟩", "parameters": {⟨arguments⟩}}"#, separator: None, ..HERMES
    };

/// The layouts, each with a text by which its templates are known. The first that fits counts.
const KNOWN_LAYOUTS: [(&str, CallLayout); 9] = [
    ("<|tool_call|>", GRANITE_3),
    ("[ARGS]", MISTRAL),
    ("[TOOL_CALLS]", CallLayout { start: "[TOOL_CALLS][", ..GRANITE_3 }),
    ("<|tool_call_argument_begin|>", KIMI),
    ("<|tool_list_start|>", LFM),
    ("List of tools: [", LFM),
    ("<tool_call>", HERMES),
    ("ipython", LLAMA_3),
    ("title of the tool in the specification", COMMAND_R),
];

/// Tags around reasoning that have no `think` in them, or no closing tag in XML's manner.
const OTHER_REASONING_TAGS: [(&str, &str); 2] =
    [("[THINK]", "[/THINK]"), ("<|inner_prefix|>", "<|inner_suffix|>")];

impl CallLayout<'_> {
    pub fn syntax(&self) -> Option<CallSyntax> {
        let sample = |argument: &str| {
            let call = self.call.replace("⟨arguments⟩", &[argument, argument].join(self.arguments.separator));
            let calls = match self.separator {
                Some(separator) => format!("{call}{separator}{call}"),
                None => call,
            };
            Pattern::new(&format!("{}{calls}{}", self.start, self.end))
        };
        CallSyntax::from_samples(&sample(self.arguments.string), &sample(self.arguments.number))
    }
}

/// The calls of a model whose template writes none, if the template's source tells its family.
pub fn known_calls(source: &str) -> Option<CallSyntax> {
    // These models put XML between the same tags as Hermes.
    if source.contains("<function=") || source.contains("<arg_key>") {
        return None;
    }
    let (_, layout) = KNOWN_LAYOUTS.iter().find(|(mark, _)| source.contains(mark))?;
    layout.syntax()
}

/// The calls that a model is asked to write if it has learnt none. More models have seen these than any others.
pub fn default_calls() -> CallSyntax {
    HERMES.syntax().expect("the layout is complete")
}

impl ReplySyntax {
    /// Adds the reasoning tags that a template's source mentions. An opening tag alone counts only if it is a known one.
    pub(in crate::text) fn add_mentioned_reasoning(&mut self, source: &str) {
        static TAG: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"</([\w:|]{0,32}think[\w:|]{0,32})>|<(think|ifm\|think\w{0,16})>")
                .expect("it is valid")
        });
        const MAX_MENTIONS: usize = 64;
        let mut add = |open: &str, close: &str| {
            self.add_reasoning(Enclosure::new(&Pattern::new(open), &Pattern::new(close)));
        };
        for captures in TAG.captures_iter(source).take(MAX_MENTIONS) {
            let (_, [name]) = captures.extract();
            add(&format!("<{name}>"), &format!("</{name}>"));
        }
        for (open, close) in OTHER_REASONING_TAGS {
            if source.contains(open) || source.contains(close) {
                add(open, close);
            }
        }
    }

    /// Adds the ways in which a model departs from its template.
    pub(in crate::text) fn add_habits(&mut self, source: &str) {
        if source.contains("<response></response>") {
            // Granite 3 wraps an answer that follows reasoning.
            add_alternative(&mut self.answer_opens, Pattern::new("<response>"));
            add_alternative(&mut self.answer_closes, Pattern::new("</response>"));
        }
        if self.answer_opens.iter().any(|open| open.to_string().contains("<|channel|>final")) {
            self.add_harmony_habits();
        }
        let Some(calls) = &mut self.calls else { return };
        if let ArgumentSyntax::Pairs(pairs) = &mut calls.arguments
            && source.contains("<![CDATA[")
        {
            pairs.allow_cdata();
        }
        let opener = calls.openers[0].trimmed().to_string();
        if opener.starts_with("<|tool_call|>") {
            // Granite 3 often leaves out the vertical bars, and then closes the tag too.
            let without_bars = opener.replace("<|tool_call|>", "<tool_call>");
            add_alternative(&mut calls.openers, Pattern::new(&without_bars));
        }
        if opener.starts_with('{') && source.contains("ipython") {
            add_alternative(&mut calls.openers, Pattern::new(&format!("<|python_tag|>{opener}")));
        }
    }

    /// gpt-oss names the tool before or after the channel, and may announce a call in a message for the user.
    fn add_harmony_habits(&mut self) {
        let separator = Pattern::new("<|end|><|start|>assistant");
        self.add_reasoning(Enclosure::new(&Pattern::new("<|channel|>analysis<|message|>"), &separator));
        add_alternative(&mut self.answer_closes, separator);
        for open in ["<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>⟨type⟩<|message|>"]
        {
            add_alternative(&mut self.answer_opens, Pattern::new(open));
        }
        let Some(calls) = &mut self.calls else { return };
        let usual = "<|channel|>commentary to=functions.⟨name⟩ <|constrain|>json<|message|>";
        add_alternative(&mut calls.openers, Pattern::new(usual));
        for header in [" to=functions.⟨name⟩<|channel|>⟨type⟩", "<|channel|>⟨type⟩ to=functions.⟨name⟩"]
        {
            for content_type in ["", " ⟨type⟩", " <|constrain|>⟨type⟩"] {
                calls.loose_openers.push(Pattern::new(&format!("{header}{content_type}<|message|>")));
            }
        }
    }
}
