//! A running `enginery run` or `enginery serve`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::home::Ran;
use super::{Home, Value, Web, list, text, until};

pub struct Daemon<'a> {
    home: &'a Home,
    process: Child,
    web: Web,
}

impl<'a> Daemon<'a> {
    pub fn start(home: &'a Home, arguments: &[&str]) -> Self {
        Self::start_with(home, arguments, &[])
    }

    pub fn start_with(home: &'a Home, arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let log = File::options().create(true).append(true).open(home.path("log")).unwrap();
        let mut command = home.command(arguments);
        command.envs(variables.iter().copied());
        if !arguments.contains(&"--listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        let mut process = command.arg("--json").stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let mut daemon = Self { home, process, web: Web::new("") };
        let announced: Value = serde_json::from_str(&line).unwrap();
        daemon.web = Web::new(&text(&announced["url"]).replace("0.0.0.0", "127.0.0.1"));
        daemon
    }

    /// A command of the CLI that asks this daemon.
    pub fn cli(&self, arguments: &[&str]) -> Ran {
        self.cli_with_input(arguments, "")
    }

    pub fn cli_with_input(&self, arguments: &[&str], input: &str) -> Ran {
        Ran::of(self.home.command(arguments).env("ENGINERY_URL", &self.url), input)
    }

    /// `enginery wait`, which has the folder read again.
    pub fn wait(&self, job: &str) -> Ran {
        self.cli(&["wait", job, "--timeout", "10m", "--json"])
    }

    #[track_caller]
    pub fn ready(&self, job: &str) -> Value {
        self.wait(job).json()
    }

    pub fn status(&self, job: &str) -> Value {
        self.get(&format!("/api/v1/jobs/{job}")).body
    }

    /// Waits without asking for a reading, so only a file event can have brought a change.
    #[track_caller]
    pub fn sees(&self, job: &str, right: impl Fn(&Value) -> bool) -> Value {
        until(|| self.status(job), right)
    }

    pub fn jobs(&self) -> Vec<String> {
        list(&self.get("/api/v1/jobs").body["jobs"]).iter().map(|job| text(&job["name"]).into()).collect()
    }

    /// Returns once the folder has been read again.
    pub fn look(&self) -> Value {
        self.get("/api/v1/jobs?fresh=true").body
    }

    /// The steps of the job's latest report.
    pub fn steps(&self, job: &str) -> Vec<String> {
        let report = self.get(&format!("/api/v1/jobs/{job}/report?latest=true")).ok();
        list(&report["steps"]).iter().map(|step| text(&step["name"]).into()).collect()
    }

    pub fn id(&self) -> u64 {
        self.process.id().into()
    }

    /// Its builds and replicas.
    pub fn children(&self) -> Vec<u64> {
        children_of(self.id())
    }

    pub fn ended(&mut self) -> ExitStatus {
        until(|| self.process.try_wait().unwrap(), Option::is_some).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path("log")).unwrap()
    }
}

impl std::ops::Deref for Daemon<'_> {
    type Target = Web;

    fn deref(&self) -> &Web {
        &self.web
    }
}

/// As `kill -9`.
impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        }
    }
}

pub fn children_of(process: u64) -> Vec<u64> {
    let output = std::process::Command::new("ps").args(["-A", "-o", "pid=,ppid="]).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let numbers: Vec<u64> = table.split_whitespace().map(|number| number.parse().unwrap()).collect();
    numbers.chunks(2).filter(|row| row[1] == process).map(|row| row[0]).collect()
}

/// From now on it is killed past 1.5 GB of data or 60 seconds of a processor.
pub fn cap(process: impl ToString) {
    let limits = ["--pid", &process.to_string(), "--data=1500000000", "--cpu=60"];
    Ran::of(std::process::Command::new("prlimit").args(limits), "").ok();
}

pub fn signal(process: u64, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

/// A process that nobody has reaped counts as gone.
pub fn is_alive(process: u64) -> bool {
    let output = std::process::Command::new("ps").args(["-o", "stat=", "-p", &process.to_string()]).output();
    output.unwrap().stdout.trim_ascii().first().is_some_and(|state| *state != b'Z')
}
