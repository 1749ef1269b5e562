//! `smpdc call`.

use anyhow::{Result, bail};
use client::Client;
use serde_json::value::RawValue;

use crate::global::Global;
use crate::{arguments, output};

#[derive(clap::Args)]
pub struct Args {
    /// Such as state.get
    method: String,
    /// A JSON object, or - to read one from standard input
    #[arg(value_name = "JSON", default_value = "{}", value_parser = arguments::json)]
    params: Box<RawValue>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let result = Client::call_json(global.client_options()?, &args.method, args.params.get())?;
    output::json(&result)?;
    let result: serde_json::Value = serde_json::from_str(result.get()).unwrap_or_default();
    // Only a refused decision has a `retry`.
    if let (Some(status), Some(retry)) = (result["status"].as_str(), result["retry"].as_str()) {
        bail!("{status} (retry: {retry})");
    }
    Ok(())
}
