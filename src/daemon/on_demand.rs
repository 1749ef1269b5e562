//! When a daemon that a client started stops by itself.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use signal_hook::iterator::Handle;
use tracing::{info, warn};

use crate::acceptor::Acceptor;
use crate::listener::SocketPlace;
use crate::shared::Shared;

const TICK: Duration = Duration::from_millis(250);
/// The commands of a script share one daemon, and yet `verify` gets the store within `store::PREDECESSOR_WAIT`.
const IDLE_TICKS: u32 = 4;

/// Closes `signals` once nobody uses the daemon, or nobody can find it.
pub fn stop_when_unused(
    shared: Arc<Shared>,
    acceptor: Arc<Acceptor>,
    socket: SocketPlace,
    signals: Handle,
) -> io::Result<()> {
    let watch = move || {
        let (mut accepted, mut idle_ticks) = (0, 0);
        loop {
            if !socket.is_kept() {
                warn!("the folder or its socket was deleted");
                break;
            }
            // The door is held meanwhile, so a newcomer is either counted or has been told nothing.
            let mut door = acceptor.door();
            let is_idle = door.accepted == accepted && door.is_vacant() && shared.roster().members.is_empty();
            (accepted, idle_ticks) = (door.accepted, if is_idle { idle_ticks + 1 } else { 0 });
            if idle_ticks == IDLE_TICKS {
                door.is_closed = true;
                info!("nobody uses the daemon");
                break;
            }
            drop(door);
            thread::sleep(TICK);
        }
        signals.close();
    };
    thread::Builder::new().name("idleness".into()).spawn(watch).map(drop)
}
