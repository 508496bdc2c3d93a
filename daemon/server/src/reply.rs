//! A reply in progress, in a form that all APIs share. It is dropped when the client leaves, which frees its slots.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use enginery_base::http::Rejection;
use enginery_model::text::reply::{ReplyParser, Segment};
use enginery_runtime::{
    FinishReason, ReplyEvent, RequestHandle, SubmitError, TokenLogprobs, Usage, no_token_allowed,
};
use futures_util::{Stream, StreamExt, stream};
use rand::distr::{Alphanumeric, SampleString};
use tokio::sync::mpsc::{Receiver, channel};

use crate::client_request::{ClientRequest, PreparedRequest};
use crate::engine::Engine;
use crate::fields::user_for_log;
use crate::headers::Arrival;
use crate::supervised::ReplyStats;

/// A reply may be endless, so a client that falls this many tokens behind loses it. A client without a stream reads
/// nothing before the end, so its reply can be at most this long.
const MAX_UNREAD: usize = 1 << 18;

pub struct Reply {
    pub engine: Arc<Engine>,
    pub id: String,
    pub client_request: ClientRequest,
    pub prompts: Vec<Vec<u32>>,
    /// There is one parser for each choice. Each prompt has as many choices, and those of the first come first.
    pub parsers: Vec<ReplyParser>,
    /// Each event comes with the index of its prompt.
    events: Receiver<(usize, ReplyEvent)>,
    /// The tokens so far of each choice.
    choice_tokens: Vec<usize>,
    /// The usage of each prompt whose replies have ended.
    usages: Vec<Usage>,
    /// Dropping these cancels the requests in the runtime.
    _handles: Vec<RequestHandle>,
}

/// An event of the runtime, with its text parsed.
pub enum ParsedEvent {
    PromptLogprobs {
        prompt: usize,
        logprobs: Vec<TokenLogprobs>,
    },
    Token {
        choice: usize,
        segments: Vec<Segment>,
        logprobs: Option<TokenLogprobs>,
        finish: Option<FinishReason>,
    },
    End(Usage),
}

impl Reply {
    /// Submits a request to the runtime, which blocks.
    pub fn start(
        engine: Arc<Engine>,
        arrival: Arrival,
        mut client_request: ClientRequest,
        id_prefix: &str,
    ) -> Result<Self, Rejection> {
        let mut adapter = engine.resolve_model_name(&client_request.model)?;
        let mut arrived_at_gateway = None;
        if engine.is_behind_gateway() {
            adapter = arrival.adapter;
            arrived_at_gateway = arrival.at_gateway;
        }
        let server = engine.generation_server()?;
        let PreparedRequest { requests, parser } =
            client_request.prepare(&engine.prompt_builder, &engine.defaults)?;

        let (sender, events) = channel(MAX_UNREAD);
        let mut prompts = Vec::new();
        let mut handles = Vec::new();
        for (index, mut request) in requests.into_iter().enumerate() {
            request.adapter = adapter;
            prompts.push(request.prompt.clone());
            let mut timer = ReplyTimer { arrived_at_gateway, first_event: None };
            let sender = sender.clone();
            let sink = move |event| {
                timer.record(&event);
                sender.try_send((index, event)).is_ok()
            };
            handles.push(server.submit(request, Box::new(sink)).map_err(to_rejection)?);
        }
        let id = format!("{id_prefix}{:032x}", rand::random::<u128>());
        if let Some(user) = &client_request.user {
            tracing::info!("{id} is for the user {:?}", user_for_log(user));
        }
        let choices = prompts.len() * client_request.request.choices.unwrap_or(1);
        Ok(Self {
            engine,
            id,
            client_request,
            prompts,
            parsers: vec![parser; choices],
            events,
            choice_tokens: vec![0; choices],
            usages: Vec::new(),
            _handles: handles,
        })
    }

