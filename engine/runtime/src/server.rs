//! An engine that takes requests: the serving path, without HTTP.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use enginery_model::Problem;
use enginery_model::text::Text;

use crate::quota::Quota;
use crate::schedule::{Needs, Scheduler, Task};
use crate::search::{Choice, Grammars, Rules, Vocabulary};
use crate::{
    Abilities, Backend, Draft, Event, Generation, Load, Pulse, Refusal, Request, Serving, Sink, Tuning, Usage,
};

/// Requests that may wait for a slot.
pub const MAX_WAITING: usize = 256;
const MAX_CHOICES: usize = 128;
const MAX_LOGPROBS: usize = 1 << 22;

/// How a server runs.
#[derive(Clone)]
pub struct Setup {
    pub load: Load,
    pub serving: Serving,
    pub tuning: Tuning,
}

impl Setup {
    /// One token at a time, and nothing kept.
    pub fn plain(load: Load) -> Self {
        Self { load, serving: Serving::default(), tuning: Tuning::usual(1) }
    }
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
    pub fn give_up(&self) {
        self.wanted.store(false, Ordering::Relaxed);
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::Relaxed)
    }
}

pub struct Server {
    pub text: Arc<Text>,
    pub load: Load,
    pub pulse: Pulse,
    serving: Serving,
    abilities: Abilities,
    vocabulary: Arc<Vocabulary>,
    grammars: Grammars,
    arrivals: mpsc::Sender<Task>,
    /// Each unfinished request holds a clone.
    requests: Arc<()>,
    scheduler: JoinHandle<()>,
}

