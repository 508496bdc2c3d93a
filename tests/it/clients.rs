//! Frameworks, gateways and measuring tools, each as its real program with the settings of docs/clients.md.

use crate::dialects::{assert_agent_runs_a_command, calling_parrot};
use crate::real::SMOLLM2;
use crate::support::*;

const VECTORS: &str = "model: sentence-transformers/all-MiniLM-L6-v2\n\
    serve: {token_ids: openai, truncate: true}\nvalidate: {tokens: 256}";
const RERANKER: &str = "model: cross-encoder/ms-marco-MiniLM-L6-v2\nvalidate: {tokens: 256}";

/// Runs a script against the parrot as `tiny`, and real models as `vectors` and `reranker`.
fn run_with_retrieval_models(script: &str, parrot: &Tiny) {
    let home = Home::online();
    parrot.save(home.path("model"));
    home.spec("tiny.yaml", "");
    home.write("jobs/vectors.yaml", VECTORS);
    home.write("jobs/reranker.yaml", RERANKER);
    let daemon = home.daemon();
    for job in ["tiny", "vectors", "reranker"] {
        daemon.ready(job);
    }
    python(script, &[&daemon.url]);
}

/// Runs a script with a program that measures SmolLM2, and that reads the tokenizer from its checkpoint.
fn measure_smollm2(script: &str, program: &str) {
    let home = Home::online();
    home.write("jobs/tiny.yaml", format!("model: {SMOLLM2}\nquantization: int8\nvalidate: {{tokens: 256}}"));
    let checkpoint = home.fetch(SMOLLM2);
    let daemon = home.daemon();
    daemon.ready("tiny");
    python(script, &[&large_client("measuring", program), &daemon.url, checkpoint.to_str().unwrap()]);
}

#[test]
fn opencode_finishes_a_task_with_a_tool() {
    assert_agent_runs_a_command("opencode", "bash", "command");
}

#[test]
fn langchain_chats_and_its_agent_finishes_a_task_with_a_tool() {
    let home = Home::with(&calling_parrot("rain", "city", "Oslo"), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    python("langchain_client.py", &[&daemon.url]);
}

#[test]
fn langchain_answers_from_retrieved_and_reranked_documents() {
    run_with_retrieval_models("langchain_rag.py", &parrot::new());
}

#[test]
fn litellm_calls_a_tool_through_four_providers_and_embeds_and_reranks() {
    run_with_retrieval_models("litellm_client.py", &calling_parrot("rain", "city", "Oslo"));
}

#[test]
#[ignore = "slow"]
fn lm_eval_scores_choices_and_replies_on_a_local_task() {
    measure_smollm2("lm_eval_client.py", "lm-eval");
}

#[test]
#[ignore = "slow"]
fn guidellm_measures_every_request() {
    measure_smollm2("guidellm_client.py", "guidellm");
}

#[test]
#[ignore = "slow"]
fn open_webui_finishes_a_chat_with_a_tool_through_either_api() {
    let home = Home::with(&calling_parrot("calculate_timestamp", "days_ago", "1"), "");
    let daemon = home.daemon();
    daemon.ready("tiny");
    for api in ["openai", "ollama"] {
        python("open_webui_client.py", &[&large_client("open-webui", "open-webui"), &daemon.url, api]);
    }
}
