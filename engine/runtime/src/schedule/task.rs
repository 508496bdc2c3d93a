//! A request in the scheduler. Its prompt is read in one lane, and then each reply or beam gets a lane.

use std::collections::BTreeSet;
use std::ops::Range;

use enginery_model::Problem;

use super::lane::{Lane, SampledReply};
use super::prefix_cache::{PrefixCache, RestoredPrefix};
use super::sequence::{BLOCK_TOKENS, Sequence};
use super::speculation::AcceptanceRates;
use crate::handle::RequestPermit;
use crate::quota::KvReservation;
use crate::search::{BeamSearch, BeamStep, Continuation, Hypothesis, ReplyRules, Sampler, token_logprobs};
use crate::{Backend, EventSink, FinishReason, ReplyEvent, ReplyPart, TokenLogprobs, Usage};

#[derive(PartialEq, Eq)]
pub enum TaskPhase {
    /// The task has its slots, but has not yet looked into the prefix cache.
    Admitted,
    /// The model is reading the prompt.
    Prefill,
    /// The model is generating the replies.
    Decode,
}

/// Where one lane's entries lie in a batch: first its pending tokens, and then its draft tokens.
#[derive(Clone, Copy)]
pub struct BatchSpan {
    pub first_entry: usize,
    pub tokens: usize,
    pub draft_tokens: usize,
}

impl BatchSpan {
    fn token_entries(self) -> Range<usize> {
        self.first_entry..self.first_entry + self.tokens
    }

    fn last_token_entry(self) -> usize {
        self.first_entry + self.tokens - 1
    }
}

pub struct Task {
    pub rules: ReplyRules,
    pub reservation: KvReservation,
    pub permit: RequestPermit,
    pub sink: EventSink,
    pub usage: Usage,
    pub phase: TaskPhase,
    /// The slots that the task got when it was admitted.
    pub slots: Vec<usize>,
    pub lanes: Vec<Lane>,
    pub acceptance_rates: AcceptanceRates,
    /// Whether tokens were dropped for attention sinks. The slot then no longer matches the text.
    pub is_shifted: bool,
    /// The lengths at which the prefill stops, so that the prefix cache can save the model's state.
    pub save_points: BTreeSet<usize>,
    /// The logits after the prompt, from which each reply starts.
    prompt_logits: Vec<f32>,
    /// The log-probabilities of the prompt's tokens so far, if the request asks for them.
    prompt_logprobs: Vec<TokenLogprobs>,
    started_replies: usize,
    beam_search: Option<BeamSearch>,
}

