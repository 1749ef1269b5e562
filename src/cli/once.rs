//! `smpdc once`. The run is a `manual` effect with a target of its own: the commit makes it once, the durable
//! claim lets one process start it, and a claim that is never settled leaves it `unknown`.

use std::ffi::OsString;
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail};
use client::{Client, CommitKey, Domain, Effect, EffectStatus, Outcome, Policy, Proposal, Settings, Text};
use kernel_iface::children::{Ended, foreground};
use nix::unistd::geteuid;

use crate::global::Global;
use crate::output;

/// After this long without a sign of life, a run is taken to have crashed. That starts nothing.
const LEASE: Duration = Duration::from_secs(3);
const LOOK_AGAIN: Duration = Duration::from_millis(100);
const NAME: &str = "once";

#[derive(clap::Args)]
pub struct Args {
    /// Names this run, such as backup-2027-01-31
    op: Text,
    /// Where runs are recorded [default: once-UID, which is created]
    #[arg(long)]
    domain: Option<Text>,
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn default_domain() -> Text {
    format!("{NAME}-{}", geteuid()).into()
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let client = if args.domain.is_none() { global.creating_client()? } else { global.client()? };
    let domain = args.domain.clone().map_or_else(|| own_domain(&client), |name| Ok(client.domain(name)))?;
    let target = format!("{NAME}-{}", &blake3::hash(args.op.as_bytes()).to_hex()[..32]);
    let effect = Effect::new(NAME, &*target, "").with_policy(Policy::Manual).in_order(args.op.clone());
    let proposal = Proposal::new(CommitKey::new(args.op.clone()).with_schema(NAME)).effect(effect);
    let receipt = domain.acquire_without_role()?.commit(proposal)?.into_receipt()?;

    let (run, started) = (Run { args: &args, domain: &domain, target: &target, global }, Instant::now());
    let remedy = format!(
        "`smpdc effects {} --retry {key}` lets it run again, and `--acknowledge {key}` counts it as done",
        domain.name(),
        key = receipt.effect_keys.concat()
    );
    loop {
        if let Some(ended) = run.execute()? {
            run.announce(outcome_of(ended.status), true)?;
            ended.exit();
        }
        let op = output::word(&args.op);
        match domain.effects_where(None, Some(&target), 1)?.first().map(|effect| effect.status) {
            None => {
                eprintln!("smpdc: {op} has already run");
                return run.announce(EffectStatus::Acknowledged, false);
            }
            // Only its lease tells a live run from one that has just crashed.
            Some(EffectStatus::Pending | EffectStatus::Delivering)
                if started.elapsed() < LEASE + 5 * LOOK_AGAIN =>
            {
                thread::sleep(LOOK_AGAIN);
            }
            Some(status) => {
                run.announce(status, false)?;
                match status {
                    EffectStatus::Unknown => {
                        bail!("unknown: {op} was started and never seen to finish; {remedy}")
                    }
                    EffectStatus::Failed => bail!("failed: {op} has run without success; {remedy}"),
                    _ => bail!("{op} is running in another process"),
                }
            }
        }
    }
}

/// Spelt in full, so that no other user's domain answers for it.
fn own_domain(client: &Client) -> Result<Domain> {
    Ok(client.create_domain(format!("{}/{}", geteuid(), default_domain()), Settings::new())?)
}

fn outcome_of(status: ExitStatus) -> Outcome {
    match status.code() {
        Some(0) => Outcome::Acknowledged,
        Some(_) => Outcome::Failed,
        None => Outcome::Unknown,
    }
}

struct Run<'a> {
    args: &'a Args,
    domain: &'a Domain,
    target: &'a str,
    global: &'a Global,
}

impl Run<'_> {
    /// `None` if the run is not there to be claimed.
    fn execute(&self) -> Result<Option<Ended>> {
        let (worker, ended) =
            (self.domain.worker(self.target).lease(LEASE), OnceLock::<io::Result<Ended>>::new());
        let (program, arguments) = (&self.args.command[0], &self.args.command[1..]);
        let recorded = worker.drain(|effect| {
            worker.stop();
            let execute = || {
                foreground(Command::new(program).args(arguments).env("SMPDC_EFFECT_KEY", &*effect.effect_key))
            };
            ended
                .get_or_init(execute)
                .as_ref()
                .map_or(Outcome::Retry, |ended| outcome_of(ended.status))
                .after(Duration::ZERO)
        });
        let ended = ended.into_inner().transpose().with_context(|| format!("cannot run {program:?}"))?;
        match &ended {
            Some(Ended { status, .. }) => {
                recorded.with_context(|| format!("the command ended with {status}, which is not recorded"))?
            }
            None => recorded?,
        }
        Ok(ended)
    }

    fn announce(&self, status: impl serde::Serialize, ran: bool) -> Result<()> {
        if self.global.json {
            output::json(&serde_json::json!({"status": status, "ran": ran}))
        } else {
            Ok(())
        }
    }
}
