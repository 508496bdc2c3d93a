//! The binary: the command line, the gateway, the admin API, webhooks and the status page.

mod api;
mod cli;
mod gateway;
mod hooks;
mod web;

fn main() -> std::process::ExitCode {
    cli::main()
}
