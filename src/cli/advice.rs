//! What to do after an error.
//!
//! The daemon's own messages say it where every client would do the same. This adds what depends on the kind of error
//! alone, or on there being a shell.

use std::io;

use client::{Decision, Error, ErrorKind};
use protocol::{RejectReason, Resource};

pub fn after(error: &anyhow::Error) -> Option<&'static str> {
    error.chain().find_map(|cause| {
        let of_store = || cause.downcast_ref().and_then(for_store);
        let of_system = || cause.downcast_ref().and_then(for_system);
        cause.downcast_ref().and_then(for_call).or_else(of_store).or_else(of_system)
    })
}

const QUOTAS: &str =
    "`smpdc quota` and `smpdc domain list` show what you use; free some, or ask root to raise the limit";

fn for_call(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Unreachable { kind: io::ErrorKind::NotFound, .. } => {
            "for a store in a folder, such as Python's data=\"./state\", give --data DIR"
        }
        Error::Disconnected { .. } => {
            "it may have been done even so; see `smpdc status`, and the daemon's log"
        }
        Error::Protocol { .. } => {
            "that socket may be another program's or another version's; see `smpdc doctor`"
        }
        Error::Refused { leader: Some(_), .. } => {
            "run it on that host, or move the domain here with `smpdc lead DOMAIN`"
        }
        Error::Refused { kind: ErrorKind::Limit, message, .. } if message.contains("in the config") => QUOTAS,
        Error::Refused { kind: ErrorKind::Unavailable, .. } => {
            "try again; if it lasts, `smpdc doctor` and the daemon's log say why"
        }
        // What follows a semicolon is the daemon's own advice.
        Error::Refused { message, .. } if message.contains("; ") => return None,
        Error::Refused { kind: ErrorKind::NotFound, .. } => {
            "check the spelling against `smpdc flow list`, `smpdc runs list DOMAIN` or `smpdc jobs list DOMAIN`"
        }
        Error::Refused { kind: ErrorKind::Denied, .. } => "run it as that user, or with sudo",
        Error::Refused { kind: ErrorKind::Invalid | ErrorKind::Limit, .. } => {
            "--help shows what the command takes"
        }
        Error::NotCommitted(decision) => for_decision(decision)?,
        _ => return None,
    })
}

fn for_decision(decision: &Decision) -> Option<&'static str> {
    Some(match decision {
        Decision::ConflictSameKey { .. } | Decision::Aborted { .. } => {
            "that commit key is used, as `smpdc log DOMAIN` shows; for other work, choose a new one"
        }
        Decision::StaleOwner { .. } => "the fence is dead; acquire the role again, or unset SMPDC_FENCE",
        Decision::StaleSnapshot { .. } | Decision::IsolationConflict { .. } => {
            "read again with `smpdc get`, and commit under the same commit key"
        }
        Decision::MissingDependencies { .. } => "send it again once the commits that it follows are in",
        Decision::Rejected { reason: RejectReason::Invariant, .. } => {
            "`smpdc status DOMAIN` shows the invariants"
        }
        Decision::ResourceDenied { resource: Resource::Effects, .. } => {
            "`smpdc effects` shows those that wait"
        }
        Decision::ResourceDenied { .. } => QUOTAS,
        _ => return None,
    })
}

fn for_store(error: &store::Error) -> Option<&'static str> {
    match error {
        _ if error.is_damage() => {
            Some("`smpdc salvage` saves what is still good, and `smpdc restore` reads a backup")
        }
        store::Error::InUse(_) => {
            Some("stop that daemon first; `backup`, and `restore` with --domain, work while it runs")
        }
        store::Error::NoStore(_) | store::Error::NotEmpty(_) => {
            Some("name the store's directory with --data")
        }
        store::Error::Version { .. } => Some("use the newer smpdc that wrote it"),
        store::Error::Io { cause, .. } => for_system(cause),
        _ => None,
    }
}

fn for_system(error: &io::Error) -> Option<&'static str> {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            Some("choose a path that you may use, or run it as that path's owner")
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Some("free some space there, or choose another disk")
        }
        io::ErrorKind::NotFound | io::ErrorKind::IsADirectory | io::ErrorKind::NotADirectory => {
            Some("check the path")
        }
        _ => None,
    }
}
