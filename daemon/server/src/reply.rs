//! A reply in progress, in a form that all APIs share. It is dropped when the client leaves, which frees its slots.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use enginery_base::http::Rejection;
use enginery_runtime::{
    FinishReason, ReplyEvent, RequestHandle, SubmitError, TokenLogprobs, Usage, no_token_allowed,
};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{Receiver, channel};

use crate::client_request::{ClientRequest, PreparedRequest};
use crate::engine::Engine;
use crate::fields::user_for_log;
use crate::headers::{self, ADAPTER_HEADER, WAITED_HEADER};
use crate::markup::{ReplyParser, Segment};
use crate::supervised::ReplyStats;

/// A reply may be endless, so a client that falls this many tokens behind loses it. A client without a stream reads
/// nothing before the end, so its reply can be at most this long.
const MAX_UNREAD: usize = 1 << 18;

pub struct Reply {
    pub engine: Arc<Engine>,
    pub id: String,
    pub client_request: ClientRequest,
    pub prompt: Vec<u32>,
    /// There is one parser for each choice.
    pub parsers: Vec<ReplyParser>,
    events: Receiver<ReplyEvent>,
    /// The tokens so far of the first choice. The others are not counted, because a request with several choices has no
    /// endless reply.
    first_choice_tokens: usize,
    /// Dropping this cancels the request in the runtime.
    _handle: RequestHandle,
}

/// An event of the runtime, with its text parsed.
pub enum ParsedEvent {
    PromptLogprobs(Vec<TokenLogprobs>),
    Token {
        choice: usize,
        segments: Vec<Segment>,
        logprobs: Option<TokenLogprobs>,
        finish: Option<FinishReason>,
    },
    End(Usage),
}

impl Reply {
    /// Submits a request to the runtime, which blocks. `arrived` is when this process got the request.
    pub fn start(
        engine: Arc<Engine>,
        headers: &HeaderMap,
        arrived: Instant,
        mut client_request: ClientRequest,
        id_prefix: &str,
    ) -> Result<Self, Rejection> {
        let mut adapter = engine.resolve_model_name(&client_request.model)?;
        let mut arrived_at_gateway = None;
        // Without a gateway, these headers would come from the client, so they are ignored.
        if engine.is_behind_gateway() {
            adapter = headers::parse_number(headers, ADAPTER_HEADER).map(|index| index as usize);
            let waited = headers::parse_number(headers, WAITED_HEADER).map(Duration::from_micros);
            arrived_at_gateway = waited.and_then(|waited| arrived.checked_sub(waited));
        }
        let server = engine.generation_server()?;
        let PreparedRequest { mut request, parser } = client_request.prepare(&engine.prompt_builder)?;
        request.settings = request.settings.with_defaults(&engine.defaults);
        request.adapter = adapter;
        let prompt = request.prompt.clone();
        let choices = request.choices.unwrap_or(1);

        let mut timer = ReplyTimer { arrived_at_gateway, first_event: None };
        let (sender, events) = channel(MAX_UNREAD);
        let sink = move |event| {
            timer.record(&event);
            sender.try_send(event).is_ok()
        };
        let handle = server.submit(request, Box::new(sink)).map_err(to_rejection)?;
        let id = format!("{id_prefix}{:032x}", rand::random::<u128>());
        if let Some(user) = &client_request.user {
            tracing::info!("{id} is for the user {:?}", user_for_log(user));
        }
        let parsers = vec![parser; choices];
        Ok(Self {
            engine,
            id,
            client_request,
            prompt,
            parsers,
            events,
            first_choice_tokens: 0,
            _handle: handle,
        })
    }

    pub async fn next(&mut self) -> Result<ParsedEvent, Rejection> {
        match self.events.recv().await.ok_or_else(|| to_rejection(SubmitError::Stopped))? {
            ReplyEvent::Prompt(logprobs) => Ok(ParsedEvent::PromptLogprobs(logprobs)),
            ReplyEvent::Part(_) if self.first_choice_tokens == MAX_UNREAD && !self.client_request.stream => {
                Err(Rejection::invalid(format!("the reply has not ended in {MAX_UNREAD} tokens"))
                    .hint("send a lower `max_tokens`, or ask for a stream"))
            }
            ReplyEvent::Part(part) => {
                if part.choice == 0 {
                    self.first_choice_tokens += 1;
                }
                let segments = self.parsers[part.choice].push(&part.text, part.finish.is_some());
                Ok(ParsedEvent::Token {
                    choice: part.choice,
                    segments,
                    logprobs: part.logprobs,
                    finish: part.finish,
                })
            }
            ReplyEvent::Done(usage) => Ok(ParsedEvent::End(usage)),
            ReplyEvent::Failed(problem) if problem == no_token_allowed() => {
                Err(Rejection::from_problem(StatusCode::BAD_REQUEST, problem))
            }
            ReplyEvent::Failed(problem) => {
                Err(Rejection::from_problem(StatusCode::INTERNAL_SERVER_ERROR, problem))
            }
        }
    }

    /// Responds with server-sent events: first `opening`, and then what `write` makes of each of the reply's events.
    pub fn stream(
        self,
        opening: Vec<sse::Event>,
        write: impl FnMut(&Self, Result<ParsedEvent, Rejection>) -> Vec<sse::Event> + Send + 'static,
    ) -> Response {
        let rest = stream::unfold(Some((self, write)), async |state| {
            let (mut reply, mut write) = state?;
            let event = reply.next().await;
            let is_last = matches!(event, Ok(ParsedEvent::End(_)) | Err(_));
            let written = write(&reply, event);
            let next_state = if is_last { None } else { Some((reply, write)) };
            Some((written, next_state))
        });
        let events = stream::iter(opening).chain(rest.flat_map(stream::iter));
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
    }
}

/// Times a reply on the scheduler's thread, so that a slow client does not count.
struct ReplyTimer {
    /// This is `None` if there is no gateway to report to.
    arrived_at_gateway: Option<Instant>,
    first_event: Option<Instant>,
}

impl ReplyTimer {
    fn record(&mut self, event: &ReplyEvent) {
        let first_event = *self.first_event.get_or_insert_with(Instant::now);
        if let ReplyEvent::Done(usage) = event
            && let Some(arrived) = self.arrived_at_gateway
        {
            let stats = ReplyStats {
                prompt_tokens: usage.prompt,
                completion_tokens: usage.completion,
                first_token_seconds: (first_event - arrived).as_secs_f64(),
                decode_seconds: if usage.is_beam_search { 0.0 } else { first_event.elapsed().as_secs_f64() },
            };
            stats.publish();
        }
    }
}

fn to_rejection(error: SubmitError) -> Rejection {
    let message = error.to_string();
    match error {
        SubmitError::TooLong { .. } => Rejection::invalid(message)
            .code("context_length_exceeded")
            .hint("shorten the prompt, or raise the spec's `target.sequence_length`"),
        SubmitError::Invalid { field, .. } => Rejection::invalid(message).param(field).hint(match field {
            "max_length" => "send a larger one, or `max_tokens`; if you sent none, it is the spec's default",
            _ => "send a value in that range",
        }),
        SubmitError::Grammar(_) => {
            Rejection::invalid(message).hint("correct that keyword, or take it out of the schema")
        }
        SubmitError::Busy => Rejection::new(StatusCode::TOO_MANY_REQUESTS, message).hint("try again shortly"),
        SubmitError::Stopped => Rejection::new(StatusCode::SERVICE_UNAVAILABLE, message),
    }
}
