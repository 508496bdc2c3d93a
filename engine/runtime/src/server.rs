//! An engine that takes requests: the serving path, without HTTP.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use enginery_model::Problem;
use enginery_model::text::Text;

use crate::scheduler::{Scheduler, Sequence};
use crate::{Backend, Event, Load, Request, Sink, Usage};

/// Requests that may wait for a slot.
const MAX_WAITING: usize = 256;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the prompt has {prompt} tokens, but prompt and reply must fit into {limit}")]
    TooLong { prompt: usize, limit: usize },
    #[error("`{field}` must be {range}")]
    Invalid { field: &'static str, range: String },
    #[error("{MAX_WAITING} requests are waiting already")]
    Busy,
    #[error("the engine has stopped")]
    Stopped,
}

/// Keeps a request alive: dropping it stops the generation and frees the slot.
#[must_use]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

/// The scheduler's end of a [`Ticket`].
pub(crate) struct Claim {
    wanted: Arc<AtomicBool>,
    _counted: Arc<()>,
}

impl Claim {
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::Relaxed)
    }
}

pub struct Server {
    pub text: Arc<Text>,
    pub load: Load,
    arrivals: mpsc::Sender<Sequence>,
    /// Each unfinished request holds a clone.
    requests: Arc<()>,
    scheduler: JoinHandle<()>,
}

impl Server {
    pub fn start(backend: Box<dyn Backend>, text: Arc<Text>, load: Load) -> Self {
        let (arrivals, receiver) = mpsc::channel();
        let scheduler = Scheduler::new(backend, text.clone(), load);
        let scheduler = thread::spawn(move || scheduler.run(receiver));
        Self { text, load, arrivals, requests: Arc::new(()), scheduler }
    }

    pub fn is_running(&self) -> bool {
        !self.scheduler.is_finished()
    }

    /// Finishes the replies that are still wanted, and frees the KV cache.
    pub fn stop(self) {
        drop(self.arrivals);
        // A panic there has been printed, and its requests have been refused.
        let _ = self.scheduler.join();
    }

    pub fn submit(&self, mut request: Request, sink: Sink) -> Result<Ticket, Refusal> {
        let (vocabulary, limit) = (self.text.tokenizer.size(), self.load.sequence_length);
        if let Some((field, range)) = request.settings.fault(vocabulary) {
            return Err(Refusal::Invalid { field, range });
        }
        if request.prompt.is_empty() {
            return Err(Refusal::Invalid { field: "prompt", range: "at least one token long".into() });
        }
        if request.prompt.iter().any(|id| *id as usize >= vocabulary) {
            return Err(Refusal::Invalid {
                field: "prompt",
                range: format!("made of ids below {vocabulary}"),
            });
        }
        if request.prompt.len() >= limit {
            return Err(Refusal::TooLong { prompt: request.prompt.len(), limit });
        }
        if Arc::strong_count(&self.requests) > self.load.batch_size + MAX_WAITING {
            return Err(Refusal::Busy);
        }
        request.settings = request.settings.over_checkpoint(&self.text.generation);
        let ticket = Ticket(Arc::new(AtomicBool::new(true)));
        let claim = Claim { wanted: ticket.0.clone(), _counted: self.requests.clone() };
        let sequence = Sequence::new(request, &self.text, self.load, sink, claim);
        self.arrivals.send(sequence).map_err(|_| Refusal::Stopped)?;
        Ok(ticket)
    }

    /// One whole reply, on the calling thread.
    pub fn generate(&self, request: Request) -> Result<(String, Usage), Problem> {
        let refused = |refusal: Refusal| {
            Problem::new(refusal.to_string(), "shorten the prompt, or raise `target.sequence_length`")
        };
        let (sender, events) = mpsc::channel();
        let _ticket =
            self.submit(request, Box::new(move |event| drop(sender.send(event)))).map_err(refused)?;
        let mut reply = String::new();
        for event in events {
            match event {
                Event::Text(text) => reply.push_str(&text),
                Event::Done(_, usage) => return Ok((reply, usage)),
                Event::Failed(problem) => return Err(problem),
            }
        }
        Err(refused(Refusal::Stopped))
    }
}
