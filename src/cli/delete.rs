//! `smpdc delete`.

use anyhow::Result;

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    domain: String,
    /// Such as cache/. It must not be empty, so that an unset variable deletes nothing
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prefix: String,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (owner, counter) = (global.owner(&args.domain)?, output::counter("keys deleted"));
    let count = owner.delete_prefix_with(&args.prefix, || counter.inc(1))?;
    drop(counter);
    output::show(global, &serde_json::json!({"deleted": count}), || format!("deleted {count}\n"))
}