impl Task {
    pub fn new(
        rules: ReplyRules,
        reservation: KvReservation,
        sink: EventSink,
        permit: RequestPermit,
    ) -> Self {
        let is_beam_search = rules.request.settings.beams() > 1;
        Self {
            usage: Usage { prompt: rules.request.prompt.len(), is_beam_search, ..Usage::default() },
            beam_search: if is_beam_search { Some(BeamSearch::new(&rules)) } else { None },
            rules,
            reservation,
            permit,
            sink,
            phase: TaskPhase::Admitted,
            slots: Vec::new(),
            lanes: Vec::new(),
            acceptance_rates: AcceptanceRates::default(),
            is_shifted: false,
            save_points: BTreeSet::new(),
            prompt_logits: Vec::new(),
            prompt_logprobs: Vec::new(),
            started_replies: 0,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase == TaskPhase::Decode && self.lanes.is_empty()
    }

    /// Whether the prompt is still being read, and the request asks for its log-probabilities.
    pub fn is_scoring_prompt(&self) -> bool {
        self.phase != TaskPhase::Decode && self.rules.request.echo && self.rules.request.logprobs.is_some()
    }

    /// A cached prefix has no logits for its tokens, so a prompt that is being scored cannot use it. The prefix was
    /// also computed in other batches, which changes logits slightly, so a request with a seed would not be repeatable
    /// with it.
    pub fn may_use_prefix_cache(&self) -> bool {
        !self.is_scoring_prompt() && self.rules.request.settings.seed.is_none()
    }

    /// How many of a lane's pending tokens one step may decode.
    pub fn max_step_tokens(&self, lane: &Lane) -> usize {
        match self.save_points.range(lane.cached_length + 1..).next() {
            Some(save_point) => save_point - lane.cached_length,
            None => lane.pending_tokens(),
        }
    }

    /// How many draft tokens a lane can take without its reply getting too long.
    pub fn max_draft_length(&self, lane: &Lane) -> usize {
        match &lane.reply {
            Some(reply) if lane.pending_tokens() == 1 => {
                self.rules.max_new_tokens - reply.choice.tokens.len() - 1
            }
            _ => 0,
        }
    }

    /// Creates the prompt's lane, with as much of the prompt as the prefix cache has.
    pub fn start_prefill(
        &mut self,
        backend: &mut dyn Backend,
        cache: &mut PrefixCache,
    ) -> Result<(), Problem> {
        let slot = self.slots[0];
        let request = &self.rules.request;
        let restored = if self.may_use_prefix_cache() && cache.is_enabled() {
            cache.restore(backend, slot, Sequence::prompt(request))
        } else {
            cache.release_slot(backend);
            RestoredPrefix::default()
        };
        self.lanes = vec![Lane::new(slot, request.prompt.clone(), restored.length)];
        if cache.is_enabled() && backend.capabilities().has_state() {
            self.save_points.extend(Sequence::prompt(request).likely_resume_lengths());
            // Where this prompt has branched off an earlier one, others probably will too.
            for length in [request.preamble_length, restored.shared_length] {
                if length >= restored.length + BLOCK_TOKENS || length == request.prompt.len() {
                    self.save_points.insert(length);
                }
            }
        }
        self.phase = TaskPhase::Prefill;
        self.usage.cached = restored.length;
        match restored.logits {
            Some(logits) => self.finish_prefill(backend, cache, logits),
            None => Ok(()),
        }
    }

    /// Advances the lane in `slot`, whose entries the backend has just decoded.
    pub fn process_logits(
        &mut self,
        backend: &mut dyn Backend,
        cache: &mut PrefixCache,
        slot: usize,
        span: BatchSpan,
    ) -> Result<(), Problem> {
        let Some(lane_index) = self.lanes.iter().position(|lane| lane.slot == slot) else { return Ok(()) };
        if self.is_scoring_prompt()
            && let Some(top_count) = self.rules.request.logprobs
        {
            let lane = &self.lanes[lane_index];
            let next_tokens = &lane.tokens[lane.cached_length + 1..];
            for (entry, next_token) in span.token_entries().zip(next_tokens) {
                self.prompt_logprobs.push(token_logprobs(backend.logits(entry)?, *next_token, top_count)?);
            }
        }
        let lane = &mut self.lanes[lane_index];
        lane.cached_length += span.tokens;
        if lane.pending_tokens() > 0 {
            if self.save_points.contains(&lane.cached_length) {
                cache.insert(
                    backend,
                    slot,
                    Sequence::prompt_start(&self.rules.request, lane.cached_length),
                    &[],
                );
            }
            return Ok(());
        }
        if self.phase == TaskPhase::Prefill {
            let logits = backend.logits(span.last_token_entry())?.to_vec();
            return self.finish_prefill(backend, cache, logits);
        }
        if let Some(search) = &mut self.beam_search {
            let step =
                search.add_logits(&self.rules, lane_index, backend.logits(span.last_token_entry())?)?;
            self.apply_beam_step(backend, step);
            return Ok(());
        }
        let has_ended = self.sample_and_verify_draft(backend, lane_index, span)?;
        if has_ended {
            return self.finish_reply(backend, cache, lane_index);
        }
        Ok(())
    }

    /// Caches the prompt, and starts the replies from the `logits` after it.
    fn finish_prefill(
        &mut self,
        backend: &mut dyn Backend,
        cache: &mut PrefixCache,
        logits: Vec<f32>,
    ) -> Result<(), Problem> {
        if self.is_scoring_prompt() {
            let logprobs = std::mem::take(&mut self.prompt_logprobs);
            self.send(ReplyEvent::Prompt(logprobs));
        }
        let prompt = Sequence::prompt(&self.rules.request);
        if !backend.capabilities().has_state() || self.save_points.contains(&prompt.tokens.len()) {
            cache.insert(backend, self.slots[0], prompt, &logits);
        } else {
            cache.insert_without_state(backend, self.slots[0], prompt);
        }
        self.save_points.clear();
        self.phase = TaskPhase::Decode;
        self.prompt_logits = logits;

        if self.rules.max_new_tokens == 0 {
            self.lanes.clear();
            for choice in 0..self.rules.request.choice_count() {
                self.send(ReplyEvent::Part(ReplyPart {
                    choice,
                    finish: Some(FinishReason::Length),
                    ..ReplyPart::default()
                }));
            }
        } else if let Some(search) = &mut self.beam_search {
            // The search starts with a single beam, which has the index 0.
            let step = search.add_logits(&self.rules, 0, &self.prompt_logits)?;
            self.apply_beam_step(backend, step);
        } else {
            let prompt = self.lanes.remove(0);
            for slot in &self.slots[1..] {
                backend.copy_slot(prompt.slot, *slot);
            }
            for slot in self.slots.clone() {
                self.start_next_reply(backend, Lane::new(slot, prompt.tokens.clone(), prompt.cached_length))?;
            }
        }
        Ok(())
    }

    /// Caches the reply if it is the only one so far, and reuses its lane for the next reply.
    fn finish_reply(
        &mut self,
        backend: &mut dyn Backend,
        cache: &mut PrefixCache,
        lane_index: usize,
    ) -> Result<(), Problem> {
        let lane = self.lanes.remove(lane_index);
        // After a rejected draft, a recurrent model may hold only a part of the reply. That ends at no boundary.
        let holds_whole_reply = !self.is_shifted && lane.pending_tokens() == 1;
        if holds_whole_reply && self.started_replies == 1 {
            let sequence = Sequence::with_reply(&self.rules.request, &lane.tokens[..lane.cached_length]);
            // No logits are cached, since the cache keeps only those that follow a prompt.
            cache.insert(backend, lane.slot, sequence, &[]);
        }
        self.start_next_reply(backend, lane)
    }

    fn send_token(&mut self, part: ReplyPart) {
        self.usage.completion += 1;
        self.send(ReplyEvent::Part(part));
    }

    /// Cancels the task if the sink does not take the event. No event is sent after a lost one, so a client never gets
    /// a reply with a gap.
    fn send(&mut self, event: ReplyEvent) {
        if self.permit.is_cancelled() {
            return;
        }
        let was_taken = (self.sink)(event);
        if !was_taken {
            self.permit.cancel();
        }
    }

    /// Starts the next reply in a lane that holds the prompt, and perhaps a finished reply after it.
    fn start_next_reply(&mut self, backend: &mut dyn Backend, mut lane: Lane) -> Result<(), Problem> {
        let Some(reply) = self.sample_first_token()? else { return Ok(()) };
        let prompt_length = self.rules.request.prompt.len();
        if lane.cached_length > prompt_length {
            lane.cached_length = backend.truncate(lane.slot, prompt_length);
        }
        lane.tokens.truncate(prompt_length);
        lane.tokens.extend(&reply.choice.tokens);
        self.lanes.push(Lane { reply: Some(reply), ..Lane::new(lane.slot, lane.tokens, lane.cached_length) });
        Ok(())
    }

    /// Starts replies until one goes on past its first token, and returns that one. Returns `None` if none is left.
    fn sample_first_token(&mut self) -> Result<Option<SampledReply>, Problem> {
        while self.started_replies < self.rules.request.choice_count() {
            let index = self.started_replies;
            let mut choice = Hypothesis::new(&self.rules);
            let mut sampler = Sampler::new(&self.rules.request.settings, index);
            let part = choice.sample(&self.rules, &mut sampler, &self.prompt_logits)?;
            let has_ended = part.finish.is_some();
            self.started_replies += 1;
            self.send_token(ReplyPart { choice: index, ..part });
            if !has_ended {
                return Ok(Some(SampledReply { index, choice, sampler }));
            }
        }
        Ok(None)
    }

    /// Samples one token, and one more for each draft token that equals the sampled one. Returns true if the reply has
    /// ended.
    fn sample_and_verify_draft(
        &mut self,
        backend: &mut dyn Backend,
        lane_index: usize,
        span: BatchSpan,
    ) -> Result<bool, Problem> {
        let draft = std::mem::take(&mut self.lanes[lane_index].draft);
        let decoded_draft = &draft[..span.draft_tokens];
        self.usage.drafted += decoded_draft.iter().filter(|drafted| !drafted.is_padding()).count();
        let mut accepted = 0;
        loop {
            let lane = &mut self.lanes[lane_index];
            let reply = lane.reply.as_mut().expect("after the prefill, a lane that is no beam has a reply");
            let logits = backend.logits(span.last_token_entry() + accepted)?;
            let mut part = reply.choice.sample(&self.rules, &mut reply.sampler, logits)?;
            part.choice = reply.index;
            let token = *reply.choice.tokens.last().expect("a token was just sampled");
            let has_ended = part.finish.is_some();
            lane.tokens.push(token);

            // A draft token that was left out of the batch still shows how good its source is.
            if let Some(drafted) = draft.get(accepted) {
                self.acceptance_rates.update(*drafted, token);
            }
            match decoded_draft.get(accepted) {
                Some(drafted) if !has_ended && drafted.token == token => {
                    if !drafted.is_padding() {
                        self.usage.drafts_accepted += 1;
                    }
                    lane.cached_length += 1;
                    accepted += 1;
                    self.send_token(part);
                }
                rejected => {
                    if rejected.is_some() {
                        lane.cached_length = backend.truncate(lane.slot, lane.cached_length);
                    }
                    self.send_token(part);
                    return Ok(has_ended);
                }
            }
        }
    }

    fn apply_beam_step(&mut self, backend: &mut dyn Backend, step: BeamStep) {
        match step {
            BeamStep::NeedsMoreLogits => {}
            BeamStep::Continue(continuations) => self.fork_lanes(backend, &continuations),
            BeamStep::Finished(parts) => {
                self.lanes.clear();
                for part in parts {
                    self.send_token(part);
                }
            }
        }
    }

    /// Replaces the lanes by one for each new beam. A beam's first child takes over its slot, and further children get
    /// a copy in the slot of a beam that has no children.
    fn fork_lanes(&mut self, backend: &mut dyn Backend, continuations: &[Continuation]) {
        let parents = std::mem::take(&mut self.lanes);
        let is_free = |slot: &usize| continuations.iter().all(|child| parents[child.parent].slot != *slot);
        let mut free_slots: Vec<usize> = self.slots.iter().copied().filter(is_free).collect();
        for child in continuations {
            let parent = &parents[child.parent];
            let mut slot = parent.slot;
            if self.lanes.iter().any(|sibling| sibling.slot == parent.slot) {
                slot = free_slots.pop().expect("there is a slot for each beam");
                backend.copy_slot(parent.slot, slot);
            }
            let tokens = [&parent.tokens[..], &[child.token]].concat();
            self.lanes.push(Lane::new(slot, tokens, parent.cached_length));
        }
    }
}
