//! Continuous batching. A step is: admit, share out the entries, guess, decode, hear.

mod draft;
mod guess;
mod prefix;
mod sequence;
mod task;

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

pub use draft::Draft;
use enginery_model::Problem;
use guess::{DRAFTED, Guess, MAX_GUESSES};
use prefix::{PIECE, Prefixes};
use sequence::Sequence;
use task::Phase;
pub use task::{Needs, Task};

use crate::{Backend, Entry, Event, Pulse, Setup};

/// Steps with one adapter before another has its turn. A change costs about as much as a small step.
const TURN_STEPS: usize = 8;
/// Entries of a step that each want logits for a prompt's scores.
const SCORED_ENTRIES: usize = 64;
/// The most entries that fill a step up.
const FILLERS: usize = 3;

/// A lane's part of a step.
#[derive(Clone, Copy)]
struct Share {
    task: usize,
    lane: usize,
    slot: usize,
    tokens: usize,
    guesses: usize,
}

pub struct Scheduler {
    backend: Box<dyn Backend>,
    draft: Option<Draft>,
    setup: Setup,
    prefixes: Prefixes,
    waiting: VecDeque<Task>,
    running: Vec<Task>,
    /// The adapter whose turn it is, and for how many more steps.
    turn: (Option<usize>, usize),
}

impl Scheduler {
    pub fn new(backend: Box<dyn Backend>, draft: Option<Draft>, setup: Setup) -> Self {
        let keeps = setup.serving.use_cache && backend.abilities().cuts;
        let prefixes = Prefixes::new(if keeps { setup.serving.prefix_cache_bytes } else { 0 });
        Self {
            backend,
            draft,
            setup,
            prefixes,
            waiting: VecDeque::new(),
            running: Vec::new(),
            turn: (None, 0),
        }
    }

    /// Ends when the sender is gone and every reply is finished.
    pub fn run(mut self, arrivals: Receiver<Task>, pulse: Pulse) {
        loop {
            if self.waiting.is_empty() && self.running.is_empty() {
                let Ok(task) = arrivals.recv() else { return };
                self.waiting.push_back(task);
            }
            self.waiting.extend(arrivals.try_iter());
            pulse.step(|| {
                self.admit();
                let started = self.start();
                self.settle(started);
                let heard = self.step();
                self.settle(heard);
            });
        }
    }

    /// In the order of arrival, so that a wide request cannot starve.
    fn admit(&mut self) {
        self.waiting.retain(|task| task.claim.is_wanted());
        self.settle(Vec::new());
        while let Some(Needs { slots, seats }) = self.waiting.front().map(|task| task.needs) {
            let is_free = |slot: &usize| self.running.iter().all(|task| !task.slots.contains(slot));
            let free: Vec<usize> = (0..self.backend.abilities().slots).filter(is_free).take(slots).collect();
            let taken: usize = self.running.iter().map(|task| task.needs.seats).sum();
            if free.len() < slots || taken + seats > self.setup.load.batch_size {
                return;
            }
            self.running.extend(self.waiting.pop_front());
            self.running.last_mut().into_iter().for_each(|task| task.slots.clone_from(&free));
        }
    }

    /// A prompt waits for another that is being read and has its start, and then finds that in the cache.
    fn start(&mut self) -> Vec<(usize, Problem)> {
        let mut failures = Vec::new();
        for index in 0..self.running.len() {
            let (task, abilities) = (&self.running[index], self.backend.abilities());
            let leads = |other: &Task| {
                let (own, theirs) = (&task.rules.request, &other.rules.request);
                other.phase == Phase::Reading
                    && theirs.prompt.len() <= abilities.savable
                    && Sequence::prompt(own).shared_with(Sequence::prompt(theirs), abilities)
                        >= (other.usage.cached + PIECE).max(theirs.prompt.len() / 2)
            };
            let waits = || self.prefixes.is_on() && task.reads_prefixes() && self.running.iter().any(leads);
            if task.phase == Phase::Admitted && !waits() {
                let started = self.running[index].start(&mut *self.backend, &mut self.prefixes);
                failures.extend(started.err().map(|problem| (index, problem)));
            }
        }
        failures
    }

