//! The scheduler's loop, and how it fills each batch.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;

use enginery_model::Problem;

use super::draft_model::DraftModel;
use super::prefix_cache::{CHUNK_TOKENS, PrefixCache};
use super::sequence::Sequence;
use super::speculation::{self, DraftSource, DraftToken, MAX_LOOKUP_TOKENS};
use super::task::{BatchSpan, Task, TaskPhase};
use crate::{Backend, BatchEntry, Heartbeat, ReplyEvent, ServerSetup, Serving};

/// For how many steps after its first an adapter keeps running, before the next adapter gets its turn. A switch costs
/// about as much as a small step.
const STEPS_PER_ADAPTER: usize = 8;
/// The most tokens of a prompt in one step if the request asks for their log-probabilities, since each needs logits.
const MAX_SCORED_PROMPT_TOKENS: usize = 64;
/// The most tokens that a lane adds only to pad a batch to a size that is quicker.
const MAX_PADDING_TOKENS: usize = 3;
/// A prediction layer and the head are taken to need this share of the engine's time for a token.
const PREDICTION_COST: f32 = 0.1;
/// A prediction layer that is not expected to save time still drafts once in this many tokens, as the text may have
/// become easier.
const PREDICTION_PROBE_INTERVAL: usize = 16;

/// The tokens that one lane has in a batch.
#[derive(Clone, Copy)]
struct ScheduledLane {
    task_index: usize,
    lane_index: usize,
    slot: usize,
    /// How many of the lane's pending tokens are decoded.
    tokens: usize,
    /// How many draft tokens follow them.
    draft_tokens: usize,
}

/// A task that is prefilling a prompt which starts like another task's.
struct PrefixLeader {
    task_index: usize,
    shared_length: usize,
}

/// An error that ends one of the running tasks.
struct TaskFailure {
    task_index: usize,
    problem: Problem,
}

pub struct Scheduler {
    backend: Box<dyn Backend>,
    draft_model: Option<DraftModel>,
    setup: ServerSetup,
    prefix_cache: PrefixCache,
    waiting: VecDeque<Task>,
    running: Vec<Task>,
    /// A batch has only one LoRA adapter, so adapters take turns. This is the one that runs now.
    current_adapter: Option<usize>,
    adapter_steps_left: usize,
    /// Whether several tasks have run at once since none last did. Their cells are then scattered in the KV cache.
    has_shared_cache: bool,
}

impl Scheduler {
    pub fn new(backend: Box<dyn Backend>, draft_model: Option<DraftModel>, setup: ServerSetup) -> Self {
        let can_cache_prefixes = setup.serving.use_cache && backend.capabilities().is_pooled;
        let capacity_bytes = if can_cache_prefixes { setup.serving.prefix_cache_bytes } else { 0 };
        Self {
            backend,
            draft_model,
            setup,
            prefix_cache: PrefixCache::new(capacity_bytes),
            waiting: VecDeque::new(),
            running: Vec::new(),
            current_adapter: None,
            adapter_steps_left: 0,
            has_shared_cache: false,
        }
    }

