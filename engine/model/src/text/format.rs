//! All that is found out about a chat template once, by rendering probes: what it takes, and how its model replies.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Template;
use super::effort::ReasoningControls;
use super::probe::Prober;
use super::prompt::TemplateFit;
use super::reply::{Derivation, ReplySyntax, ResponseTemplate, SampleCalls, default_calls, known_calls};

pub struct ChatFormat {
    /// It always has a syntax of calls.
    pub syntax: Arc<ReplySyntax>,
    pub controls: ReasoningControls,
    pub fit: TemplateFit,
    /// Calls as the template writes them, or else as the model is expected to.
    pub sample_calls: SampleCalls,
    /// The fields of the checkpoint's `response_template` that are not followed.
    pub unread_response_fields: Vec<String>,
}

/// What a model can do in a chat, by its template.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Capabilities {
    pub tools: ToolSupport,
    /// Whether the template knows reasoning, which is then kept apart from the answer.
    pub reasoning: bool,
    /// Whether the template has a role for system messages. Otherwise they become the user's text.
    pub system: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolSupport {
    /// The template lists the tools, and the model calls them as it has learnt to.
    Native,
    /// Enginery describes the tools and the form of a call in the system text.
    Described,
}

impl ChatFormat {
    /// `response_template` is that key of the tokenizer's config, or null. `ends` are the texts that end a reply.
    pub fn probe(template: &Template, response_template: &Value, ends: &[String]) -> Self {
        let controls = ReasoningControls::probe(template);
        let prober = Prober::new(template, controls.variables(Some(true), None));
        let Derivation { mut syntax, encoding, sample } = Derivation::new(&prober, ends);
        let declared = ResponseTemplate::read(response_template, ends);
        declared.add_to(&mut syntax);

        let learnt_calls = syntax.calls.take().or_else(|| known_calls(&template.tools_source));
        let has_learnt_calls = learnt_calls.is_some();
        let calls = learnt_calls.unwrap_or_else(default_calls);
        let sample_calls = sample.unwrap_or_else(|| SampleCalls::written_in(&calls));
        syntax.calls = Some(calls);
        syntax.add_habits(&template.tools_source);

        let syntax = Arc::new(syntax);
        let fit = TemplateFit::probe(&prober, syntax.clone(), encoding, has_learnt_calls);
        Self { syntax, controls, fit, sample_calls, unread_response_fields: declared.unread_fields }
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            tools: if self.fit.describes_tools { ToolSupport::Described } else { ToolSupport::Native },
            reasoning: !self.syntax.reasoning.is_empty(),
            system: self.fit.has_system_role,
        }
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tools = match self.tools {
            ToolSupport::Native => "tools",
            ToolSupport::Described => "tools only as described in the prompt",
        };
        let reasoning = if self.reasoning { "reasoning" } else { "no reasoning" };
        let system = if self.system { "system messages" } else { "system messages as the user's text" };
        write!(f, "{tools}, {reasoning}, {system}")
    }
}