    fn step(&mut self) -> Vec<(usize, Problem)> {
        self.make_room();
        self.prepare_slots();
        let adapter = self.take_turn();
        let mut shares = self.share_out(adapter);
        if self.setup.serving.use_cache && self.backend.abilities().cuts {
            self.guess(&mut shares);
        }
        // llama.cpp computes slots together only if they come in order.
        shares.sort_by_key(|share| share.slot);
        let entries: Vec<Entry> = shares.iter().flat_map(|share| self.entries(*share)).collect();
        if let Err(problem) = self.backend.adapt(adapter).and_then(|()| self.backend.decode(&entries)) {
            return shares.iter().map(|share| (share.task, problem.clone())).collect();
        }
        let (mut failures, mut first) = (Vec::<(usize, Problem)>::new(), 0);
        for Share { task, slot, tokens, guesses, .. } in shares {
            if failures.iter().all(|(failed, _)| *failed != task) {
                let part = (first, tokens + guesses, guesses);
                let heard = self.running[task].hear(&mut *self.backend, &mut self.prefixes, slot, part);
                failures.extend(heard.err().map(|problem| (task, problem)));
            }
            first += tokens + guesses;
        }
        failures
    }

    /// Drops what the KV cache is not to keep: all, or what lies between the sinks and the latest tokens.
    fn make_room(&mut self) {
        let (window, serving) = (self.setup.load.sequence_length, self.setup.serving);
        for task in self.running.iter_mut().filter(|task| task.phase == Phase::Replying) {
            for lane in task.lanes.iter_mut().filter(|lane| lane.pending() == 1) {
                if let Some(sinks) = serving.attention_sinks.filter(|_| lane.tokens.len() > window) {
                    // A shift rotates the whole cache, so it makes room for many tokens.
                    let dropped = sinks..sinks + lane.tokens.len() - window + (window - sinks) / 8;
                    self.backend.shift(lane.slot, dropped.clone());
                    (lane.held, task.is_shifted) = (lane.held - dropped.len(), true);
                    lane.tokens.drain(dropped);
                }
                if !serving.use_cache && lane.emptied_at != lane.tokens.len() {
                    self.backend.forget(lane.slot);
                    (lane.held, lane.emptied_at) = (0, lane.tokens.len());
                }
            }
        }
    }

    /// A text that has crossed LongRoPE's original length is read again, in steps like any prompt.
    fn prepare_slots(&mut self) {
        for lane in self.running.iter_mut().flat_map(|task| &mut task.lanes) {
            if self.backend.prepare(lane.slot, lane.tokens.len()) {
                lane.held = 0;
            }
        }
    }

    fn take_turn(&mut self) -> Option<usize> {
        let wanted =
            self.running.iter().filter(|task| !task.lanes.is_empty()).map(|task| task.rules.request.adapter);
        let (current, left) = self.turn;
        self.turn = match left > 0 && wanted.clone().any(|adapter| adapter == current) {
            true => (current, left - 1),
            false => {
                (wanted.min_by_key(|adapter| (*adapter <= current, *adapter)).unwrap_or(current), TURN_STEPS)
            }
        };
        self.turn.0
    }

    /// Replies get their one token first. Prompts share the rest, shortest first, and less of it if replies wait.
    fn share_out(&self, adapter: Option<usize>) -> Vec<Share> {
        let tasks = self.running.iter().enumerate().filter(|(_, task)| task.rules.request.adapter == adapter);
        let lanes = tasks.flat_map(|(task, own)| {
            let lanes = own.lanes.iter().enumerate();
            lanes.map(move |(lane, own)| Share {
                task,
                lane,
                slot: own.slot,
                tokens: own.pending(),
                guesses: 0,
            })
        });
        let mut shares: Vec<Share> = lanes.collect();
        shares.sort_by_key(|share| share.tokens);
        let mut room = self.backend.max_entries();
        if self.running.iter().any(|task| task.phase == Phase::Replying) {
            let (replies, micro_batch) =
                (shares.iter().filter(|share| share.tokens == 1), self.setup.tuning.micro_batch);
            room = room.min((replies.count() + micro_batch / 2).max(micro_batch));
        }
        for share in &mut shares {
            let most = if self.running[share.task].scores_prompt() { SCORED_ENTRIES } else { room };
            share.tokens = share.tokens.min(room).min(most);
            room -= share.tokens;
        }
        shares.retain(|share| share.tokens > 0);
        shares
    }

