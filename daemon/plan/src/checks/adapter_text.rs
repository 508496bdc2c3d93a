//! Checks that a served adapter was trained with the engine's tokenizer and chat template, since it gets the engine's
//! prompts.

use enginery_model::text::{Message, TemplateDate, TextProcessor};
use enginery_model::{Files, Problem};
use enginery_spec::Job;

use crate::sources::Sources;

const MERGE_HINT: &str = "merge it with `model.lora`, in a job of its own";

/// Training tools save a copy of the tokenizer and the template with every adapter, often rewritten. So the adapter's
/// copies are compared with the engine's by what they do, and not by their bytes.
pub fn check_adapter_text(
    job: &Job,
    sources: &Sources,
    engine: &TextProcessor,
    adapter_files: &Files,
) -> Result<(), Problem> {
    let engine_files = sources.engine_text_files();
    let files = engine_files.with_adapter_text_files([adapter_files].into_iter());
    if files == engine_files {
        return Ok(());
    }
    let adapter = TextProcessor::load(&files, job.template.as_deref())
        .map_err(|error| Vec::from(error).swap_remove(0))?;
    if let Some(id) = first_different_token(engine, &adapter) {
        let message = format!("its tokenizer has another token than the model's at the id {id}");
        return Err(Problem::new(message, MERGE_HINT));
    }
    if adapter.template.is_some() && sample_prompts(&adapter) != sample_prompts(engine) {
        let hint = format!("name the template for all of them in `model.chat_template`, or {MERGE_HINT}");
        return Err(Problem::new("its chat template writes other prompts than the model's", hint));
    }
    if let Some(id) = adapter.tokenizer.named_id("eos_token")
        && !engine.generation.end_tokens.contains(&id)
    {
        return Err(Problem::new("its `eos_token` does not end the model's replies", MERGE_HINT));
    }
    Ok(())
}

fn first_different_token(engine: &TextProcessor, adapter: &TextProcessor) -> Option<u32> {
    let spelling =
        |text: &TextProcessor, id: u32| text.tokenizer.piece(id).map(|piece| piece.spelling.clone());
    // Training tools add a token for padding, which no prompt has.
    let padding = adapter.tokenizer.named_id("pad_token");
    let mut ids = (0..engine.tokenizer.size() as u32).filter(|id| Some(*id) != padding);
    ids.find(|id| spelling(adapter, *id) != spelling(engine, *id))
}

/// Returns the token ids of two sample chats, or `None` for one that the template refuses.
fn sample_prompts(text: &TextProcessor) -> [Option<Vec<u32>>; 2] {
    let first_question = vec![Message::new("user", "Name a colour.")];
    let follow_up = vec![
        Message::new("system", "Be brief."),
        Message::new("user", "Name a colour."),
        Message::new("assistant", "Blue."),
        Message::new("user", "Why?"),
    ];
    [first_question, follow_up].map(|messages| text.chat_prompt(&messages, TemplateDate::Fixed).ok())
}
