fn main() -> std::io::Result<std::process::ExitCode> {
    Ok(shoal::main(std::env::args_os(), &std::env::current_exe()?).into())
}