    fn guess(&mut self, shares: &mut [Share]) {
        let (Setup { load, serving, tuning, .. }, lanes) = (&self.setup, shares.len());
        if lanes == 0
            || shares.iter().any(|share| share.tokens > 1)
            || !(serving.lookup || self.draft.is_some())
        {
            return;
        }
        let mut chances = Vec::new();
        for share in &*shares {
            let task = &mut self.running[share.task];
            let (tokens, vocabulary) = (&task.lanes[share.lane].tokens, task.rules.text.tokenizer.size());
            let room =
                task.room(&task.lanes[share.lane]).min(load.sequence_length.saturating_sub(tokens.len()));
            // A guess past LongRoPE's original length would be checked with the wrong factors.
            let room = room.min(self.backend.abilities().room_with_same_factors(tokens.len()));
            let mut guesses = guess::look_up(tokens, if serving.lookup { room.min(MAX_GUESSES) } else { 0 });
            let odds = task.odds.of(Some(DRAFTED));
            let is_better = room > 0 && guesses.first().is_none_or(|first| task.odds.of(first.kind) < odds);
            if let Some(draft) = self.draft.as_mut().filter(|_| is_better && task.slots.len() == 1) {
                let drafted = draft.guess(share.slot, tokens, draft.depth(odds, lanes, tuning).min(room));
                guesses = if drafted.is_empty() { guesses } else { drafted };
                guesses
                    .truncate(guesses.iter().take_while(|guess| (guess.token as usize) < vocabulary).count());
            }
            guesses.resize(
                (guesses.len() + FILLERS).min(room),
                Guess { token: tokens[tokens.len() - 1], kind: None },
            );
            chances.push(task.odds.chances(&guesses));
            task.lanes[share.lane].guesses = guesses;
        }
        let room = self.backend.max_entries().min(tuning.micro_batch).saturating_sub(lanes);
        for (share, count) in shares.iter_mut().zip(guess::worthwhile(&chances, lanes, room, tuning)) {
            share.guesses = count;
        }
    }

    fn entries(&self, share: Share) -> impl Iterator<Item = Entry> {
        let task = &self.running[share.task];
        let (lane, wants_all) = (&task.lanes[share.lane], task.scores_prompt());
        let guesses = lane.guesses[..share.guesses].iter().map(|guess| guess.token);
        let tokens = lane.tokens[lane.held..][..share.tokens].iter().copied().chain(guesses);
        tokens.zip(lane.held..).map(move |(token, position)| Entry {
            token,
            position,
            slot: lane.slot,
            wants_logits: wants_all || position + 1 >= lane.tokens.len(),
        })
    }

    /// Ends the tasks that have failed, are over or are no longer wanted.
    fn settle(&mut self, failures: Vec<(usize, Problem)>) {
        for index in (0..self.running.len()).rev() {
            let task = &self.running[index];
            let failure = failures.iter().find(|(failed, _)| *failed == index);
            let last = failure.map(|(_, problem)| Event::Failed(problem.clone()));
            let last =
                last.or(task.is_over().then_some(Event::Done(task.usage))).filter(|_| task.claim.is_wanted());
            if last.is_none() && task.claim.is_wanted() {
                continue;
            }
            let Task { mut sink, claim, slots, .. } = self.running.remove(index);
            for slot in slots {
                self.backend.forget(slot);
                self.draft.iter_mut().for_each(|draft| draft.forget(slot));
            }
            // A client that hears the end may ask again at once, and must find the room.
            drop(claim);
            last.into_iter().for_each(|event| _ = sink(event));
        }
    }
}
