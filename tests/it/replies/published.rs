//! Every published template's way to write reasoning and calls is read back, however the reply is cut.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;

use enginery_model::Files;
use enginery_model::text::TextProcessor;
use enginery_model::text::reply::{Call, ParsedReply, Part, Pattern, ReplyParser, ReplyShape, Tool};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

use crate::support::*;

/// docs/tools.md names these, and says why.
const UNREAD: [&str; 2] = ["GigaChat3-10B-A1.8B", "fireworks-ai-llama-3-firefunction-v2"];

/// A turn that `transformers` has rendered; see tests/templates/turns.py.
#[derive(Deserialize)]
pub struct Turn {
    pub name: String,
    pub path: String,
    ends: Vec<String>,
    pub tools: Vec<Value>,
    pub prompt: String,
    reply: String,
    reasoning: String,
    calls: Vec<Value>,
}

/// One turn for each template in llama.cpp's `models/templates` that writes calls.
pub fn published_turns() -> &'static [Turn] {
    static TURNS: LazyLock<Vec<Turn>> = LazyLock::new(|| {
        let variable = |name| std::env::var(name).expect("scripts/test sets it");
        let mut command = Command::new(variable("ENGINERY_TEST_MAKER"));
        command.arg("-B").arg(project("tests/templates/turns.py")).arg(variable("ENGINERY_TEST_TEMPLATES"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    });
    &TURNS
}

pub fn turn_named(name: &str) -> &'static Turn {
    published_turns().iter().find(|turn| turn.name == name).unwrap()
}

impl Turn {
    /// The template with the tiny tokenizer, which gets its end tokens and the tags of its reply as further tokens. Tags
    /// with vertical bars are special, as they usually are.
    pub fn text_processor(&self) -> TextProcessor {
        let source = std::fs::read_to_string(&self.path).unwrap();
        let markup = Pattern::new(&self.reply);
        let tags = markup.parts().iter().filter(|part| part.is_tag()).filter_map(|part| match part {
            // DeepSeek has a special token inside these tags.
            Part::Word(tag) if tag.contains("｜DSML｜") => Some("｜DSML｜"),
            Part::Word(tag) => Some(tag.as_str()),
            _ => None,
        });
        let ends = self.ends.iter().map(String::as_str);
        let mut spellings: BTreeSet<&str> = tags.chain(ends).chain(["</", "parameter>"]).collect();
        spellings.retain(|spelling| !["</s>", "<think>"].contains(spelling));

        let mut files = tokenizer::files();
        let mut definition: Value = files["tokenizer.json"].parse().unwrap();
        let added = definition["added_tokens"].as_array_mut().unwrap();
        let mut end_ids = vec![tokenizer::EOS];
        for (spelling, id) in spellings.into_iter().zip(tokenizer::THINK + 1..) {
            let is_end = self.ends.iter().any(|end| end == spelling);
            let mut token = added[0].clone();
            token["id"] = id.into();
            token["content"] = spelling.into();
            token["special"] = (is_end || spelling.contains(['|', '｜'])).into();
            added.push(token);
            if is_end {
                end_ids.push(id);
            }
        }
        files.insert("tokenizer.json".into(), definition.to_string());
        files.insert("generation_config.json".into(), json!({ "eos_token_id": end_ids }).to_string());
        let folder = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            std::fs::write(folder.path().join(name), contents).unwrap();
        }
        TextProcessor::load(&Files::in_folder(folder.path()).unwrap(), Some(&source)).unwrap()
    }

    fn expected(&self) -> ParsedReply {
        let to_call = |call: &Value| Call {
            name: call["name"].as_str().unwrap().into(),
            arguments: call["arguments"].clone(),
        };
        ParsedReply {
            reasoning: self.reasoning.clone(),
            text: String::new(),
            calls: self.calls.iter().map(to_call).collect(),
        }
    }

    fn parser(&self) -> ReplyParser {
        let syntax = self.text_processor().format().unwrap().syntax.clone();
        let functions = self.tools.iter().map(|tool| &tool["function"]);
        let tools =
            functions.map(|tool| Tool::new(tool["name"].as_str().unwrap(), tool["parameters"].clone()));
        let shape = ReplyShape { tools: tools.collect(), ..ReplyShape::after_prompt(syntax, &self.prompt) };
        ReplyParser::new(shape, false)
    }
}

fn parse_in_pieces(
    mut parser: ReplyParser,
    mut reply: &str,
    longest: usize,
    random: &mut StdRng,
) -> ParsedReply {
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
    for turn in turns {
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
