//! The windows of tokens that a model is calibrated on.

use enginery_model::text::{Message, PairEncoder, TemplateDate, TextProcessor, sample_query};
use enginery_model::{Embedding, Problem};
use serde::{Deserialize, Serialize};

/// The built-in calibration texts. They share no sentence with the gate's text, so the gate tests on unseen text.
const PASSAGES: [&str; 4] = [
    include_str!("../../text/prose.txt"),
    include_str!("../../text/code.txt"),
    include_str!("../../text/languages.txt"),
    include_str!("../../text/mathematics.txt"),
];
const CHATS: &str = include_str!("../../text/chat.txt");

const PASSAGE_END: &str = "\n---\n";
const MESSAGE_END: &str = "\n>\n";

const WINDOW_TOKENS: usize = 512;
const DEFAULT_TOKENS: usize = 8192;
const MIN_TOKENS: usize = 16;

/// One piece of calibration text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CalibrationSample {
    Text(String),
    Messages(Vec<Message>),
}

/// The built-in calibration text. Its kinds are interleaved, so that any stretch of it has them all.
pub fn built_in_samples(text: &TextProcessor) -> Vec<CalibrationSample> {
    let mut kinds: Vec<Vec<CalibrationSample>> = Vec::new();
    for file in PASSAGES {
        kinds.push(
            file.split(PASSAGE_END).map(|passage| CalibrationSample::Text(passage.trim().into())).collect(),
        );
    }
    kinds.push(CHATS.split(PASSAGE_END).map(|passage| chat_sample(text, passage)).collect());

    let mut positioned = Vec::new();
    for samples in kinds {
        let count = samples.len();
        for (index, sample) in samples.into_iter().enumerate() {
            // Each kind is spread evenly over the same range of positions.
            positioned.push(((2 * index + 1) * 1000 / count, sample));
        }
    }
    positioned.sort_by_key(|(position, _)| *position);
    positioned.into_iter().map(|(_, sample)| sample).collect()
}

/// A chat becomes plain text if the model has no template that can render it.
fn chat_sample(text: &TextProcessor, passage: &str) -> CalibrationSample {
    let turns = passage.split(MESSAGE_END).zip(["user", "assistant"].into_iter().cycle());
    let messages: Vec<_> = turns.map(|(content, role)| Message::new(role, content.trim())).collect();
    match &text.template {
        Some(template) if template.render(&messages, false, TemplateDate::Fixed).is_ok() => {
            CalibrationSample::Messages(messages)
        }
        _ => CalibrationSample::Text(passage.replace(MESSAGE_END, "\n\n")),
    }
}

/// Tokenizes the samples into windows of at most `positions` tokens. It keeps `tokens` in all, by default 8,192, from
/// evenly spaced places. An embedding model gets each line as a window of its own, and a reranker gets it as the
/// document for a query.
pub fn token_windows(
    text: &TextProcessor,
    samples: &[CalibrationSample],
    tokens: Option<usize>,
    positions: usize,
    embedding: Option<&Embedding>,
) -> Result<Vec<Vec<u32>>, Problem> {
    let tokenizer = &text.tokenizer;
    let window_size = WINDOW_TOKENS.min(positions);
    let pairs = match embedding {
        Some(embedding) if embedding.reranker.is_some() => Some(PairEncoder::new(text, embedding)?),
        _ => None,
    };
    let mut windows = Vec::new();
    let mut stream = Vec::new();
    for sample in samples {
        let mut rendered = match sample {
            // A reranker's template writes pairs, and would drop the messages of a chat.
            CalibrationSample::Messages(messages) if pairs.is_some() => {
                messages.iter().map(|message| format!("{}\n", message.content)).collect()
            }
            _ => render(text, sample)?,
        };
        if embedding.is_some() {
            for line in rendered.lines().filter(|line| !line.trim().is_empty()) {
                windows.push(match &pairs {
                    Some(pairs) => pairs.encode(&sample_query(line), line, window_size)?,
                    None => tokenizer.encode_for_embedding(line, window_size)?,
                });
            }
        } else {
            if !rendered.ends_with('\n') {
                rendered += "\n\n";
            }
            stream.extend(tokenizer.strip_prefix(&tokenizer.encode(&rendered)?));
        }
    }
    windows.extend(tokenizer.windows(&stream, window_size));
    let available: usize = windows.iter().map(Vec::len).sum();
    if available < MIN_TOKENS {
        let message = format!("it has only {available} tokens, and {MIN_TOKENS} are needed");
        return Err(Problem::new(message, "name a longer text in `quantization.calibration.file`"));
    }
    Ok(take_evenly(windows, tokens.unwrap_or(DEFAULT_TOKENS).min(available), available))
}

fn render(text: &TextProcessor, sample: &CalibrationSample) -> Result<String, Problem> {
    match (sample, &text.template) {
        (CalibrationSample::Text(content), _) => Ok(content.clone()),
        (CalibrationSample::Messages(messages), Some(template)) => {
            template.render(messages, false, TemplateDate::Fixed)
        }
        (CalibrationSample::Messages(_), None) => Err(Problem::new(
            "it has `messages`, but the model has no chat template",
            "give `text`, or name a template in `model.chat_template`",
        )),
    }
}

/// Keeps evenly spaced windows with `wanted` of the `available` tokens.
fn take_evenly(mut windows: Vec<Vec<u32>>, wanted: usize, available: usize) -> Vec<Vec<u32>> {
    let mut taken = 0;
    let mut passed = 0;
    windows.retain_mut(|ids| {
        passed += ids.len();
        let is_behind = taken * available < passed * wanted;
        ids.truncate(if is_behind { wanted - taken } else { 0 });
        taken += ids.len();
        !ids.is_empty()
    });
    windows
}

#[test]
fn windows_are_taken_from_all_over_the_text_and_the_last_is_cut() {
    let windows = (0..8).map(|id| vec![id; 4]).collect();
    assert_eq!(take_evenly(windows, 10, 32), [vec![0; 4], vec![3; 4], vec![6; 2]]);
}
