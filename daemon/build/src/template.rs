//! Runs a checkpoint's chat template in a child process with resource limits.
//!
//! minijinja's limit on instructions (its fuel) does not stop a template that nests values without end. While a job is
//! planned, such a template would take down the daemon and all its jobs.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Mutex;

use enginery_base::child;
use enginery_model::text::{COMPILER, Chat, RenderFn, TemplateDate, TemplateDefinition, jinja};
use enginery_model::{Error, Problem};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// The processor time for all renderings of one template.
const MAX_SECONDS: u64 = 10;
const MAX_MEMORY_BYTES: u64 = 1 << 30;

/// Makes this process render every chat template in a child from now on.
pub fn render_in_child_processes() {
    COMPILER.get_or_init(|| compile_in_child);
}

fn compile_in_child(definition: &TemplateDefinition) -> Result<RenderFn, Error> {
    let mut command = child::self_command();
    command.arg("template").stdout(Stdio::piped()).stderr(Stdio::null());
    let mut process = command.spawn().map_err(Error::io(command.get_program().as_ref()))?;
    let responses = BufReader::new(process.stdout.take().expect("stdout is piped"));
    let mut renderer = RendererProcess { process, responses };
    renderer.call::<()>(definition)?;
    let renderer = Mutex::new(renderer);
    Ok(Box::new(move |chat, date| renderer.lock().unwrap().call(&(chat, date))))
}

struct RendererProcess {
    process: Child,
    responses: BufReader<ChildStdout>,
}

impl RendererProcess {
    /// Sends one line of JSON and reads one.
    fn call<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> Result<T, Problem> {
        let line = format!("{}\n", json!(request));
        let mut response = String::new();
        // If the child has died, the response stays empty, and that is reported below.
        let _ = self.process.stdin.as_mut().expect("stdin is piped").write_all(line.as_bytes());
        let _ = self.responses.read_line(&mut response);
        serde_json::from_str(&response).unwrap_or_else(|_| {
            let message =
                format!("the chat template went past the limit of {MAX_SECONDS} seconds, 1 GiB or its stack");
            Err(Problem::new(message, jinja::HINT))
        })
    }
}

impl Drop for RendererProcess {
    fn drop(&mut self) {
        // The child may have ended already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The child's main function. It compiles one template, and renders chats until its standard input ends.
pub fn main() -> enginery_base::error::Result<()> {
    lower_limit(Resource::Cpu, MAX_SECONDS);
    lower_limit(Resource::Data, MAX_MEMORY_BYTES);
    // A child that exceeds a limit must leave no core dump.
    lower_limit(Resource::Core, 0);
    let compiled = jinja::compile(&child::read_request()?);
    child::send_to_parent(&compiled.as_ref().map(drop));
    let render = compiled?;
    for line in io::stdin().lines().map_while(Result::ok) {
        let response = match serde_json::from_str::<(Chat, TemplateDate)>(&line) {
            Ok((chat, date)) => render(&chat, date),
            Err(cause) => {
                Err(Problem::new(format!("the messages cannot be read: {cause}"), "nest them less"))
            }
        };
        child::send_to_parent(&response);
    }
    Ok(())
}

fn lower_limit(resource: Resource, maximum: u64) {
    let limit = getrlimit(resource);
    let lowered = limit.current.map_or(maximum, |current| current.min(maximum));
    // Lowering a limit is always allowed.
    let _ = setrlimit(resource, Rlimit { current: Some(lowered), ..limit });
}
