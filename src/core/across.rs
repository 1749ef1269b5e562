//! `commit.across`: every part is checked, and then every part is decided, with nothing in between.

use protocol::ErrorKind::Invalid;
use protocol::view::{Arena, View};
use protocol::{
    CommitAcross, CommitAcrossView, CommitPartView, CommitProposeView, Decision, DecisionAcross, Error,
};
use protocol::{Receipt, Text};

use crate::call::Call;
use crate::digest::{Digest, Transcript};
use crate::domain::{Domain, Running};
use crate::format::{Authority, CommitRecord, Tie};
use crate::payload::payload_digest;
use crate::proposals::prepare_proposal;
use crate::proposed::Proposed;
use crate::state::NO_BRANCH;
use crate::turn::Turn;

struct DomainPart<'a> {
    params: CommitProposeView<'a>,
    proposed: Proposed<'a>,
}

/// Why nothing is decided. A position says which domain speaks.
enum Halt {
    Invalid(Error),
    Refused(usize, Decision),
    Repeat(Vec<Receipt>),
}

/// `domains` are those of the request's parts, in their order, and none is replicated. Each has the turn of its own
/// shard. One of them will have the reply. A new tie must be given to the coordinator.
#[must_use]
pub fn commit_across(domains: &mut [(&mut Domain, Turn)], call: Call, request: CommitAcross) -> Option<Tie> {
    let mut domains: Vec<_> = domains.iter_mut().map(|(domain, turn)| domain.run(*turn)).collect();
    let mut tie = None;
    let mut spellings: Vec<Text> = request.parts.iter().map(|part| part.domain.clone()).collect();
    let arena = &Arena::new();
    let (speaker, answer) = match prepare(&domains, &call, View::of(&request, arena), arena) {
        Ok(prepared) => {
            tie = tie_together(&mut domains);
            let decide = |(Running { cx, .. }, part): (&mut Running, CommitRecord)| {
                let receipt = cx.committer.decide(cx.terms.now, &part, NO_BRANCH);
                cx.access(call.uid).receipt_for(receipt)
            };
            let parts = spellings.into_iter().zip(domains.iter_mut().zip(prepared).map(decide)).collect();
            (0, Ok(DecisionAcross::Committed { parts }))
        }
        Err(Halt::Repeat(receipts)) => {
            (0, Ok(DecisionAcross::AlreadyDecided { parts: spellings.into_iter().zip(receipts).collect() }))
        }
        Err(Halt::Refused(position, decision)) => {
            let cx = &mut domains[position].cx;
            cx.committer.note_decision(&decision);
            let (domain, decision) =
                (Some(spellings.swap_remove(position)), cx.access(call.uid).decision_for(decision));
            (position, Ok(DecisionAcross::Refused { domain, decision }))
        }
        Err(Halt::Invalid(error)) => (0, Err(error)),
    };
    let handled = answer.and_then(|answer| domains[speaker].cx.once_stored(answer));
    domains[speaker].conclude(call, handled);
    domains.iter_mut().for_each(Running::catch_up);
    tie
}

fn prepare<'a>(
    domains: &[Running],
    call: &Call,
    request: CommitAcrossView<'a>,
    arena: &'a Arena,
) -> Result<Vec<CommitRecord<'a>>, Halt> {
    let refused = |position| move |decision| Halt::Refused(position, decision);
    for (position, (domain, part)) in domains.iter().zip(&*request.parts).enumerate() {
        domain.cx.access(call.uid).require_scope(&part.settles).map_err(refused(position))?;
    }
    check_durability(domains).map_err(Halt::Invalid)?;
    let (parts, whole) = read_parts(domains, request, arena).map_err(Halt::Invalid)?;
    let authorities = admit(domains, call, &parts, whole)?;
    let mut records = Vec::with_capacity(parts.len());
    for (position, (DomainPart { params, proposed }, authority)) in parts.iter().zip(authorities).enumerate()
    {
        let Running { cx, parts, .. } = &domains[position];
        let record = prepare_proposal(&parts.rounds, cx, authority, params, proposed, arena);
        records.push(CommitRecord { payload_digest: whole, ..record.map_err(refused(position))? });
    }
    Ok(records)
}

