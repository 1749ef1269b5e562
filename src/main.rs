use std::panic;
use std::process::{self, ExitCode};

/// The C library's allocator is slower at a commit's small allocations, and gives freed memory back less.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // In every profile, a broken invariant on any thread ends the whole process.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
    smpdc::cli::main()
}
