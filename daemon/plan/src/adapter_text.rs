//! An adapter that is served beside an engine gets the engine's prompts, so it must have been trained on the same.

use enginery_model::text::{Date, Message, Text};
use enginery_model::{Files, Problem};
use enginery_spec::Job;

use crate::sources::Sources;

const HINT: &str = "merge it with `model.lora`, in a job of its own";

/// `engine` is the engine's tokenizer and template. Tools save a copy of those with every adapter, often rewritten,
/// so the two are compared by what they do.
pub fn check(job: &Job, sources: &Sources, engine: &Text, adapter: &Files) -> Result<(), Problem> {
    let merged = sources.changes.adapters().map(|adapter| &adapter.parts.files);
    let engine_files = sources.model.parts.files.with_text_of(merged);
    let files = engine_files.with_text_of([adapter].into_iter());
    if files == engine_files {
        return Ok(());
    }
    let own = Text::load(&files, job.template.as_deref()).map_err(|error| Vec::from(error).swap_remove(0))?;

    let spelling = |text: &'_ Text, id: u32| text.tokenizer.piece(id).map(|piece| piece.spelling.clone());
    // Tools add a token for padding, which no prompt has.
    let pad = own.tokenizer.named_id("pad_token");
    let mut shared = (0..engine.tokenizer.size() as u32).filter(|id| Some(*id) != pad);
    if let Some(id) = shared.find(|id| spelling(&own, *id) != spelling(engine, *id)) {
        return Err(Problem::new(
            format!("its tokenizer has another token than the model's at the id {id}"),
            HINT,
        ));
    }
    if own.template.is_some() && sample_prompts(&own) != sample_prompts(engine) {
        let hint = format!("name the template for all of them in `model.chat_template`, or {HINT}");
        return Err(Problem::new("its chat template writes other prompts than the model's", hint));
    }
    match own.tokenizer.named_id("eos_token") {
        Some(id) if !engine.generation.end_tokens.contains(&id) => {
            Err(Problem::new("its `eos_token` does not end the model's replies", HINT))
        }
        _ => Ok(()),
    }
}

/// The ids of a first question, and of a later one under a system message. `None` where the template refuses.
fn sample_prompts(text: &Text) -> [Option<Vec<u32>>; 2] {
    let first = vec![Message::new("user", "Name a colour.")];
    let later =
        [("system", "Be brief."), ("user", "Name a colour."), ("assistant", "Blue."), ("user", "Why?")];
    let later = later.map(|(role, content)| Message::new(role, content)).to_vec();
    [first, later].map(|messages| text.chat_prompt(&messages, Date::Fixed).ok())
}
