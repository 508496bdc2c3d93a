//! Chat and plain completions, whole or streamed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use enginery_runtime::{Event, Finish, Refusal, Request, Ticket};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::request::{self, Options};
use super::wire::{Choice, Completion, Said, Usage, Words};
use super::{Engine, WAITED};
use crate::http::Rejection;
use crate::supervisor::Served;
use crate::{child, host};

pub async fn chat(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    let arrived = arrival(&engine, &headers);
    let (model, prompt, options) = engine.read(body, request::chat).await?;
    Reply::start(&engine, true, model, prompt, &options, arrived)?.send(&options).await
}

pub async fn complete(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Rejection> {
    let arrived = arrival(&engine, &headers);
    let (model, prompt, options) = engine.read(body, request::completion).await?;
    Reply::start(&engine, false, model, prompt, &options, arrived)?.send(&options).await
}

/// When the request reached the gateway; `None` where there is none to tell.
fn arrival(engine: &Engine, headers: &HeaderMap) -> Option<Instant> {
    let waited = headers.get(WAITED).filter(|_| engine.models.is_none())?.to_str().ok()?.parse().ok()?;
    Instant::now().checked_sub(Duration::from_micros(waited))
}

/// Times a reply as the scheduler gives it, so that a slow client does not count.
fn stopwatch(arrived: Option<Instant>) -> impl FnMut(&Event) + Send {
    let mut first = None;
    move |event| {
        let first = *first.get_or_insert_with(Instant::now);
        if let (Event::Done(_, usage), Some(arrived)) = (event, arrived) {
            child::send(&Served {
                prompt_tokens: usage.prompt,
                completion_tokens: usage.completion,
                first_token_seconds: (first - arrived).as_secs_f64(),
                decode_seconds: first.elapsed().as_secs_f64(),
            });
        }
    }
}

/// A reply under way. It is dropped when the client leaves, which frees its slot.
struct Reply {
    chat: bool,
    blank: Completion,
    /// A chat reply is a text of its own, so it loses the space that the tokenizer puts before a text.
    strip_space: bool,
    events: UnboundedReceiver<Event>,
    _ticket: Ticket,
}

impl Reply {
    fn start(
        engine: &Engine,
        chat: bool,
        model: String,
        prompt: Vec<u32>,
        options: &Options,
        arrived: Option<Instant>,
    ) -> Result<Self, Rejection> {
        let settings = options.generation()?.over(&engine.defaults);
        let (sender, events) = unbounded_channel();
        let request = Request { prompt, settings, ignore_eos: options.ignore_eos };
        let mut time = stopwatch(arrived);
        let sink = move |event| {
            time(&event);
            drop(sender.send(event));
        };
        let ticket = engine.server()?.submit(request, Box::new(sink)).map_err(rejection)?;
        let (prefix, object) = match (chat, options.stream) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let blank = Completion {
            id: format!("{prefix}-{:032x}", rand::random::<u128>()),
            object: object.into(),
            created: host::now() / 1000,
            model,
            system_fingerprint: engine.id.clone(),
            choices: Vec::new(),
            usage: None,
        };
        if let Some(user) = &options.user {
            tracing::info!("{} is for the user {:?}", blank.id, &user[..user.floor_char_boundary(200)]);
        }
        let strip_space = chat && engine.text.tokenizer.strips_first_space;
        Ok(Self { chat, blank, strip_space, events, _ticket: ticket })
    }

    async fn next(&mut self) -> Result<Part, Rejection> {
        match self.events.recv().await {
            Some(Event::Text(text)) => {
                let stripped = text.strip_prefix(' ').filter(|_| self.strip_space).map(String::from);
                self.strip_space = false;
                Ok(Part::Text(stripped.unwrap_or(text)))
            }
            Some(Event::Done(finish, usage)) => Ok(Part::End(
                if finish == Finish::Stop { "stop" } else { "length" },
                Usage {
                    prompt_tokens: usage.prompt,
                    completion_tokens: usage.completion,
                    total_tokens: usage.prompt + usage.completion,
                },
            )),
            Some(Event::Failed(problem)) => {
                Err(Rejection::problem(StatusCode::INTERNAL_SERVER_ERROR, problem))
            }
            None => Err(rejection(Refusal::Stopped)),
        }
    }

    fn with(&self, said: Said, finish: Option<&str>) -> Completion {
        let choice = Choice { index: 0, said, logprobs: None, finish_reason: finish.map(String::from) };
        Completion { choices: vec![choice], ..self.blank.clone() }
    }

    async fn send(mut self, options: &Options) -> Result<Response, Rejection> {
        if options.stream {
            return Ok(self.stream(options.includes_usage()));
        }
        let mut text = String::new();
        loop {
            match self.next().await? {
                Part::Text(more) => text.push_str(&more),
                Part::End(finish, usage) => {
                    let said = if self.chat { Said::Message(assistant(text)) } else { Said::Text(text) };
                    return Ok(Json(Completion { usage: Some(usage), ..self.with(said, Some(finish)) })
                        .into_response());
                }
            }
        }
    }

    fn stream(self, with_usage: bool) -> Response {
        let opening =
            self.chat.then(|| json!(self.with(Said::Delta(assistant(String::new())), None)).to_string());
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            let part = reply.next().await;
            let chunk = |content: Option<String>, finish| {
                let said = if reply.chat {
                    Said::Delta(Words { role: None, content })
                } else {
                    Said::Text(content.unwrap_or_default())
                };
                json!(reply.with(said, finish)).to_string()
            };
            Some(match part {
                Ok(Part::Text(text)) => (vec![chunk(Some(text), None)], Some(reply)),
                Ok(Part::End(finish, usage)) => {
                    let usage = with_usage
                        .then(|| json!(Completion { usage: Some(usage), ..reply.blank.clone() }).to_string());
                    (
                        [chunk(None, Some(finish))]
                            .into_iter()
                            .chain(usage)
                            .chain(["[DONE]".into()])
                            .collect(),
                        None,
                    )
                }
                Err(rejection) => (vec![json!(rejection.body).to_string()], None),
            })
        });
        let chunks = stream::iter(opening).chain(rest.flat_map(stream::iter));
        let events = chunks.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }
}

enum Part {
    Text(String),
    End(&'static str, Usage),
}

fn assistant(content: String) -> Words {
    Words { role: Some("assistant".into()), content: Some(content) }
}

fn rejection(refusal: Refusal) -> Rejection {
    let message = refusal.to_string();
    match refusal {
        Refusal::TooLong { .. } => Rejection::invalid(message)
            .code("context_length_exceeded")
            .hint("shorten the prompt, or raise the spec's `target.sequence_length`"),
        Refusal::Invalid { field, .. } => Rejection::invalid(message).param(field),
        Refusal::Busy => Rejection::new(StatusCode::TOO_MANY_REQUESTS, message).hint("try again shortly"),
        Refusal::Stopped => Rejection::new(StatusCode::SERVICE_UNAVAILABLE, message),
    }
}
