fn main() -> std::process::ExitCode {
    etcd_handoff::cli::main(std::env::args_os().collect())
}
