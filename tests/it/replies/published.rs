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

/// The JSON of one turn for each template in llama.cpp's `models/templates` that writes calls.
fn render_turns(options: &[&str]) -> String {
    let mut command = Command::new(variable("ENGINERY_TEST_MAKER"));
    command.arg("-B").arg(project("tests/templates/turns.py")).arg(variable("ENGINERY_TEST_TEMPLATES"));
    Ran::of(command.args(options), "").ok()
}

fn variable(name: &str) -> String {
    std::env::var(name).expect("scripts/test sets it")
}

pub fn published_turns() -> &'static [Turn] {
    static TURNS: LazyLock<Vec<Turn>> = LazyLock::new(|| serde_json::from_str(&render_turns(&[])).unwrap());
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

/// Converts a message in OpenAI's format.
fn parsed_reply(message: &Value) -> ParsedReply {
    let trimmed = |key: &str| message[key].as_str().unwrap_or_default().trim().to_owned();
    let functions = message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]);
    let calls = functions.map(|function| Call {
        name: text(&function["name"]).into(),
        arguments: text(&function["arguments"]).parse().unwrap_or_default(),
    });
    ParsedReply { reasoning: trimmed("reasoning_content"), text: trimmed("content"), calls: calls.collect() }
}

#[test]
#[ignore = "slow"]
fn llama_cpp_reads_no_more_turns_back() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("llama_parser");
    let libraries = variable("PEER_BIN");
    let mut compile = Command::new("c++");
    compile.arg("-std=c++17").arg(project("tests/templates/llama_parser.cpp")).arg("-o").arg(&program);
    compile.args(
        ["common", "include", "ggml/include", "vendor"].map(|path| format!("-I{}/{path}", variable("PEER"))),
    );
    compile.args([format!("-L{libraries}"), format!("-Wl,-rpath,{libraries}")]);
    Ran::of(compile.args(["-lllama-common", "-lllama", "-lggml", "-lggml-base"]), "").ok();

    for options in [&[][..], &["--plain"]] {
        let rendered = render_turns(options);
        let turns: Vec<Turn> = serde_json::from_str(&rendered).unwrap();
        let messages = Ran::of(&mut Command::new(&program), &rendered).json();
        let theirs = turns
            .iter()
            .zip(list(&messages))
            .filter(|(turn, message)| parsed_reply(message) == turn.expected());
        let ours = turns.iter().filter(|turn| turn.parser().parse_whole(&turn.reply) == turn.expected());
        let [ours, theirs] = [ours.count(), theirs.count()];
        println!("{options:?}: of {} turns, Enginery reads {ours} and llama.cpp {theirs}", turns.len());
        assert!(0 < theirs && theirs <= ours);
    }
}
