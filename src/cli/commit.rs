//! `smpdc commit`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use client::{Client, CommitKey, Decision, Effect, Error, ErrorKind, Proposal, Role, Settings, Value};
use protocol::Reply;
use protocol::limits::VALUE_BYTES_MAX;

use crate::global::Global;
use crate::{arguments, output};

#[derive(clap::Args)]
pub struct Args {
    domain: String,
    /// Names the operation
    op: String,

    /// Write text
    #[arg(long, num_args = 2, value_names = ["KEY", "TEXT"], allow_hyphen_values = true)]
    put: Vec<String>,
    /// Write an integer
    #[arg(long, num_args = 2, value_names = ["KEY", "INTEGER"], allow_negative_numbers = true)]
    put_int: Vec<String>,
    /// Write a JSON value, or with - the one on standard input
    #[arg(long, num_args = 2, value_names = ["KEY", "JSON"], allow_hyphen_values = true)]
    put_json: Vec<String>,
    /// Write the bytes of a file
    #[arg(long, num_args = 2, value_names = ["KEY", "FILE"])]
    put_file: Vec<String>,
    /// Add to an integer; an absent key counts as 0
    #[arg(long, num_args = 2, value_names = ["KEY", "INTEGER"], allow_negative_numbers = true)]
    add: Vec<String>,
    /// Delete a key
    #[arg(long, value_name = "KEY")]
    delete: Vec<String>,
    /// Have text delivered to a target, at least once, after the commit
    #[arg(long, num_args = 3, value_names = ["NAME", "TARGET", "TEXT"], allow_hyphen_values = true)]
    effect: Vec<String>,

    /// Commit only if the key is at this version; 0 means absent
    #[arg(long, num_args = 2, value_names = ["KEY", "VERSION"])]
    read: Vec<String>,
    /// Commit only if nothing under the prefix has changed after this index
    #[arg(long, num_args = 2, value_names = ["PREFIX", "INDEX"])]
    range: Vec<String>,
    /// Commit only if this operation is committed, with the same namespace, schema and epoch
    #[arg(long, value_name = "OP")]
    after: Vec<String>,

    /// Part of the commit key; a namespace's epochs can be retired
    #[arg(long, default_value = "", hide_default_value = true)]
    namespace: String,
    /// Part of the commit key
    #[arg(long, default_value = "", hide_default_value = true)]
    schema: String,
    /// Part of the commit key
    #[arg(long, default_value_t = 0)]
    epoch: u64,

    /// Acquire this role first, which fences out its last owner
    #[arg(long)]
    role: Option<String>,
    /// Acquire the role even while it is held
    #[arg(long, requires = "role")]
    takeover: bool,
    /// Commit under a fence that was acquired elsewhere; the variable keeps it out of `ps`
    #[arg(long, env = "SMPDC_FENCE", hide_env_values = true, conflicts_with = "role")]
    fence: Option<String>,
    /// Create the domain with the default settings if it does not exist
    #[arg(long)]
    create: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let proposal = args.proposal()?;
    let client = if args.create { global.creating_client()? } else { global.client()? };
    if args.create {
        create_if_missing(&client, &args.domain)?;
    }
    let domain = client.domain(args.domain);
    let owner = match (args.role, args.fence) {
        (Some(role), _) => domain.acquire(Role::new(role).takeover(args.takeover))?,
        (None, Some(fence)) => domain.with_fence(fence),
        (None, None) => domain.acquire_without_role()?,
    };
    let decision = owner.commit(proposal);
    match &decision {
        Ok(decision) if global.json => output::json(&Reply::from(decision.clone()))?,
        Err(Error::InDoubt { .. }) if global.json => output::json(&Reply::from(Decision::UnknownDecision))?,
        _ => {}
    }
    let decision = decision?;
    let verb = if matches!(decision, Decision::Committed(_)) { "committed" } else { "already committed" };
    let receipt = decision.into_receipt()?;
    if !global.json {
        output::print(format_args!("{verb} at index {} ({})", receipt.index, receipt.durability))?;
        for (key, sum) in &receipt.sums {
            output::print(format_args!("{} = {sum}", output::word(key)))?;
        }
    }
    Ok(())
}

/// One that exists will do, whatever its settings.
pub(super) fn create_if_missing(client: &Client, domain: &str) -> Result<()> {
    match client.create_domain(domain, Settings::new()) {
        Err(error) if error.kind() != Some(ErrorKind::AlreadyExists) => bail!(error),
        _ => Ok(()),
    }
}

impl Args {
    fn proposal(&self) -> Result<Proposal> {
        let key = |op| CommitKey::new(op).in_epoch(&self.namespace, self.epoch).with_schema(&self.schema);
        let mut proposal = Proposal::new(key(&self.op));
        proposal = self.after.iter().map(key).fold(proposal, Proposal::after);
        proposal = self.delete.iter().fold(proposal, Proposal::delete);
        for [key, text] in self.put.as_chunks().0 {
            proposal = proposal.put(key, text.as_str());
        }
        for [key, integer] in self.put_int.as_chunks().0 {
            proposal = proposal.put(key, number::<i64>("--put-int", integer));
        }
        for [key, text] in self.put_json.as_chunks().0 {
            let json = arguments::json(text)
                .unwrap_or_else(|cause| misuse(format!("invalid value for '--put-json {key:?}': {cause}")));
            proposal = proposal.put(key, Value::json(&json)?);
        }
        for [key, path] in self.put_file.as_chunks().0 {
            proposal =
                proposal.put(key, read(path.as_ref()).with_context(|| format!("cannot put {path:?}"))?);
        }
        for [key, amount] in self.add.as_chunks().0 {
            proposal = proposal.add(key, number("--add", amount));
        }
        for [name, target, text] in self.effect.as_chunks().0 {
            proposal = proposal.effect(Effect::new(name, target, text.as_str()));
        }
        for [key, version] in self.read.as_chunks().0 {
            proposal = proposal.read(key, number("--read", version));
        }
        for [prefix, index] in self.range.as_chunks().0 {
            proposal = proposal.range(prefix, number("--range", index));
        }
        Ok(proposal)
    }
}

/// Exits with a usage error, as clap would if a flag's two values could have different types.
fn misuse(message: String) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, message + "\n").exit()
}

fn number<N: FromStr<Err = std::num::ParseIntError>>(flag: &str, text: &str) -> N {
    text.parse().unwrap_or_else(|cause| misuse(format!("invalid number {text:?} for '{flag}': {cause}")))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(VALUE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)? > VALUE_BYTES_MAX {
        bail!("a value holds at most {VALUE_BYTES_MAX} bytes");
    }
    Ok(bytes)
}
