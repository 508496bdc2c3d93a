//! Every published template's way to write reasoning and calls is read back, however the reply is cut.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use enginery_model::Files;
use enginery_model::text::reply::{Call, ParsedReply, ReplyParser, ReplyShape, Tool};
use enginery_model::text::{ChatFormat, Template};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;
use serde_json::Value;

/// docs/tools.md names these, and says why.
const UNREAD: [&str; 2] = ["GigaChat3-10B-A1.8B", "fireworks-ai-llama-3-firefunction-v2"];

/// A turn that `transformers` has rendered; see tests/templates/turns.py.
#[derive(Deserialize)]
pub struct Turn {
    pub name: String,
    pub path: String,
    pub ends: Vec<String>,
    pub tools: Vec<Value>,
    pub prompt: String,
    pub reply: String,
    reasoning: String,
    calls: Vec<Value>,
}

pub fn published_turns() -> Vec<Turn> {
    let variable = |name| std::env::var(name).expect("scripts/test sets it");
    let output = Command::new(variable("ENGINERY_TEST_MAKER"))
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/templates/turns.py"))
        .arg(variable("ENGINERY_TEST_TEMPLATES"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

impl Turn {
    pub fn template(&self) -> Template {
        let source = std::fs::read_to_string(&self.path).unwrap();
        let named = [("bos_token", "<s>"), ("eos_token", "</s>")];
        let named = BTreeMap::from(named.map(|(name, token)| (name.to_owned(), token.to_owned())));
        Template::load(&Files::default(), Some(&source), &named).unwrap().unwrap()
    }

    fn expected(&self) -> ParsedReply {
        let to_call =
            |call: &Value| Call { name: call["name"].as_str().unwrap().into(), arguments: call["arguments"].clone() };
        ParsedReply {
            reasoning: self.reasoning.clone(),
            text: String::new(),
            calls: self.calls.iter().map(to_call).collect(),
        }
    }

    fn parser(&self) -> ReplyParser {
        let format = ChatFormat::probe(&self.template(), &Value::Null, &self.ends);
        let functions = self.tools.iter().map(|tool| &tool["function"]);
        let tools = functions.map(|tool| Tool::new(tool["name"].as_str().unwrap(), tool["parameters"].clone()));
        let shape = ReplyShape { tools: tools.collect(), ..ReplyShape::after_prompt(format.syntax, &self.prompt) };
        ReplyParser::new(shape, false)
    }
}

fn parse_in_pieces(mut parser: ReplyParser, mut reply: &str, longest: usize, random: &mut StdRng) -> ParsedReply {
    let mut segments = Vec::new();
    while !reply.is_empty() {
        let (piece, rest) = reply.split_at(reply.ceil_char_boundary(random.random_range(1..=longest)));
        segments.extend(parser.push(piece, false));
        reply = rest;
    }
    segments.extend(parser.push("", true));
    ParsedReply::new(segments)
}

#[test]
fn a_turn_with_reasoning_and_awkward_calls_is_read_back_under_every_published_template() {
    let turns = published_turns();
    let mut random = StdRng::seed_from_u64(27);
    let mut unread = Vec::new();
    for turn in &turns {
        let parser = turn.parser();
        let whole = parser.clone().parse_whole(&turn.reply);
        for longest in [1, 2, 3, 5, 8, 13, 21, 55] {
            let in_pieces = parse_in_pieces(parser.clone(), &turn.reply, longest, &mut random);
            assert_eq!(in_pieces, whole, "{}", turn.name);
        }
        if whole != turn.expected() {
            println!("{}: {whole:?}", turn.name);
            unread.push(turn.name.as_str());
        }
    }
    assert_eq!(unread, UNREAD);
    assert!(turns.len() >= 68 && 10 * unread.len() <= turns.len());
}
