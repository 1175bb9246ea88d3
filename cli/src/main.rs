fn main() -> std::process::ExitCode {
    shoal::main(std::env::args_os())
}
