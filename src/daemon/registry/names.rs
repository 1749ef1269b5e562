//! Which domain a spelling means, and what to tell a caller to whom it means none.

use itertools::Itertools;
use protocol::ErrorKind::{Denied, NotFound, Unavailable};
use protocol::names::{LOCAL_SUFFIX, ROOT_UID, user_of};
use protocol::{Error, FullName};
use shard::{name_conflict, no_such_domain};

use super::table::Registry;

impl Registry {
    /// The domain that exists under this spelling.
    pub fn find(&self, uid: u32, spelling: &str) -> Result<FullName, Error> {
        let (name, shard) = self.shared.sharded.routes.resolve(uid, spelling);
        let is_meant_local = spelling.ends_with(LOCAL_SUFFIX);
        if shard.is_none() || (is_meant_local && !self.domains.contains_key(&name)) {
            return Err(self.absence(uid, spelling));
        }
        if self.replicas.is_hidden(&name) && !is_meant_local { Err(name_conflict(&name)) } else { Ok(name) }
    }

    /// The domain that `domain.create` joins or makes. Nobody joins another user's by accident, nor makes a second
    /// one where they were invited to the first.
    pub fn name_for_creation(&self, uid: u32, spelling: &str) -> Result<FullName, Error> {
        let (name, shard) = self.shared.sharded.routes.resolve(uid, spelling);
        if shard.is_none() && name.user != uid && self.shared.sharded.routes.namesakes(&name).is_empty() {
            return Err(NotFound.because(format_args!(
                "there is no domain {spelling:?}, and only user {} can create it; for one of your own, name it {}",
                name.user, name.name
            )));
        }
        if shard.is_some() || name.user != uid || spelling.ends_with(LOCAL_SUFFIX) {
            let name = self.find(uid, spelling)?;
            if name.user == uid || uid == ROOT_UID || self.has_granted(&name, uid) != Some(false) {
                return Ok(name);
            }
            return Err(Denied.because(format_args!(
                "domain {name} belongs to user {}, who has granted you nothing; for one of your own, name it {}",
                name.user,
                name.of(uid)
            )));
        }
        if user_of(spelling).is_some() {
            return Ok(name);
        }
        let others = self.shared.sharded.routes.namesakes(&name);
        let grants: Vec<_> = others.iter().map(|other| (other, self.has_granted(other, uid))).collect();
        let granted =
            grants.iter().filter(|(_, granted)| *granted == Some(true)).map(|(other, _)| other).join(" or ");
        if !granted.is_empty() {
            return Err(Denied.because(format_args!(
                "another user has granted you a domain named {}; say {granted} for theirs, or {name} for your own",
                name.name
            )));
        }
        match grants.iter().find(|(_, granted)| granted.is_none()) {
            Some((other, _)) => Err(Unavailable.because(format_args!(
                "domain {other} is out of service, and may have been granted to you; say {other} for it, or {name} \
                 for your own"
            ))),
            None => Ok(name),
        }
    }

    /// Names the domains that the caller could have meant, and no others.
    pub fn absence(&self, uid: u32, spelling: &str) -> Error {
        let name = FullName::parse(spelling, uid);
        let may_use = |other: &FullName| {
            *other != name
                && (uid == ROOT_UID || other.user == uid || self.has_granted(other, uid) == Some(true))
        };
        let others = self.shared.sharded.routes.namesakes(&name).into_iter().filter(may_use).join(" or ");
        if others.is_empty() {
            return no_such_domain(spelling);
        }
        NotFound.because(format_args!(
            "there is no domain {name}; for another user's domain of that name, say {others}"
        ))
    }

    /// `None` while its grants cannot be read.
    fn has_granted(&self, name: &FullName, uid: u32) -> Option<bool> {
        let loan = self.shared.shards[self.shared.sharded.routes.shard_of(name)?].borrow();
        loan.get(loan.number_of(name)?).has_granted(uid)
    }
}
