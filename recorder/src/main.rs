fn main() -> std::process::ExitCode {
    ingero_record::run()
}
