//! The windows of tokens on which engine and reference are compared.

use enginery_model::Problem;
use enginery_model::text::{Chat, Date, Message, Text};
use enginery_runtime::Load;

use crate::{Limits, Name, Verdict};

pub const ENGLISH: &str = include_str!("../text/english.txt");
pub const LANGUAGES: &str = include_str!("../text/languages.txt");
pub const CODE: &str = include_str!("../text/code.txt");
/// Paragraphs: a user's, then the assistant's, in turn.
const CHAT: &str = include_str!("../text/chat.txt");

/// The most tokens that the gate runs as one text.
pub const WINDOW: usize = 512;
const DEFAULT_TOKENS: usize = 2048;
/// Fewer say nothing about a model.
const MIN_TOKENS: usize = 16;
/// Long enough for a wrong rotary base to show.
const CONVERSION_TOKENS: usize = 256;

pub struct Window {
    pub ids: Vec<u32>,
    /// Counts towards KL and top-1.
    pub scored: bool,
}

/// For a model that generates, the first window is always plain English, for the perplexity and the conversion check.
pub struct Corpus {
    pub(crate) windows: Vec<Window>,
}

impl Corpus {
    pub fn new(text: &Text, load: Load, limits: &Limits) -> Result<Self, Problem> {
        let size = WINDOW.min(load.sequence_length);
        if limits.min_cosine.is_some() {
            return Self::of_texts(text, size, limits);
        }
        let tokenizer = &text.tokenizer;
        let cut = |ids: Vec<u32>| tokenizer.windows(&ids, size);
        let english = cut(tokenizer.encode(ENGLISH)?);
        let sections = match &limits.text {
            Some(own) => vec![cut(tokenizer.encode(own)?)],
            None => vec![
                english.clone(),
                cut(chat_ids(text, limits)?),
                cut(tokenizer.encode(CODE)?),
                cut(tokenizer.encode(LANGUAGES)?),
            ],
        };

        // A window from each section in turn, so that a short run still sees several kinds of text.
        let rounds = sections.iter().map(Vec::len).max().unwrap_or(0);
        let wanted = limits.tokens.unwrap_or(DEFAULT_TOKENS);
        let (mut windows, mut taken) = (Vec::new(), 0);
        for ids in (0..rounds).flat_map(|round| sections.iter().filter_map(move |section| section.get(round)))
        {
            let count = ids.len().min(wanted - taken);
            if count > 0 {
                windows.push(Window { ids: ids[..count].to_vec(), scored: true });
                taken += count;
            }
        }
        require_enough(taken, limits)?;
        match english.into_iter().next() {
            None => return Err(Problem::malformed("tokenizer.json", "English text gives no tokens")),
            // Too short a window would make the perplexity noisy.
            Some(ids) if ids != windows[0].ids => windows.insert(0, Window { ids, scored: false }),
            Some(_) => {}
        }
        Ok(Self { windows })
    }

    /// For an embedding model: a window is one line of text, or one sentence.
    fn of_texts(text: &Text, size: usize, limits: &Limits) -> Result<Self, Problem> {
        let own = limits.text.as_deref().map(|own| vec![own.lines().collect()]);
        let sections: Vec<Vec<&str>> = own.unwrap_or_else(|| {
            let lines = [ENGLISH, CHAT, LANGUAGES]
                .map(|section| section.lines().filter(|line| !line.is_empty()).collect());
            lines
                .into_iter()
                .chain([CODE.split("\n\n").collect(), ENGLISH.split_inclusive(". ").collect()])
                .collect()
        });
        let rounds = 0..sections.iter().map(Vec::len).max().unwrap_or(0);
        let lines = rounds.flat_map(|round| sections.iter().filter_map(move |section| section.get(round)));
        let (mut windows, mut left) = (Vec::new(), limits.tokens.unwrap_or(DEFAULT_TOKENS));
        for line in lines.filter(|line| !line.trim().is_empty()) {
            let ids = text.tokenizer.encode_whole(line, size.min(left))?;
            left = left.saturating_sub(ids.len());
            windows.extend((!ids.is_empty()).then_some(Window { ids, scored: true }));
            if left == 0 {
                break;
            }
        }
        let corpus = Self { windows };
        require_enough(corpus.tokens(), limits).map(|()| corpus)
    }

    /// How many positions count towards KL and top-1.
    pub fn tokens(&self) -> usize {
        self.windows.iter().filter(|window| window.scored).map(|window| window.ids.len()).sum()
    }

    /// Has the checks that ran on these windows say how far they looked.
    pub(crate) fn note_reach(&self, verdict: &mut Verdict) {
        let longest = |only_scored: bool| {
            let windows = self.windows.iter().filter(|window| window.scored || !only_scored);
            windows.map(|window| window.ids.len()).max().unwrap_or(0)
        };
        verdict.note_reach(&[Name::Finite], longest(false));
        verdict.note_reach(&[Name::Conversion], self.conversion().len());
        verdict.note_reach(&[Name::Perplexity], self.windows[0].ids.len());
        verdict.note_reach(&[Name::Kl, Name::KlP99, Name::Top1, Name::Cosine], longest(true));
    }

    pub(crate) fn conversion(&self) -> &[u32] {
        let english = &self.windows[0].ids;
        &english[..english.len().min(CONVERSION_TOKENS)]
    }
}

fn require_enough(taken: usize, limits: &Limits) -> Result<(), Problem> {
    let needed = limits.tokens.unwrap_or(MIN_TOKENS);
    if taken < needed {
        return Err(Problem::new(
            format!("the gate needs {needed} tokens, but its text has only {taken}"),
            "name a longer text in `validate.file`, or lower `validate.tokens`",
        ));
    }
    Ok(())
}

fn chat_ids(text: &Text, limits: &Limits) -> Result<Vec<u32>, Problem> {
    let Some(template) = &text.template else { return text.tokenizer.encode(CHAT) };
    let turns = CHAT.trim().split("\n\n").zip(["user", "assistant"].into_iter().cycle());
    let messages: Vec<Message> = turns.map(|(content, role)| Message::new(role, content)).collect();
    let chat = Chat::default().with_messages(serde_json::json!(messages));
    let encoder = limits.chat_encoder(text)?;
    let written = encoder.write(&chat, |chat| template.render_chat(chat, Date::Fixed))?;
    Ok(encoder.encode(&written)?.ids)
}
