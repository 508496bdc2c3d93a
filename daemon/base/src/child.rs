//! Runs this same binary as a child process.
//!
//! The parent sends one request on the child's standard input, and the child answers with messages on its standard
//! output, each as a line of JSON. A child ends when its standard input closes, so none outlives its parent.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use crate::error::{Error, ErrorClass, Result};
use crate::{host, secrets};

/// How many of the last lines of standard error are kept to explain a crash.
const STDERR_TAIL_LINES: usize = 5;

/// The parent's handle on a child. Dropping it kills the child.
pub struct ChildProcess {
    role: &'static str,
    process: tokio::process::Child,
    /// The child ends when this pipe closes.
    _stdin: ChildStdin,
    messages: Lines<BufReader<ChildStdout>>,
    stderr_tail: JoinHandle<VecDeque<String>>,
}

impl ChildProcess {
    /// Runs `enginery ARGUMENTS` and sends it `request`. `role` is what errors call the child, such as "build", and
    /// `on_log_line` gets each line of its standard error.
    pub async fn start(
        role: &'static str,
        arguments: &[&OsStr],
        request: &impl Serialize,
        on_log_line: impl Fn(&str) + Send + 'static,
    ) -> Result<Self> {
        let mut command = Command::from(self_command());
        command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().map_err(Error::io(command.as_std().get_program().as_ref()))?;
        let mut stdin = process.stdin.take().expect("standard input is piped");
        let stdout = process.stdout.take().expect("standard output is piped");
        let stderr = process.stderr.take().expect("standard error is piped");
        let stderr_tail = tokio::spawn(forward_stderr(stderr, on_log_line));
        // If the child has ended already, `receive` says why.
        let _ = stdin.write_all(to_json_line(request)?.as_bytes()).await;
        Ok(Self { role, process, _stdin: stdin, messages: BufReader::new(stdout).lines(), stderr_tail })
    }

    pub fn id(&self) -> Option<u32> {
        self.process.id()
    }

    /// Returns the next message, or an error that says how the child ended. Lines that are not messages are skipped.
    /// It must not be called again after an error.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        while let Ok(Some(line)) = self.messages.next_line().await {
            if let Ok(message) = serde_json::from_str(&line) {
                return Ok(message);
            }
        }
        let status = self.process.wait().await.ok();
        let stderr_tail = (&mut self.stderr_tail).await.unwrap_or_default();
        Err(unexpected_exit(self.role, status, stderr_tail.into()))
    }

    /// Kills the child, and returns once its memory is free.
    pub async fn stop(mut self) {
        // This fails only if the child has ended already.
        let _ = self.process.kill().await;
    }
}

/// Passes each line to `on_line` until the stream ends, and then returns the last few.
async fn forward_stderr(stderr: ChildStderr, on_line: impl Fn(&str)) -> VecDeque<String> {
    let mut lines = BufReader::new(stderr).split(b'\n');
    let mut tail = VecDeque::new();
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).into_owned();
        on_line(&line);
        if tail.len() == STDERR_TAIL_LINES {
            tail.pop_front();
        }
        tail.push_back(line);
    }
    tail
}

fn unexpected_exit(role: &str, status: Option<ExitStatus>, stderr_tail: Vec<String>) -> Error {
    let hint = match status.and_then(|status| status.signal()) {
        Some(libc::SIGKILL) => "if nobody killed it, memory ran out: free some, or choose a smaller model",
        Some(libc::SIGILL) => "this binary was built for another processor: build it again here",
        _ => "if this repeats, report it with the output of `enginery doctor`",
    };
    let status = status.map_or("no status".into(), |status| status.to_string());
    let message = format!("the {role} ended unexpectedly ({status}) {}", stderr_tail.join(" | "));
    Error::new(ErrorClass::Retry, message.trim_end(), hint)
}

/// Returns a command that runs this binary as a child, with a piped standard input and without the secrets.
pub fn self_command() -> std::process::Command {
    // After an upgrade has replaced the binary, only the link in `/proc` still leads to the running version.
    let program = match std::env::current_exe() {
        Ok(path) if path.exists() => path,
        _ => PathBuf::from("/proc/self/exe"),
    };
    let mut command = std::process::Command::new(program);
    // In its own process group, the child does not get the terminal's Ctrl-C while the parent is still draining.
    command.stdin(Stdio::piped()).process_group(0).envs(host::missing_tuning_variables());
    secrets::remove_from_environment(&mut command);
    command
}

fn to_json_line(request: &impl Serialize) -> Result<String> {
    match serde_json::to_string(request) {
        Ok(json) => Ok(json + "\n"),
        Err(cause) => Err(Error::stall(cause.to_string(), "use paths that are valid UTF-8")),
    }
}

/// Starts a child without tokio, which is how a child process starts children of its own. The new process logs where
/// its parent does, and lives until the returned standard input is dropped.
pub fn start_blocking(
    subcommand: &str,
    request: &impl Serialize,
    stdout: Stdio,
) -> Result<(std::process::Child, std::process::ChildStdin)> {
    let mut command = self_command();
    command.arg(subcommand).stdout(stdout);
    let mut process = command.spawn().map_err(Error::io(command.get_program().as_ref()))?;
    let mut stdin = process.stdin.take().expect("standard input is piped");
    // If the child has ended already, its exit status says why.
    let _ = stdin.write_all(to_json_line(request)?.as_bytes());
    Ok((process, stdin))
}

/// In the child, reads the parent's request. The caller must then watch for the parent's end itself.
pub fn read_request<T: DeserializeOwned>() -> Result<T> {
    let line = io::stdin().lines().next().and_then(|line| line.ok()).unwrap_or_default();
    serde_json::from_str(&line).map_err(|cause| {
        Error::usage(
            format!("standard input holds no valid request: {cause}"),
            "only the daemon runs this command",
        )
    })
}

/// In the child, reads the parent's request and makes this process end when the parent does.
pub fn read_request_and_watch_parent<T: DeserializeOwned>() -> Result<T> {
    let request = read_request()?;
    exit_with_parent();
    Ok(request)
}

/// In the child, starts a thread that ends this process when the parent ends. The request must have been read first.
pub fn exit_with_parent() {
    std::thread::spawn(|| {
        // This returns when standard input closes.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        kill_self();
    });
}

/// Ends this process with SIGKILL. `exit` would run llama.cpp's destructors while its threads are still working.
pub fn kill_self() {
    // A process may always signal itself, so there is no error to handle.
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
}

/// In the child, sends a message to the parent.
pub fn send_to_parent(message: &impl Serialize) {
    // This fails only if the parent has ended, and then this process is about to end too.
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(message));
}
