//! Runs a tool under a child of this binary, which ends all of the tool's processes when its parent is gone.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ExitCode, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use enginery_base::child;
use enginery_base::error::{Class, Error, Result};
use enginery_base::http::Signals;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

/// For a tool to give up its devices by itself.
const GRACE: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: u64 = 2000;
const MAX_LOG_BYTES: usize = 64 << 20;
/// Lines that explain a failure.
const LAST_WORDS: usize = 5;

#[derive(Serialize, Deserialize)]
pub struct Invocation {
    pub(super) words: Vec<String>,
    pub(super) env: BTreeMap<String, String>,
    /// Never an engine's: Python would import from it.
    pub(super) folder: PathBuf,
}

impl Invocation {
    pub(super) fn command(&self) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(&self.env).current_dir(&self.folder).kill_on_drop(true);
        command
    }
}

/// Dropping it ends the tool, and waits for that.
pub struct Running {
    name: String,
    process: Child,
    lifeline: Option<ChildStdin>,
    log: Option<PathBuf>,
    last_words: Option<JoinHandle<VecDeque<String>>>,
}

impl Running {
    /// Its output goes to this process's log, and to the end of the file `log`.
    pub fn start(name: &str, invocation: &Invocation, log: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let opened = fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| File::options().create(true).append(true).open(path));
            opened.map_err(Error::io(path))
        };
        let mut file = log.map(open).transpose()?;
        let (mut process, lifeline) = child::start_blocking("tool", invocation, Stdio::piped())?;
        let (mut output, label) =
            (BufReader::new(process.stdout.take().expect("it is piped")), name.to_owned());
        let last_words = std::thread::spawn(move || {
            let (mut last, mut line, mut total) = (VecDeque::new(), Vec::new(), 0);
            while (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|count| count > 0)
            {
                total += line.len();
                // A full disk must not stop the tool here, where nobody could tell why.
                file = file.take().filter(|mut file| total <= MAX_LOG_BYTES && file.write_all(&line).is_ok());
                // A progress bar writes itself over.
                let text = String::from_utf8_lossy(&line)
                    .trim_end()
                    .rsplit('\r')
                    .next()
                    .unwrap_or_default()
                    .to_owned();
                if !text.is_empty() {
                    let _ = writeln!(io::stderr(), "{label}: {text}");
                    last.push_back(text);
                    last.drain(..last.len().saturating_sub(LAST_WORDS));
                }
                line.clear();
            }
            last
        });
        Ok(Self {
            name: name.into(),
            process,
            lifeline: Some(lifeline),
            log: log.map(Into::into),
            last_words: Some(last_words),
        })
    }

    /// Blocking.
    pub fn wait(mut self) -> Result<()> {
        let status = self.process.wait().ok();
        if status.is_some_and(|status| status.success()) { Ok(()) } else { Err(self.failure(status)) }
    }

    /// For a tool that should run on.
    pub fn death(&mut self) -> Option<Error> {
        self.process.try_wait().ok()?.map(|status| self.failure(Some(status)))
    }

    fn failure(&mut self, status: Option<ExitStatus>) -> Error {
        let words =
            Vec::from(self.last_words.take().and_then(|reader| reader.join().ok()).unwrap_or_default());
        let code = status.and_then(|status| status.code());
        let how = match code {
            Some(signal @ 129..) => format!("was ended by signal {}", signal - 128),
            Some(code) => format!("ended with status {code}"),
            None => "ended".into(),
        };
        let log = self.log.as_ref().map_or("the job's log".into(), |path| path.display().to_string());
        let (class, hint) = match code == Some(128 + libc::SIGKILL) {
            true => (Class::Retry, format!("if nobody killed it, memory ran out; its output is in {log}")),
            false => (Class::Stall, format!("its output is in {log}")),
        };
        Error::new(class, format!("{} {how}: {}", self.name, words.join(" | ")), hint)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.lifeline.take();
        let _ = self.process.wait();
    }
}

/// The child's side. It ends as the tool does.
pub async fn supervise() -> Result<ExitCode> {
    let invocation: Invocation = child::read_order()?;
    // A service manager signals every process at once, and the parent decides.
    let _ignored = Signals::listen()?;
    let mut command = invocation.command();
    let mut tool = match command.stdin(Stdio::null()).stderr(io::stdout()).process_group(0).spawn() {
        Ok(tool) => tool,
        Err(cause) => {
            println!("{} cannot be started: {cause}", invocation.words[0]);
            return Ok(127.into());
        }
    };
    let group = tool.id().and_then(|id| Pid::from_raw(id as i32));
    // It fails only if all have ended.
    let signal = |signal| _ = group.map(|group| kill_process_group(group, signal));
    let orphaned = tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink()));
    let status = tokio::select! {
        status = tool.wait() => status.ok(),
        _ = orphaned => {
            signal(Signal::TERM);
            tokio::time::timeout(GRACE, tool.wait()).await.ok().and_then(Result::ok)
        }
    };
    signal(Signal::KILL);
    let code = status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
    Ok((code.unwrap_or(1) as u8).into())
}
