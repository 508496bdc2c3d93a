//! Tests of the scheduler on a fake backend. Each test runs the steps itself, so none depends on timing.

mod states;

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use enginery_model::Files;
use enginery_model::text::{Alphabet, Piece, PieceKind, RuntimeVocabulary, TextProcessor};

use super::fake_backend::{FAILING_TOKEN, FakeBackend, FakeModel, FakeState, VOCABULARY_SIZE};
use super::prefix_cache::CHUNK_TOKENS;
use super::{DraftModel, Scheduler, Task};
use crate::handle::RequestCounter;
use crate::limits::RequestLimits;
use crate::search::{ReplyRules, VocabularyMask};
use crate::{
    Backend, CacheSalt, Generation, KvCache, Load, ReplyEvent, Request, RequestHandle, ServerSetup, Serving,
    Usage,
};

const SLOTS: usize = 4;

/// The next token depends on every token so far, so any wrong token in a slot changes the reply.
fn hashing_model(text: &[u32]) -> u32 {
    text.iter().fold(7, |hash, token| (hash * 31 + token + 1) % 197)
}

/// Counts from 0 to 9, again and again.
fn counting_model(text: &[u32]) -> u32 {
    (text[text.len() - 1] + 1) % 10
}

/// What the model says by itself, without a scheduler.
fn expected_reply(model: FakeModel, prompt: &[u32], length: usize) -> Vec<u32> {
    let mut text = prompt.to_vec();
    for _ in 0..length {
        text.push(model(&text));
    }
    text.split_off(prompt.len())
}

/// A vocabulary in which each token's text is its id and a space.
fn numbered_vocabulary() -> TextProcessor {
    let piece = |id| {
        let spelling = format!("{id} ");
        Some(Piece { bytes: spelling.clone().into(), spelling, kind: PieceKind::Normal })
    };
    let vocabulary = RuntimeVocabulary {
        encode: Box::new(|_| Vec::new()),
        encode_plain: Box::new(|_| Vec::new()),
        added: Vec::new(),
        alphabet: Alphabet::ByteLevel,
        pieces: (0..VOCABULARY_SIZE).map(piece).collect(),
        named: Default::default(),
        prefix: Vec::new(),
        suffix: Vec::new(),
    };
    TextProcessor::with_tokenizer(vocabulary.into(), &Files::default(), None).unwrap()
}

fn request(prompt: &[u32], reply_length: u32) -> Request {
    let settings = Generation { max_new_tokens: Some(reply_length), ..Generation::default() };
    Request { prompt: prompt.into(), settings, ..Request::default() }
}

fn long_prompt(length: u32) -> Vec<u32> {
    (0..length).map(|position| position % 150).collect()
}

/// A client's view of a submitted request.
struct Client {
    handle: RequestHandle,
    events: Receiver<ReplyEvent>,
}

/// The events that a client has received.
#[derive(Default)]
struct Received {
    tokens: Vec<u32>,
    usage: Option<Usage>,
    has_failed: bool,
}

impl Client {
    fn receive(&self) -> Received {
        let mut received = Received::default();
        for event in self.events.try_iter() {
            match event {
                ReplyEvent::Prompt(_) => {}
                ReplyEvent::Part(part) => received.tokens.push(part.text.trim().parse().unwrap()),
                ReplyEvent::Done(usage) => received.usage = Some(usage),
                ReplyEvent::Failed(_) => received.has_failed = true,
            }
        }
        received
    }
}

struct Harness {
    scheduler: Scheduler,
    backend: Arc<Mutex<FakeState>>,
    limits: RequestLimits,
    text: Arc<TextProcessor>,
}

impl Harness {
    fn new(model: FakeModel, batch_size: usize, serving: Serving, draft_model: Option<FakeModel>) -> Self {
        let draft_backend = draft_model.map(|model| FakeBackend::new(model, SLOTS));
        Self::on(FakeBackend::new(model, SLOTS), batch_size, serving, draft_backend)
    }

