//! A plan runs a checkpoint's chat template in a child with caps. minijinja's fuel does not stop one that nests values
//! without end, which would take the daemon and all its jobs down.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Mutex;

use enginery_base::child;
use enginery_model::text::{COMPILER, Chat, Date, Definition, Render, jinja};
use enginery_model::{Error, Problem};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// For all renderings of one plan.
const MAX_SECONDS: u64 = 10;
const MAX_BYTES: u64 = 1 << 30;

struct Renderer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

/// Holds for the rest of this process.
pub fn keep_apart() {
    COMPILER.get_or_init(|| compile);
}

fn compile(definition: &Definition) -> Result<Render, Error> {
    let mut command = child::own_command();
    command.arg("template").stdout(Stdio::piped()).stderr(Stdio::null());
    let mut process = command.spawn().map_err(Error::io(command.get_program().as_ref()))?;
    let answers = BufReader::new(process.stdout.take().expect("it is piped"));
    let mut renderer = Renderer { process, answers };
    renderer.ask::<()>(definition)?;
    let renderer = Mutex::new(renderer);
    Ok(Box::new(move |chat, date| renderer.lock().unwrap().ask(&(chat, date))))
}

impl Renderer {
    fn ask<T: DeserializeOwned>(&mut self, question: &impl Serialize) -> Result<T, Problem> {
        let (question, mut answer) = (format!("{}\n", json!(question)), String::new());
        // If the child is gone, no answer comes.
        let _ = self.process.stdin.as_mut().expect("it is piped").write_all(question.as_bytes());
        let _ = self.answers.read_line(&mut answer);
        serde_json::from_str(&answer).unwrap_or_else(|_| {
            Err(Problem::new(
                format!("the chat template went past the limit of {MAX_SECONDS} seconds, 1 GiB or its stack"),
                jinja::HINT,
            ))
        })
    }
}

impl Drop for Renderer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The child. It ends with its standard input.
pub fn main() -> enginery_base::error::Result<()> {
    for (resource, most) in [(Resource::Cpu, MAX_SECONDS), (Resource::Data, MAX_BYTES), (Resource::Core, 0)] {
        let limit = getrlimit(resource);
        // Lowering one is always allowed.
        let _ =
            setrlimit(resource, Rlimit { current: Some(limit.current.unwrap_or(most).min(most)), ..limit });
    }
    let compiled = jinja::compile(&child::read_order()?);
    child::send(&compiled.as_ref().map(drop));
    let render = compiled?;
    for line in io::stdin().lines().map_while(Result::ok) {
        let asked = serde_json::from_str::<(Chat, Date)>(&line);
        let asked = asked
            .map_err(|cause| Problem::new(format!("the messages cannot be read: {cause}"), "nest them less"));
        child::send(&asked.and_then(|(chat, date)| render(&chat, date)));
    }
    Ok(())
}
