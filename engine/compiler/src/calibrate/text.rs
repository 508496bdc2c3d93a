//! The windows of tokens that a model is calibrated on.

use enginery_model::Problem;
use enginery_model::text::{Date, Message, Text};
use serde::{Deserialize, Serialize};

/// No sentence of these is in the gate's text. A line of `---` ends a passage.
const PASSAGES: [&str; 4] = [
    include_str!("../../text/prose.txt"),
    include_str!("../../text/code.txt"),
    include_str!("../../text/languages.txt"),
    include_str!("../../text/mathematics.txt"),
];
/// In a passage, a line of `>` ends a message.
const CHATS: &str = include_str!("../../text/chat.txt");

const WINDOW: usize = 512;
const DEFAULT_TOKENS: usize = 8192;
const MIN_TOKENS: usize = 16;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sample {
    Text(String),
    Messages(Vec<Message>),
}

/// The kinds are mixed, so that any stretch has them all.
pub fn built_in(text: &Text) -> Vec<Sample> {
    let chat = |passage: &str| {
        let turns = passage.split("\n>\n").zip(["user", "assistant"].into_iter().cycle());
        let messages: Vec<_> = turns.map(|(content, role)| Message::new(role, content.trim())).collect();
        match text
            .template
            .as_ref()
            .is_some_and(|template| template.render(&messages, false, Date::Fixed).is_ok())
        {
            true => Sample::Messages(messages),
            false => Sample::Text(passage.replace("\n>\n", "\n\n")),
        }
    };
    let plain =
        PASSAGES.map(|all| all.split("\n---\n").map(|passage| Sample::Text(passage.trim().into())).collect());
    let kinds = plain.into_iter().chain([CHATS.split("\n---\n").map(chat).collect::<Vec<_>>()]);
    let mut placed: Vec<_> = kinds
        .flat_map(|kind| {
            let count = kind.len();
            kind.into_iter().enumerate().map(move |(index, sample)| ((2 * index + 1) * 1000 / count, sample))
        })
        .collect();
    placed.sort_by_key(|(place, _)| *place);
    placed.into_iter().map(|(_, sample)| sample).collect()
}

/// `tokens` in all, by default 8,192, from evenly spaced places in the samples; or as many as there are.
/// A model that `embeds` gets each line as a text of its own.
pub fn windows(
    text: &Text,
    samples: &[Sample],
    tokens: Option<usize>,
    positions: usize,
    embeds: bool,
) -> Result<Vec<Vec<u32>>, Problem> {
    let (tokenizer, size) = (&text.tokenizer, WINDOW.min(positions));
    let (mut all, mut stream) = (Vec::new(), Vec::new());
    for sample in samples {
        let words = match (sample, &text.template) {
            (Sample::Text(words), _) => words.clone(),
            (Sample::Messages(messages), Some(template)) => template.render(messages, false, Date::Fixed)?,
            (Sample::Messages(_), None) => {
                return Err(Problem::new(
                    "it has `messages`, but the model has no chat template",
                    "give `text`, or name a template in `model.chat_template`",
                ));
            }
        };
        if embeds {
            let lines = words.lines().filter(|line| !line.trim().is_empty());
            all.extend(lines.map(|line| tokenizer.encode_whole(line, size)).collect::<Result<Vec<_>, _>>()?);
        } else {
            let ids = tokenizer.encode(&if words.ends_with('\n') { words } else { words + "\n\n" })?;
            stream.extend(tokenizer.body(&ids));
        }
    }
    all.extend(tokenizer.windows(&stream, size));
    let found: usize = all.iter().map(Vec::len).sum();
    if found < MIN_TOKENS {
        let message = format!("it has only {found} tokens, and {MIN_TOKENS} are needed");
        return Err(Problem::new(message, "name a longer text in `quantization.calibration.file`"));
    }
    let (wanted, mut taken, mut passed) = (tokens.unwrap_or(DEFAULT_TOKENS).min(found), 0, 0);
    all.retain_mut(|ids| {
        passed += ids.len();
        // A window is taken whenever those so far fall short of their share.
        ids.truncate(if taken * found < passed * wanted { wanted - taken } else { 0 });
        taken += ids.len();
        !ids.is_empty()
    });
    Ok(all)
}
