//! The command line: the list of commands, and the start of the process.

mod actions;
mod against;
mod chat;
mod cluster;
mod config;
mod daemon_client;
mod devices;
mod doctor;
mod exit;
mod folders;
mod generate;
mod listen;
mod local;
mod model_client;
mod options;
mod print;
mod progress;
mod queries;
mod run;
mod serve;
mod settings;
mod show;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use enginery_base::error::{Error, Result};
use enginery_base::logging;
use enginery_build::template;

use self::exit::CommandResult;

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
    /// Write a folder with a starter spec
    Init(folders::InitCommand),
    /// Run the daemon: build, prove and serve every spec in a folder or a git repository
    Run(Box<run::RunCommand>),
    /// Check specs and estimate their sizes, without weights or a daemon
    Plan(local::PlanCommand),
    /// Build one spec into a folder, without a daemon
    Build(local::BuildCommand),
    /// Print the Kubernetes objects that build and serve specs without a daemon
    Render(cluster::RenderCommand),
    /// Download what specs need, to build them offline later
    Fetch(local::FetchCommand),
    /// Show every job, or one in detail
    Status(queries::StatusCommand),
    /// Wait until a job's current spec is ready, built, exported, failed or suspended
    Wait(wait::WaitCommand),
    /// Show a job's log
    Logs(queries::LogsCommand),
    /// Show the gate's report on a job's release, or on another build
    Report(queries::ReportCommand),
    /// Show a job's releases and builds
    History(queries::JobArgument),
    /// Print the `model.engine` line that names exactly a job's release
    Pin(queries::JobArgument),
    /// Resolve a job's revision anew, and build and gate it again
    Rebuild(actions::RebuildCommand),
    /// Cancel a job's build; its release stays
    Cancel(queries::JobArgument),
    /// Release a job's previous engine, or a named one, and block the current one until `resume`
    Rollback(actions::RollbackCommand),
    /// Stop a job's builds and new releases; its release serves on
    Suspend(queries::JobArgument),
    /// End a suspension or a rollback, so that the job follows its spec again
    Resume(queries::JobArgument),
    /// Apply a commit that removes every job
    Confirm(actions::ConfirmCommand),
    /// Remove the engines and downloads that no job needs
    Gc(actions::GcCommand),
    /// Copy a state folder's database and engines, also while its daemon runs
    Backup(folders::BackupCommand),
    /// Serve one engine's folder, without a daemon
    Serve(serve::ServeCommand),
    /// Talk to a job, or to a model from the Hub without a daemon
    Chat(chat::ChatCommand),
    /// Get one reply to a prompt, from a job or from a model on the Hub
    Generate(generate::GenerateCommand),
    /// List the devices and instance types that `target.device` can name
    Devices(devices::DevicesCommand),
    /// Check this machine, and name the kernels in use
    Doctor(doctor::DoctorCommand),
    /// Print the JSON Schema of specs, or the OpenAPI document
    Schema {
        #[arg(value_enum, default_value = "job")]
        which: Schema,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Worker,
    #[command(hide = true)]
    Template,
    #[command(hide = true)]
    Rank,
    #[command(hide = true)]
    Tool,
    #[command(hide = true)]
    ProbeNetwork,
}

#[derive(Clone, ValueEnum)]
enum Schema {
    Job,
    Openapi,
}

pub fn main() -> ExitCode {
    // Errors in the arguments must respect the flag too, so it is read before they are parsed.
    let has_json_flag = std::env::args_os().any(|argument| argument == "--json");
    let cli = match parse_arguments(has_json_flag) {
        Ok(cli) => cli,
        Err(error) => return report_error(&error, has_json_flag),
    };
    cli.command.prepare_process();
    let json = cli.json;
    let outcome = match cli.command {
        Command::Worker => enginery_build::worker::main().map(|()| ExitCode::SUCCESS),
        Command::Template => template::main().map(|()| ExitCode::SUCCESS),
        Command::ProbeNetwork => {
            enginery_base::child::send_to_parent(&enginery_targets::network::enter_private());
            Ok(ExitCode::SUCCESS)
        }
        Command::Serve(serve) if cli.url.is_none() => match serve.prepare() {
            Ok(Some(role)) => block_on(serve.run(role, json)),
            Ok(None) => Ok(ExitCode::FAILURE),
            Err(error) => Err(error),
        },
        _ => block_on(dispatch(cli)),
    };
    outcome.unwrap_or_else(|error| report_error(&error, json))
}

/// Parses the command line together with the config file. On wrong usage, it ends the process.
fn parse_arguments(json: bool) -> Result<Cli> {
    let arguments = config::arguments(Cli::command())?;
    let error = match Cli::try_parse_from(arguments) {
        Ok(cli) => return Ok(cli),
        Err(error) => error,
    };
    // `--help` and `--version` arrive as errors too, but go to standard output.
    if error.use_stderr() && json {
        let text = error.to_string();
        let first_paragraph = text.trim_start_matches("error: ").split("\n\n").next();
        print::json(&serde_json::json!({ "error": first_paragraph, "hint": "see `enginery --help`" }));
    }
    error.exit()
}

