//! The checks that start from text: the tokenizer, and replies through the serving path.

use std::time::Instant;

use enginery_model::Problem;
use enginery_model::text::{Alphabet, ChatEncoder, Date, Message, Text};
use enginery_runtime::llama::Model;
use enginery_runtime::{Generation, Load, Request, Server};

use crate::corpus::{CODE, ENGLISH, LANGUAGES};
use crate::verdict::short;
use crate::{Check, Limits, Name, Prompt, Skip, Verdict, turns};

/// What tokenizers most often disagree on.
const PROBE: &str = "12345+678 = 13023\n\n\nIt's naïve café, DON'T   stop:\t🙂👍🏽 3.14159 (x²)\r\n  end";
const GREETING: &str = "Say hello.";
pub const OPENING: &str = "The town stands where";
pub const SPEED_TOKENS: u32 = 32;

/// A GGUF's own vocabulary, and the engine's copy of the tokenizer, against the checkpoint's.
pub fn tokenizer(
    original: &Text,
    copy: &Text,
    model: Option<&Model>,
    own: Option<&str>,
) -> Result<Check, Problem> {
    // llama.cpp's SentencePiece adds a space to a text that starts with one, which no file can change.
    let own = own.map(|text| text[..text.floor_char_boundary(1 << 14)].trim_start_matches(' '));
    let mut count = 0;
    for sample in [PROBE, ENGLISH, LANGUAGES, CODE].into_iter().chain(own) {
        // llama.cpp's WordPiece keeps only the first letter of a Korean syllable, and no file can change that.
        let is_comparable = |letter: &char| {
            original.tokenizer.alphabet != Alphabet::WordPiece || !('가'..='힣').contains(letter)
        };
        let sample = &sample.chars().filter(is_comparable).collect::<String>();

        let encode = |text: &Text| match model.and_then(Model::embedding) {
            // llama.cpp parses the padding token, which a server does not.
            Some(_) => {
                Ok([text.tokenizer.prefix(), &text.tokenizer.encode(sample)?, text.tokenizer.suffix()]
                    .concat())
            }
            None => text.tokenizer.encode_prompt(sample),
        };
        // A GGUF can start a prompt with one token only; a longer start is left to the chat template.
        let start = Some(original.tokenizer.prefix()).filter(|prefix| prefix.len() > 1).unwrap_or_default();
        let (expected, own) = (encode(original)?, model.map(|model| model.tokenize(sample)));
        let own =
            own.map(|own| ("the GGUF", if own.starts_with(start) { own } else { [start, &own].concat() }));
        count += expected.len();
        for (who, ids) in [("the engine", encode(copy)?)].into_iter().chain(own) {
            if ids != expected {
                let at = ids.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                let spell = |ids: &[u32]| -> Vec<String> {
                    let pieces = ids.iter().skip(at).take(3).filter_map(|id| original.tokenizer.piece(*id));
                    pieces.map(|piece| piece.spelling.clone()).collect()
                };
                let detail = format!(
                    "{who} gives {:?} where the checkpoint gives {:?}",
                    spell(&ids),
                    spell(&expected)
                );
                let hint = "stock llama.cpp would split text wrongly. Enginery serves with the model's own \
                            tokenizer, so if only it will read the engine, add `tokenizer` to `validate.skip`";
                return Ok(Check::new(Name::Tokenizer, false, detail, hint));
            }
        }
    }
    Ok(Check::new(
        Name::Tokenizer,
        true,
        format!("{count} ids equal those of the checkpoint's tokenizer"),
        "",
    ))
}

pub fn or_failed(name: Name, check: Result<Check, Problem>) -> Check {
    check.unwrap_or_else(|problem| Check::new(name, false, problem.message, &problem.hint))
}

pub fn judge(server: &Server, limits: &Limits, verdict: &mut Verdict) {
    if limits.applies(Skip::Generation) {
        verdict.add(or_failed(Name::Generation, generation(server, limits)));
    }
    turns::add_check(&server.text, limits, verdict, || turns::served(server));
    for prompt in &limits.prompts {
        verdict.add(or_failed(Name::Prompt, answers(server, prompt, limits)));
    }
    if limits.applies(Skip::Speed) {
        let check = or_failed(Name::Speed, speed(server, limits.min_tokens_per_second));
        verdict.figures.tokens_per_second = check.value;
        verdict.add(check);
    }
}

