//! Runs the `git` program. It is used in place of a library so that the user's ssh keys, proxies and certificates work
//! as they always do.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::secrets;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use super::address::GitAddress;

const TIME_LIMIT: Duration = Duration::from_secs(300);
/// An error quotes at most this much of git's standard error.
const MAX_ERROR_LINES: usize = 3;
const MAX_ERROR_CHARACTERS: usize = 500;
/// With these, git runs no hook, leaves no process behind, and gives up on a stalled connection.
const SETTINGS: [&str; 7] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "gc.autoDetach=false",
    "maintenance.autoDetach=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=30",
    "protocol.ext.allow=never",
];
/// These variables are set if Enginery is started from a git hook. They would point git at that repository.
const HOOK_VARIABLES: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"];

pub struct GitCommand(Command);

/// Kills a process group when it is dropped, which ends ssh and git's other helpers too.
struct KillGroupOnDrop(Option<Pid>);

impl Default for GitCommand {
    fn default() -> Self {
        Self::new()
    }
}

impl GitCommand {
    pub fn new() -> Self {
        let mut command = Command::new("git");
        secrets::remove_from_environment(command.as_std_mut());
        for name in HOOK_VARIABLES {
            command.env_remove(name);
        }
        // Nobody is there to answer a prompt.
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("SSH_ASKPASS_REQUIRE", "force"),
            ("SSH_ASKPASS", "false"),
            ("GIT_ASKPASS", ""),
        ]);
        // Git's messages end up in our errors, so they must be in English.
        command.env("LC_ALL", "C");
        for setting in SETTINGS {
            command.args(["-c", setting]);
        }
        Self(command)
    }

    pub(super) fn with_credentials(mut self, address: &GitAddress) -> Self {
        let credentials = address.credentials();
        for setting in &credentials.settings {
            self.0.args(["-c", setting]);
        }
        self.0.envs(credentials.variables);
        self
    }

    /// Ignores the user's and the system's git config, so that a commit's attributes find no filter to run.
    pub fn without_user_config(mut self) -> Self {
        self.0.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_CONFIG_GLOBAL", "/dev/null")]);
        self
    }

    pub fn with_index(mut self, file: &std::path::Path) -> Self {
        self.0.env("GIT_INDEX_FILE", file);
        self
    }

    /// Adds an option that goes before the subcommand, such as `--git-dir`.
    pub fn option(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.arg(name).arg(value);
        self
    }

    /// Runs a subcommand, and returns its standard output.
    pub async fn run(mut self, arguments: &[&str]) -> Result<String> {
        self.0.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = self.0.process_group(0).kill_on_drop(true).spawn().map_err(|cause| {
            Error::new(
                ErrorClass::Usage,
                format!("git cannot be run: {cause}"),
                "install git, and put it on the PATH",
            )
        })?;
        let mut group = KillGroupOnDrop(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let failed = |cause: &str| {
            Error::new(
                ErrorClass::Retry,
                format!("git {}: {cause}", arguments[0]),
                "if this repeats, check the disk",
            )
        };
        let timed_out = |_| failed(&format!("no end within the limit of {} s", TIME_LIMIT.as_secs()));
        let output = tokio::time::timeout(TIME_LIMIT, child.wait_with_output()).await.map_err(timed_out)?;
        // Git has ended, so its group's id may be reused and must not be signalled.
        group.0 = None;
        let output = output.map_err(|cause| failed(&cause.to_string()))?;
        if !output.status.success() {
            return Err(failed(&summarize_stderr(&output.stderr)));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
    }
}

fn summarize_stderr(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let lines = text.lines().map(|line| line.trim().trim_start_matches("fatal: "));
    let first_lines: Vec<&str> = lines.filter(|line| !line.is_empty()).take(MAX_ERROR_LINES).collect();
    first_lines.join("; ").chars().take(MAX_ERROR_CHARACTERS).collect()
}

impl Drop for KillGroupOnDrop {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            // This fails if the group has ended already, and then nothing is left to kill.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
