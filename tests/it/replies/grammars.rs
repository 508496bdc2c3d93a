//! Under every published template, a grammar holds calls to the model's own syntax and to their schemas.

use enginery_model::text::TextProcessor;
use enginery_model::text::reply::{Call, ReplyParser, ReplyShape, Tool};
use enginery_runtime::{GrammarCompiler, GrammarMatcher};
use enginery_server::grammar::build_grammar;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::published::{Turn, published_turns};
use crate::support::tokenizer::THINK;
use crate::support::*;

fn strict_tools() -> Vec<Tool> {
    let point = json!({
        "type": "object", "required": ["x"], "additionalProperties": false, "properties": { "x": { "enum": [1, 2] } },
    });
    let properties = json!({
        "unit": { "enum": ["mm", "7"] },
        "note": { "type": "string" },
        "days": { "type": "integer", "minimum": 1, "maximum": 9 },
        "code": { "type": "string", "pattern": "^[0-9]{2}$" },
        "at": { "$ref": "#/$defs/point" },
    });
    let rain = json!({ "properties": properties, "required": ["days"], "$defs": { "point": point } });
    let tools = [Tool::new("rain", rain), Tool::new("rain_all", json!({}))];
    tools.map(|tool| Tool { is_strict: true, ..tool }).into()
}

fn fits_its_schema(call: &Call) -> bool {
    let Some(arguments) = call.arguments.as_object() else { return false };
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "unit" => value == "mm" || value == "7",
        "note" => value.is_string(),
        "days" => (1..=9).any(|days| *value == days),
        "code" => value.as_str().is_some_and(|code| code.len() == 2 && code.parse::<u8>().is_ok()),
        "at" => *value == json!({ "x": 1 }) || *value == json!({ "x": 2 }),
        _ => false,
    };
    if call.name == "rain_all" {
        return arguments.is_empty();
    }
    arguments.iter().all(fits) && arguments.contains_key("days")
}

fn matcher(shape: &ReplyShape, text: &TextProcessor, compiler: &GrammarCompiler) -> GrammarMatcher {
    let grammar = build_grammar(shape, &text.tokenizer).ok().flatten().unwrap();
    compiler.compile(text, &grammar).unwrap_or_else(|cause| panic!("{cause}\n{}", grammar.0))
}

/// The tokens that may come next, and whether the reply may end instead.
fn allowed(matcher: &mut GrammarMatcher, text: &TextProcessor) -> (Vec<u32>, bool) {
    let ends = &text.generation.end_tokens;
    let mut scores = vec![0.0; text.tokenizer.size()];
    matcher.mask(&mut scores, ends).unwrap();
    let ids = (0..scores.len() as u32).filter(|id| scores[*id as usize] == 0.0);
    let (ends, others): (Vec<u32>, Vec<u32>) = ids.partition(|id| ends.contains(id));
    (others, !ends.is_empty())
}

/// Writes what the grammar allows, at random. Tags and quotes are likelier, so that free texts come to an end.
fn random_reply(mut matcher: GrammarMatcher, text: &TextProcessor, random: &mut StdRng) -> Option<String> {
    let mut reply = Vec::new();
    while reply.len() < 2000 {
        let (ids, may_end) = allowed(&mut matcher, text);
        if may_end && (ids.is_empty() || random.random_bool(0.5)) {
            return Some(text.tokenizer.spelling_of(&reply));
        }
        let weight = |id: &u32| match u8::try_from(*id) {
            Ok(b'"' | b'\n') => 20,
            Ok(b'a'..=b'z' | b' ') => 2,
            Ok(_) => 1,
            Err(_) => {
                if *id >= THINK {
                    60
                } else {
                    1
                }
            }
        };
        let id = *ids.choose_weighted(random, weight).unwrap();
        matcher.advance(id).unwrap();
        reply.push(id);
    }
    None
}

fn shape(turn: &Turn, text: &TextProcessor, tools: Vec<Tool>, must_call: bool) -> ReplyShape {
    let syntax = text.format().unwrap().syntax.clone();
    ReplyShape { tools, must_call, ..ReplyShape::after_prompt(syntax, &turn.prompt) }
}

#[test]
fn whatever_a_grammar_allows_is_read_as_calls_that_fit_their_schemas() {
    let mut random = StdRng::seed_from_u64(27);
    let mut faults = Vec::new();
    for turn in published_turns() {
        let text = turn.text_processor();
        // Reasoning whose end takes several tokens would never end by chance.
        let shape = ReplyShape {
            reasoning: None,
            starts_in_reasoning: false,
            ..shape(turn, &text, strict_tools(), true)
        };
        let start = matcher(&shape, &text, &GrammarCompiler::default());
        let replies: Vec<String> =
            (0..8).filter_map(|_| random_reply(start.clone(), &text, &mut random)).collect();
        if replies.is_empty() {
            faults.push(format!("{}: no reply ends", turn.name));
        }
        for reply in replies {
            let parsed = ReplyParser::new(shape.clone(), false).parse_whole(&reply);
            if parsed.calls.is_empty() || !parsed.calls.iter().all(fits_its_schema) || !parsed.text.is_empty()
            {
                faults.push(format!(
                    "{}: {:.300} became {:.300}",
                    turn.name,
                    json!(reply).to_string(),
                    format!("{parsed:?}")
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_grammar_allows_the_model_s_own_reasoning_text_and_calls() {
    let arguments = json!({ "unit": "mm", "note": "a <b>\n", "days": 3 });
    let call = json!({ "id": "a1B2c3D4e", "function": { "name": "rain", "arguments": arguments } });
    let mut faults = Vec::new();
    for turn in published_turns() {
        let text = turn.text_processor();
        let compiler = GrammarCompiler::default();
        for must_call in [true, false] {
            let shape = shape(turn, &text, strict_tools(), must_call);
            let syntax = shape.calls().unwrap();
            let count = if shape.allows_only_one_call() { 1 } else { 2 };
            let mut start = String::new();
            if let Some(reasoning) = &shape.reasoning {
                let open = if shape.starts_in_reasoning { String::new() } else { reasoning.open.to_string() };
                start = format!("{open}\nSo.\n{}", reasoning.close);
            }
            let mut replies = vec![syntax.write(&vec![call.clone(); count])];
            if !must_call {
                replies.push(format!("{}It rains.", shape.syntax.way_to_answer("")));
            }
            for reply in replies.iter().map(|reply| format!("{start}{reply}")) {
                let mut matcher = matcher(&shape, &text, &compiler);
                let ids = text.tokenizer.encode(&reply).unwrap();
                let refused = ids.iter().position(|id| matcher.advance(*id).is_err());
                if refused.is_some() || !allowed(&mut matcher, &text).1 {
                    let accepted = text.tokenizer.spelling_of(&ids[..refused.unwrap_or(ids.len())]);
                    faults.push(format!("{}, {must_call}: {reply:?} stops after {accepted:?}", turn.name));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
