//! `daemon.config`, `daemon.quota` and `daemon.quotas`, and reading the config again.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use protocol::ErrorKind::Denied;
use protocol::{AllQuotas, Answer, ConfigInEffect, QuotaUse, Quotas};
use sd_notify::NotifyState;
use shard::Event;
use tracing::{error, info, warn};

use crate::config::{Config, Host, is_administrator};
use crate::control_events::ControlEvent;
use crate::flows::Flows;
use crate::registry::Registry;
use crate::shared::Shared;
use crate::systemd;

const OTHERS_QUOTAS: &str =
    "only root and the daemon's user may read other users' quotas; `smpdc quota` shows your own";

pub fn config(shared: &Shared, caller: u32) -> Answer {
    if !is_administrator(caller) {
        return Err(Denied.because("only root and the daemon's user may read its settings"));
    }
    let status = &shared.status;
    let config = Config {
        shards: status.shards.len().try_into().ok(),
        shard_cpus: status.shards.iter().map(|shard| shard.cpu).collect(),
        engine: status.io.engine,
        direct: status.io.direct,
        ..Config::clone(&shared.config())
    };
    Ok(ConfigInEffect { config: serde_json::json!(config) }.into())
}

pub fn quota(shared: &Shared, registry: &Registry, flows: &Flows, caller: u32, uid: u32) -> Answer {
    if uid != caller && !is_administrator(caller) {
        return Err(Denied.because(OTHERS_QUOTAS));
    }
    Ok(quotas_of(shared, registry, flows, uid).into())
}

/// Of everybody who holds anything, or has limits of their own in the config.
pub fn quotas(shared: &Shared, registry: &Registry, flows: &Flows, caller: u32) -> Answer {
    if !is_administrator(caller) {
        return Err(Denied.because(OTHERS_QUOTAS));
    }
    let mut users: BTreeSet<u32> =
        registry.creators().chain(shared.sharded.users.connections.users()).collect();
    users.extend(flows.table().list(caller).iter().map(|flow| flow.uid));
    users.extend(shared.config().users.keys().map(|user| user.0));
    Ok(AllQuotas { users: users.into_iter().map(|uid| quotas_of(shared, registry, flows, uid)).collect() }
        .into())
}

fn quotas_of(shared: &Shared, registry: &Registry, flows: &Flows, uid: u32) -> Quotas {
    let (max, users) = (shared.config().quota_of(uid), &shared.sharded.users);
    let flows = flows.table().holdings(uid);
    let quotas = [
        ("connections", users.connections.of(uid).used(), max.connections),
        ("domains", registry.count_of(uid), max.domains),
        ("memory_bytes", users.memory.of(uid).used(), max.memory_bytes),
        ("disk_bytes", users.disk.of(uid).used(), max.disk_bytes),
        ("flows", flows.flows, max.flows),
        ("cores", flows.cores, max.cores),
        ("exclusive_cores", flows.exclusive_cores, max.exclusive_cores),
    ];
    let row = |(quota, used, max): (&str, u64, u64)| QuotaUse {
        quota: quota.into(),
        used,
        max: (max < u64::MAX).then_some(max),
    };
    Quotas { uid, quotas: quotas.map(row).into() }
}

/// A file with a fault changes nothing. `at_start` has the settings that only a start reads.
pub fn reload(file: Option<&Path>, at_start: &Config, host: &Host, shared: &Shared) {
    let Some(file) = file else { return warn!("there is no --config to reload") };
    let config = match Config::load(file) {
        Ok(config) => config.for_host(host),
        Err(error) => return error!("the settings stay as they were: {error:#}"),
    };
    systemd::notify(NotifyState::Reloading);
    for setting in config.needing_restart(at_start) {
        warn!(setting, "this change waits for a restart");
    }
    shared.buffers.set_limits(config.buffers.clone());
    let settings = Arc::new(config.for_shards());
    shared.set_config(config);
    shared.shards.iter().for_each(|shard| shard.ask(|done| Event::Reconfigure(settings.clone(), done)));
    shared.tell_control(ControlEvent::Reconfigure);
    info!(?file, "reloaded the config");
    systemd::notify(NotifyState::Ready);
}