fn check_durability(domains: &[Running]) -> Result<(), Error> {
    let first = domains[0].cx.settings();
    let mut all_settings = domains.iter().map(|domain| domain.cx.settings());
    let Some(other) = all_settings.find(|other| other.durability != first.durability) else { return Ok(()) };
    Err(Invalid.because(format_args!(
        "the domains of one commit must share a durability class: {} is `{}`, and {} is `{}`",
        first.name, first.durability, other.name, other.durability
    )))
}

/// Returns the digest of the whole too. Every domain files the key under that, so that it is a repeat only with the same
/// payloads in the same domains.
fn read_parts<'a>(
    domains: &[Running],
    request: CommitAcrossView<'a>,
    arena: &'a Arena,
) -> Result<(Vec<DomainPart<'a>>, Digest), Error> {
    let (key, key_digest) = (request.key(), Digest::of_key(request.key()));
    let read = |(domain, part): (&Running, &CommitPartView<'a>)| {
        let params = part.with_key(key);
        let payload = domain.cx.payload_of(&params, arena).map_err(|Error { kind, message, .. }| {
            kind.because(format_args!("in domain {}: {message}", params.domain))
        })?;
        let payload_digest = payload_digest(&payload);
        Ok(DomainPart {
            params,
            proposed: Proposed { key, key_digest, payload, payload_digest, may_be_old: true },
        })
    };
    let parts = domains.iter().zip(request.parts.items).map(read).collect::<Result<Vec<_>, Error>>()?;

    let seeds = domains.iter().map(|domain| domain.cx.settings().effect_seed());
    let mut digests: Vec<_> = seeds.zip(parts.iter().map(|part| part.proposed.payload_digest)).collect();
    digests.sort_unstable();
    let mut transcript = Transcript::new(b'X');
    digests.into_iter().for_each(|(seed, payload)| _ = transcript.digest(seed).digest(payload));
    Ok((parts, transcript.finish()))
}

/// Checks the epoch in every domain, then the earlier decision, and then the fence.
fn admit<'a>(
    domains: &[Running],
    call: &Call,
    parts: &[DomainPart<'a>],
    whole: Digest,
) -> Result<Vec<Authority<'a>>, Halt> {
    let (mut admitted, mut repeats, mut refusals) = (Vec::with_capacity(parts.len()), Vec::new(), Vec::new());
    for (position, (domain, part)) in domains.iter().zip(parts).enumerate() {
        let proposed = Proposed { payload_digest: whole, ..part.proposed };
        match domain.cx.committer.admit(&domain.cx.terms, call, part.params.fence, &proposed) {
            Ok(authority) => admitted.push(authority),
            Err(Decision::AlreadyDecided(receipt)) => {
                // It stands if another domain has lost its part, as a `volatile` one does when it fails.
                refusals.push((position, Decision::ConflictSameKey { index: receipt.index }));
                repeats.push(domain.cx.access(call.uid).receipt_for(receipt));
            }
            Err(refusal) => refusals.push((position, refusal)),
        }
    }
    if repeats.len() == parts.len() {
        return Err(Halt::Repeat(repeats));
    }
    let rank = |refusal: &Decision| match refusal {
        Decision::Expired => 0,
        Decision::StaleOwner { .. } => 2,
        _ => 1,
    };
    match refusals.into_iter().min_by_key(|(_, refusal)| rank(refusal)) {
        Some((position, refusal)) => Err(Halt::Refused(position, refusal)),
        None => Ok(admitted),
    }
}

/// `None` if the last tie will do. A batch is stored whole or not at all, so the commits that follow a tie in its
/// batches share its fate, up to the next tie.
fn tie_together(domains: &mut [Running]) -> Option<Tie> {
    let last = domains[0].cx.committer.journal().open_tie();
    if last.is_some() && domains.iter().all(|domain| domain.cx.committer.journal().open_tie() == last) {
        return None;
    }
    let place = |domain: &Running| (domain.cx.settings().identity, domain.cx.decided() + 1);
    let tie: Tie = domains.iter().map(place).collect();
    domains.iter_mut().for_each(|Running { cx, .. }| cx.committer.append_tie(cx.terms.now, &tie));
    Some(tie)
}
