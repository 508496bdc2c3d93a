//! Runs a vendor's program under a supervising child of this binary. The supervisor ends all the program's processes
//! when its own parent is gone, so none is left holding a device.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, ExitCode, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use enginery_base::child;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http::ShutdownSignals;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

/// The time that a program gets after SIGTERM to give up its devices.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: u64 = 2000;
const MAX_LOG_BYTES: usize = 64 << 20;
/// An error quotes this many of the program's last lines.
const QUOTED_LINES: usize = 5;
/// As in a shell, a program that a signal ended has this plus the signal's number as its exit code.
const SIGNAL_EXIT_BASE: i32 = 128;
/// A shell's exit code for a command that it cannot start.
const NOT_FOUND_EXIT: u8 = 127;

/// A command, ready to be started.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub(super) words: Vec<String>,
    pub(super) env: BTreeMap<String, String>,
    /// The working folder. It is never an engine's, since Python would import from it.
    pub(super) folder: PathBuf,
}

impl Invocation {
    pub(super) fn command(&self) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(&self.env).current_dir(&self.folder).kill_on_drop(true);
        command
    }
}

/// A vendor's program that has been started. Dropping this ends the program, and waits for that.
pub struct ToolProcess {
    name: String,
    supervisor: Child,
    /// The supervisor ends the program when this closes.
    supervisor_stdin: Option<ChildStdin>,
    log_path: Option<PathBuf>,
    /// The thread that relays the output, and returns its last lines.
    output_relay: Option<JoinHandle<VecDeque<String>>>,
}

impl ToolProcess {
    /// Starts the program. Its output goes to this process's log, and to the end of the file at `log_path`.
    pub fn start(name: &str, invocation: &Invocation, log_path: Option<&Path>) -> Result<Self> {
        let log_file = log_path.map(open_log).transpose()?;
        let (mut supervisor, supervisor_stdin) = child::start_blocking("tool", invocation, Stdio::piped())?;
        let output = supervisor.stdout.take().expect("it is piped");
        let label = name.to_owned();
        let output_relay = std::thread::spawn(move || relay_output(output, &label, log_file));
        Ok(Self {
            name: name.into(),
            supervisor,
            supervisor_stdin: Some(supervisor_stdin),
            log_path: log_path.map(Into::into),
            output_relay: Some(output_relay),
        })
    }

    /// Blocks until the program ends, and fails unless it succeeded.
    pub fn wait(mut self) -> Result<()> {
        match self.supervisor.wait() {
            Ok(status) if status.success() => Ok(()),
            status => Err(self.exit_error(status.ok())),
        }
    }

    /// For a program that should keep running: says why it has ended, if it has.
    pub fn unexpected_exit(&mut self) -> Option<Error> {
        let status = self.supervisor.try_wait().ok()??;
        Some(self.exit_error(Some(status)))
    }

    fn exit_error(&mut self, status: Option<ExitStatus>) -> Error {
        let last_lines = self.output_relay.take().and_then(|relay| relay.join().ok()).unwrap_or_default();
        let code = status.and_then(|status| status.code());
        let ending = match code {
            Some(code) if code > SIGNAL_EXIT_BASE => {
                format!("was ended by signal {}", code - SIGNAL_EXIT_BASE)
            }
            Some(code) => format!("ended with status {code}"),
            None => "ended".into(),
        };
        let message = format!("{} {ending}: {}", self.name, Vec::from(last_lines).join(" | "));
        let log = self.log_path.as_ref().map_or("the job's log".into(), |path| path.display().to_string());
        if code == Some(SIGNAL_EXIT_BASE + libc::SIGKILL) {
            Error::new(
                ErrorClass::Retry,
                message,
                format!("if nobody killed it, memory ran out; its output is in {log}"),
            )
        } else {
            Error::stall(message, format!("its output is in {log}"))
        }
    }
}

impl Drop for ToolProcess {
    fn drop(&mut self) {
        drop(self.supervisor_stdin.take());
        let _ = self.supervisor.wait();
    }
}

fn open_log(path: &Path) -> Result<File> {
    fs::create_dir_all(path.with_file_name("")).map_err(Error::io(path))?;
    File::options().create(true).append(true).open(path).map_err(Error::io(path))
}

/// Copies each line to standard error and to the log file until the output ends. Returns the last lines.
fn relay_output(output: ChildStdout, label: &str, mut log_file: Option<File>) -> VecDeque<String> {
    let mut output = BufReader::new(output);
    let mut last_lines = VecDeque::new();
    let mut total_bytes = 0;
    loop {
        let mut line = Vec::new();
        match (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            Ok(0) | Err(_) => return last_lines,
            Ok(count) => total_bytes += count,
        }
        // The file is given up when it is too large or the disk is full. Stopping to read would block the program.
        if let Some(file) = &mut log_file
            && (total_bytes > MAX_LOG_BYTES || file.write_all(&line).is_err())
        {
            log_file = None;
        }
        // A progress bar overwrites itself after each carriage return, so only its last state is kept.
        let line = String::from_utf8_lossy(&line);
        let text = line.trim_end().rsplit('\r').next().unwrap_or_default();
        if text.is_empty() {
            continue;
        }
        let _ = writeln!(io::stderr(), "{label}: {text}");
        if last_lines.len() == QUOTED_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(text.to_owned());
    }
}

/// The supervisor's main function. It returns the program's exit code.
pub async fn supervise() -> Result<ExitCode> {
    let invocation: Invocation = child::read_request()?;
    // A service manager signals every process at once. The supervisor ignores that, and leaves the stop to its parent.
    let _ignored = ShutdownSignals::listen()?;
    let mut command = invocation.command();
    command.stdin(Stdio::null()).stderr(io::stdout()).process_group(0);
    let mut program = match command.spawn() {
        Ok(program) => program,
        Err(cause) => {
            println!("{} cannot be started: {cause}", invocation.words[0]);
            return Ok(NOT_FOUND_EXIT.into());
        }
    };
    let group = program.id().and_then(|id| Pid::from_raw(id as i32));
    let signal_group = |signal| {
        if let Some(group) = group {
            // This fails only if all of the group have ended.
            let _ = kill_process_group(group, signal);
        }
    };

    let parent_is_gone = tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink()));
    let status = tokio::select! {
        status = program.wait() => status.ok(),
        _ = parent_is_gone => {
            signal_group(Signal::TERM);
            tokio::time::timeout(GRACE_PERIOD, program.wait()).await.ok().and_then(Result::ok)
        }
    };
    // The program may have left workers behind.
    signal_group(Signal::KILL);
    Ok((status.and_then(shell_exit_code).unwrap_or(1) as u8).into())
}

fn shell_exit_code(status: ExitStatus) -> Option<i32> {
    match status.signal() {
        Some(signal) => Some(SIGNAL_EXIT_BASE + signal),
        None => status.code(),
    }
}
