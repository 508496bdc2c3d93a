//! The last checks of the gate. They send requests through the serving path, and need no checkpoint.

use enginery_model::Result;
use enginery_runtime::{InferenceServer, ServerSetup, Serving, llama};

use crate::check::{Check, CheckName};
use crate::limits::Skip;
use crate::observer::ProgressObserver;
use crate::setup::{EngineUnderTest, GateSetup};
use crate::verdict::Verdict;
use crate::{calls, embeddings, eval, replies, speed, turns};

/// Adds `generation`, `turns`, `calls`, `prompt`, `speed` and `eval`. It takes the engine so that `eval` can free it.
pub fn add_checks(
    setup: &GateSetup,
    engine: EngineUnderTest,
    verdict: &mut Verdict,
    observer: &mut dyn ProgressObserver,
) -> Result<()> {
    let limits = setup.limits;
    if !limits.generates_text() {
        return embeddings::add_serving_checks(setup, &engine, verdict);
    }

    let server = start_server(setup, &engine)?;
    if limits.applies(Skip::Generation) {
        verdict.add(Check::or_failed(CheckName::Generation, replies::check_generation(&server, limits)));
    }
    turns::add_check(&server.text, limits, verdict, || turns::check_server(&server));
    calls::add_check(&server, limits, verdict);
    for prompt in &limits.prompts {
        verdict.add(Check::or_failed(CheckName::Prompt, replies::check_prompt(&server, prompt, limits)));
    }
    if limits.applies(Skip::Speed) {
        verdict.add_speed(Check::or_failed(CheckName::Speed, speed::check_server(&server, limits)));
    }
    server.stop();

    if let Some(cases) = setup.eval {
        if verdict.has_failure() {
            verdict.add(Check::skipped(CheckName::Eval, "not reached"));
        } else {
            eval::add_check(cases, engine, setup, verdict, observer)?;
        }
    }
    Ok(())
}

fn start_server(setup: &GateSetup, engine: &EngineUnderTest) -> Result<InferenceServer> {
    let backend = llama::create_backend(&engine.model, setup.load, setup.threads)?;
    // Speculation is off because draft tokens would make a reply depend on the tuning. The prefix cache is off too.
    let serving = Serving { lookup: false, mtp: false, prefix_cache_bytes: 0, ..setup.serving };
    Ok(InferenceServer::start(
        backend,
        None,
        engine.text.clone(),
        ServerSetup { serving, ..ServerSetup::plain(setup.load) },
    )?)
}
