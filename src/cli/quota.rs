//! `smpdc quota`: what a user holds, and may hold.

use bytesize::ByteSize;
use protocol::{DaemonQuota, DaemonQuotas, QuotaUse, Quotas};

use crate::global::Global;
use crate::{output, users};

#[derive(clap::Args)]
pub struct Args {
    /// Another user's name or uid, for root and the daemon's user
    #[arg(value_parser = users::parse)]
    user: Option<u32>,
    /// Show everybody, for root and the daemon's user
    #[arg(long, conflicts_with = "user")]
    all: bool,
}

pub fn run(Args { user, all }: Args, global: &Global) -> anyhow::Result<()> {
    if all {
        let report = global.client()?.call(DaemonQuotas {})?;
        let headings =
            ["USER", ">CONNECTIONS", ">DOMAINS", ">MEMORY", ">DISK", ">FLOWS", ">CORES", ">EXCLUSIVE CORES"];
        return output::show(global, &report, || {
            output::aligned(headings, report.users.iter().map(user_row))
        });
    }
    let report = global.client()?.call(DaemonQuota { uid: user })?;
    let row = |it: &QuotaUse| {
        [it.quota.to_string(), amount(it, it.used), it.max.map_or("unlimited".into(), |max| amount(it, max))]
    };
    output::show(global, &report, || {
        output::aligned(["QUOTA", ">USED", ">MAX"], report.quotas.iter().map(row))
    })
}

fn user_row(Quotas { uid, quotas }: &Quotas) -> [String; 8] {
    let cell = |it: &QuotaUse| match it.max {
        Some(max) => format!("{} of {}", amount(it, it.used), amount(it, max)),
        None => amount(it, it.used),
    };
    let mut cells = [users::name(*uid)].into_iter().chain(quotas.iter().map(cell));
    std::array::from_fn(|_| cells.next().unwrap_or_default())
}

fn amount(of: &QuotaUse, amount: u64) -> String {
    if of.quota.ends_with("_bytes") { ByteSize(amount).to_string() } else { amount.to_string() }
}
