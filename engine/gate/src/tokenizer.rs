//! The check `tokenizer`: the engine's copy of the tokenizer and a GGUF's own vocabulary give the checkpoint's ids.

use enginery_model::Problem;
use enginery_model::text::{Alphabet, TextProcessor};
use enginery_runtime::llama::LlamaModel;

use crate::check::{Check, CheckName};
use crate::corpus::{CODE, ENGLISH, LANGUAGES};

/// This text has what tokenizers most often disagree on.
const EDGE_CASES: &str = "12345+678 = 13023\n\n\nIt's naïve café, DON'T   stop:\t🙂👍🏽 3.14159 (x²)\r\n  end";
const MAX_USER_TEXT_BYTES: usize = 1 << 14;
/// A failed check shows this many tokens, from the first that differs.
const SHOWN_TOKENS: usize = 3;

/// Tokenizes sample texts with each tokenizer. `gguf` is the loaded engine; an export has none.
pub fn check(
    checkpoint: &TextProcessor,
    engine: &TextProcessor,
    gguf: Option<&LlamaModel>,
    user_text: Option<&str>,
) -> Result<Check, Problem> {
    let mut samples = vec![EDGE_CASES, ENGLISH, LANGUAGES, CODE];
    if let Some(text) = user_text {
        let start = &text[..text.floor_char_boundary(MAX_USER_TEXT_BYTES)];
        // llama.cpp's SentencePiece adds a space to a text that starts with one, which no file can change.
        samples.push(start.trim_start_matches(' '));
    }

    let is_embedding_model = gguf.and_then(LlamaModel::embedding).is_some();
    let encode = if is_embedding_model { encode_for_embedding } else { encode_for_generation };
    let mut compared_ids = 0;
    for sample in samples {
        let sample = comparable_text(sample, checkpoint);
        let expected = encode(checkpoint, &sample)?;
        let engine_ids = encode(engine, &sample)?;
        if engine_ids != expected {
            return Ok(report_mismatch("the engine", &engine_ids, &expected, checkpoint));
        }
        if let Some(model) = gguf {
            let gguf_ids = encode_with_gguf(model, &sample, checkpoint);
            if gguf_ids != expected {
                return Ok(report_mismatch("the GGUF", &gguf_ids, &expected, checkpoint));
            }
        }
        compared_ids += expected.len();
    }
    Ok(Check::passed(
        CheckName::Tokenizer,
        format!("{compared_ids} ids equal those of the checkpoint's tokenizer"),
    ))
}

/// Leaves out Korean syllables for WordPiece. llama.cpp keeps only their first letter, which no file can change.
fn comparable_text(sample: &str, checkpoint: &TextProcessor) -> String {
    if checkpoint.tokenizer.alphabet != Alphabet::WordPiece {
        return sample.to_owned();
    }
    sample.chars().filter(|character| !('가'..='힣').contains(character)).collect()
}

fn encode_for_generation(text: &TextProcessor, sample: &str) -> Result<Vec<u32>, Problem> {
    text.tokenizer.encode_prompt(sample)
}

/// Tokenizes a text for an embedding model as llama.cpp does. Unlike a server, llama.cpp turns the padding token's
/// spelling into that token.
fn encode_for_embedding(text: &TextProcessor, sample: &str) -> Result<Vec<u32>, Problem> {
    let tokenizer = &text.tokenizer;
    Ok([tokenizer.prefix(), &tokenizer.encode(sample)?, tokenizer.suffix()].concat())
}

fn encode_with_gguf(model: &LlamaModel, sample: &str, checkpoint: &TextProcessor) -> Vec<u32> {
    let ids = model.tokenize(sample);
    // A GGUF can start a prompt with one token only. A longer prefix is left to the chat template.
    let prefix = checkpoint.tokenizer.prefix();
    if prefix.len() > 1 && !ids.starts_with(prefix) { [prefix, &ids].concat() } else { ids }
}

fn report_mismatch(side: &str, actual: &[u32], expected: &[u32], checkpoint: &TextProcessor) -> Check {
    let equal_count = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let spell = |ids: &[u32]| -> Vec<String> {
        let shown = ids.iter().skip(equal_count).take(SHOWN_TOKENS);
        shown.filter_map(|id| checkpoint.tokenizer.piece(*id)).map(|piece| piece.spelling.clone()).collect()
    };
    let detail = format!("{side} gives {:?} where the checkpoint gives {:?}", spell(actual), spell(expected));
    let hint = "stock llama.cpp would split text wrongly. Enginery serves with the model's own \
                tokenizer, so if only it will read the engine, add `tokenizer` to `validate.skip`";
    Check::failed(CheckName::Tokenizer, detail, hint)
}
