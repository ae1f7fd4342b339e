fn main() -> std::process::ExitCode {
    kubetide::main()
}
