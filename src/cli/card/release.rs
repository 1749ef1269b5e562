//! `smpdc card release`.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use cards::archive::read_report;
use cards::replay::{CONSISTENCY_FILE, Consistency};
use cards::{Cards, Kind, printable, signature};
use client::{Client, Edition, Margin, ReleaseInfo, Text};
use protocol::{Channel, Gates, OwnerAcquire, ReleaseCanary, ReleaseEvent, ReleaseEvents, ReleaseHistory};
use protocol::{ReleasePromote, ReleaseReport, ReleaseRollback, ReleaseStatus, Replay};

use super::files::Files;
use crate::commit::create_if_missing;
use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Args)]
struct Release {
    domain: Text,
    release: Text,
}

#[derive(clap::Args)]
struct Change {
    #[command(flatten)]
    of: Release,
    /// Names this call, so that running it again changes nothing
    #[arg(long)]
    op: Option<Text>,
    /// Acquire this role first; by default the fence has none
    #[arg(long, conflicts_with = "fence")]
    role: Option<Text>,
    /// Commit under a fence that was acquired elsewhere
    #[arg(long, env = "SMPDC_FENCE", hide_env_values = true)]
    fence: Option<Text>,
}

#[derive(clap::Args)]
struct Step {
    #[command(flatten)]
    change: Change,
    /// Fail unless it is these cards that would move
    #[arg(long)]
    fingerprint: Option<Text>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make signed cards that have passed their replay the canary
    Canary {
        #[command(flatten)]
        change: Change,
        /// Create the domain with default settings if it is missing
        #[arg(long)]
        create: bool,
        /// Where the replay left its reports; by default beside the cards
        #[arg(long, value_name = "DIR")]
        reports: Option<PathBuf>,
        /// The target of the effect that announces a rollback [default: releases]
        #[arg(long)]
        target: Option<Text>,
        #[command(flatten)]
        files: Box<Files>,
    },
    /// Make the canary stable
    Stable(Step),
    /// Make what is stable the long-term edition too
    Lts(Step),
    /// Withdraw the canary, or with --fingerprint what is stable
    Rollback {
        #[command(flatten)]
        step: Step,
        #[arg(long, default_value = "")]
        reason: Text,
    },
    /// Tell the release how its canary fares
    Report {
        #[command(flatten)]
        change: Change,
        /// The cards that it is about; by default those of the flow that this runs in
        #[arg(long)]
        fingerprint: Option<Text>,
        /// Including those that failed
        #[arg(long, value_name = "N", default_value_t = 0)]
        requests: u32,
        #[arg(long, value_name = "N", default_value_t = 0)]
        errors: u32,
        #[arg(long, value_name = "MS,…", value_delimiter = ',')]
        latencies_ms: Vec<f64>,
        #[arg(long, value_name = "DELTA")]
        delta_offon: Option<f64>,
    },
    /// Show what is in each channel
    Status(Release),
    /// List every change, oldest first
    History(Release),
}

impl Change {
    /// The domain, the fence, the release and the op.
    fn parts(self, client: &Client) -> Result<[Text; 4]> {
        let Release { domain, release } = self.of;
        let acquire = || {
            client.call(OwnerAcquire { domain: domain.clone(), role: self.role, ..OwnerAcquire::default() })
        };
        let fence = self.fence.map_or_else(|| acquire().map(|acquired| acquired.fence), Ok)?;
        Ok([domain, fence, release, self.op.unwrap_or_else(|| format!("{:x}", fastrand::u128(..)).into())])
    }
}

impl Step {
    /// The fingerprint that was named, or else the one in a channel.
    fn subject(
        &self,
        client: &Client,
        channel: &str,
        of: fn(ReleaseInfo) -> Option<Edition>,
    ) -> Result<Text> {
        let Release { domain, release } = &self.change.of;
        if let Some(fingerprint) = &self.fingerprint {
            return Ok(fingerprint.clone());
        }
        let Some(edition) = of(client.domain(domain.clone()).release_status(release.clone())?) else {
            bail!("{release} has no {channel}; `smpdc card release history` says what became of the last")
        };
        Ok(edition.fingerprint)
    }