    fn on(
        backend: FakeBackend,
        batch_size: usize,
        serving: Serving,
        draft_backend: Option<FakeBackend>,
    ) -> Self {
        let load = Load::new(batch_size, 512, KvCache::Float16);
        let capabilities = backend.capabilities();
        let draft_model =
            draft_backend.map(|backend| DraftModel::new(Box::new(backend), VOCABULARY_SIZE, 512, 0.01));
        Self {
            backend: backend.state.clone(),
            scheduler: Scheduler::new(
                Box::new(backend),
                draft_model,
                ServerSetup { serving, ..ServerSetup::plain(load) },
            ),
            limits: RequestLimits { load, serving, capabilities, vocabulary_size: VOCABULARY_SIZE },
            text: Arc::new(numbered_vocabulary()),
        }
    }

    fn plain(batch_size: usize) -> Self {
        Self::new(hashing_model, batch_size, Serving::default(), None)
    }

    fn with_prefix_cache(prefix_cache_bytes: u64) -> Self {
        Self::new(hashing_model, 2, Serving { prefix_cache_bytes, ..Serving::default() }, None)
    }

    fn submit(&mut self, mut request: Request) -> Client {
        let size = self.limits.resolve(&mut request, &self.text.generation).unwrap();
        let rules = ReplyRules {
            request,
            max_new_tokens: size.max_new_tokens,
            end_tokens: Vec::new(),
            matcher: None,
            text: self.text.clone(),
            vocabulary: Arc::new(VocabularyMask::new(&self.text.tokenizer)),
        };
        let permit = RequestCounter::default().try_acquire(1).unwrap();
        let handle = permit.handle();
        let (sender, events) = mpsc::channel();
        let sink = Box::new(move |event| sender.send(event).is_ok());
        self.scheduler.enqueue(Task::new(rules, size.reservation, sink, permit));
        Client { handle, events }
    }

    fn run_until_idle(&mut self) {
        for _ in 0..1000 {
            if self.scheduler.is_idle() {
                // The prefix cache may leave a long prompt in the first slot.
                let slots = &self.backend.lock().unwrap().slots;
                let kept_count = usize::from(slots[0].len() >= CHUNK_TOKENS);
                assert!(slots[kept_count..].iter().all(Vec::is_empty), "a slot was not freed");
                return;
            }
            self.scheduler.step();
        }
        panic!("the scheduler does not finish");
    }

    /// Runs one request alone, checks that the reply is the model's own, and returns its usage.
    fn run_and_check(&mut self, model: FakeModel, request: Request) -> Usage {
        let expected =
            expected_reply(model, &request.prompt, request.settings.max_new_tokens.unwrap() as usize);
        let client = self.submit(request);
        self.run_until_idle();
        let received = client.receive();
        assert_eq!(received.tokens, expected);
        received.usage.unwrap()
    }

    fn cached_tokens(&mut self, request: Request) -> usize {
        self.run_and_check(hashing_model, request).cached
    }

    /// For each batch so far, how many entries each slot had.
    fn batch_shapes(&self) -> Vec<[usize; SLOTS]> {
        let mut shapes = Vec::new();
        for batch in &self.backend.lock().unwrap().batches {
            shapes.push(std::array::from_fn(|slot| batch.iter().filter(|entry| entry.slot == slot).count()));
        }
        shapes
    }
}

#[test]
fn requests_share_batches_and_get_their_own_replies() {
    let mut harness = Harness::plain(2);
    let first = harness.submit(request(&[1, 2, 3], 3));
    let second = harness.submit(request(&[4, 5], 2));
    harness.run_until_idle();
    assert_eq!(harness.batch_shapes(), [[3, 2, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]]);
    assert_eq!(first.receive().tokens, expected_reply(hashing_model, &[1, 2, 3], 3));
    assert_eq!(second.receive().tokens, expected_reply(hashing_model, &[4, 5], 2));
}

#[test]
fn a_prompt_fills_the_batch_unless_a_reply_waits() {
    let mut harness = Harness::plain(2);
    let _first = harness.submit(request(&long_prompt(130), 3));
    harness.scheduler.step();
    harness.scheduler.step();
    let _second = harness.submit(request(&long_prompt(240), 1));
    harness.run_until_idle();
    let shapes = [[100, 0], [30, 0], [1, 63], [1, 63], [0, 100], [0, 14]];
    assert_eq!(harness.batch_shapes(), shapes.map(|[first, second]| [first, second, 0, 0]));
}

