//! Constrains a reply to a grammar, with llguidance.

use std::sync::{Arc, OnceLock};
use std::thread;

use enginery_model::Problem;
use enginery_model::text::{PieceKind, TextProcessor};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// The stack for compiling a grammar is large, because llguidance recurses for each `$ref` and each property. Only the
/// used part of the stack takes memory.
const STACK_BYTES: usize = 128 << 20;
const MAX_MESSAGE_CHARACTERS: usize = 300;

/// A grammar in llguidance's form of Lark, where `%json` takes a JSON Schema and `<[7]>` is a token.
#[derive(Debug, Clone)]
pub struct Grammar(pub String);

/// Compiles grammars for one vocabulary. The vocabulary's trie is built for the first grammar, and then kept.
#[derive(Default)]
pub struct GrammarCompiler(OnceLock<Result<ParserFactory, String>>);

/// Where a reply stands in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher(Matcher);

impl GrammarCompiler {
    /// Blocks until the grammar is compiled, which happens on a thread with a large stack.
    pub fn compile(&self, text: &TextProcessor, grammar: &Grammar) -> Result<GrammarMatcher, String> {
        let factory = self.0.get_or_init(|| build_parser_factory(text)).as_ref()?;
        let compile = || {
            let mut matcher =
                Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.0.clone())));
            matcher.compute_mask_or_eos().map_err(shorten_message)?;
            Ok(GrammarMatcher(matcher))
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(shorten_message)?.join().map_err(|_| "its compiler failed".to_owned())?
        })
    }
}

fn build_parser_factory(text: &TextProcessor) -> Result<ParserFactory, String> {
    let size = text.tokenizer.size() as u32;
    let token_bytes = |id| match text.tokenizer.piece(id) {
        Some(piece) if piece.kind != PieceKind::Special && !text.generation.end_tokens.contains(&id) => {
            piece.bytes.clone()
        }
        _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
    };
    // llguidance needs exactly one end token, but a model may have several or none. So one more id stands for the end.
    let trie =
        TokTrie::from(&TokRxInfo::new(size + 1, size), &(0..=size).map(token_bytes).collect::<Vec<_>>());
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(shorten_message)?;
    factory.quiet();
    Ok(factory)
}

/// Keeps only the cause from one of llguidance's messages. They start with a position in the grammar and go on to quote
/// it, but the client has never seen the grammar.
fn shorten_message(error: impl ToString) -> String {
    let error = error.to_string();
    let line = error.lines().next().unwrap_or_default();
    let position_and_cause = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    position_and_cause.map_or(line, |(_, cause)| cause).chars().take(MAX_MESSAGE_CHARACTERS).collect()
}

fn matcher_failure(error: impl ToString) -> Problem {
    Problem::new(
        format!("the reply cannot be held to its format: {}", shorten_message(error)),
        "simplify the schema",
    )
}

impl GrammarMatcher {
    /// Bans the tokens that the grammar does not allow next.
    pub fn mask(&mut self, scores: &mut [f32], end_tokens: &[u32]) -> Result<(), Problem> {
        let allowed = self.0.compute_mask_or_eos().map_err(matcher_failure)?;
        // The id just past the vocabulary stands for the end; see `build_parser_factory`.
        let may_end = allowed.is_allowed(scores.len() as u32);
        for (score, id) in scores.iter_mut().zip(0..) {
            let is_allowed = if end_tokens.contains(&id) { may_end } else { allowed.is_allowed(id) };
            if !is_allowed {
                *score = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<(), Problem> {
        self.0.consume_token(token).map_err(matcher_failure)
    }

    pub fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}
