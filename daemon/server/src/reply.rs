//! A reply under way, in whichever API. It is dropped when the client leaves, which frees its slots.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use enginery_base::http::Rejection;
use enginery_runtime::{Event, Finish, Refusal, Scored, Ticket, Usage, no_token};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{Receiver, channel};

use crate::ask::Ask;
use crate::markup::{Reader, Said};
use crate::supervised::Served;
use crate::{ADAPTER, Engine, WAITED};

/// A client that falls this many tokens behind loses its reply, which may be endless. Without a stream it reads none.
const MAX_UNREAD: usize = 1 << 18;

pub struct Reply {
    pub engine: Arc<Engine>,
    pub id: String,
    pub ask: Ask,
    pub prompt: Vec<u32>,
    /// One for each choice.
    pub readers: Vec<Reader>,
    events: Receiver<Event>,
    /// The tokens of the first choice. A request with several has no endless reply.
    length: usize,
    _ticket: Ticket,
}

pub enum Heard {
    Prompt(Vec<Scored>),
    Part { choice: usize, said: Vec<Said>, scored: Option<Scored>, finish: Option<Finish> },
    End(Usage),
}

impl Reply {
    /// Blocking. `arrived` is when this process got the request; `prefix` starts the reply's id.
    pub fn start(
        engine: Arc<Engine>,
        headers: &HeaderMap,
        arrived: Instant,
        mut ask: Ask,
        prefix: &str,
    ) -> Result<Self, Rejection> {
        let header =
            |name| headers.get(name).filter(|_| engine.models.is_none())?.to_str().ok()?.parse::<u64>().ok();
        let adapter = engine.adapter_of(&ask.model)?.or(header(ADAPTER).map(|index| index as usize));
        let server = engine.server()?;
        let (mut request, reader) = ask.prepare(&engine.prompter)?;
        (request.settings, request.adapter) = (request.settings.over(&engine.defaults), adapter);

        let (prompt, choices) = (request.prompt.clone(), request.choices.unwrap_or(1));
        let mut time =
            stopwatch(header(WAITED).and_then(|waited| arrived.checked_sub(Duration::from_micros(waited))));
        let (sender, events) = channel(MAX_UNREAD);
        let sink = move |event| {
            time(&event);
            sender.try_send(event).is_ok()
        };
        let ticket = server.submit(request, Box::new(sink)).map_err(rejection)?;
        let id = format!("{prefix}{:032x}", rand::random::<u128>());
        if let Some(user) = &ask.user {
            tracing::info!("{id} is for the user {:?}", &user[..user.floor_char_boundary(200)]);
        }
        Ok(Self {
            engine,
            id,
            ask,
            prompt,
            readers: vec![reader; choices],
            events,
            length: 0,
            _ticket: ticket,
        })
    }

    pub async fn next(&mut self) -> Result<Heard, Rejection> {
        match self.events.recv().await.ok_or_else(|| rejection(Refusal::Stopped))? {
            Event::Prompt(scores) => Ok(Heard::Prompt(scores)),
            Event::Part(_) if self.length == MAX_UNREAD && !self.ask.stream => {
                Err(Rejection::invalid(format!("the reply has not ended in {MAX_UNREAD} tokens"))
                    .hint("send a lower `max_tokens`, or ask for a stream"))
            }
            Event::Part(part) => {
                self.length += usize::from(part.choice == 0);
                let said = self.readers[part.choice].push(&part.text, part.finish.is_some());
                Ok(Heard::Part { choice: part.choice, said, scored: part.scored, finish: part.finish })
            }
            Event::Done(usage) => Ok(Heard::End(usage)),
            Event::Failed(problem) if problem == no_token() => {
                Err(Rejection::problem(StatusCode::BAD_REQUEST, problem))
            }
            Event::Failed(problem) => Err(Rejection::problem(StatusCode::INTERNAL_SERVER_ERROR, problem)),
        }
    }

    /// Sends `opening`, and then what `write` makes of all that is heard.
    pub fn stream(
        self,
        opening: Vec<sse::Event>,
        write: impl FnMut(&Self, Result<Heard, Rejection>) -> Vec<sse::Event> + Send + 'static,
    ) -> Response {
        let rest = stream::unfold(Some((self, write)), async |state| {
            let (mut reply, mut write) = state?;
            let heard = reply.next().await;
            let is_last = matches!(heard, Ok(Heard::End(_)) | Err(_));
            Some((write(&reply, heard), (!is_last).then_some((reply, write))))
        });
        let events = stream::iter(opening).chain(rest.flat_map(stream::iter));
        Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response()
    }
}

/// Times a reply as the scheduler gives it, so that a slow client does not count. `None` without a gateway to tell.
fn stopwatch(arrived: Option<Instant>) -> impl FnMut(&Event) + Send {
    let mut first = None;
    move |event| {
        let first = *first.get_or_insert_with(Instant::now);
        if let (Event::Done(usage), Some(arrived)) = (event, arrived) {
            Served::tell(Served {
                prompt_tokens: usage.prompt,
                completion_tokens: usage.completion,
                first_token_seconds: (first - arrived).as_secs_f64(),
                decode_seconds: if usage.searched { 0.0 } else { first.elapsed().as_secs_f64() },
            });
        }
    }
}

fn rejection(refusal: Refusal) -> Rejection {
    let message = refusal.to_string();
    match refusal {
        Refusal::TooLong { .. } => Rejection::invalid(message)
            .code("context_length_exceeded")
            .hint("shorten the prompt, or raise the spec's `target.sequence_length`"),
        Refusal::Invalid { field, .. } => Rejection::invalid(message).param(field).hint(match field {
            "max_length" => "send a larger one, or `max_tokens`; if you sent none, it is the spec's default",
            _ => "send a value in that range",
        }),
        Refusal::Grammar(_) => {
            Rejection::invalid(message).hint("correct that keyword, or take it out of the schema")
        }
        Refusal::Busy => Rejection::new(StatusCode::TOO_MANY_REQUESTS, message).hint("try again shortly"),
        Refusal::Stopped => Rejection::new(StatusCode::SERVICE_UNAVAILABLE, message),
    }
}
