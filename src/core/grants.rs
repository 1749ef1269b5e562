//! `domain.grant` and `domain.grants`.

use protocol::ErrorKind::{BadState, Denied, Invalid};
use protocol::limits::{check_count, check_size};
use protocol::{Capability, DomainGrant, Error, GrantChange, Grants, Text};

use crate::call::Call;
use crate::context::{Context, Handled};
use crate::durable::DurableState;
use crate::format::{GRANTS_MAX, Grant, RecordBody};
use crate::payload::grant_bytes;

/// Of all a domain's grants together.
const GRANTED_TARGETS_MAX: usize = 65_536;

pub fn grant(cx: &mut Context, call: &Call, params: DomainGrant) -> Handled {
    if !cx.settings().is_administered_by(call.uid) {
        return Err(Denied.because("only a domain's creator and root may grant; ask one of them"));
    }
    let DomainGrant { uid, capabilities, targets, change, .. } = params;
    if change != GrantChange::Replace && targets.is_some() && !capabilities.contains(&Capability::Deliver) {
        return Err(Invalid.because("targets limit only the capability `deliver`; name that too"));
    }
    let asked = Grant { capabilities, targets, given: Some((call.uid, cx.terms.now.unix_ms)) };
    let earlier = cx.access(uid).grant().map(|(_, grant)| grant.clone()).unwrap_or_default();
    let mut grant = match change {
        GrantChange::Replace => asked,
        GrantChange::Add => added(earlier, asked)?,
        GrantChange::Remove => removed(earlier, asked)?,
    };
    grant.capabilities.sort_unstable();
    grant.capabilities.dedup();
    if let Some(targets) = &mut grant.targets {
        targets.sort_unstable();
        targets.dedup();
        check_count("targets", targets.len())?;
    }

    let others = cx.durable().grants.iter().filter(|(other, _)| **other != uid).map(|(_, (_, grant))| grant);
    let grants = others.chain([&grant]).filter(|grant| !grant.capabilities.is_empty());
    check_size("grants", grants.clone().count(), GRANTS_MAX, "users")?;
    let targets = grants.filter_map(|grant| grant.targets.as_ref()).map(Vec::len).sum();
    check_size("all grants together", targets, GRANTED_TARGETS_MAX, "targets")?;

    cx.append_control(RecordBody::Grant(uid, grant.clone()))?;
    cx.once_stored(grant.info(uid, cx.decided()))
}

fn added(earlier: Grant, asked: Grant) -> Result<Grant, Error> {
    let targets = match (delivers_everywhere(&earlier), earlier.targets, asked.targets) {
        (true, _, Some(_)) => return Err(unlimited()),
        (_, Some(earlier), Some(more)) => Some([earlier, more].concat()),
        (_, earlier, asked) => earlier.or(asked),
    };
    Ok(Grant { capabilities: [earlier.capabilities, asked.capabilities].concat(), targets, ..asked })
}

fn removed(mut earlier: Grant, mut asked: Grant) -> Result<Grant, Error> {
    if let Some(gone) = &mut asked.targets {
        if delivers_everywhere(&earlier) {
            return Err(unlimited());
        }
        gone.sort_unstable();
        let is_kept = |target: &Text| gone.binary_search(target).is_err();
        earlier.targets.iter_mut().for_each(|targets| targets.retain(is_kept));
        if earlier.targets.as_ref().is_some_and(|left| !left.is_empty()) {
            asked.capabilities.retain(|it| *it != Capability::Deliver);
        }
    }
    earlier.capabilities.retain(|it| !asked.capabilities.contains(it));
    earlier.targets.take_if(|_| !earlier.capabilities.contains(&Capability::Deliver));
    Ok(Grant { given: asked.given, ..earlier })
}

fn delivers_everywhere(grant: &Grant) -> bool {
    grant.capabilities.contains(&Capability::Deliver) && grant.targets.is_none()
}

fn unlimited() -> Error {
    BadState.because(
        "the user may deliver to every target; revoke `deliver`, and grant it for those that should stay",
    )
}

/// Whoever may not read the log sees only their own.
pub fn list_grants(cx: &Context, call: &Call) -> Handled {
    let access = cx.access(call.uid);
    if access.grant().is_none() {
        access.require(Capability::Compute)?;
    }
    let shown = cx.durable().grants.iter().filter(|(uid, _)| access.may_read() || **uid == call.uid);
    let grants = shown.map(|(uid, (index, grant))| grant.clone().info(*uid, *index)).collect();
    cx.once_stored(Grants { grants })
}

/// At least what the record of `params` takes. It holds the targets that the user keeps, too.
pub fn grant_record_bytes(durable: &DurableState, params: &DomainGrant) -> u64 {
    let earlier = durable.grants.get(&params.uid).and_then(|(_, grant)| grant.targets.as_deref());
    grant_bytes(earlier) + grant_bytes(params.targets.as_deref())
}
