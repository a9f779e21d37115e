/// musl's own gives each freed buffer back to the kernel, which doubles the cost of reading from etcd.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    etcd_handoff::cli::main(std::env::args_os().collect())
}
