//! Children of this same binary. Each ends when its standard input closes, so none outlives its parent.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Stdio;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use crate::error::{Class, Error, Result};
use crate::{host, secrets};

/// Lines of standard error that explain a crash.
const LAST_WORDS: usize = 5;

/// The parent's end. Dropping it kills the child.
pub struct Child {
    role: &'static str,
    process: tokio::process::Child,
    _lifeline: ChildStdin,
    messages: Lines<BufReader<ChildStdout>>,
    last_words: JoinHandle<VecDeque<String>>,
}

impl Child {
    /// Runs `enginery ARGUMENTS` and sends it `order`. `role` names it in errors; `log` hears its log.
    pub async fn start(
        role: &'static str,
        arguments: &[&std::ffi::OsStr],
        order: &impl Serialize,
        log: impl Fn(&str) + Send + 'static,
    ) -> Result<Self> {
        let mut command = Command::from(own_command());
        command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().map_err(Error::io(command.as_std().get_program().as_ref()))?;
        let (Some(mut lifeline), Some(stdout), Some(stderr)) =
            (process.stdin.take(), process.stdout.take(), process.stderr.take())
        else {
            unreachable!("all three are piped");
        };
        let last_words = tokio::spawn(async move {
            let (mut lines, mut last) = (BufReader::new(stderr).split(b'\n'), VecDeque::new());
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line).into_owned();
                log(&line);
                last.push_back(line);
                last.drain(..last.len().saturating_sub(LAST_WORDS));
            }
            last
        });
        // If the child is gone already, `receive` says why.
        let _ = lifeline.write_all(line(order)?.as_bytes()).await;
        Ok(Self { role, process, _lifeline: lifeline, messages: BufReader::new(stdout).lines(), last_words })
    }

    pub fn id(&self) -> Option<u32> {
        self.process.id()
    }

    /// The next message, or how the child ended. Not to be called again after an error.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        while let Ok(Some(line)) = self.messages.next_line().await {
            if let Ok(message) = serde_json::from_str(&line) {
                return Ok(message);
            }
        }
        let status = self.process.wait().await.ok();
        let words = Vec::from((&mut self.last_words).await.unwrap_or_default()).join(" | ");
        let hint = match status.and_then(|status| status.signal()) {
            Some(libc::SIGKILL) => {
                "if nobody killed it, memory ran out: free some, or choose a smaller model"
            }
            Some(libc::SIGILL) => "this binary was built for another processor: build it again here",
            _ => "if this repeats, report it with the output of `enginery doctor`",
        };
        let status = status.map_or("no status".into(), |status| status.to_string());
        let message = format!("the {} ended unexpectedly ({status}) {words}", self.role);
        Err(Error::new(Class::Retry, message.trim_end(), hint))
    }

    /// Returns once the child's memory is free.
    pub async fn stop(mut self) {
        // It fails only if the child has ended already.
        let _ = self.process.kill().await;
    }
}

pub fn own_command() -> std::process::Command {
    // After an upgrade the path holds another version; this link still leads to the running one.
    let program = std::env::current_exe().ok().filter(|path| path.exists());
    let mut command = std::process::Command::new(program.unwrap_or_else(|| PathBuf::from("/proc/self/exe")));
    // In a group of its own, it does not hear the terminal's Ctrl-C before the parent has drained.
    command.stdin(Stdio::piped()).process_group(0).envs(host::missing_tuning());
    secrets::withhold(&mut command);
    command
}

fn line(order: &impl Serialize) -> Result<String> {
    let order = serde_json::to_string(order);
    Ok(order.map_err(|cause| Error::stall(cause.to_string(), "use paths that are valid UTF-8"))? + "\n")
}

/// For a child of a child. It lives while the second value does, and logs where its parent does.
pub fn start_blocking(
    subcommand: &str,
    order: &impl Serialize,
    stdout: Stdio,
) -> Result<(std::process::Child, std::process::ChildStdin)> {
    let mut command = own_command();
    let mut process =
        command.arg(subcommand).stdout(stdout).spawn().map_err(Error::io(command.get_program().as_ref()))?;
    let mut lifeline = process.stdin.take().expect("it is piped");
    // If the child is gone already, its status says why.
    let _ = lifeline.write_all(line(order)?.as_bytes());
    Ok((process, lifeline))
}

/// In a child that watches for its parent's end by itself.
pub fn read_order<T: DeserializeOwned>() -> Result<T> {
    let line = io::stdin().lines().next().and_then(|line| line.ok()).unwrap_or_default();
    serde_json::from_str(&line)
        .map_err(|cause| Error::usage(format!("no order came: {cause}"), "only the daemon runs this command"))
}

/// In the child: reads the order, and from then on ends the process when the parent is gone.
pub fn receive_order<T: DeserializeOwned>() -> Result<T> {
    let order = read_order()?;
    end_with_parent();
    Ok(order)
}

/// In the child, once it has read its order. Starts a thread.
pub fn end_with_parent() {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        end();
    });
}

/// Ends this process. `exit` would run llama.cpp's destructors under its working threads.
pub fn end() {
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
}

/// In the child: a message to the parent.
pub fn send(message: &impl Serialize) {
    // Without a parent, the process is about to end.
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(message));
}
