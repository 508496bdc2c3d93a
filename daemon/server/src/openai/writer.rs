//! Turns a reply's events into the deltas of OpenAI's stream. A reply without a stream is the sum of its deltas.

use enginery_model::text::reply::Segment;
use enginery_runtime::{FinishReason, TokenLogprobs};

use super::request::Endpoint;
use super::wire::{AssistantMessage, Call, ChoiceContent, CompletionChoice, Function, Logprobs};
use crate::client_request::{PromptInput, RawPrompt};
use crate::reply::{ParsedEvent, Reply};

pub struct DeltaWriter {
    endpoint: Endpoint,
    progress: Vec<ChoiceProgress>,
}

/// How much has been written for one choice.
#[derive(Clone, Default)]
struct ChoiceProgress {
    calls: usize,
    characters: usize,
}

impl DeltaWriter {
    pub fn new(endpoint: Endpoint, choices: usize) -> Self {
        Self { endpoint, progress: vec![ChoiceProgress::default(); choices] }
    }

    pub fn empty_delta(&self, index: usize) -> CompletionChoice {
        let content = match self.endpoint {
            Endpoint::Chat => ChoiceContent::Delta(AssistantMessage::default()),
            Endpoint::Plain => ChoiceContent::Text(String::new()),
        };
        CompletionChoice { index, content, logprobs: None, finish_reason: None }
    }

    /// The deltas that come before the first token. Each choice gets a chat's role, or the prompt that it is to echo.
    pub fn opening_deltas(&self, reply: &Reply) -> Vec<CompletionChoice> {
        let mut deltas = Vec::new();
        for index in 0..self.progress.len() {
            let content = match &reply.client_request.input {
                PromptInput::Chat(_) => ChoiceContent::Delta(AssistantMessage {
                    role: Some("assistant".into()),
                    content: Some(String::new()),
                    ..AssistantMessage::default()
                }),
                PromptInput::Raw(_) if !reply.client_request.request.echo => break,
                PromptInput::Raw(prompts) => {
                    ChoiceContent::Text(echo(reply, &prompts[index / reply.choices_per_prompt()]))
                }
            };
            deltas.push(CompletionChoice { content, ..self.empty_delta(index) });
        }
        deltas
    }

    pub fn deltas(&mut self, reply: &Reply, event: ParsedEvent) -> Vec<CompletionChoice> {
        let mut deltas = Vec::new();
        match event {
            ParsedEvent::End(_) => {}
            ParsedEvent::PromptLogprobs { prompt, mut logprobs } => {
                // Nothing precedes the first token, so it has no log-probability. NaN marks that, and is written as
                // null.
                logprobs.insert(
                    0,
                    TokenLogprobs {
                        token: reply.prompts[prompt][0],
                        logprob: f32::NAN,
                        top_logprobs: Vec::new(),
                    },
                );
                let choices = reply.choices_per_prompt();
                for index in prompt * choices..(prompt + 1) * choices {
                    deltas.push(CompletionChoice {
                        logprobs: Some(self.logprobs(reply, index, &logprobs)),
                        ..self.empty_delta(index)
                    });
                }
            }
            ParsedEvent::Token { choice: index, segments, logprobs, finish } => {
                for segment in segments {
                    deltas.push(CompletionChoice {
                        content: self.content(reply, index, segment),
                        ..self.empty_delta(index)
                    });
                }
                if let Some(logprobs) = logprobs {
                    let last = deltas.pop().unwrap_or_else(|| self.empty_delta(index));
                    deltas.push(CompletionChoice {
                        logprobs: Some(self.logprobs(reply, index, &[logprobs])),
                        ..last
                    });
                }
                if let Some(finish) = finish {
                    let reason = match finish {
                        FinishReason::Length => "length",
                        _ if reply.parsers[index].has_called() => "tool_calls",
                        _ => "stop",
                    };
                    deltas.push(CompletionChoice {
                        finish_reason: Some(reason.into()),
                        ..self.empty_delta(index)
                    });
                }
            }
        }
        deltas
    }

    fn content(&mut self, reply: &Reply, index: usize, segment: Segment) -> ChoiceContent {
        let calls = &mut self.progress[index].calls;
        let mut message = AssistantMessage::default();
        match segment {
            Segment::Text(text) if self.endpoint == Endpoint::Plain => return ChoiceContent::Text(text),
            Segment::Text(text) => message.content = Some(text),
            Segment::Reasoning(text) => message.reasoning_content = Some(text),
            Segment::Call(name) => {
                let id = Some(reply.new_call_id("call"));
                let function = Function { name: Some(name), arguments: String::new() };
                message.tool_calls.push(Call {
                    index: Some(*calls),
                    id,
                    kind: Some("function".into()),
                    function,
                });
                *calls += 1;
            }
            Segment::Arguments(arguments) => {
                let function = Function { name: None, arguments };
                message.tool_calls.push(Call { index: Some(*calls - 1), id: None, kind: None, function });
            }
        }
        ChoiceContent::Delta(message)
    }

    fn logprobs(&mut self, reply: &Reply, index: usize, logprobs: &[TokenLogprobs]) -> Logprobs {
        let tokenizer = &reply.engine.text.tokenizer;
        match self.endpoint {
            Endpoint::Chat => Logprobs::for_chat(tokenizer, logprobs),
            Endpoint::Plain => Logprobs::for_plain(tokenizer, logprobs, &mut self.progress[index].characters),
        }
    }
}

fn echo(reply: &Reply, prompt: &RawPrompt) -> String {
    match prompt {
        RawPrompt::Text(text) | RawPrompt::Infill { prefix: text, .. } => text.clone(),
        RawPrompt::Ids(ids) => {
            let pieces = ids.iter().filter_map(|id| reply.engine.text.tokenizer.piece(*id));
            let bytes: Vec<u8> = pieces.flat_map(|piece| piece.bytes.iter().copied()).collect();
            String::from_utf8_lossy(&bytes).into()
        }
    }
}