impl Server {
    pub fn start(
        backend: Box<dyn Backend>,
        draft: Option<Draft>,
        text: Arc<Text>,
        setup: Setup,
    ) -> Result<Self, Problem> {
        let (Setup { load, serving, .. }, abilities) = (setup.clone(), backend.abilities());
        if serving.attention_sinks.is_some_and(|sinks| !abilities.shifts || 2 * sinks > load.sequence_length)
        {
            return Err(Problem::new(
                "this model's positions cannot be shifted",
                "remove `serve.attention_sinks`",
            ));
        }
        let (arrivals, receiver) = mpsc::channel();
        let (scheduler, pulse) = (Scheduler::new(backend, draft, setup), Pulse::default());
        Ok(Self {
            vocabulary: Arc::new(Vocabulary::of(&text.tokenizer)),
            grammars: Grammars::default(),
            text,
            load,
            serving,
            pulse: pulse.clone(),
            abilities,
            arrivals,
            requests: Arc::new(()),
            scheduler: thread::spawn(move || scheduler.run(receiver, pulse)),
        })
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

    /// Blocks while a grammar is compiled.
    pub fn submit(&self, mut request: Request, sink: Sink) -> Result<Ticket, Refusal> {
        let only_echoes =
            request.settings.max_new_tokens.take_if(|count| request.echo && *count == 0).is_some();
        self.inherit(&mut request);
        if let Some((field, range)) = self.fault(&request) {
            return Err(Refusal::Invalid { field, range });
        }
        if only_echoes {
            (request.settings.max_new_tokens, request.settings.num_beams) = (Some(0), None);
        }
        let (max_new_tokens, needs) = self.size(&request)?;
        if let Some(others) = request.logprobs {
            let places =
                usize::from(request.echo) * request.prompt.len() + max_new_tokens.min(self.load.cells());
            if request.choices.unwrap_or(1) * places * (1 + others) > MAX_LOGPROBS {
                let range = format!("at most {MAX_LOGPROBS} figures in all; lower it, `n` or `max_tokens`");
                return Err(Refusal::Invalid { field: "logprobs", range });
            }
        }
        let claim = Claim { wanted: Arc::new(AtomicBool::new(true)), _counted: self.requests.clone() };
        if Arc::strong_count(&self.requests) > 1 + self.load.batch_size + MAX_WAITING {
            return Err(Refusal::Busy);
        }
        let rules = self.rules(request, max_new_tokens)?;
        let ticket = Ticket(claim.wanted.clone());
        self.arrivals.send(Task::new(rules, needs, sink, claim)).map_err(|_| Refusal::Stopped)?;
        Ok(ticket)
    }

    fn rules(&self, request: Request, max_new_tokens: usize) -> Result<Rules, Refusal> {
        let guide = request.grammar.as_ref().map(|grammar| self.grammars.guide(&self.text, grammar));
        let guide = guide.transpose().map_err(Refusal::Grammar)?;
        let mut end_tokens = request.settings.stop_token_ids.clone().unwrap_or_default();
        end_tokens.extend(self.text.generation.end_tokens.iter().filter(|_| !request.ignore_eos));
        let (text, vocabulary) = (self.text.clone(), self.vocabulary.clone());
        Ok(Rules { request, max_new_tokens, end_tokens, guide, text, vocabulary })
    }

    /// Whether the reply to a chat would end, if the model chose these tokens. The model does not run.
    pub fn ends_within(&self, reply: &[u32]) -> Result<bool, Problem> {
        let request = Request { is_chat: true, ..Request::default() };
        let rules = self.rules(request, usize::MAX).expect("only a grammar can be refused");
        let mut choice = Choice::new(&rules);
        for token in reply {
            if choice.add(&rules, *token, None)?.finish.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Fills gaps from the checkpoint. No request is refused for a length or for beams that it did not ask for.
    fn inherit(&self, request: &mut Request) {
        let config = &self.text.generation;
        request.settings = std::mem::take(&mut request.settings).over_checkpoint(config);
        let length = config.max_length.filter(|length| *length as usize > request.prompt.len());
        request.settings.max_length = request.settings.max_length.or(length);
        let most = config.num_beams.filter(|_| request.settings.num_beams.is_none()).unwrap_or(0);
        for count in (1..=most.min(Generation::MAX_BEAMS as u32)).rev() {
            request.settings.num_beams = Some(count);
            if self.fault(request).is_none() && self.size(request).is_ok() {
                break;
            }
        }
    }

    fn fault(&self, Request { prompt, settings, choices, .. }: &Request) -> Option<(&'static str, String)> {
        let (vocabulary, beams) = (self.text.tokenizer.size(), settings.beams());
        let most = if beams > 1 { beams } else { MAX_CHOICES };
        if let Some(fault) = settings.fault(vocabulary) {
            Some(fault)
        } else if prompt.is_empty() {
            Some(("prompt", "at least one token long".into()))
        } else if prompt.iter().any(|id| *id as usize >= vocabulary) {
            Some(("prompt", format!("made of ids below {vocabulary}")))
        } else if choices.is_some_and(|count| !(1..=most).contains(&count)) {
            Some(("n", format!("from 1 to {most}{}", if beams > 1 { ", the number of beams" } else { "" })))
        } else if beams > self.abilities.slots {
            Some(("num_beams", format!("at most {}, the `batch_size`, for this model", self.abilities.slots)))
        } else {
            None
        }
    }

    /// The longest reply, and what the request takes if all its replies get that long.
    fn size(&self, Request { prompt, settings, choices, .. }: &Request) -> Result<(usize, Needs), Refusal> {
        let (Load { batch_size, sequence_length, .. }, cells) = (self.load, self.load.cells());
        let (prompt, beams, choices) = (prompt.len(), settings.beams(), choices.unwrap_or(1));
        let is_endless = self.serving.attention_sinks.is_some() && beams == 1 && choices == 1;
        let limit = if is_endless {
            cells.min(self.abilities.positions).max(sequence_length)
        } else {
            sequence_length
        };
        let wanted = match (settings.max_new_tokens, settings.max_length) {
            (Some(count), _) => Some(count as usize),
            (None, Some(length)) if length as usize <= prompt => {
                return Err(Refusal::Invalid {
                    field: "max_length",
                    range: format!("above the prompt's {prompt} tokens"),
                });
            }
            (None, length) => length.map(|length| length as usize - prompt),
        };
        if prompt + usize::from(wanted != Some(0)) > limit {
            return Err(Refusal::TooLong { prompt, limit });
        }
        let seat = cells / batch_size;
        if is_endless {
            return Ok((wanted.unwrap_or(usize::MAX), Needs { slots: 1, seats: prompt.div_ceil(seat) }));
        }
        let mut longest = wanted.unwrap_or(usize::MAX).min(limit - prompt);
        let quota = Quota {
            load: self.load,
            abilities: self.abilities,
            use_cache: self.serving.use_cache,
            prompt,
            beams,
        };
        let fitting = quota.most_lanes(longest);
        let slots = if beams > 1 { beams } else { choices.min(fitting).min(self.abilities.slots) };
        if slots > fitting {
            longest = quota.longest_reply(beams, longest);
            if wanted.is_some() || longest == 0 {
                let range = format!(
                    "at most {fitting} for this length: the KV cache holds {beams} replies of {longest} tokens"
                );
                return Err(Refusal::Invalid { field: "num_beams", range });
            }
        }
        Ok((longest, Needs { slots, seats: quota.seats(slots, longest) }))
    }

    /// One whole reply, on the calling thread.
    pub fn generate(&self, request: Request) -> Result<(String, Usage), Problem> {
        let refused = |refusal: Refusal| {
            Problem::new(refusal.to_string(), "shorten the prompt, or raise `target.sequence_length`")
        };
        let (sender, events) = mpsc::channel();
        let _ticket =
            self.submit(request, Box::new(move |event| sender.send(event).is_ok())).map_err(refused)?;
        let mut reply = String::new();
        for event in events {
            match event {
                Event::Prompt(_) => {}
                Event::Part(part) => reply.push_str(&part.text),
                Event::Done(usage) => return Ok((reply, usage)),
                Event::Failed(problem) => return Err(problem),
            }
        }
        Err(refused(Refusal::Stopped))
    }
}