impl Command {
    /// Makes the process-wide settings that this command needs, before any thread starts.
    fn prepare_process(&self) {
        for (name, value) in enginery_hub::XET_VARIABLES {
            enginery_runtime::set_default_variable(name, value);
        }
        match self {
            Self::Serve(_) => {
                enginery_base::host::reexec_with_tuning();
                // Saved states come and go, and would otherwise leave gaps that the plan does not count.
                enginery_runtime::map_large_blocks();
            }
            Self::Worker => {}
            _ => template::render_in_child_processes(),
        }
        let mut log_format = logging::LogFormat::Text;
        if let Self::Run(run) = self {
            // Each plan loads a tokenizer, on whichever thread is free. The number of heaps is limited, so that not
            // every thread keeps that memory.
            enginery_runtime::limit_heaps(enginery_base::host::max_concurrent_reads());
            log_format = run.log_format;
        }
        logging::start(log_format);
        if self.outlives_sighup() {
            enginery_runtime::ignore_sighup();
        }
    }

    /// Whether the process must survive SIGHUP. Servers reload their secrets on that signal, and `pkill` and service
    /// managers send it to the servers' child processes too.
    fn outlives_sighup(&self) -> bool {
        matches!(
            self,
            Self::Run(_) | Self::Serve(_) | Self::Worker | Self::Template | Self::Rank | Self::Tool
        )
    }
}

/// Runs a command to its end on a new async runtime.
fn block_on(command: impl Future<Output = CommandResult>) -> CommandResult {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()
        .map_err(|cause| Error::stall(format!("no threads can be started: {cause}"), "check the limits"))?;
    let outcome = runtime.block_on(command);
    // A digest or a read of the terminal may be under way, and is of no use any more. So the shutdown waits only
    // briefly for such tasks.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    outcome
}

/// Prints an error in the form that the user chose, and returns its exit code.
fn report_error(error: &Error, json: bool) -> ExitCode {
    enginery_executor::kubernetes::inside::write_termination_message(error);
    if json {
        print::json(&serde_json::json!({ "error": error.to_string(), "hint": error.hint() }));
    }
    if logging::is_json() {
        tracing::error!(hint = error.hint(), "{error}");
        return error.exit_code().into();
    }
    print::error(error)
}

/// Runs a command that needs the async runtime. Those that ask a daemon come first.
async fn dispatch(Cli { command, json, url }: Cli) -> CommandResult {
    let daemon = || daemon_client::DaemonClient::new(url.as_deref());
    match command {
        Command::Status(status) => status.run(&daemon()?, json).await,
        Command::Wait(wait) => wait.run(&daemon()?, json).await,
        Command::Logs(logs) => logs.run(&daemon()?, json).await,
        Command::Report(report) => report.run(&daemon()?, json).await,
        Command::History(job) => queries::history(&daemon()?, &job, json).await,
        Command::Pin(job) => queries::pin(&daemon()?, &job, json).await,
        Command::Rebuild(rebuild) => rebuild.run(&daemon()?, json).await,
        Command::Cancel(job) => actions::cancel(&daemon()?, &job, json).await,
        Command::Rollback(rollback) => rollback.run(&daemon()?, json).await,
        Command::Suspend(job) => actions::suspend(&daemon()?, &job, json).await,
        Command::Resume(job) => actions::resume(&daemon()?, &job, json).await,
        Command::Confirm(confirm) => confirm.run(&daemon()?, json).await,
        Command::Gc(gc) => gc.run(&daemon()?, json).await,
        Command::Generate(generate) => generate.run(daemon()?, json).await,
        Command::Chat(chat) => chat.run(daemon()?, json).await,
        Command::Doctor(doctor) => doctor.run(&daemon()?, json).await,
        _ if url.is_some() => Err(Error::usage("this command does not ask a daemon", "leave out --url")),
        Command::Init(init) => init.run(json),
        Command::Backup(backup) => backup.run(json).await,
        Command::Run(run) => run.run(json).await,
        Command::Plan(plan) => plan.run(json).await,
        Command::Build(build) => build.run(json).await,
        Command::Render(render) => render.run(json).await,
        Command::Fetch(fetch) => fetch.run(json).await,
        Command::Devices(devices) => devices.run(json),
        Command::Rank => enginery_targets::devices::serve_rank().await.map(|()| ExitCode::SUCCESS),
        Command::Tool => enginery_targets::tools::supervise().await,
        Command::Schema { which } => {
            print::json(&match which {
                Schema::Job => enginery_spec::job_schema(),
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
        Command::Worker | Command::Template | Command::ProbeNetwork | Command::Serve(_) => {
            unreachable!("it starts before the async runtime does")
        }
    }
}
