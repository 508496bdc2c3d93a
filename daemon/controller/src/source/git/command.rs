//! The `git` program. It is used, not a library, so that the user's ssh keys, proxies and
//! certificates work as they do for them.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use enginery_base::error::{Class, Error, Result};
use enginery_base::secrets;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use super::Address;

const TIME_LIMIT: Duration = Duration::from_secs(300);
const SETTINGS: [&str; 7] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "gc.autoDetach=false",
    "maintenance.autoDetach=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=30",
    "protocol.ext.allow=never",
];
/// Set where Enginery is started from a git hook; they would point git at that repository.
const INHERITED: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"];

pub struct Git(Command);

/// Ends ssh and git's other helpers too.
struct Group(Option<Pid>);

impl Git {
    pub fn new() -> Self {
        let mut command = Command::new("git");
        secrets::withhold(command.as_std_mut());
        INHERITED.iter().for_each(|name| _ = command.env_remove(name));
        // Nobody is there to answer a prompt.
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("SSH_ASKPASS_REQUIRE", "force"),
            ("SSH_ASKPASS", "false"),
        ]);
        command
            .envs([("GIT_ASKPASS", ""), ("LC_ALL", "C")])
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        Self(command)
    }

    pub fn reaching(mut self, address: &Address) -> Self {
        let (settings, variables) = address.credentials();
        self.0.args(settings.iter().flat_map(|setting| ["-c", setting])).envs(variables);
        self
    }

    /// Without the user's settings, a commit's attributes find no filter to run.
    pub fn unconfigured(mut self) -> Self {
        self.0.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_CONFIG_GLOBAL", "/dev/null")]);
        self
    }

    pub fn with_index(mut self, file: &std::path::Path) -> Self {
        self.0.env("GIT_INDEX_FILE", file);
        self
    }

    pub fn option(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.arg(name).arg(value);
        self
    }

    /// Its standard output.
    pub async fn run(mut self, arguments: &[&str]) -> Result<String> {
        self.0.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = self.0.process_group(0).kill_on_drop(true).spawn().map_err(|cause| {
            Error::new(
                Class::Usage,
                format!("git cannot be run: {cause}"),
                "install git, and put it on the PATH",
            )
        })?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let failed = |cause: &str| {
            Error::new(
                Class::Retry,
                format!("git {}: {cause}", arguments[0]),
                "if this repeats, check the disk",
            )
        };
        let late = |_| failed(&format!("no end within the limit of {} s", TIME_LIMIT.as_secs()));
        let output = tokio::time::timeout(TIME_LIMIT, child.wait_with_output()).await.map_err(late)?;
        group.0 = None;
        let output = output.map_err(|cause| failed(&cause.to_string()))?;
        if !output.status.success() {
            let words = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<&str> = words
                .lines()
                .map(|line| line.trim().trim_start_matches("fatal: "))
                .filter(|line| !line.is_empty())
                .take(3)
                .collect();
            return Err(failed(&lines.join("; ").chars().take(500).collect::<String>()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    }
}
