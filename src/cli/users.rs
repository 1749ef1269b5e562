//! Users, as people spell them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use nix::unistd::User;

use crate::output;

/// Fit to print. It is the number for a user who has no name.
pub fn name(uid: u32) -> String {
    /// A look-up can wait for a network, and tables name the same few users again and again.
    static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || match User::from_uid(uid.into()) {
        Ok(Some(user)) => output::word(&user.name),
        _ => uid.to_string(),
    };
    NAMES.lock().expect("a panic ends the process").entry(uid).or_insert_with(look_up).clone()
}
