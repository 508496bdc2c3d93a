//! Continuous batching. A step is: admit, decode, sample.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use enginery_model::Problem;
use enginery_model::text::Text;

use crate::reply::Reply;
use crate::sampling::Sampler;
use crate::server::Claim;
use crate::{Backend, Entry, Generation, Load};

#[derive(Debug, Clone, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub settings: Generation,
    /// Goes on past the model's own end tokens.
    pub ignore_eos: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Text(String),
    Done(Finish, Usage),
    Failed(Problem),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    pub prompt: usize,
    pub completion: usize,
}

/// Hears a reply on the scheduler's thread, so it must not block. `Done` or `Failed` comes last.
pub type Sink = Box<dyn FnMut(Event) + Send>;

pub struct Sequence {
    /// The prompt, then the reply so far.
    tokens: Vec<u32>,
    prompt: usize,
    /// How many of `tokens` the KV cache holds.
    cached: usize,
    max_length: usize,
    end_tokens: Vec<u32>,
    sampler: Sampler,
    reply: Reply,
    sink: Sink,
    claim: Claim,
}

impl Sequence {
    pub fn new(request: Request, text: &Text, load: Load, sink: Sink, claim: Claim) -> Self {
        let Request { prompt, settings, ignore_eos } = request;
        let sampler = Sampler::new(&settings);
        let mut end_tokens = settings.stop_token_ids.unwrap_or_default();
        end_tokens.extend(text.generation.end_tokens.iter().filter(|_| !ignore_eos));
        let wanted = settings.max_new_tokens.map_or(usize::MAX, |count| prompt.len() + count as usize);
        Self {
            prompt: prompt.len(),
            tokens: prompt,
            cached: 0,
            max_length: wanted.min(load.sequence_length),
            end_tokens,
            sampler,
            reply: Reply::new(settings.stop.unwrap_or_default()),
            sink,
            claim,
        }
    }

    fn say(&mut self, text: String) {
        if !text.is_empty() {
            (self.sink)(Event::Text(text));
        }
    }

    /// Adds a token, and returns the last event if it ends the reply.
    fn advance(&mut self, token: u32, text: &Text) -> Option<Event> {
        self.tokens.push(token);
        let ends = self.end_tokens.contains(&token);
        if let (false, Some(piece)) = (ends, text.tokenizer.piece(token)) {
            let ready = self.reply.push(&piece.bytes);
            self.say(ready);
        }
        let finish = if ends || self.reply.stopped {
            Finish::Stop
        } else if self.tokens.len() >= self.max_length {
            Finish::Length
        } else {
            return None;
        };
        let rest = self.reply.finish();
        self.say(rest);
        Some(Event::Done(finish, Usage { prompt: self.prompt, completion: self.tokens.len() - self.prompt }))
    }
}

pub struct Scheduler {
    backend: Box<dyn Backend>,
    text: Arc<Text>,
    /// Which ids have a token; the others only pad the embedding.
    real: Vec<bool>,
    slots: Vec<Option<Sequence>>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
    pub fn new(backend: Box<dyn Backend>, text: Arc<Text>, load: Load) -> Self {
        let real = (0..text.tokenizer.size() as u32).map(|id| text.tokenizer.piece(id).is_some()).collect();
        let slots = (0..load.batch_size).map(|_| None).collect();
        Self { backend, text, real, slots, waiting: VecDeque::new() }
    }

    /// Ends when the sender is gone and every reply is finished.
    pub fn run(mut self, arrivals: Receiver<Sequence>) {
        loop {
            if self.waiting.is_empty() && self.slots.iter().all(Option::is_none) {
                let Ok(sequence) = arrivals.recv() else { return };
                self.waiting.push_back(sequence);
            }
            self.waiting.extend(arrivals.try_iter());
            self.admit();
            let entries = self.schedule();
            match self.backend.decode(&entries) {
                Ok(()) => self.sample(&entries),
                Err(problem) => {
                    entries
                        .iter()
                        .for_each(|entry| self.end(entry.slot, Some(Event::Failed(problem.clone()))));
                }
            }
        }
    }

    fn admit(&mut self) {
        self.waiting.retain(|sequence| sequence.claim.is_wanted());
        for slot in 0..self.slots.len() {
            if self.slots[slot].as_ref().is_some_and(|sequence| !sequence.claim.is_wanted()) {
                self.end(slot, None);
            }
            if self.slots[slot].is_none() {
                self.slots[slot] = self.waiting.pop_front();
            }
        }
    }

    /// Running replies get their one token first; prompts share the room that is left, shortest first.
    fn schedule(&mut self) -> Vec<Entry> {
        let mut active: Vec<_> = self
            .slots
            .iter_mut()
            .enumerate()
            .filter_map(|(slot, sequence)| Some((slot, sequence.as_mut()?)))
            .collect();
        active.sort_by_key(|(_, sequence)| sequence.tokens.len() - sequence.cached);
        let mut entries = Vec::new();
        for (slot, sequence) in active {
            let length = sequence.tokens.len();
            let end = length.min(sequence.cached + self.backend.max_entries() - entries.len());
            entries.extend((sequence.cached..end).map(|position| Entry {
                token: sequence.tokens[position],
                position,
                slot,
                wants_logits: position + 1 == length,
            }));
            sequence.cached = end;
        }
        // llama.cpp computes slots together only if they come in order.
        entries.sort_by_key(|entry| entry.slot);
        entries
    }

    fn sample(&mut self, entries: &[Entry]) {
        for (index, entry) in entries.iter().enumerate().filter(|(_, entry)| entry.wants_logits) {
            let Some(sequence) = &mut self.slots[entry.slot] else { continue };
            let token = self.backend.logits(index).and_then(|logits| {
                sequence.sampler.choose(logits, &self.real).ok_or_else(|| {
                    let hint = "build it at a higher precision, or with `kv_cache: float32`";
                    Problem::new("the engine gave a NaN or infinite logit", hint)
                })
            });
            let last = match token {
                Ok(token) => sequence.advance(token, &self.text),
                Err(problem) => Some(Event::Failed(problem)),
            };
            if last.is_some() {
                self.end(entry.slot, last);
            }
        }
    }

    fn end(&mut self, slot: usize, last: Option<Event>) {
        let Some(Sequence { mut sink, claim, .. }) = self.slots[slot].take() else { return };
        self.backend.forget(slot);
        // A client that hears the end may ask again at once, and must find the room.
        drop(claim);
        last.into_iter().for_each(&mut sink);
    }
}
