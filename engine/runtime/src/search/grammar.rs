//! Holds a reply to a grammar, through llguidance.

use std::sync::{Arc, OnceLock};
use std::thread;

use enginery_model::Problem;
use enginery_model::text::{PieceKind, Text};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// llguidance recurses for each `$ref` and each property. Only the part that is used takes memory.
const STACK_BYTES: usize = 128 << 20;

/// In llguidance's form of Lark, where `%json` takes a JSON Schema and `<[7]>` is a token.
#[derive(Debug, Clone)]
pub struct Grammar(pub String);

/// The vocabulary's trie, which the first grammar builds.
#[derive(Default)]
pub struct Grammars(OnceLock<Result<ParserFactory, String>>);

/// Where a reply stands in its grammar.
#[derive(Clone)]
pub struct Guide(Matcher);

impl Grammars {
    /// Blocking.
    pub fn guide(&self, text: &Text, grammar: &Grammar) -> Result<Guide, String> {
        let factory = self.0.get_or_init(|| factory(text)).as_ref()?;
        let compile = || {
            let mut matcher =
                Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.0.clone())));
            matcher.compute_mask_or_eos().map_err(brief)?;
            Ok(Guide(matcher))
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(brief)?.join().map_err(|_| "its compiler failed".to_owned())?
        })
    }
}

fn factory(text: &Text) -> Result<ParserFactory, String> {
    let size = text.tokenizer.size() as u32;
    let word = |id| match text.tokenizer.piece(id) {
        Some(piece) if piece.kind != PieceKind::Special && !text.generation.end_tokens.contains(&id) => {
            piece.bytes.clone()
        }
        _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
    };
    // One more token stands for the end, which the model may have several of, or none.
    let trie = TokTrie::from(&TokRxInfo::new(size + 1, size), &(0..=size).map(word).collect::<Vec<_>>());
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
    factory.quiet();
    Ok(factory)
}

/// Its messages go on to quote the grammar, and start with a place in it, which the client has never seen.
fn brief(error: impl ToString) -> String {
    let error = error.to_string();
    let line = error.lines().next().unwrap_or_default();
    let unplaced = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    unplaced.map_or(line, |(_, cause)| cause).chars().take(300).collect()
}

fn lost(error: impl ToString) -> Problem {
    Problem::new(format!("the reply cannot be held to its format: {}", brief(error)), "simplify the schema")
}

impl Guide {
    /// Makes impossible what may not come next.
    pub fn confine(&mut self, scores: &mut [f32], end_tokens: &[u32]) -> Result<(), Problem> {
        let allowed = self.0.compute_mask_or_eos().map_err(lost)?;
        let may_end = allowed.is_allowed(scores.len() as u32);
        for (score, id) in scores.iter_mut().zip(0..) {
            if !(if end_tokens.contains(&id) { may_end } else { allowed.is_allowed(id) }) {
                *score = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    pub fn add(&mut self, token: u32) -> Result<(), Problem> {
        self.0.consume_token(token).map_err(lost)
    }

    pub fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}
