//! The daemon's config file. Its keys are the options of `enginery run`, and become arguments, so
//! that the two cannot differ.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use enginery_base::error::{Class, Error, Result};
use enginery_controller::source::git::Address;
use enginery_model::{Problem, nearest};
use enginery_spec::yaml::{self, Kind, Node, Pair};
use enginery_spec::{MAX_SPEC_BYTES, Place, text_of};

/// They are relative to the file.
const PATHS: [&str; 8] = ["source", "state", "store", "tools", "pods", "devices", "tls_cert", "tls_key"];
const NOT_KEYS: [&str; 4] = ["config", "help", "json", "url"];

/// The process's arguments, with those that its config file adds.
pub fn arguments(command: Command) -> Result<Vec<OsString>> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    // What is wrong or lacking is found once the file has had its say.
    let given = command.clone().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let (Some(given), Some(run)) =
        (given.as_ref().and_then(|all| all.subcommand_matches("run")), command.find_subcommand("run"))
    else {
        return Ok(arguments);
    };
    let Some(file) = given.get_one::<PathBuf>("config").filter(|file| !file.as_os_str().is_empty()) else {
        return Ok(arguments);
    };
    let options: Vec<&Arg> =
        run.get_arguments().filter(|option| !NOT_KEYS.contains(&option.get_id().as_str())).collect();
    let is_given =
        |id: &str| given.value_source(id).is_some_and(|source| source != ValueSource::DefaultValue);

    let mut problems = Vec::new();
    for Pair { key, line, value } in
        pairs(file).map_err(|problem| Error { class: Class::Usage, problems: vec![problem] })?
    {
        let (id, place) = (key.replace('-', "_"), Place { file: file.display().to_string(), line });
        let found = match options.iter().find(|option| option.get_id() == &id) {
            Some(_) if ["tools", "pods"].contains(&id.as_str()) && matches!(value.kind, Kind::Map(_)) => {
                Ok(vec![format!("--{id}").into(), file.into()])
            }
            Some(option) => words(option, &value, file),
            None => Err(unknown(&id, &options)),
        };
        let is_overridden = is_given(&id)
            || (["branch", "tag"].contains(&id.as_str()) && (is_given("branch") || is_given("tag")));
        match found {
            Err(Problem { message, hint }) => {
                problems.push(place.problem(format!("`{key:.100}` {message}"), hint))
            }
            Ok(_) if is_overridden => {}
            Ok(words) => arguments.extend(words),
        }
    }
    if problems.is_empty() { Ok(arguments) } else { Err(Error { class: Class::Usage, problems }) }
}

pub fn has_mapping(file: &Path, key: &str) -> bool {
    pairs(file)
        .is_ok_and(|all| all.iter().any(|pair| pair.key == key && matches!(pair.value.kind, Kind::Map(_))))
}

fn pairs(file: &Path) -> Result<Vec<Pair>, Problem> {
    let at = |line, Problem { message, hint }| {
        Place { file: file.display().to_string(), line }.problem(message, hint)
    };
    let mut documents = yaml::documents(&text_of(file, MAX_SPEC_BYTES).map_err(|problem| at(0, problem))?);
    match (documents.pop(), documents.is_empty()) {
        (None, _) => Ok(Vec::new()),
        (Some(Ok(Node { kind: Kind::Map(pairs), .. })), true) => Ok(pairs),
        (Some(Err(fault)), _) => Err(at(fault.line, fault.problem)),
        _ => Err(at(
            0,
            Problem::new(
                "the file must be one mapping of keys",
                "write lines such as `listen: 127.0.0.1:8642`",
            ),
        )),
    }
}

fn unknown(id: &str, options: &[&Arg]) -> Problem {
    let valid: Vec<&str> = options.iter().map(|option| option.get_id().as_str()).collect();
    let hint = match nearest(id, valid.iter().copied()) {
        _ if ["token", "secret", "api_key", "admin_key", "slack", "notify"]
            .iter()
            .any(|word| id.contains(word)) =>
        {
            "secrets come from the environment; docs/cli.md lists the variables".into()
        }
        Some(word) => format!("did you mean `{word}`?"),
        None => format!("the keys are {}", valid.join(", ")),
    };
    Problem::new("is not a key", hint)
}

fn words(option: &Arg, value: &Node, file: &Path) -> Result<Vec<OsString>, Problem> {
    let help = || option.get_help().map(ToString::to_string).unwrap_or_default();
    let takes_list = matches!(option.get_action(), ArgAction::Append);
    let items = match &value.kind {
        Kind::List(items) if takes_list => &items[..],
        _ => std::slice::from_ref(value),
    };
    let words = items.iter().map(|item| {
        let Kind::Scalar { text, .. } = &item.kind else {
            return Err(Problem::new(
                if takes_list { "must be a value or a list" } else { "must be one value" },
                help(),
            ));
        };
        let mut word = OsString::from(option.get_long().map(|long| format!("--{long}=")).unwrap_or_default());
        match PATHS.contains(&option.get_id().as_str()) && !Address::is_one(text) {
            true => word.push(enginery_base::host::beside(file, text)),
            false => word.push(text),
        }
        // Alone, so that the error is this line's.
        let alone = Arg::new("value")
            .value_parser(option.get_value_parser().clone())
            .ignore_case(option.is_ignore_case_set());
        let parsed = Command::new("")
            .arg(alone.value_delimiter(option.get_value_delimiter()).num_args(1..))
            .try_get_matches_from(["", "--", text]);
        parsed.map(|_| word).map_err(|cause| {
            let choices: Vec<_> =
                option.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
            let cause = std::error::Error::source(&cause).map(ToString::to_string);
            let hint = if choices.is_empty() {
                cause.unwrap_or_else(help)
            } else {
                format!("the choices are {}", choices.join(", "))
            };
            Problem::new(format!("cannot be `{text:.100}`"), hint)
        })
    });
    words.collect()
}
