//! Durable state out of a backup that anybody may have written.
//!
//! Recovery trusts what a daemon stored. Here each part must pass the checks of the request that could have made it.
//! Only what belongs to the domain itself is kept: no grant, no partner and no uid.

use std::collections::{BTreeSet, HashMap};

use protocol::limits::{ERROR_BYTES_MAX, LIST_ITEMS_MAX, check_key, check_label, check_name};
use protocol::view::{Arena, View};
use protocol::{DomainCreate, Durability, Effect, EffectView, FullName, Outcome, QUEUES_MAX, QueueLimit};
use protocol::{QueueSchedule, Rate, Text, Validate, Value};

use super::image::Image;
use super::state::DurableState;
use super::successor::Marks;
use crate::digest::Digest;
use crate::format::{Cron, CronName, DomainSettings, EffectPhase, GRANTS_MAX, ImagePart, Intent, Malformed};
use crate::format::{QueueLimits, ROLES_MAX, Report, Role, Sealed, Unsettled, at_most, items};
use crate::ledger::{EpochName, LedgerEntry, LedgerPage, Run, RunEntry, Spill};
use crate::ledger::{index_of, key_of, unknown_epoch};

/// The year 9999.
const UNIX_MS_MAX: u64 = 253_402_300_799_999;
const CLAIMS_MAX: u64 = 1 << 31;
const LARGE_DECISION_BYTES: usize = 1 << 10;
const SEEN_BYTES: u64 = 40;

pub struct Import {
    durable: DurableState,
    former_grantees: BTreeSet<u32>,
    /// Copies of a decision would share a bucket in memory and a block on the disk, so only the first is taken. This has
    /// those since the last spill, and for good those that are large, which it marks.
    seen: HashMap<Digest, bool>,
}

impl From<protocol::Error> for Malformed {
    fn from(error: protocol::Error) -> Self {
        Self(error.message)
    }
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), Malformed> {
    if holds { Ok(()) } else { Err(Malformed(otherwise.into())) }
}

impl Import {
    /// `stated` are the settings in the backup. `identity` must be random and new.
    pub fn begin(stated: DomainSettings, name: FullName, identity: Digest) -> Result<Self, Malformed> {
        let effect_seed = Some(stated.effect_seed());
        let DomainSettings { durability, isolation, single_owner, invariants, evidence_sources, .. } = stated;
        let request = DomainCreate {
            domain: name.name,
            durability,
            isolation,
            single_owner,
            invariants,
            evidence_sources,
        };
        request.validate()?;
        let settings = DomainSettings { effect_seed, ..DomainSettings::new(request, identity, name.user) };
        Ok(Self {
            durable: DurableState::new(settings),
            former_grantees: BTreeSet::new(),
            seen: HashMap::new(),
        })
    }

    pub fn durable(&self) -> &DurableState {
        &self.durable
    }

    pub fn former_grantees(&self) -> Vec<u32> {
        self.former_grantees.iter().copied().collect()
    }

    /// Without what can be evicted.
    pub fn memory_bytes(&self) -> u64 {
        let spilled = (self.seen.len() as u64).saturating_sub(self.durable.ledger.table_count());
        self.durable.memory_bytes() + SEEN_BYTES * spilled
    }

    pub fn evict_down_to(&mut self, bytes: u64) {
        self.durable.evict_down_to(bytes);
    }

    /// Takes the chunks of the image in order.
    pub fn add_chunk(&mut self, chunk: &[u8]) -> Result<(), Malformed> {
        items(chunk).try_for_each(|part| self.add_part(part?))?;
        self.durable.forget_mentions();
        Ok(())
    }

    /// Takes a block of decisions as a run holds them. `epochs` are that run's.
    pub fn add_block(&mut self, epochs: &[EpochName], mut block: &[u8]) -> Result<(), Malformed> {
        while !block.is_empty() {
            let entry = RunEntry::take(&mut block)?;
            let (sums, evidence) = entry.extras()?;
            self.add_decision(
                epochs.get(entry.epoch()).ok_or_else(unknown_epoch)?,
                entry.head(),
                &sums,
                evidence,
            )?;
        }
        Ok(())
    }

