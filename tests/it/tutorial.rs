//! Follows docs/tutorial.md as a reader would, with the real model.

use std::fs;

use crate::support::*;

struct CodeBlock<'a> {
    language: &'a str,
    contents: &'a str,
}

fn code_blocks(page: &str) -> Vec<CodeBlock<'_>> {
    let mut blocks = Vec::new();
    // Every second part lies between two fences.
    for fenced in page.split("```").skip(1).step_by(2) {
        let (language, contents) = fenced.split_once('\n').unwrap();
        blocks.push(CodeBlock { language, contents });
    }
    blocks
}

/// Whether a printed line has the parts of a line on the page, in their order. A `…` separates the parts.
fn matches(printed: &str, shown: &str) -> bool {
    let mut rest = printed;
    for part in shown.split('…') {
        let Some((_, after)) = rest.split_once(part.trim()) else { return false };
        rest = after;
    }
    true
}

/// Starts the daemon with the arguments that the shell makes of the page's command.
fn start_daemon<'a>(home: &'a Home, command: &str) -> Daemon<'a> {
    let print_arguments = command.replacen("enginery", r"printf '%s\n'", 1);
    let arguments = Ran::of(&mut home.shell(&print_arguments), "").ok();
    Daemon::start(home, &arguments.lines().collect::<Vec<_>>())
}

#[test]
fn the_tutorial_s_commands_work_and_print_what_it_shows() {
    let home = Home::online().set("GIT_CONFIG_NOSYSTEM", "1").set("GIT_CONFIG_GLOBAL", "../gitconfig");
    home.write("gitconfig", "[user]\nname = Reader\nemail = reader@example.invalid\n");
    let page = fs::read_to_string(project("docs/tutorial.md")).unwrap();

    let mut daemon: Option<Daemon> = None;
    let mut printed = String::new();
    for block in code_blocks(&page) {
        match block.language {
            "sh" if block.contents.starts_with("enginery run ") => {
                if let Some(mut running) = daemon.take() {
                    signal(running.id(), rustix::process::Signal::INT);
                    assert!(running.ended().success());
                }
                daemon = Some(start_daemon(&home, block.contents));
            }
            "sh" => {
                let url = daemon.as_ref().map_or(&home.nowhere, |daemon| &daemon.url);
                println!("{}", block.contents);
                printed = Ran::of(home.shell(block.contents).env("ENGINERY_URL", url), "").ok();
            }
            "text" => {
                for shown in block.contents.lines() {
                    let is_printed = printed.lines().any(|line| matches(line, shown));
                    assert!(is_printed, "the page shows {shown:?}, but the output is:\n{printed}");
                }
            }
            other => panic!("the test cannot follow a block of {other:?}"),
        }
    }

    // The page promises that neither the move to git nor the way back compiles anything.
    assert_eq!(names(home.path("state/engines")).len(), 2);
    assert_eq!(daemon.unwrap().status("assistant")["phase"], "ready");
}
