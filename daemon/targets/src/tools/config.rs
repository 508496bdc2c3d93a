//! The key `tools` of the daemon's config: how each vendor's programs are started.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::host::resolve_relative_to_file;
use enginery_spec::{Hardware, Runtime, table};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::process::Invocation;
use crate::devices::{visibility_variable, visible_device_names};

/// Sources the script in `$0`, and then runs the other arguments. They are cleared first, as the script could read them.
const SOURCE_THEN_EXEC: &str = r#"words=("$@"); set --; source "$0" && exec "${words[@]}""#;

/// How a runtime's programs are started. With none of the keys, they are looked for on the PATH.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VendorTool {
    /// A virtual environment that holds the programs.
    venv: Option<PathBuf>,
    /// A script that bash sources before each program, such as Ascend's set_env.sh.
    source: Option<PathBuf>,
    /// Words that go before each command, such as `[numactl, --membind=0]`.
    #[serde(default)]
    command: Vec<String>,
    /// Environment variables for the programs.
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
}

/// The configured tools, by runtime.
#[derive(Clone, Default, Serialize)]
pub struct VendorTools(BTreeMap<Runtime, VendorTool>);

impl VendorTools {
    /// Reads the key `tools` of a config file. Its paths are relative to that file.
    pub fn load(file: &Path) -> Result<Self> {
        let resolve = |path: PathBuf| resolve_relative_to_file(file, &path.to_string_lossy());
        let mut tools = BTreeMap::new();
        for (name, (mut tool, place)) in table::load::<VendorTool>(file, Some("tools"))? {
            let Some(runtime) = Runtime::EXPORTED.into_iter().find(|runtime| runtime.to_string() == name)
            else {
                let known = Runtime::EXPORTED.map(|runtime| runtime.to_string()).join(", ");
                let hint = format!("the runtimes with a tool are {known}");
                let problem = place.problem(format!("unknown tool `{name:.100}`"), hint);
                return Err(Error { class: ErrorClass::Usage, problems: vec![problem] });
            };
            tool.venv = tool.venv.map(resolve);
            tool.source = tool.source.map(resolve);
            tools.insert(runtime, tool);
        }
        Ok(Self(tools))
    }

    /// Holds the tool of one runtime, or nothing.
    pub fn only(runtime: Runtime, tool: Option<VendorTool>) -> Self {
        match tool {
            Some(tool) => Self([(runtime, tool)].into()),
            None => Self::default(),
        }
    }

    pub fn get(&self, runtime: Runtime) -> Option<&VendorTool> {
        self.0.get(&runtime)
    }
}

impl VendorTool {
    /// Returns the value of an environment variable as the programs would see it, before any `source` script.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).cloned().or_else(|| std::env::var(name).ok())
    }

    /// Names the devices that the tool may use.
    pub fn devices(&self, hardware: Hardware) -> Vec<String> {
        let variable_value = visibility_variable(hardware).and_then(|name| self.variable(name));
        visible_device_names(hardware, variable_value)
    }

    /// Wraps a command so that it runs in the tool's environment. `extra_env` wins over the tool's own variables.
    ///
    /// No shell parses the command's words. If there is a shell, it only reads the operator's script.
    pub fn invocation(
        &self,
        command: Vec<String>,
        extra_env: BTreeMap<String, String>,
        folder: &Path,
    ) -> Invocation {
        let mut words = Vec::new();
        if let Some(script) = &self.source {
            words.extend(["bash", "-c", SOURCE_THEN_EXEC, &script.to_string_lossy()].map(String::from));
        }
        words.extend(self.command.clone());
        words.extend(command);

        let mut env = self.env.clone();
        if let Some(venv) = &self.venv {
            let path = self.variable("PATH").unwrap_or_default();
            env.insert("PATH".into(), format!("{}/bin:{path}", venv.display()));
            env.insert("VIRTUAL_ENV".into(), venv.display().to_string());
        }
        env.extend(extra_env);
        Invocation { words, env, folder: folder.into() }
    }

    /// Refuses a `venv` that is none, since the PATH would then lead to another installation.
    pub(super) fn check_venv(&self, runtime: Runtime) -> Result<()> {
        if let Some(venv) = &self.venv
            && !venv.join("bin/python3").exists()
        {
            let message = format!("`tools.{runtime}.venv`: {} has no bin/python3", venv.display());
            return Err(Error::stall(message, "name a virtual environment"));
        }
        Ok(())
    }
}