    /// Runs until the sender is dropped and every task has ended.
    pub fn run(mut self, arrivals: Receiver<Task>, heartbeat: Heartbeat) {
        loop {
            if self.is_idle() {
                let Ok(task) = arrivals.recv() else { return };
                self.enqueue(task);
            }
            self.waiting.extend(arrivals.try_iter());
            heartbeat.step(|| self.step());
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub(super) fn enqueue(&mut self, task: Task) {
        self.waiting.push_back(task);
    }

    pub(super) fn step(&mut self) {
        self.waiting.retain(|task| !task.permit.is_cancelled());
        // Nothing has failed in this step yet, so this only frees the slots of cancelled tasks.
        self.remove_ended_tasks(&[]);
        self.admit_waiting_tasks();
        let failures = self.start_prefills();
        self.remove_ended_tasks(&failures);
        let failures = self.run_batch();
        self.remove_ended_tasks(&failures);
    }

    /// Admits tasks strictly in the order of their arrival, so that one that needs many slots cannot starve.
    fn admit_waiting_tasks(&mut self) {
        while let Some(next) = self.waiting.front() {
            let needed = next.reservation;
            let is_free = |slot: &usize| self.running.iter().all(|task| !task.slots.contains(slot));
            let slots: Vec<usize> =
                (0..self.backend.capabilities().slots).filter(is_free).take(needed.slots).collect();
            let used_shares: usize = self.running.iter().map(|task| task.reservation.kv_shares).sum();
            if slots.len() < needed.slots || used_shares + needed.kv_shares > self.setup.load.batch_size {
                return;
            }
            let mut task = self.waiting.pop_front().expect("the queue has a first task");
            task.slots = slots;
            self.has_shared_cache = !self.running.is_empty();
            self.running.push(task);
        }
    }

    fn start_prefills(&mut self) -> Vec<TaskFailure> {
        let mut failures = Vec::new();
        for task_index in 0..self.running.len() {
            let task = &self.running[task_index];
            if task.phase != TaskPhase::Admitted {
                continue;
            }
            if let Some(leader) = self.find_prefix_leader(task) {
                if self.backend.capabilities().has_state() {
                    self.running[leader.task_index].save_points.insert(leader.shared_length);
                }
                continue;
            }
            let task = &mut self.running[task_index];
            if let Err(problem) = task.start_prefill(&mut *self.backend, &mut self.prefix_cache) {
                failures.push(TaskFailure { task_index, problem });
            }
        }
        failures
    }

    /// Finds another task to wait for, after which this one finds the start of its prompt in the prefix cache. That pays
    /// if the start is at least half of the other prompt, and at least a chunk more than the cache had of it.
    fn find_prefix_leader(&self, task: &Task) -> Option<PrefixLeader> {
        if !self.prefix_cache.is_enabled() || !task.may_use_prefix_cache() {
            return None;
        }
        let capabilities = self.backend.capabilities();
        let prompt = Sequence::prompt(&task.rules.request);
        for (task_index, leader) in self.running.iter().enumerate() {
            if leader.phase != TaskPhase::Prefill {
                continue;
            }
            let leader_prompt = Sequence::prompt(&leader.rules.request);
            let worthwhile_length = (leader.usage.cached + CHUNK_TOKENS).max(leader_prompt.tokens.len() / 2);
            let shared_length = prompt.reusable_length(leader_prompt, capabilities);
            // To save a state, the leader must stop there. That would change the batches of a request with a seed.
            let can_stop = leader.may_use_prefix_cache() && leader.lanes[0].cached_length < shared_length;
            if shared_length >= worthwhile_length && (can_stop || !capabilities.has_state()) {
                return Some(PrefixLeader { task_index, shared_length });
            }
        }
        None
    }

    /// Fills one batch, decodes it, and passes the logits to the tasks.
    fn run_batch(&mut self) -> Vec<TaskFailure> {
        self.drop_unwanted_cells();
        self.prepare_slots();
        let adapter = self.choose_adapter();
        let mut batch = self.schedule_pending_tokens(adapter);
        if self.should_speculate(&batch) {
            self.schedule_draft_tokens(&mut batch);
        }
        // llama.cpp computes slots together only if they come in order.
        batch.sort_by_key(|scheduled| scheduled.slot);
        let entries: Vec<BatchEntry> =
            batch.iter().flat_map(|scheduled| self.batch_entries(*scheduled)).collect();
        if let Err(problem) = self.backend.set_adapter(adapter).and_then(|()| self.backend.decode(&entries)) {
            return batch
                .iter()
                .map(|scheduled| TaskFailure { task_index: scheduled.task_index, problem: problem.clone() })
                .collect();
        }
        self.process_logits(&batch)
    }

    fn process_logits(&mut self, batch: &[ScheduledLane]) -> Vec<TaskFailure> {
        let mut failures: Vec<TaskFailure> = Vec::new();
        let mut first_entry = 0;
        for &ScheduledLane { task_index, slot, tokens, draft_tokens, .. } in batch {
            let span = BatchSpan { first_entry, tokens, draft_tokens };
            first_entry += tokens + draft_tokens;
            if failures.iter().any(|failure| failure.task_index == task_index) {
                continue;
            }
            let task = &mut self.running[task_index];
            if let Err(problem) = task.process_logits(&mut *self.backend, &mut self.prefix_cache, slot, span)
            {
                failures.push(TaskFailure { task_index, problem });
            }
        }
        failures
    }

    /// Before a reply's next token, drops what the KV cache is not meant to keep. With attention sinks, that is what
    /// lies between the sinks and the latest tokens. Without `use_cache`, it is everything.
    fn drop_unwanted_cells(&mut self) {
        let window = self.setup.load.sequence_length;
        let serving = self.setup.serving;
        for task in self.running.iter_mut().filter(|task| task.phase == TaskPhase::Decode) {
            for lane in task.lanes.iter_mut().filter(|lane| lane.pending_tokens() == 1) {
                if let Some(sinks) = serving.attention_sinks
                    && lane.tokens.len() > window
                {
                    // A shift rotates every key in the cache, so it frees an eighth of the window more than needed.
                    let count = lane.tokens.len() - window + (window - sinks) / 8;
                    self.backend.shift(lane.slot, sinks..sinks + count);
                    lane.tokens.drain(sinks..sinks + count);
                    lane.cached_length -= count;
                    task.is_shifted = true;
                }
                if !serving.use_cache && lane.length_when_cleared != lane.tokens.len() {
                    self.backend.clear_slot(lane.slot);
                    lane.cached_length = 0;
                    lane.length_when_cleared = lane.tokens.len();
                }
            }
        }
    }

    /// Tells the backend each lane's length. A text that has crossed LongRoPE's original length loses its cells, and is
    /// then read again in steps, like any prompt.
    fn prepare_slots(&mut self) {
        for lane in self.running.iter_mut().flat_map(|task| &mut task.lanes) {
            let was_emptied = self.backend.prepare(lane.slot, lane.tokens.len());
            if was_emptied {
                lane.cached_length = 0;
            }
        }
    }

    /// Picks the adapter for this step, round robin among those that running tasks use.
    fn choose_adapter(&mut self) -> Option<usize> {
        let current = self.current_adapter;
        let adapters_in_use =
            self.running.iter().filter(|task| !task.lanes.is_empty()).map(|task| task.rules.request.adapter);
        if self.adapter_steps_left > 0 && adapters_in_use.clone().any(|adapter| adapter == current) {
            self.adapter_steps_left -= 1;
        } else {
            let next_higher = adapters_in_use.clone().filter(|adapter| *adapter > current).min();
            self.current_adapter = next_higher.or_else(|| adapters_in_use.min()).unwrap_or(current);
            self.adapter_steps_left = STEPS_PER_ADAPTER;
        }
        self.current_adapter
    }

    /// Divides the batch among the lanes that use this adapter. Each reply gets its one token first, and prompts share
    /// the rest, shortest first.
    fn schedule_pending_tokens(&self, adapter: Option<usize>) -> Vec<ScheduledLane> {
        let mut batch = Vec::new();
        for (task_index, task) in self.running.iter().enumerate() {
            if task.rules.request.adapter != adapter {
                continue;
            }
            for (lane_index, lane) in task.lanes.iter().enumerate() {
                let tokens = task.max_step_tokens(lane);
                batch.push(ScheduledLane {
                    task_index,
                    lane_index,
                    slot: lane.slot,
                    tokens,
                    draft_tokens: 0,
                });
            }
        }
        batch.sort_by_key(|scheduled| scheduled.tokens);
        let mut tokens_left = self.token_budget(&batch);
        for scheduled in &mut batch {
            scheduled.tokens = scheduled.tokens.min(tokens_left);
            if self.running[scheduled.task_index].is_scoring_prompt() {
                scheduled.tokens = scheduled.tokens.min(MAX_SCORED_PROMPT_TOKENS);
            }
            tokens_left -= scheduled.tokens;
        }
        batch.retain(|scheduled| scheduled.tokens > 0);
        batch
    }

    /// The most tokens for this batch. While replies wait for it, the batch is kept to a micro-batch, but prompts still
    /// get at least half of one.
    fn token_budget(&self, batch: &[ScheduledLane]) -> usize {
        let max_entries = self.backend.max_entries();
        if !self.running.iter().any(|task| task.phase == TaskPhase::Decode) {
            return max_entries;
        }
        let replies = batch.iter().filter(|scheduled| scheduled.tokens == 1).count();
        let micro_batch = self.setup.tuning.micro_batch;
        max_entries.min((replies + micro_batch / 2).max(micro_batch))
    }

    /// Speculation needs a cache from which rejected tokens can be removed, and a batch that reads no prompt.
    fn should_speculate(&self, batch: &[ScheduledLane]) -> bool {
        let has_draft_source =
            self.setup.serving.lookup || self.setup.serving.mtp || self.draft_model.is_some();
        has_draft_source
            && self.setup.serving.use_cache
            && self.backend.capabilities().is_pooled
            && !batch.is_empty()
            && batch.iter().all(|scheduled| scheduled.tokens == 1)
    }

    /// Drafts tokens for each lane, and adds those to the batch that are worth their time.
    fn schedule_draft_tokens(&mut self, batch: &mut [ScheduledLane]) {
        let mut chances = Vec::new();
        for scheduled in &*batch {
            let draft = self.draft_for_lane(*scheduled, batch.len());
            let task = &mut self.running[scheduled.task_index];
            chances.push(task.acceptance_rates.cumulative_chances(&draft));
            task.lanes[scheduled.lane_index].draft = draft;
        }
        let tuning = &self.setup.tuning;
        let max_draft_tokens = self.backend.max_entries().min(tuning.micro_batch).saturating_sub(batch.len());
        let capabilities = self.backend.capabilities();
        let counts = if capabilities.is_recurrent {
            let rewind = capabilities.recurrent_rewind;
            vec![speculation::best_even_draft_count(&chances, max_draft_tokens, rewind, tuning); batch.len()]
        } else {
            speculation::best_draft_counts(&chances, batch.len(), max_draft_tokens, tuning)
        };
        for (scheduled, count) in batch.iter_mut().zip(counts) {
            scheduled.draft_tokens = count;
            if capabilities.is_recurrent && count > capabilities.recurrent_rewind {
                self.backend.set_rewind_point(scheduled.slot);
            }
        }
    }

    /// Drafts by lookup or with a model, whichever has lately been accepted more often, and appends padding.
    fn draft_for_lane(&mut self, scheduled: ScheduledLane, lanes_in_batch: usize) -> Vec<DraftToken> {
        let task = &self.running[scheduled.task_index];
        let lane = &task.lanes[scheduled.lane_index];
        let context_left = self.setup.load.sequence_length.saturating_sub(lane.tokens.len());
        // A draft token past LongRoPE's original length would be checked with the wrong factors.
        let until_rope_switch = self.backend.capabilities().tokens_until_rope_switch(lane.tokens.len());
        let max_length = task.max_draft_length(lane).min(context_left).min(until_rope_switch);

        let mut draft = Vec::new();
        if self.setup.serving.lookup {
            draft = speculation::look_up(&lane.tokens, max_length.min(MAX_LOOKUP_TOKENS));
        }
        let rates = &task.acceptance_rates;
        let model_rate = rates.get(DraftSource::Model);
        let model_is_better = draft.first().is_none_or(|first| rates.get(first.source) < model_rate);
        if model_is_better && max_length > 0 {
            let best_length = |cost| {
                speculation::best_model_draft_length(model_rate, cost, lanes_in_batch, &self.setup.tuning)
                    .min(max_length)
            };
            let mut model_draft = Vec::new();
            if self.setup.serving.mtp {
                let is_probe = lane.tokens.len().is_multiple_of(PREDICTION_PROBE_INTERVAL);
                let length =
                    best_length(PREDICTION_COST).clamp(usize::from(is_probe), Serving::MAX_PREDICTED_TOKENS);
                let tokens = self.backend.predict(scheduled.slot, &lane.tokens, length);
                model_draft
                    .extend(tokens.into_iter().map(|token| DraftToken { token, source: DraftSource::Model }));
            } else if let Some(draft_model) = &mut self.draft_model
                && task.slots.len() == 1
            {
                model_draft =
                    draft_model.draft(scheduled.slot, &lane.tokens, best_length(draft_model.relative_cost));
            }
            if !model_draft.is_empty() {
                draft = model_draft;
            }
            // A model's head may have more rows than the engine has tokens.
            let vocabulary_size = task.rules.text.tokenizer.size();
            if let Some(index) = draft.iter().position(|drafted| drafted.token as usize >= vocabulary_size) {
                draft.truncate(index);
            }
        }
        // A drafted end token is always dropped again. A recurrent model would then not hold the whole reply, and so could
        // not cache it.
        if self.backend.capabilities().is_recurrent
            && let Some(index) =
                draft.iter().position(|drafted| task.rules.end_tokens.contains(&drafted.token))
        {
            draft.truncate(index);
        }
        let padding = DraftToken { token: lane.tokens[lane.tokens.len() - 1], source: DraftSource::Padding };
        draft.resize((draft.len() + MAX_PADDING_TOKENS).min(max_length), padding);
        draft
    }

    fn batch_entries(&self, scheduled: ScheduledLane) -> impl Iterator<Item = BatchEntry> {
        let task = &self.running[scheduled.task_index];
        let lane = &task.lanes[scheduled.lane_index];
        let is_scoring_prompt = task.is_scoring_prompt();
        let pending = lane.tokens[lane.cached_length..][..scheduled.tokens].iter().copied();
        let drafted = lane.draft[..scheduled.draft_tokens].iter().map(|drafted| drafted.token);
        pending.chain(drafted).zip(lane.cached_length..).map(move |(token, position)| BatchEntry {
            token,
            position,
            slot: lane.slot,
            wants_logits: is_scoring_prompt || position + 1 >= lane.tokens.len(),
        })
    }

    /// Removes the running tasks that are cancelled, have failed or are finished.
    fn remove_ended_tasks(&mut self, failures: &[TaskFailure]) {
        for task_index in (0..self.running.len()).rev() {
            let task = &self.running[task_index];
            if task.permit.is_cancelled() {
                self.end_task(task_index, None);
            } else if let Some(failure) = failures.iter().find(|failure| failure.task_index == task_index) {
                self.end_task(task_index, Some(ReplyEvent::Failed(failure.problem.clone())));
            } else if task.is_finished() {
                self.end_task(task_index, Some(ReplyEvent::Done(task.usage)));
            }
        }
    }

    /// Whether a finished task's slot is as if its prompt had just been restored, and can be cut back to any length.
    fn can_keep_slot(&self, task: &Task) -> bool {
        let capabilities = self.backend.capabilities();
        let is_plain_cache = !capabilities.has_state()
            && !capabilities.has_long_factors(usize::MAX)
            && !self.setup.serving.mtp;
        is_plain_cache && !self.has_shared_cache && task.slots.len() == 1 && !task.is_shifted
    }

    fn end_task(&mut self, task_index: usize, last_event: Option<ReplyEvent>) {
        let is_done = matches!(last_event, Some(ReplyEvent::Done(_)));
        let keeps_slot = is_done && self.can_keep_slot(&self.running[task_index]);
        let Task { mut sink, permit, slots, .. } = self.running.remove(task_index);
        for slot in slots {
            if keeps_slot {
                self.prefix_cache.keep_in_slot(&mut *self.backend, slot);
            } else {
                self.backend.clear_slot(slot);
            }
            if let Some(draft_model) = &mut self.draft_model {
                draft_model.clear_slot(slot);
            }
        }
        // A client that gets the last event may send another request at once, and must not find the queue full.
        drop(permit);
        if let Some(event) = last_event {
            sink(event);
        }
    }
}
