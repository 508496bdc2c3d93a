//! Runs real clients as a new user would: in an empty home folder, with none of the developer's settings.

use std::process::Command;

use super::{Home, project};

/// These turn off the clients' telemetry, and the downloads that they start by themselves.
const QUIET: [(&str, &str); 5] = [
    ("OPENAI_AGENTS_DISABLE_TRACING", "1"),
    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True"),
    ("HF_HUB_OFFLINE", "1"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
];

/// Runs a script of tests/clients with the packages that `scripts/test` installs.
pub fn python(script: &str, arguments: &[&str]) {
    let python = std::env::var("ENGINERY_TEST_PYTHON").expect("run the tests with scripts/test");
    let home = Home::new();
    let folder = home.path("user");
    std::fs::create_dir(&folder).unwrap();
    let inherited = std::env::vars().filter(|(name, _)| name == "PATH" || name.starts_with("ENGINERY_TEST_"));

    let mut command = Command::new(python);
    command.arg("-B").arg(project("tests/clients").join(script)).args(arguments).current_dir(&folder);
    command.env_clear().envs(inherited).envs(QUIET).env("HOME", &folder);
    // A request for any host but this one goes to a proxy that refuses the connection.
    command.env("HTTP_PROXY", &home.nowhere).env("HTTPS_PROXY", &home.nowhere);
    command.env("NO_PROXY", "127.0.0.1,localhost");
    if let Ok(screenshots) = std::env::var("ENGINERY_SCREENSHOTS") {
        command.env("ENGINERY_SCREENSHOTS", project(&screenshots));
    }
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&printed));
}

/// The path of a program that scripts/slow-test-tools.sh installs, in the environment of this name.
pub fn large_client(environment: &str, program: &str) -> String {
    let folder =
        std::env::var("ENGINERY_TEST_LARGE_CLIENTS").expect("run the slow suite with scripts/test --slow");
    format!("{folder}/{environment}/bin/{program}")
}
