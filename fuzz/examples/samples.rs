//! Writes each target's first inputs into a directory of its name, under the one that is given.

use std::path::PathBuf;
use std::{env, fs, io};

// The coverage counters call into it.
use libfuzzer_sys as _;

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(env::args_os().nth(1).ok_or(io::Error::other("name a directory"))?);
    for target in smpdc_fuzz::TARGETS {
        let directory = corpus.join(target.name);
        fs::create_dir_all(&directory)?;
        for (number, sample) in (target.samples)().iter().enumerate() {
            fs::write(directory.join(format!("sample-{number}")), sample)?;
        }
    }
    Ok(())
}
