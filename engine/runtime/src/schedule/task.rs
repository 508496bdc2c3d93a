//! A request in the scheduler: its prompt is read in one lane, and then each reply or beam has a lane.

use enginery_model::Problem;

use super::guess::{Guess, Odds};
use super::prefix::Prefixes;
use super::sequence::Sequence;
use crate::search::{Beams, Choice, Rules, Sampler, scored};
use crate::server::Claim;
use crate::{Backend, Event, Finish, Part, Scored, Sink, Usage};

/// What a request takes while it runs.
#[derive(Clone, Copy)]
pub struct Needs {
    pub slots: usize,
    /// Shares of the KV cache, which has `batch_size` of them.
    pub seats: usize,
}

pub struct Lane {
    pub slot: usize,
    /// The prompt and the reply so far, without what a shift has dropped.
    pub tokens: Vec<u32>,
    /// How many of them the slot holds.
    pub held: usize,
    pub guesses: Vec<Guess>,
    /// Without the KV cache: how many tokens it had when its slot was last emptied.
    pub emptied_at: usize,
    /// `None` for the prompt, and for a beam.
    reply: Option<(usize, Choice, Sampler)>,
}

#[derive(PartialEq, Eq)]
pub enum Phase {
    /// It has its slots, but has not looked into the prefix cache.
    Admitted,
    Reading,
    Replying,
}

pub struct Task {
    pub rules: Rules,
    pub needs: Needs,
    pub claim: Claim,
    pub sink: Sink,
    pub usage: Usage,
    pub phase: Phase,
    pub slots: Vec<usize>,
    pub lanes: Vec<Lane>,
    pub odds: Odds,
    pub is_shifted: bool,
    /// The logits after the prompt, from which each reply starts.
    opening: Vec<f32>,
    echo: Vec<Scored>,
    started: usize,
    beams: Option<Beams>,
}

impl Lane {
    fn new(slot: usize, tokens: Vec<u32>, held: usize) -> Self {
        Self { slot, tokens, held, guesses: Vec::new(), emptied_at: 0, reply: None }
    }

    pub fn pending(&self) -> usize {
        self.tokens.len() - self.held
    }
}

impl Task {
    pub fn new(rules: Rules, needs: Needs, sink: Sink, claim: Claim) -> Self {
        Self {
            usage: Usage {
                prompt: rules.request.prompt.len(),
                searched: rules.request.settings.beams() > 1,
                ..Usage::default()
            },
            beams: (rules.request.settings.beams() > 1).then(|| Beams::new(&rules)),
            rules,
            needs,
            claim,
            sink,
            phase: Phase::Admitted,
            slots: Vec::new(),
            lanes: Vec::new(),
            odds: Odds::default(),
            is_shifted: false,
            opening: Vec::new(),
            echo: Vec::new(),
            started: 0,
        }
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Replying && self.lanes.is_empty()
    }

    pub fn scores_prompt(&self) -> bool {
        self.phase != Phase::Replying && self.rules.request.echo && self.rules.request.logprobs.is_some()
    }

    /// What the cache holds was computed in other batches, which shifts logits slightly. A seed must not feel that.
    pub fn reads_prefixes(&self) -> bool {
        !self.scores_prompt() && self.rules.request.settings.seed.is_none()
    }

    /// How many guesses a lane's reply has room for.
    pub fn room(&self, lane: &Lane) -> usize {
        let reply = lane.reply.as_ref().filter(|_| lane.pending() == 1);
        reply.map_or(0, |(_, choice, _)| self.rules.max_new_tokens - choice.tokens.len() - 1)
    }

    pub fn start(&mut self, backend: &mut dyn Backend, prefixes: &mut Prefixes) -> Result<(), Problem> {
        let (slot, request) = (self.slots[0], &self.rules.request);
        let (held, logits) = match self.reads_prefixes() && prefixes.is_on() {
            true => prefixes.restore(backend, slot, Sequence::prompt(request)),
            false => (0, None),
        };
        self.lanes = vec![Lane::new(slot, request.prompt.clone(), held)];
        (self.phase, self.usage.cached) = (Phase::Reading, held);
        logits.map_or(Ok(()), |logits| self.open(backend, prefixes, logits))
    }

    /// A lane has had `count` entries in the last step, from the index `first` on; the last are `guessed`.
    pub fn hear(
        &mut self,
        backend: &mut dyn Backend,
        prefixes: &mut Prefixes,
        slot: usize,
        (first, count, guessed): (usize, usize, usize),
    ) -> Result<(), Problem> {
        let Some(index) = self.lanes.iter().position(|lane| lane.slot == slot) else { return Ok(()) };
        let (others, last) =
            (self.rules.request.logprobs.filter(|_| self.scores_prompt()), first + count - guessed - 1);
        let lane = &mut self.lanes[index];
        if let Some(others) = others {
            for (entry, token) in (first..=last).zip(&lane.tokens[lane.held + 1..]) {
                self.echo.push(scored(backend.logits(entry)?, *token, others)?);
            }
        }
        lane.held += count - guessed;
        if lane.pending() > 0 {
            Ok(())
        } else if self.phase == Phase::Reading {
            let logits = backend.logits(last)?.to_vec();
            self.open(backend, prefixes, logits)
        } else if let Some(beams) = &mut self.beams {
            let steps = beams.hear(&self.rules, index, backend.logits(last)?)?;
            steps.into_iter().for_each(|steps| self.branch(backend, &steps));
            Ok(())
        } else if self.sample(backend, index, last, guessed)? {
            let lane = self.lanes.remove(index);
            if !self.is_shifted && self.started == 1 {
                let held = Sequence::with_reply(&self.rules.request, &lane.tokens[..lane.held]);
                prefixes.keep(backend, slot, held, &[]);
            }
            self.next_reply(backend, lane)
        } else {
            Ok(())
        }
    }