    pub fn choices_per_prompt(&self) -> usize {
        self.parsers.len() / self.prompts.len()
    }

    /// A random id for a call. Mistral's templates accept only nine letters and digits, so the ids for such a model get
    /// no prefix.
    pub fn new_call_id(&self, prefix: &str) -> String {
        let random_text = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
        let calls = self.parsers[0].shape.calls();
        let is_mistral = calls.is_some_and(|calls| calls.openers[0].to_string().starts_with("[TOOL_CALLS]"));
        if is_mistral { random_text(9) } else { format!("{prefix}_{}", random_text(24)) }
    }

    /// The tokens of the prompts, and those of the replies up to the latest event.
    pub fn usage_so_far(&self) -> Usage {
        let prompt = self.prompts.iter().map(Vec::len).sum();
        Usage { prompt, completion: self.choice_tokens.iter().sum(), ..Usage::default() }
    }

    pub async fn next(&mut self) -> Result<ParsedEvent, Rejection> {
        loop {
            let (prompt, event) =
                self.events.recv().await.ok_or_else(|| to_rejection(SubmitError::Stopped))?;
            if let Some(parsed) = self.parse(prompt, event)? {
                return Ok(parsed);
            }
        }
    }

    /// Returns `None` for the end of one prompt's replies while those of others go on.
    fn parse(&mut self, prompt: usize, event: ReplyEvent) -> Result<Option<ParsedEvent>, Rejection> {
        match event {
            ReplyEvent::Prompt(logprobs) => Ok(Some(ParsedEvent::PromptLogprobs { prompt, logprobs })),
            ReplyEvent::Part(part) => {
                let choice = prompt * self.choices_per_prompt() + part.choice;
                if self.choice_tokens[choice] == MAX_UNREAD && !self.client_request.stream {
                    return Err(Rejection::invalid(format!(
                        "the reply has not ended in {MAX_UNREAD} tokens"
                    ))
                    .hint("send a lower `max_tokens`, or ask for a stream"));
                }
                self.choice_tokens[choice] += 1;
                let segments = self.parsers[choice].push(&part.text, part.finish.is_some());
                Ok(Some(ParsedEvent::Token {
                    choice,
                    segments,
                    logprobs: part.logprobs,
                    finish: part.finish,
                }))
            }
            ReplyEvent::Done(usage) => {
                self.usages.push(usage);
                if self.usages.len() < self.prompts.len() {
                    return Ok(None);
                }
                Ok(Some(ParsedEvent::End(total_usage(&self.usages))))
            }
            ReplyEvent::Failed(problem) if problem == no_token_allowed() => {
                Err(Rejection::from_problem(StatusCode::BAD_REQUEST, problem))
            }
            ReplyEvent::Failed(problem) => {
                Err(Rejection::from_problem(StatusCode::INTERNAL_SERVER_ERROR, problem))
            }
        }
    }

    /// A stream of what `write` makes of each of the reply's events.
    pub fn map_events<T, F>(self, write: F) -> impl Stream<Item = T>
    where
        F: FnMut(&Self, Result<ParsedEvent, Rejection>) -> Vec<T>,
    {
        let batches = stream::unfold(Some((self, write)), |state| async move {
            let (mut reply, mut write) = state?;
            let event = reply.next().await;
            let is_last = matches!(event, Ok(ParsedEvent::End(_)) | Err(_));
            let written = write(&reply, event);
            let next_state = if is_last { None } else { Some((reply, write)) };
            Some((written, next_state))
        });
        batches.flat_map(stream::iter)
    }
}

pub fn sse_response(events: impl Stream<Item = sse::Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
}

fn total_usage(usages: &[Usage]) -> Usage {
    let mut total = Usage::default();
    for usage in usages {
        total.prompt += usage.prompt;
        total.cached += usage.cached;
        total.completion += usage.completion;
        total.drafted += usage.drafted;
        total.drafts_accepted += usage.drafts_accepted;
    }
    total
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
