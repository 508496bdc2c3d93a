//! The vendors' tools. Only the daemon's config says how they are run, and never a spec.

mod process;
mod server;
mod version;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use enginery_base::error::{Class, Error, Result};
use enginery_base::host::beside;
use enginery_spec::{Hardware, Runtime, table};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::process::{Invocation, Running, supervise};
pub use self::server::{Nodes, Server};
use crate::devices;

/// How a runtime's programs are started. With none of the keys, they are looked for on the PATH.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    /// A virtual environment that holds them.
    venv: Option<PathBuf>,
    /// A script that bash sources before each, such as Ascend's set_env.sh.
    source: Option<PathBuf>,
    /// Words that go before each command, such as `[numactl, --membind=0]`.
    #[serde(default)]
    command: Vec<String>,
    /// Variables for them.
    #[serde(default)]
    env: BTreeMap<String, String>,
}

#[derive(Clone, Default, Serialize)]
pub struct Tools(BTreeMap<Runtime, Tool>);

impl Tools {
    /// From the key `tools` of a config file. Paths are relative to that.
    pub fn load(file: &Path) -> Result<Self> {
        let all = table::load::<Tool>(file, Some("tools"))?;
        let tools = all.into_iter().map(|(name, (tool, place))| {
            let Some(runtime) = Runtime::OTHERS.into_iter().find(|runtime| runtime.to_string() == name)
            else {
                let hint = format!(
                    "the runtimes with a tool are {}",
                    Runtime::OTHERS.map(|one| one.to_string()).join(", ")
                );
                return Err(Error {
                    class: Class::Usage,
                    problems: vec![place.problem(format!("unknown tool `{name:.100}`"), hint)],
                });
            };
            let [venv, source] =
                [tool.venv, tool.source].map(|path| path.map(|path| beside(file, &path.to_string_lossy())));
            Ok((runtime, Tool { venv, source, ..tool }))
        });
        tools.collect::<Result<_>>().map(Self)
    }

    pub fn only(runtime: Runtime, tool: Option<Tool>) -> Self {
        Self(tool.map(|tool| (runtime, tool)).into_iter().collect())
    }

    pub fn get(&self, runtime: Runtime) -> Option<&Tool> {
        self.0.get(&runtime)
    }
}

impl Tool {
    /// The value that its programs would see, before any `source`.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// The names of the devices that it may use.
    pub fn devices(&self, hardware: Hardware) -> Vec<String> {
        devices::visible(hardware, devices::selector(hardware).and_then(|name| self.variable(name)))
    }

    /// The words stay words: the shell, if there is one, only reads the operator's script. `env` wins over the tool's own.
    pub fn invoke(&self, words: Vec<String>, env: BTreeMap<String, String>, folder: &Path) -> Invocation {
        let sourced = self.source.iter().flat_map(|script| {
            [
                "bash",
                "-c",
                r#"words=("$@"); set --; source "$0" && exec "${words[@]}""#,
                &script.to_string_lossy(),
            ]
            .map(String::from)
        });
        let mut all = self.env.clone();
        if let Some(venv) = self.venv.as_ref().map(|venv| venv.display()) {
            all.insert("PATH".into(), format!("{venv}/bin:{}", self.variable("PATH").unwrap_or_default()));
            all.insert("VIRTUAL_ENV".into(), venv.to_string());
        }
        all.extend(env);
        Invocation {
            words: sourced.chain(self.command.clone()).chain(words).collect(),
            env: all,
            folder: folder.into(),
        }
    }

    /// Or the PATH would lead to another installation.
    fn require_venv(&self, runtime: Runtime) -> Result<()> {
        match self.venv.as_ref().filter(|venv| !venv.join("bin/python3").exists()) {
            Some(venv) => Err(Error::stall(
                format!("`tools.{runtime}.venv`: {} has no bin/python3", venv.display()),
                "name a virtual environment",
            )),
            None => Ok(()),
        }
    }
}