    /// The prompt is read.
    fn open(
        &mut self,
        backend: &mut dyn Backend,
        prefixes: &mut Prefixes,
        logits: Vec<f32>,
    ) -> Result<(), Problem> {
        if self.scores_prompt() {
            let scores = std::mem::take(&mut self.echo);
            self.send(Event::Prompt(scores));
        }
        let (slots, request) = (self.slots.clone(), &self.rules.request);
        prefixes.keep(backend, slots[0], Sequence::prompt(request), &logits);
        (self.phase, self.opening) = (Phase::Replying, logits);
        if self.rules.max_new_tokens == 0 {
            self.lanes.clear();
            (0..self.choices()).for_each(|choice| {
                self.say(Part { choice, finish: Some(Finish::Length), ..Part::default() })
            });
        } else if let Some(beams) = &mut self.beams {
            let steps = beams.hear(&self.rules, 0, &self.opening)?;
            steps.into_iter().for_each(|steps| self.branch(backend, &steps));
        } else {
            let Lane { tokens, held, .. } = self.lanes.remove(0);
            slots[1..].iter().for_each(|slot| backend.share(slots[0], *slot));
            for slot in slots {
                self.next_reply(backend, Lane::new(slot, tokens.clone(), held))?;
            }
        }
        Ok(())
    }

    fn choices(&self) -> usize {
        self.rules.request.choices.unwrap_or(1)
    }

    fn say(&mut self, part: Part) {
        self.usage.completion += usize::from(self.rules.max_new_tokens > 0);
        self.send(Event::Part(part));
    }

    /// Nothing follows an event that was lost, so no reply has a gap.
    fn send(&mut self, event: Event) {
        if self.claim.is_wanted() && !(self.sink)(event) {
            self.claim.give_up();
        }
    }

    /// Gives a lane that has no reply the next one, if one is left.
    fn next_reply(&mut self, backend: &mut dyn Backend, mut lane: Lane) -> Result<(), Problem> {
        while self.started < self.choices() {
            let (number, length) = (self.started, self.rules.request.prompt.len());
            let (mut choice, mut sampler) =
                (Choice::new(&self.rules), Sampler::new(&self.rules.request.settings, number));
            let part = choice.sample(&self.rules, &mut sampler, &self.opening)?;
            let ends = part.finish.is_some();
            self.started += 1;
            self.say(Part { choice: number, ..part });
            if ends {
                continue;
            }
            if lane.held > length {
                lane.held = if lane.held <= backend.abilities().savable { length } else { 0 };
                backend.truncate(lane.slot, lane.held);
            }
            lane.tokens.truncate(length);
            lane.tokens.extend(&choice.tokens);
            self.lanes.push(Lane {
                reply: Some((number, choice, sampler)),
                ..Lane::new(lane.slot, lane.tokens, lane.held)
            });
            break;
        }
        Ok(())
    }

    /// Adds a token, and one more for each guess that is right. True if the reply has ended.
    fn sample(
        &mut self,
        backend: &mut dyn Backend,
        index: usize,
        first: usize,
        guessed: usize,
    ) -> Result<bool, Problem> {
        let guesses = std::mem::take(&mut self.lanes[index].guesses);
        self.usage.guessed += guesses[..guessed].iter().filter(|guess| guess.kind.is_some()).count();
        let mut right = 0;
        loop {
            let lane = &mut self.lanes[index];
            let (number, choice, sampler) =
                lane.reply.as_mut().expect("the prompt is read, and it is no beam");
            let part = Part {
                choice: *number,
                ..choice.sample(&self.rules, sampler, backend.logits(first + right)?)?
            };
            let (token, ends) = (choice.tokens[choice.tokens.len() - 1], part.finish.is_some());
            lane.tokens.push(token);
            // One that was not worth a place in the step still tells how good such guesses are.
            guesses.get(right).into_iter().for_each(|guess| self.odds.learn(*guess, token));
            let goes_on = !ends && right < guessed && guesses[right].token == token;
            if goes_on {
                self.usage.guessed_right += usize::from(guesses[right].kind.is_some());
                (lane.held, right) = (lane.held + 1, right + 1);
            } else if right < guessed {
                backend.truncate(lane.slot, lane.held);
            }
            self.say(part);
            if !goes_on {
                return Ok(ends);
            }
        }
    }

    /// Each new beam is a parent's lane and a token. The first child takes over its parent's slot.
    fn branch(&mut self, backend: &mut dyn Backend, steps: &[(usize, u32)]) {
        let parents = std::mem::take(&mut self.lanes);
        let is_free = |slot: &usize| steps.iter().all(|(parent, _)| parents[*parent].slot != *slot);
        let mut free: Vec<usize> = self.slots.iter().copied().filter(is_free).collect();
        for (parent, token) in steps {
            let Lane { mut slot, ref tokens, held, .. } = parents[*parent];
            if self.lanes.iter().any(|lane| lane.slot == slot) {
                let from = std::mem::replace(&mut slot, free.pop().expect("there is a slot for each beam"));
                backend.share(from, slot);
            }
            let tokens = [tokens, &[*token][..]].concat();
            self.lanes.push(Lane::new(slot, tokens, held));
        }
        let choices = self.choices();
        let beams = self.beams.as_ref().filter(|_| steps.is_empty());
        let best: Vec<Part> = beams.into_iter().flat_map(|beams| beams.replies(choices)).collect();
        best.into_iter().for_each(|part| self.say(part));
    }
}
