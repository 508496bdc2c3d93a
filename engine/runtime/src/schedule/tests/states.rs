//! The prefix cache and speculation for a model whose state cannot go back.

use super::*;

fn recurrent(prefix_cache_bytes: u64) -> Harness {
    let serving = Serving { prefix_cache_bytes, ..Serving::default() };
    Harness::on(FakeBackend::recurrent(hashing_model, SLOTS), 2, serving, None)
}

/// A request whose first `shared` tokens are a message that others have too.
fn branch(shared: u32, own_token: u32) -> Request {
    let prompt = [long_prompt(shared), vec![own_token; 30]].concat();
    Request { boundaries: vec![shared as usize], next_turn_start: Some(prompt.len()), ..request(&prompt, 2) }
}

#[test]
fn a_chat_goes_on_from_its_last_reply_with_two_states_for_each_turn() {
    let mut harness = recurrent(1 << 20);
    let mut prompt = long_prompt(50);
    let mut boundaries = Vec::new();
    let mut computed = 0;
    for turn in 1..=10 {
        let next_turn_start = Some(prompt.len());
        let chat = Request { boundaries: boundaries.clone(), next_turn_start, ..request(&prompt, 20) };
        assert_eq!(harness.cached_tokens(chat), computed);
        assert_eq!(harness.backend.lock().unwrap().saved_states, 2 * turn);
        prompt.extend(expected_reply(hashing_model, &prompt, 20));
        computed = prompt.len() - 1;
        boundaries.push(computed);
        prompt.extend([170; 15]);
    }
}

#[test]
fn a_chat_whose_template_rewrites_the_reply_goes_on_from_before_it() {
    let mut harness = recurrent(1 << 20);
    let chat = |prompt: &[u32], start| Request {
        boundaries: vec![195, start],
        next_turn_start: Some(start),
        ..request(prompt, 5)
    };
    harness.cached_tokens(chat(&long_prompt(200), 195));
    assert_eq!(harness.cached_tokens(chat(&[long_prompt(195), vec![170; 50]].concat(), 240)), 195);
}

#[test]
fn a_shared_message_gets_a_state_once_a_second_prompt_has_branched_there() {
    let mut harness = recurrent(1 << 20);
    assert_eq!([160, 161, 162].map(|own| harness.cached_tokens(branch(150, own))), [0, 0, 150]);
    assert_eq!(harness.cached_tokens(branch(150, 162)), 180);
}

#[test]
fn a_system_message_gets_a_state_at_once() {
    let mut harness = recurrent(1 << 20);
    let chat = |own| Request { preamble_length: 150, ..branch(150, own) };
    assert_eq!([160, 161].map(|own| harness.cached_tokens(chat(own))), [0, 150]);
}

#[test]
fn a_state_is_reused_only_at_a_boundary_of_the_new_request_and_with_the_same_salt() {
    let mut harness = recurrent(1 << 20);
    harness.cached_tokens(Request { next_turn_start: Some(50), ..request(&long_prompt(50), 1) });
    let longer = |own, boundaries: &[usize]| Request {
        boundaries: boundaries.into(),
        ..request(&[long_prompt(50), vec![own; 5]].concat(), 1)
    };
    assert_eq!(harness.cached_tokens(longer(160, &[])), 0);
    assert_eq!(
        harness.cached_tokens(Request { cache_salt: Some(CacheSalt::new("a")), ..longer(161, &[50]) }),
        0
    );
    assert_eq!(harness.cached_tokens(longer(162, &[50])), 50);
}

#[test]
fn a_raw_prompt_goes_on_from_its_last_block() {
    let mut harness = recurrent(1 << 20);
    assert_eq!(
        [300, 400, 400, 400].map(|length| harness.cached_tokens(request(&long_prompt(length), 1))),
        [0, 256, 384, 400]
    );
}

#[test]
fn a_prompt_that_waits_for_another_makes_it_save_the_state_that_they_share() {
    let mut harness = recurrent(1 << 20);
    let _leader = harness.submit(branch(250, 160));
    assert_eq!(harness.cached_tokens(branch(250, 161)), 250);
}

#[test]
fn a_text_that_outgrows_the_cache_keeps_its_last_state_that_fitted() {
    // The fake backend saves two bytes for each token: one in the cells, and one in the state.
    let mut harness = recurrent(450);
    assert_eq!(
        [200, 300, 400].map(|length| harness.cached_tokens(request(&long_prompt(length), 1))),
        [0, 192, 192]
    );
}

#[test]
fn a_cancelled_prefill_leaves_its_saved_state_and_an_empty_slot() {
    let mut harness = recurrent(1 << 20);
    let chat = Request { boundaries: vec![40], next_turn_start: Some(40), ..request(&long_prompt(300), 2) };
    let cancelled = harness.submit(chat.clone());
    harness.scheduler.step();
    harness.scheduler.step();
    drop(cancelled.handle);
    assert_eq!(harness.cached_tokens(chat), 40);
}

#[test]
fn replies_that_take_turns_in_a_slot_each_start_from_the_prompt() {
    let mut harness = recurrent(0);
    let client = harness.submit(Request { choices: Some(SLOTS + 1), ..request(&[1, 2, 3], 3) });
    harness.run_until_idle();
    let tokens = client.receive().tokens;
    // The last reply's first token comes among the others' last ones.
    assert_eq!(tokens[3 * SLOTS + 1..], expected_reply(hashing_model, &[1, 2, 3], 3)[1..]);
}

#[test]
fn a_rejected_draft_rewinds_both_models_without_reading_the_prompt_again() {
    let sometimes_wrong = |text: &[u32]| hashing_model(text) + u32::from(text.len().is_multiple_of(23));
    let draft_backend = FakeBackend::recurrent(sometimes_wrong, SLOTS);
    let draft_state = draft_backend.state.clone();
    let backend = FakeBackend::recurrent(hashing_model, SLOTS);
    let mut harness = Harness::on(backend, 1, Serving::default(), Some(draft_backend));
    let usage = harness.run_and_check(hashing_model, request(&[1, 2, 3], 200));
    assert!((50..usage.drafted).contains(&usage.drafts_accepted), "{usage:?}");
    for state in [harness.backend, draft_state] {
        let batches = &state.lock().unwrap().batches;
        assert_eq!(batches.iter().filter(|batch| batch[0].position == 0).count(), 1);
    }
}

#[test]
fn lanes_that_draft_together_have_equal_lengths() {
    let serving = Serving { lookup: true, ..Serving::default() };
    let mut harness = Harness::on(FakeBackend::recurrent(counting_model, SLOTS), 2, serving, None);
    let prompt: Vec<u32> = (0..30).map(|position| position % 10).collect();
    let _other = harness.submit(request(&[7; 30], 60));
    let usage = harness.run_and_check(counting_model, request(&prompt, 60));
    assert!(usage.drafts_accepted > 20, "{usage:?}");
    assert!(harness.batch_shapes().iter().all(|[first, second, ..]| first == second));
}