    /// Moves the decisions in memory into the runs that `write` makes of them.
    pub fn spill<E>(&mut self, write: impl FnOnce(&Spill) -> Result<Vec<Run>, E>) -> Result<(), E> {
        let runs = write(&self.durable.ledger.begin_spill().0)?;
        drop(self.durable.ledger.spilled(runs));
        self.seen.retain(|_, is_large| *is_large);
        Ok(())
    }

    /// `marks` must be above those of `durable`.
    pub fn finish(self, marks: Marks) -> (DomainSettings, Image) {
        self.durable.into_successor(marks)
    }

    fn add_part(&mut self, mut part: ImagePart) -> Result<(), Malformed> {
        self.durable.check_part(&part)?;
        let DurableState { settings, outbox, .. } = &self.durable;
        let is_volatile = settings.durability == Durability::Volatile;
        let require_stored = || ensure(!is_volatile, "a `volatile` domain stores no keys and no effects");
        match &mut part {
            ImagePart::Index(_) => {}
            // No claim and no watcher outlives a restore, and no other domain comes along.
            ImagePart::Contested(..)
            | ImagePart::Deleted(..)
            | ImagePart::DeletedAbove(_)
            | ImagePart::Partner(..) => {
                return Ok(());
            }
            ImagePart::Grant(uid, _) => {
                self.former_grantees.insert(*uid);
                return at_most("the number of grants", self.former_grantees.len() as u64, GRANTS_MAX as u64);
            }
            ImagePart::Role(number, Role { name, uid, .. }) => {
                ensure(*number < ROLES_MAX, "it has too many roles")?;
                check_name("a role", name)?;
                *uid = settings.creator;
            }
            ImagePart::Retired(namespace, _) => check_label("a namespace", namespace)?,
            ImagePart::Key(key, version, value) => {
                require_stored().and(ensure(*version > 0, "a key has no version"))?;
                check_key(key)?;
                check_stored(value)?;
            }
            ImagePart::Decisions { namespace, epoch, entries, sums, .. } => {
                let (entries, []) = entries.as_chunks() else {
                    return Err(Malformed("a page of decisions ends inside one".into()));
                };
                ensure(sums.is_sorted_by_key(|(slot, _)| *slot), "a page's sums are out of order")?;
                let (epoch, page) = (
                    (namespace.clone(), *epoch),
                    LedgerPage { entries: Vec::new(), sums: std::mem::take(sums) },
                );
                let add = |(slot, entry)| self.add_decision(&epoch, entry, &page.sums_at(slot), None);
                return entries.iter().enumerate().try_for_each(add);
            }
            ImagePart::Evidence((namespace, _, key), _) => {
                check_label("a namespace", namespace)?;
                let is_large = self.seen.get_mut(key).filter(|_| !is_volatile);
                *is_large.ok_or_else(|| Malformed("evidence belongs to no decision".into()))? = true;
            }
            ImagePart::Effect(id, effect) => {
                require_stored().and(ensure(outbox.get(*id).is_none(), "an effect is in the image twice"))?;
                check_effect(effect, false)?;
            }
            ImagePart::Finished(_, effect) => require_stored().and(check_effect(effect, true))?,
            ImagePart::Limits(target, limits, claim_times) => {
                ensure(outbox.queues.limited.len() < QUEUES_MAX, "it limits too many queues")?;
                claim_times.iter().try_for_each(|&unix_ms| at_most("a time", unix_ms, UNIX_MS_MAX))?;
                check_limits(target, *limits)?;
            }
            ImagePart::Cron(name, cron, fired_ms) => {
                require_stored()
                    .and(ensure(outbox.queues.crons.len() < QUEUES_MAX, "it has too many schedules"))?;
                at_most("a time", *fired_ms, UNIX_MS_MAX)?;
                check_cron(name, cron)?;
            }
        }
        self.durable.restore_part(part)
    }

