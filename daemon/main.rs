fn main() -> std::process::ExitCode {
    enginery::cli::main()
}
