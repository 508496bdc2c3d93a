//! The command line.

mod chat;
mod doctor;
mod local;
mod print;
mod progress;
mod queries;
mod remote;
mod run;
mod serve;
mod show;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
pub(crate) use print::plain;
use tracing_subscriber::EnvFilter;

use crate::error::{Error, Result};
use crate::state::State;

#[derive(Parser)]
#[command(
    name = "enginery",
    version,
    about,
    after_help = "\
Exit codes: 0 good; 1 a spec, a build or the gate said no; 2 wrong usage; 3 the daemon or the Hub is out of reach."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// The daemon's address, for the commands that ask it [default: http://127.0.0.1:8642] [env: ENGINERY_URL]
    #[arg(long, global = true, display_order = 101)]
    url: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon: build, prove and serve every spec in a folder
    Run(run::Run),
    /// Check specs and estimate their sizes, without weights or a daemon
    Plan(local::PlanSpecs),
    /// Build one spec into a folder, without a daemon
    Build(local::Build),
    /// Download what specs need, to build them offline later
    Fetch(local::Fetch),
    /// Show every job, or one in detail
    Status(queries::Status),
    /// Wait until a job's current spec is ready, built or failed
    Wait(queries::Wait),
    /// Show a job's log
    Logs(queries::Logs),
    /// Show the gate's latest report on a job
    Report(queries::Named),
    /// Resolve a job's revision anew, and build and gate it again
    Rebuild(queries::Rebuild),
    /// Cancel a job's build; its release stays
    Cancel(queries::Named),
    /// Serve one engine's folder, without a daemon
    Serve(serve::Serve),
    /// Talk to a job, or to a model from the Hub without a daemon
    Chat(chat::Chat),
    /// Check this machine, and name the kernels in use
    Doctor(doctor::Doctor),
    /// Print the JSON Schema of specs, or the OpenAPI document
    Schema {
        #[arg(value_enum, default_value = "job")]
        which: Schema,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Worker,
}

#[derive(Clone, ValueEnum)]
enum Schema {
    Job,
    Openapi,
}

#[derive(Args)]
struct StateFolder {
    /// The folder for engines and the database [default: `enginery` in the user's data folder]
    #[arg(long, value_name = "DIR", env = "ENGINERY_STATE")]
    state: Option<PathBuf>,
}

impl StateFolder {
    fn open(&self) -> Result<State> {
        State::new(self.state.as_deref())
    }
}

/// How a command that has printed its result ends.
type Outcome = Result<ExitCode>;

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            let message = error.to_string();
            let message = message.trim_start_matches("error: ").split("\n\n").next();
            print::json(&serde_json::json!({ "error": message, "hint": "see `enginery --help`" }));
        }
        error.exit()
    });
    if matches!(cli.command, Command::Serve(_)) {
        crate::host::tune();
    }
    let json = cli.json;
    let filter = EnvFilter::try_from_env("ENGINERY_LOG").unwrap_or_else(|_| "error,enginery=info".into());
    let colour =
        std::io::IsTerminal::is_terminal(&std::io::stderr()) && std::env::var_os("NO_COLOR").is_none();
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_target(false).with_ansi(colour).log_internal_errors(false).init();

    let outcome = if matches!(cli.command, Command::Worker) {
        crate::build::worker::main().map(|()| ExitCode::SUCCESS)
    } else {
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
        let runtime = runtime
            .map_err(|cause| Error::stall(format!("no threads can be started: {cause}"), "check the limits"));
        runtime.and_then(|runtime| {
            let outcome = runtime.block_on(dispatch(cli));
            // A digest or a read of the terminal may be under way, and is of no use any more.
            runtime.shutdown_timeout(std::time::Duration::from_millis(200));
            outcome
        })
    };
    outcome.unwrap_or_else(|error| {
        if json {
            print::json(&serde_json::json!({ "error": error.to_string(), "hint": error.hint() }));
        }
        print::error(&error)
    })
}

async fn dispatch(Cli { command, json, url }: Cli) -> Outcome {
    let daemon = || remote::Remote::new(url.as_deref());
    match command {
        Command::Status(status) => status.run(&daemon()?, json).await,
        Command::Wait(wait) => wait.run(&daemon()?, json).await,
        Command::Logs(logs) => logs.run(&daemon()?, json).await,
        Command::Report(job) => queries::report(&daemon()?, &job, json).await,
        Command::Rebuild(rebuild) => rebuild.run(&daemon()?, json).await,
        Command::Cancel(job) => queries::cancel(&daemon()?, &job, json).await,
        Command::Chat(chat) => chat.run(daemon()?, json).await,
        Command::Doctor(doctor) => doctor.run(&daemon()?, json).await,
        _ if url.is_some() => Err(Error::usage("this command does not ask a daemon", "leave out --url")),
        Command::Run(run) => run.run(json).await,
        Command::Plan(plan) => plan.run(json).await,
        Command::Build(build) => build.run(json).await,
        Command::Fetch(fetch) => fetch.run(json).await,
        Command::Serve(serve) => serve.run(json).await,
        Command::Schema { which } => {
            print::json(&match which {
                Schema::Job => crate::spec::schema(),
                Schema::Openapi => crate::api::openapi::document(),
            });
            Ok(ExitCode::SUCCESS)
        }
        Command::Completions { .. } if json => {
            Err(Error::usage("a completion script is not JSON", "leave out --json"))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "enginery", &mut script);
            print::raw(&String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
        Command::Worker => unreachable!("it runs without a runtime"),
    }
}

/// `90`, `90s`, `1m 30s`: a bare number counts seconds.
fn duration(text: &str) -> Result<std::time::Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or_else(|| "write a time such as 30s, 5m or 1h".into())
}