    fn add_decision(
        &mut self,
        epoch: &EpochName,
        entry: &LedgerEntry,
        sums: &[i64],
        evidence: Option<Sealed>,
    ) -> Result<(), Malformed> {
        ensure(
            self.durable.settings.durability != Durability::Volatile,
            "a `volatile` domain stores no decisions",
        )?;
        check_label("a namespace", &epoch.0)?;
        at_most("a decision's index", index_of(entry), self.durable.index)?;
        at_most("the number of a decision's sums", sums.len() as u64, LIST_ITEMS_MAX as u64)?;
        if !self.durable.ledger.is_retired(&epoch.0, epoch.1) && !self.seen.contains_key(&key_of(entry)) {
            self.seen.insert(key_of(entry), evidence.is_some() || size_of_val(sums) > LARGE_DECISION_BYTES);
            self.durable.ledger.adopt(epoch, *entry, sums, evidence);
        }
        Ok(())
    }
}

fn check_stored(value: &Value) -> Result<(), Malformed> {
    let is_sized = |blob: protocol::Blob| blob.bytes.is_some_and(|bytes| bytes < 1 << 44);
    ensure(value.as_blob().is_none_or(is_sized), "a blob's size is wrong")?;
    Ok(value.view().validate()?)
}

fn check_effect(effect: &Unsettled, has_ended: bool) -> Result<(), Malformed> {
    let Intent { name, target, payload, policy, order, compensates, delay_ms, priority, keep_ms, .. } =
        Intent::clone(&effect.intent);
    check_stored(&payload)?;
    let asked = Effect { name, target, payload, policy, order, compensates, delay_ms, priority, keep_ms };
    EffectView::of(&asked, &Arena::new()).validate()?;
    let (outcome, settled_ms) = match effect.phase {
        EffectPhase::Settled { outcome, unix_ms, .. } => (Some(outcome), unix_ms),
        EffectPhase::Resolved(outcome) => (Some(outcome), 0),
        _ => (None, 0),
    };
    let is_final = outcome == Some(Outcome::Acknowledged) || effect.phase == EffectPhase::Cancelled;
    ensure(is_final == has_ended, "an effect's phase contradicts its place")?;
    at_most("a time", effect.unix_ms.max(effect.due_ms).max(settled_ms), UNIX_MS_MAX)?;
    at_most("the number of an effect's claims", effect.claims.into(), CLAIMS_MAX)?;
    let Some(Report { result, error }) = effect.report.as_deref() else { return Ok(()) };
    at_most("the size of an error", error.as_deref().map_or(0, str::len) as u64, ERROR_BYTES_MAX as u64)?;
    ensure(result.as_ref().is_none_or(|it| it.as_blob().is_none()), "a result is a blob")?;
    result.iter().try_for_each(check_stored)
}

fn check_limits(target: &Text, QueueLimits { concurrency, rate }: QueueLimits) -> Result<(), Malformed> {
    let rate = rate.map(|(count, per_ms)| Rate { count, per_ms });
    Ok(QueueLimit { target: target.clone(), concurrency, rate, ..QueueLimit::default() }.validate()?)
}

fn check_cron((target, name): &CronName, cron: &Cron) -> Result<(), Malformed> {
    let Cron { pattern, time_zone, catch_up, payload, policy, priority, keep_ms } = cron.clone();
    let (domain, target, name) = (Text::default(), target.clone(), name.clone());
    let (time_zone, catch_up) = (Some(time_zone), Some(catch_up));
    let asked = QueueSchedule {
        domain,
        target,
        name,
        cron: pattern,
        payload,
        time_zone,
        policy,
        priority,
        keep_ms,
        catch_up,
    };
    Ok(asked.validate()?)
}