#[test]
fn a_request_waits_for_a_share_of_the_kv_cache_even_if_a_slot_is_free() {
    let mut harness = Harness::plain(1);
    let _first = harness.submit(request(&[1, 2, 3], 2));
    let _second = harness.submit(request(&[4, 5], 1));
    harness.run_until_idle();
    assert_eq!(harness.batch_shapes(), [[3, 0, 0, 0], [1, 0, 0, 0], [2, 0, 0, 0]]);
}

#[test]
fn a_small_request_does_not_overtake_one_that_needs_all_slots() {
    let mut harness = Harness::plain(4);
    let _running = harness.submit(request(&[1], 2));
    let _wide = harness.submit(Request { choices: Some(SLOTS), ..request(&[2, 3], 2) });
    let _small = harness.submit(request(&[4, 5, 6], 1));
    harness.run_until_idle();
    assert_eq!(
        harness.batch_shapes(),
        [[1, 0, 0, 0], [1, 0, 0, 0], [2, 0, 0, 0], [1, 1, 1, 1], [3, 0, 0, 0]]
    );
}

#[test]
fn cancelled_requests_make_way_for_the_next_at_once() {
    let mut harness = Harness::plain(1);
    let running = harness.submit(request(&[1], 100));
    let waiting = harness.submit(request(&[2, 3], 100));
    let next = harness.submit(request(&[4, 5, 6], 1));
    harness.scheduler.step();
    drop(running.handle);
    drop(waiting.handle);
    harness.run_until_idle();
    assert_eq!(harness.batch_shapes(), [[1, 0, 0, 0], [3, 0, 0, 0]]);
    assert!(matches!(running.events.try_iter().collect::<Vec<_>>()[..], [ReplyEvent::Part(_)]));
    assert_eq!(waiting.events.try_iter().count(), 0);
    assert_eq!(next.receive().tokens, expected_reply(hashing_model, &[4, 5, 6], 1));
}

#[test]
fn a_sink_that_takes_no_event_cancels_its_request() {
    let mut harness = Harness::plain(1);
    let Client { handle: _handle, events } = harness.submit(request(&[1], 100));
    drop(events);
    harness.run_until_idle();
    assert_eq!(harness.batch_shapes().len(), 1);
}

#[test]
fn a_failed_batch_fails_only_the_requests_in_it() {
    let mut harness = Harness::plain(1);
    let failing = harness.submit(request(&[FAILING_TOKEN], 2));
    harness.run_and_check(hashing_model, request(&[1], 2));
    assert!(failing.receive().has_failed);
}

#[test]
fn the_same_prompt_comes_whole_from_the_prefix_cache() {
    let mut harness = Harness::with_prefix_cache(1 << 20);
    assert_eq!(harness.cached_tokens(request(&long_prompt(300), 3)), 0);
    assert_eq!(harness.cached_tokens(request(&long_prompt(300), 3)), 300);
}

#[test]
fn reuse_ends_only_at_a_boundary_that_both_requests_have() {
    let reused = |first_boundaries: &[usize], second_boundaries: &[usize]| {
        let mut harness = Harness::with_prefix_cache(1 << 20);
        harness
            .cached_tokens(Request { boundaries: first_boundaries.into(), ..request(&long_prompt(300), 1) });
        let mut prompt = long_prompt(300);
        prompt[230] = 160;
        harness.cached_tokens(Request { boundaries: second_boundaries.into(), ..request(&prompt, 1) })
    };
    assert_eq!(reused(&[], &[]), 192);
    assert_eq!(reused(&[220], &[]), 192);
    assert_eq!(reused(&[], &[220]), 192);
    assert_eq!(reused(&[220, 240], &[220, 240]), 220);
}

#[test]
fn prefixes_are_shared_only_with_the_same_salt_and_adapter() {
    let mut harness = Harness::with_prefix_cache(1 << 20);
    let salted = |salt| Request { cache_salt: Some(CacheSalt::new(salt)), ..request(&long_prompt(200), 1) };
    assert_eq!(harness.cached_tokens(salted("a")), 0);
    assert_eq!(harness.cached_tokens(salted("b")), 0);
    assert_eq!(harness.cached_tokens(request(&long_prompt(200), 1)), 0);
    assert_eq!(harness.cached_tokens(Request { adapter: Some(0), ..salted("a") }), 0);
    assert_eq!(harness.cached_tokens(salted("a")), 200);
}