    fn promote(self, client: &Client, fingerprint: Text, channel: Channel) -> Result<ReleaseInfo> {
        let [domain, fence, release, op] = self.change.parts(client)?;
        Ok(client.call(ReleasePromote { domain, fence, release, op, fingerprint, channel })?)
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let client = if matches!(args.action, Action::Canary { create: true, .. }) {
        global.creating_client()?
    } else {
        global.client()?
    };
    let info = match args.action {
        Action::Canary { change, create, reports, target, files } => {
            let canary = canary_of(&files, reports)?;
            if create {
                create_if_missing(&client, &change.of.domain)?;
            }
            let [domain, fence, release, op] = change.parts(&client)?;
            client.call(ReleaseCanary { domain, fence, release, op, target, ..canary })?
        }
        Action::Stable(step) => {
            let fingerprint = step.subject(&client, "canary", |info| info.canary)?;
            step.promote(&client, fingerprint, Channel::Stable)?
        }
        Action::Lts(step) => {
            let fingerprint = step.subject(&client, "stable edition", |info| info.stable)?;
            step.promote(&client, fingerprint, Channel::Lts)?
        }
        Action::Rollback { step, reason } => {
            let fingerprint = step.subject(&client, "canary", |info| info.canary)?;
            let [domain, fence, release, op] = step.change.parts(&client)?;
            client.call(ReleaseRollback { domain, fence, release, op, fingerprint, reason })?
        }
        Action::Report { change, fingerprint, requests, errors, latencies_ms, delta_offon } => {
            let [domain, fence, release, op] = change.parts(&client)?;
            let latencies_ms = latencies_ms.into_iter().map(Margin).collect();
            let delta_offon = delta_offon.map(|delta| Margin(delta.min(f64::MAX)));
            client.call(ReleaseReport {
                domain,
                fence,
                release,
                op,
                fingerprint,
                requests,
                errors,
                latencies_ms,
                delta_offon,
            })?
        }
        Action::Status(Release { domain, release }) => client.call(ReleaseStatus { domain, release })?,
        Action::History(release) => return history(&client, &release, global),
    };
    output::show(global, &info, || channels(&info))
}

fn canary_of(files: &Files, reports: Option<PathBuf>) -> Result<ReleaseCanary> {
    let cards = files.whole()?;
    let fingerprint = cards.fingerprint();
    // Whether the key is trusted is for each daemon that runs them to say.
    signature::signer_of(&files.signature()?, &signature::message(&fingerprint))?;
    let path = reports.as_deref().unwrap_or(files.home()).join(CONSISTENCY_FILE);
    let report = read_report(&path, &fingerprint).context("a canary needs a passing replay")?;
    let report: Consistency =
        serde_json::from_slice(&report).with_context(|| format!("{path:?} is no ConsistencyReport"))?;
    let replay = Replay {
        passed: report.has_passed(),
        fingerprint: report.fingerprint.into(),
        r_infer: Margin(report.r_infer),
    };
    Ok(ReleaseCanary {
        fingerprint: fingerprint.into(),
        version: cards.version().into(),
        replay: Box::new(replay),
        gates: Box::new(gates_of(&cards)),
        ..ReleaseCanary::default()
    })
}

fn gates_of(cards: &Cards) -> Gates {
    let [tau_cons, tau_delta, tau_budget] =
        ["tau_cons", "tau_delta", "tau_budget"].map(|it| Margin(cards.settings.number(it)));
    let [avail, p99_ms] = ["avail", "p99"].map(|target| Margin(cards.target(target).unwrap_or_default()));
    let window_ms = cards.get(Kind::Pipeline, "observability.window").as_f64().unwrap_or_default();
    Gates {
        tau_cons,
        tau_delta,
        tau_budget,
        avail,
        p99_ms,
        min_requests: cards.settings.get("min_requests").as_u64().unwrap_or(1),
        window_ms: Duration::from_secs_f64(window_ms / 1e3).as_millis().try_into().unwrap_or(u64::MAX).max(1),
    }
}

fn channels(info: &ReleaseInfo) -> String {
    let rows =
        [("canary", &info.canary), ("stable", &info.stable), ("lts", &info.lts)].map(|(channel, edition)| {
            edition
                .as_ref()
                .map_or([channel, "-", "-"], |it| [channel, &it.version, &it.fingerprint])
                .map(printable)
        });
    let health = info.health.as_ref().map(|it| {
        format!(
            "the canary has {} of {} requests, {} errors, {:.0}% of its error budget and {:.0}% of its latency budget used{}\n",
            it.requests,
            it.min_requests,
            it.errors,
            it.error_budget_used.0 * 100.0,
            it.latency_budget_used.0 * 100.0,
            it.delta_offon.map(|delta| format!(", and delta_offon {:.2e}", delta.0)).unwrap_or_default(),
        )
    });
    output::aligned(["CHANNEL", "VERSION", "FINGERPRINT"], rows) + &health.unwrap_or_default()
}

fn history(client: &Client, of: &Release, global: &Global) -> Result<()> {
    client.domain(of.domain.clone()).release_status(of.release.clone())?;
    let mut all = ReleaseEvents { events: Vec::new(), more: true };
    while all.more {
        let after = all.events.last().map_or(0, |last| last.sequence);
        let page = client.call(ReleaseHistory {
            domain: of.domain.clone(),
            release: of.release.clone(),
            after,
            limit: None,
        })?;
        all.events.extend(page.events);
        all.more = page.more;
    }
    let row = |event: &ReleaseEvent| {
        let time =
            humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(event.time_ms.min(1 << 47)));
        let fingerprint = format!("{:.12}", event.fingerprint);
        [
            &event.sequence.to_string(),
            &time.to_string(),
            &event.uid.to_string(),
            &event.action.to_string(),
            &*event.version,
            &fingerprint,
            &*event.reason,
        ]
        .map(printable)
    };
    let headings = [">", "TIME", ">USER", "ACTION", "VERSION", "FINGERPRINT", "REASON"];
    output::show(global, &all, || output::aligned(headings, all.events.iter().map(row)))
}
