fn main() -> std::process::ExitCode {
    ingero_analyze::run()
}