impl Limits {
    /// Tokenizes chats as the engine's server will.
    pub fn chat_encoder<'a>(&self, text: &'a Text) -> Result<ChatEncoder<&'a Text>, Problem> {
        Ok(ChatEncoder::new(text)?.trusting_clients(self.parses_special_tokens))
    }
}

impl Prompt {
    /// The longest reply, in tokens.
    pub(crate) fn limit(&self) -> u32 {
        self.max_new_tokens.unwrap_or(128)
    }

    pub fn ids(&self, text: &Text, limits: &Limits) -> Result<Vec<u32>, Problem> {
        match &self.chat {
            Some(question) => {
                limits.chat_encoder(text)?.served_ids(&[Message::new("user", question)], Date::Fixed)
            }
            None => text.tokenizer.encode_prompt(self.prompt.as_deref().unwrap_or_default()),
        }
    }
}

pub fn greedy(prompt: Vec<u32>, tokens: u32) -> Request {
    let settings = Generation {
        temperature: Some(0.0),
        num_beams: Some(1),
        max_new_tokens: Some(tokens),
        ..Generation::default()
    };
    Request { prompt, settings, ..Request::default() }
}

/// Any reply that is not blank will do for it.
pub fn greeting(text: &Text, length: usize, limits: &Limits) -> Prompt {
    let prompt = Prompt {
        chat: Some(GREETING.into()),
        prompt: None,
        contains: String::new(),
        max_new_tokens: Some(24),
    };
    match text.template.is_some() && prompt.ids(text, limits).map_or(true, |ids| ids.len() + 8 <= length) {
        true => prompt,
        false => Prompt { chat: None, prompt: Some(OPENING.into()), ..prompt },
    }
}

fn reply(server: &Server, prompt: &Prompt, limits: &Limits) -> Result<String, Problem> {
    let request = greedy(prompt.ids(&server.text, limits)?, prompt.limit());
    Ok(server.generate(Request { is_chat: prompt.chat.is_some(), ..request })?.0)
}

fn generation(server: &Server, limits: &Limits) -> Result<Check, Problem> {
    let greeting = greeting(&server.text, server.load.sequence_length, limits);
    Ok(spoken(&reply(server, &greeting, limits)?, server.load))
}

pub fn spoken(reply: &str, load: Load) -> Check {
    let hint = "the model ends at once or says nothing: check its chat template and its end tokens";
    let detail = format!("with the {} KV cache, the reply is {reply:?}", load.kv_cache);
    Check::new(Name::Generation, !reply.trim().is_empty(), detail, hint)
}

fn answers(server: &Server, prompt: &Prompt, limits: &Limits) -> Result<Check, Problem> {
    Ok(answered(prompt, &reply(server, prompt, limits)?))
}

pub fn answered(prompt: &Prompt, reply: &str) -> Check {
    let passed = reply.contains(&prompt.contains);
    let question = prompt.chat.as_deref().or(prompt.prompt.as_deref()).unwrap_or_default();
    let verb = if passed { "contains" } else { "lacks" };
    let detail = format!("the reply to {question:?} {verb} {:?}: {reply:?}", prompt.contains);
    Check::new(Name::Prompt, passed, detail, "use more bits in `quantization`, or correct `validate.prompts`")
}

fn speed(server: &Server, minimum: Option<f64>) -> Result<Check, Problem> {
    // One token of prompt, so that all the time is decoding.
    let prompt: Vec<u32> = server.text.tokenizer.encode_prompt(OPENING)?.into_iter().take(1).collect();
    let run = |tokens| server.generate(Request { ignore_eos: true, ..greedy(prompt.clone(), tokens) });
    run(2)?;
    let start = Instant::now();
    Ok(rate(run(SPEED_TOKENS)?.1.completion as f64 / start.elapsed().as_secs_f64(), minimum))
}

pub fn rate(rate: f64, minimum: Option<f64>) -> Check {
    let hint = "use fewer bits in `quantization`, or lower `validate.min_tokens_per_second`; other load on the machine counts too";
    match minimum {
        Some(minimum) => Check::at_least(Name::Speed, "tokens a second", rate, minimum, hint),
        None => {
            Check::new(Name::Speed, true, format!("{} tokens a second", short(rate)), "").measured(rate, None)
        }
    }
}
