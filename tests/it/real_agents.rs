//! Each agent finishes a task with a tool, against a real model. `ENGINERY_TEST_AGENT_MODEL` may name another.

use std::sync::{Mutex, PoisonError};

use crate::support::*;

const MODEL: &str = "HuggingFaceTB/SmolLM3-3B";

/// Only one daemon at a time can use the shared state folder.
static STATE_IN_USE: Mutex<()> = Mutex::new(());

fn assert_finishes_its_task(agent: &str) {
    let _turn = STATE_IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
    // This folder outlasts the run, so the engine is built once, even if each test is run alone.
    let state = concat!(env!("CARGO_TARGET_TMPDIR"), "/real-agents");
    let home = Home::online().set("ENGINERY_STATE", state);
    let spec = json!({
        "model": std::env::var("ENGINERY_TEST_AGENT_MODEL").unwrap_or(MODEL.into()),
        "quantization": "int8",
        "target": { "batch_size": 1, "sequence_length": 32_768 },
        "serve": { "defaults": { "temperature": 0, "max_new_tokens": 2048 } },
        // Other tests prove these models. Checking the whole context would take longer than the agents do.
        "validate": { "tokens": 256, "skip": ["context"] },
    });
    home.write("jobs/tiny.yaml", spec.to_string());
    let daemon = home.daemon();
    daemon.cli(&["wait", "tiny", "--timeout", "60m"]).ok();
    python("real_agent.py", &[agent, &daemon.url]);
}

#[test]
#[ignore = "slow"]
fn agents_sdk_finishes_a_task_with_a_real_model() {
    assert_finishes_its_task("agents-sdk");
}

#[test]
#[ignore = "slow"]
fn langchain_finishes_a_task_with_a_real_model() {
    assert_finishes_its_task("langchain");
}

#[test]
#[ignore = "slow"]
fn codex_finishes_a_task_with_a_real_model() {
    assert_finishes_its_task("codex");
}

#[test]
#[ignore = "slow"]
fn claude_code_finishes_a_task_with_a_real_model() {
    assert_finishes_its_task("claude");
}

#[test]
#[ignore = "slow"]
fn opencode_finishes_a_task_with_a_real_model() {
    assert_finishes_its_task("opencode");
}
