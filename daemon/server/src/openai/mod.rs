//! OpenAI's chat and plain completions, whole or streamed.

pub mod messages;
pub mod request;
pub mod wire;

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response, sse};
use enginery_base::clock;
use enginery_base::http::Rejection;
use enginery_runtime::{Finish, Scored};
use serde::Serialize;
use serde_json::json;

use self::wire::{Call, Choice, Completion, Function, Logprobs, Said, Words};
use crate::ask::Input;
use crate::reply::{Heard, Reply};
use crate::{Engine, markup};

pub async fn chat(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    answer(engine, headers, body, true).await
}

pub async fn complete(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    answer(engine, headers, body, false).await
}

async fn answer(
    engine: Arc<Engine>,
    headers: HeaderMap,
    body: Body,
    is_chat: bool,
) -> Result<Response, Rejection> {
    let arrived = Instant::now();
    let start = move |engine, body: &[u8]| {
        let (ask, with_usage) = request::generation(body, is_chat)?;
        Ok((
            Reply::start(engine, &headers, arrived, ask, if is_chat { "chatcmpl-" } else { "cmpl-" })?,
            with_usage,
        ))
    };
    let (mut reply, with_usage) = engine.read(body, start).await?;
    let blank = Completion {
        id: reply.id.clone(),
        object: match (is_chat, reply.ask.stream) {
            (true, true) => "chat.completion.chunk".into(),
            (true, false) => "chat.completion".into(),
            (false, _) => "text_completion".into(),
        },
        created: clock::now() / 1000,
        model: reply.ask.model.clone(),
        system_fingerprint: reply.engine.id.clone(),
        choices: Vec::new(),
        usage: None,
    };
    let mut writer = Writer { is_chat, places: vec![(0, 0); reply.readers.len()] };
    let mut choices = writer.opening(&reply);
    if reply.ask.stream {
        let chunk = move |choices, usage| data(Completion { choices, usage, ..blank.clone() });
        let opening = choices.into_iter().map(|choice| chunk(vec![choice], None)).collect();
        return Ok(reply.stream(opening, move |reply, heard| match heard {
            Ok(Heard::End(usage)) => {
                let usage = with_usage.then(|| chunk(Vec::new(), Some(usage.into())));
                usage.into_iter().chain([sse::Event::default().data("[DONE]")]).collect()
            }
            Ok(heard) => {
                writer.deltas(reply, heard).into_iter().map(|choice| chunk(vec![choice], None)).collect()
            }
            Err(rejection) => vec![data(rejection.body)],
        }));
    }
    choices.extend((choices.len()..reply.readers.len()).map(|index| writer.blank(index)));
    loop {
        match reply.next().await? {
            Heard::End(usage) => {
                let choices = choices.into_iter().map(Choice::whole).collect();
                return Ok(Json(Completion { choices, usage: Some(usage.into()), ..blank }).into_response());
            }
            heard => writer.deltas(&reply, heard).into_iter().for_each(|delta| {
                let index = delta.index;
                choices[index].add(delta);
            }),
        }
    }
}

fn data(value: impl Serialize) -> sse::Event {
    sse::Event::default().data(json!(value).to_string())
}

/// Makes a stream's choices. A whole reply is their sum.
struct Writer {
    is_chat: bool,
    /// For each choice, its calls so far, and the characters of its tokens.
    places: Vec<(usize, usize)>,
}

impl Writer {
    fn blank(&self, index: usize) -> Choice {
        let said = if self.is_chat { Said::Delta(Words::default()) } else { Said::Text(String::new()) };
        Choice { index, said, logprobs: None, finish_reason: None }
    }

    fn opening(&mut self, reply: &Reply) -> Vec<Choice> {
        let pieces = || reply.prompt.iter().filter_map(|id| reply.engine.text.tokenizer.piece(*id));
        let said = match (&reply.ask.input, reply.ask.request.echo) {
            (Input::Chat(_), _) => Said::Delta(Words {
                role: Some("assistant".into()),
                content: Some(String::new()),
                ..Words::default()
            }),
            (_, false) => return Vec::new(),
            (Input::Text(text), true) => Said::Text(text.clone()),
            (Input::Ids(_), true) => Said::Text(
                String::from_utf8_lossy(&pieces().flat_map(|piece| piece.bytes.clone()).collect::<Vec<_>>())
                    .into(),
            ),
        };
        (0..self.places.len()).map(|index| Choice { said: said.clone(), ..self.blank(index) }).collect()
    }

    fn deltas(&mut self, reply: &Reply, heard: Heard) -> Vec<Choice> {
        let (index, said, scored, finish) = match heard {
            Heard::End(_) => return Vec::new(),
            Heard::Part { choice, said, scored, finish } => (choice, said, scored, finish),
            Heard::Prompt(scores) => {
                let first = Scored { token: reply.prompt[0], logprob: f32::NAN, likeliest: Vec::new() };
                let scores = [vec![first], scores].concat();
                let each = (0..self.places.len()).map(|index| Choice {
                    logprobs: Some(self.logprobs(reply, index, &scores)),
                    ..self.blank(index)
                });
                return each.collect();
            }
        };
        let mut deltas: Vec<Choice> = said
            .into_iter()
            .map(|said| Choice { said: self.said(reply, index, said), ..self.blank(index) })
            .collect();
        if let Some(scored) = scored {
            let last = deltas.pop().unwrap_or_else(|| self.blank(index));
            deltas.push(Choice { logprobs: Some(self.logprobs(reply, index, &[scored])), ..last });
        }
        deltas.extend(finish.map(|finish| {
            let reason = match finish {
                Finish::Length => "length",
                _ if reply.readers[index].has_called() => "tool_calls",
                _ => "stop",
            };
            Choice { finish_reason: Some(reason.into()), ..self.blank(index) }
        }));
        deltas
    }

    fn said(&mut self, reply: &Reply, index: usize, said: markup::Said) -> Said {
        let (calls, blank) = (&mut self.places[index].0, Words::default());
        Said::Delta(match said {
            markup::Said::Text(text) if !self.is_chat => return Said::Text(text),
            markup::Said::Text(text) => Words { content: Some(text), ..blank },
            markup::Said::Reasoning(text) => Words { reasoning_content: Some(text), ..blank },
            markup::Said::Call(name) => {
                let id = reply.readers[index].shape.calls.map(|calls| markup::call_id(calls, "call"));
                let function = Function { name: Some(name), arguments: String::new() };
                *calls += 1;
                Words {
                    tool_calls: vec![Call {
                        index: Some(*calls - 1),
                        id,
                        kind: Some("function".into()),
                        function,
                    }],
                    ..blank
                }
            }
            markup::Said::Arguments(arguments) => {
                let function = Function { name: None, arguments };
                Words {
                    tool_calls: vec![Call { index: Some(*calls - 1), id: None, kind: None, function }],
                    ..blank
                }
            }
        })
    }

    fn logprobs(&mut self, reply: &Reply, index: usize, scores: &[Scored]) -> Logprobs {
        let tokenizer = &reply.engine.text.tokenizer;
        if self.is_chat {
            Logprobs::of_chat(tokenizer, scores)
        } else {
            Logprobs::plain(tokenizer, scores, &mut self.places[index].1)
        }
    }
}
