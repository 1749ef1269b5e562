//! `smpdc lead`.

use super::{Global, output};
use crate::protocol::Empty;

#[derive(clap::Args)]
pub struct Args {
    domain: String,
}

pub fn run(Args { domain }: Args, global: &Global) -> anyhow::Result<()> {
    global.client()?.lead_domain(&domain)?;
    output::show(global, &Empty {}, || format!("this daemon leads domain {domain}\n"))
}
