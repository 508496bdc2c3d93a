//! The daemon's config file. Its keys are the options of `enginery run`, and become arguments, so that the file and the
//! command line always accept the same settings.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::host;
use enginery_controller::source::git::GitAddress;
use enginery_model::{Problem, nearest};
use enginery_spec::yaml::{self, MapEntry, NodeKind, YamlNode};
use enginery_spec::{MAX_SPEC_BYTES, SpecLocation, read_text_file};

/// These keys hold paths, which are relative to the config file.
const PATH_KEYS: [&str; 8] = ["source", "state", "store", "tools", "pods", "devices", "tls_cert", "tls_key"];
/// These keys may hold a mapping in place of a path. The config file itself is then the file to read.
const INLINE_KEYS: [&str; 2] = ["tools", "pods"];
/// These options of `enginery run` make no sense in its config file.
const EXCLUDED_OPTIONS: [&str; 4] = ["config", "help", "json", "url"];
/// An unknown key with one of these in it is probably meant to hold a secret.
const SECRET_WORDS: [&str; 6] = ["token", "secret", "api_key", "admin_key", "slack", "notify"];

/// Returns the process's arguments, followed by those that its config file adds.
pub fn arguments(command: Command) -> Result<Vec<OsString>> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    // Errors are ignored here, since the file may supply what is missing. The real parse reports them.
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    if let Some(given) = matches.subcommand_matches("run")
        && let Some(run_command) = command.find_subcommand("run")
        && let Some(file) = given.get_one::<PathBuf>("config")
        && !file.as_os_str().is_empty()
    {
        let from_file = arguments_from_file(file, run_command, given);
        arguments.extend(from_file.map_err(|problems| Error { class: ErrorClass::Usage, problems })?);
    }
    Ok(arguments)
}

/// Turns the file's keys into arguments. Keys that are overridden are checked too, and then left out.
fn arguments_from_file(
    file: &Path,
    run_command: &Command,
    given: &ArgMatches,
) -> Result<Vec<OsString>, Vec<Problem>> {
    let options: Vec<&Arg> = run_command
        .get_arguments()
        .filter(|option| !EXCLUDED_OPTIONS.contains(&option.get_id().as_str()))
        .collect();
    let mut arguments = Vec::new();
    let mut problems = Vec::new();
    for MapEntry { key, line, value } in read_entries(file).map_err(|problem| vec![problem])? {
        let id = key.replace('-', "_");
        let converted = match options.iter().find(|option| option.get_id() == &id) {
            Some(option) => entry_to_arguments(option, &value, file),
            None => Err(unknown_key_problem(&id, &options)),
        };
        match converted {
            Ok(_) if is_overridden(&id, given) => {}
            Ok(words) => arguments.extend(words),
            Err(Problem { message, hint }) => {
                problems.push(locate(file, line, Problem::new(format!("`{key:.100}` {message}"), hint)));
            }
        }
    }
    if problems.is_empty() { Ok(arguments) } else { Err(problems) }
}

/// The command line and the environment win over the file. Since `branch` and `tag` exclude each other, either one
/// overrides both.
fn is_overridden(id: &str, given: &ArgMatches) -> bool {
    let is_given =
        |id: &str| given.value_source(id).is_some_and(|source| source != ValueSource::DefaultValue);
    match id {
        "branch" | "tag" => is_given("branch") || is_given("tag"),
        _ => is_given(id),
    }
}

/// Whether the file has this key, with a mapping as its value.
pub fn has_mapping(file: &Path, key: &str) -> bool {
    let entries = read_entries(file).unwrap_or_default();
    entries.iter().any(|entry| entry.key == key && matches!(entry.value.kind, NodeKind::Map(_)))
}

fn read_entries(file: &Path) -> Result<Vec<MapEntry>, Problem> {
    let text = read_text_file(file, MAX_SPEC_BYTES).map_err(|problem| locate(file, 0, problem))?;
    let mut documents = yaml::parse_documents(&text);
    match documents.pop() {
        None => Ok(Vec::new()),
        Some(Ok(YamlNode { kind: NodeKind::Map(entries), .. })) if documents.is_empty() => Ok(entries),
        Some(Err(fault)) => Err(locate(file, fault.line, fault.problem)),
        Some(Ok(_)) => {
            let hint = "write lines such as `listen: 127.0.0.1:8642`";
            Err(locate(file, 0, Problem::new("the file must be one mapping of keys", hint)))
        }
    }
}

/// Puts the file and the line before a problem's message. Line 0 stands for the whole file.
fn locate(file: &Path, line: usize, problem: Problem) -> Problem {
    SpecLocation { file: file.display().to_string(), line }.problem(problem.message, problem.hint)
}

fn unknown_key_problem(id: &str, options: &[&Arg]) -> Problem {
    let valid_keys: Vec<&str> = options.iter().map(|option| option.get_id().as_str()).collect();
    let hint = if SECRET_WORDS.iter().any(|word| id.contains(word)) {
        "secrets come from the environment; docs/cli.md lists the variables".into()
    } else if let Some(suggestion) = nearest(id, valid_keys.iter().copied()) {
        format!("did you mean `{suggestion}`?")
    } else {
        format!("the keys are {}", valid_keys.join(", "))
    };
    Problem::new("is not a key", hint)
}

fn entry_to_arguments(option: &Arg, value: &YamlNode, file: &Path) -> Result<Vec<OsString>, Problem> {
    let id = option.get_id().as_str();
    let takes_list = matches!(option.get_action(), ArgAction::Append);
    let items = match &value.kind {
        NodeKind::Map(_) if INLINE_KEYS.contains(&id) => {
            return Ok(vec![format!("--{id}").into(), file.into()]);
        }
        NodeKind::List(items) if takes_list => &items[..],
        _ => std::slice::from_ref(value),
    };
    let mut arguments = Vec::new();
    for item in items {
        let NodeKind::Scalar { text, .. } = &item.kind else {
            let message = if takes_list { "must be a value or a list" } else { "must be one value" };
            return Err(Problem::new(message, help_text(option)));
        };
        check_value(option, text)?;
        // A positional argument has no flag.
        let mut argument =
            OsString::from(option.get_long().map(|long| format!("--{long}=")).unwrap_or_default());
        if PATH_KEYS.contains(&id) && !GitAddress::is_git_address(text) {
            argument.push(host::resolve_relative_to_file(file, text));
        } else {
            argument.push(text);
        }
        arguments.push(argument);
    }
    Ok(arguments)
}

/// Runs the option's own parser on this one value, so that an error can name the value's line in the file.
fn check_value(option: &Arg, text: &str) -> Result<(), Problem> {
    let single_option = Arg::new("value")
        .value_parser(option.get_value_parser().clone())
        .ignore_case(option.is_ignore_case_set())
        .value_delimiter(option.get_value_delimiter())
        .num_args(1..);
    let Err(error) = Command::new("").arg(single_option).try_get_matches_from(["", "--", text]) else {
        return Ok(());
    };
    let choices: Vec<_> =
        option.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let hint = if !choices.is_empty() {
        format!("the choices are {}", choices.join(", "))
    } else if let Some(cause) = std::error::Error::source(&error) {
        cause.to_string()
    } else {
        help_text(option)
    };
    Err(Problem::new(format!("cannot be `{text:.100}`"), hint))
}

fn help_text(option: &Arg) -> String {
    option.get_help().map(ToString::to_string).unwrap_or_default()
}