#[test]
fn a_full_prefix_cache_keeps_the_start_of_a_text() {
    // The fake backend saves one byte for each token.
    let mut harness = Harness::with_prefix_cache(200);
    harness.cached_tokens(request(&long_prompt(300), 1));
    assert_eq!(harness.cached_tokens(request(&long_prompt(300), 1)), 128);
}

#[test]
fn a_prompt_waits_for_the_same_one_that_is_being_read() {
    let mut harness = Harness::with_prefix_cache(1 << 20);
    let _leader = harness.submit(request(&long_prompt(300), 2));
    assert_eq!(harness.cached_tokens(request(&long_prompt(300), 2)), 300);
}

#[test]
fn accepted_lookups_save_steps() {
    let mut harness = Harness::new(counting_model, 1, Serving { lookup: true, ..Serving::default() }, None);
    let prompt: Vec<u32> = (0..30).map(|position| position % 10).collect();
    let usage = harness.run_and_check(counting_model, request(&prompt, 40));
    assert!(usage.drafts_accepted > 20, "{usage:?}");
    assert_eq!(usage.drafted, usage.drafts_accepted);
    assert_eq!(harness.batch_shapes().len(), 40 - usage.drafts_accepted);
}

#[test]
fn a_draft_model_that_agrees_has_all_its_tokens_accepted() {
    let mut harness = Harness::new(hashing_model, 1, Serving::default(), Some(hashing_model));
    let usage = harness.run_and_check(hashing_model, request(&[1, 2, 3], 40));
    assert!(usage.drafts_accepted > 20, "{usage:?}");
    assert_eq!(usage.drafted, usage.drafts_accepted);
}

#[test]
fn rejected_draft_tokens_leave_no_trace_in_the_reply() {
    let sometimes_wrong = |text: &[u32]| hashing_model(text) + u32::from(text.len().is_multiple_of(5));
    let mut harness = Harness::new(hashing_model, 1, Serving::default(), Some(sometimes_wrong));
    let usage = harness.run_and_check(hashing_model, request(&[1, 2, 3], 40));
    assert!((1..usage.drafted).contains(&usage.drafts_accepted), "{usage:?}");
}

#[test]
fn a_prediction_layer_drafts_without_changing_the_reply() {
    for backend in [FakeBackend::new, FakeBackend::recurrent] {
        let serving = Serving { mtp: true, ..Serving::default() };
        let mut harness = Harness::on(backend(hashing_model, SLOTS), 1, serving, None);
        let usage = harness.run_and_check(hashing_model, request(&[1, 2, 3], 100));
        assert!((20..usage.drafted).contains(&usage.drafts_accepted), "{usage:?}");
    }
}

#[test]
fn a_chat_s_next_turn_finds_its_start_still_in_the_slot_and_other_requests_find_nothing_there() {
    let mut harness = Harness::with_prefix_cache(1 << 20);
    let restored_chunks =
        |harness: &Harness| std::mem::take(&mut harness.backend.lock().unwrap().restored_chunks);
    harness.cached_tokens(request(&long_prompt(2 * CHUNK_TOKENS as u32), 2));
    assert_eq!(harness.cached_tokens(request(&long_prompt(400), 2)), 2 * CHUNK_TOKENS);
    assert_eq!(restored_chunks(&harness), 0);

    let mut branch = long_prompt(400);
    branch[CHUNK_TOKENS + 1] = 0;
    assert_eq!(harness.cached_tokens(request(&branch, 2)), CHUNK_TOKENS);
    // The slot now holds the branch, so the first text's later chunks come from the cache.
    assert_eq!(harness.cached_tokens(request(&long_prompt(400), 2)), 400);
    assert_eq!(restored_chunks(&harness), 3);

    let salted = Request { cache_salt: Some(CacheSalt::new("a")), ..request(&long_prompt(400), 2) };
    assert_eq!(harness.cached_tokens(salted), 0);
    let mut seeded = request(&long_prompt(300), 2);
    seeded.settings.seed = Some(1);
    assert_eq!(harness.cached_tokens(seeded), 0);
}
