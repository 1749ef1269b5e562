//! `message.*`.
//!
//! # Handing over in memory
//!
//! In the Rust client, when a handler calls `send` for another flow of its executor, the message goes to that flow's
//! thread by channel. The daemon counts it as sent and received at once, so credits, quiescence and a full mailbox work
//! as they do for any message. It takes the long way if it is a control message, depends on a branch, is sent by
//! `post`, or would overtake mail that the flow has already.
//!
//! While one connection holds all that is left of an event, nobody else can spend its credits. The daemon then gives a
//! **pass** for up to 64 messages of up to 1 KiB, and `send` waits for nothing. The daemon hears of them in one batch,
//! and the executor asks for a new pass after 5 ms. So `message.status` may lag, but never reports quiescence early. A
//! message under a pass can overtake those of other events. If the connection or a flow is lost, the messages of that
//! last batch count as never sent, and the one before them comes again.
//!
//! On the wire, `holding` offers a hand-over, and says how many of the event's messages the sender holds. If the result
//! has `pass`, the sender's connection now holds the message for its receiver, and that many of the ids after `message`
//! are a pass. Send with each of them in turn as `passed`. Any other send for the event ends the pass.
//!
//! A domain has at most 64 passes at once. Other events hand over with one round trip.

use crate::error::Error;
use crate::limits::check_size;
use crate::limits::{Validate, check_count, check_duration, check_label, check_lifetime, check_page};
use crate::names::check_spelling;
use crate::text::Text;
use crate::value::{Value, check_value};

/// How long a message lasts in a mailbox, unless its sender says.
pub const MESSAGE_TTL_MS_DEFAULT: u64 = 60_000;
/// Of the body of a message that is sent under a pass.
pub const PASSED_BODY_BYTES_MAX: usize = 1024;

words! {
    /// What a message is about. It steers delivery, and authorizes nothing.
    #[derive(Default)]
    Phase { #[default] Ready, Causal, Sync, Recur, Semantic, Verify };

    /// What the receiver made of a message.
    #[derive(Default)]
    Handling {
        #[default]
        Done,
        Failed,
        /// It goes back to its place in the mailbox.
        Retry,
    };
}

params! {
    MessageOpen { domain: Text } optional { flow: Option<Text>, credits: Option<u64>, reserve: Option<u64> };
    MessageSend { domain: Text, cause: u64, to: Text } optional {
        phase: Phase,
        body: Option<Value>,
        control: bool,
        branch: Option<Text>,
        buffer: Option<Text>,
        ttl_ms: Option<u64>,
        wait_ms: u64,
        /// Offers to pass it on in memory, and says how many of the event's messages the caller speaks for.
        holding: Option<u64>,
        /// The next id of a pass, under which it has been passed on already.
        passed: Option<u64>,
    };
    MessageReceive { domain: Text, flow: Text } optional { phases: Vec<Phase>, max: Option<usize>, wait_ms: u64 };
    MessageAck { domain: Text, messages: Vec<u64> } optional { outcome: Handling };
    MessageStatus { domain: Text, event: u64 } optional { wait_ms: u64 };
}

results! {
    EventOpened { event: u64 };
    MessageSent {
        message: u64,
        /// If the sender is to pass it on in memory. So many of the ids after it are a pass.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pass: Option<u64>,
    };
    Mail { messages: Vec<MessageInfo> };

    MessageInfo {
        message: u64,
        event: u64,
        /// The flow that sent it, if one did.
        from: Option<Text>,
        phase: Phase,
        body: Option<Value>,
        control: bool,
        /// The uncommitted branch that it came from.
        branch: Option<Text>,
        tentative: bool,
        buffer: Option<Text>,
        /// What is left of its time.
        ttl_ms: u64,
        /// 1 on its first delivery.
        attempt: u32,
    };

    /// Where each credit of an event is. The numbers always add up to its budget and reserve.
    #[derive(Default, Copy)]
    EventInfo {
        /// Nothing of this event is under way, or ever will be.
        quiescent: bool,
        credits: u64,
        reserve: u64,
        queued: u64,
        /// Received, and not yet acknowledged.
        held: u64,
        done: u64,
        failed: u64,
        expired: u64,
        withdrawn: u64,
    };
}

impl Validate for MessageOpen {}

impl Validate for MessageSend {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("to", &self.to)?;
        self.body.iter().try_for_each(check_value)?;
        if self.passed.is_some() {
            let bytes = self.body.as_ref().map_or(0, Value::size);
            check_size("the body of a passed message", bytes, PASSED_BODY_BYTES_MAX, "bytes")?;
        }
        self.buffer.iter().try_for_each(|buffer| check_label("buffer", buffer))?;
        check_lifetime("ttl_ms", self.ttl_ms)?;
        check_duration("wait_ms", self.wait_ms)
    }
}

impl Validate for MessageReceive {
    fn validate(&self) -> Result<(), Error> {
        check_count("phases", self.phases.len())?;
        check_page("max", self.max)?;
        check_duration("wait_ms", self.wait_ms)
    }
}

impl Validate for MessageAck {
    fn validate(&self) -> Result<(), Error> {
        check_count("messages", self.messages.len())
    }
}

impl Validate for MessageStatus {
    fn validate(&self) -> Result<(), Error> {
        check_duration("wait_ms", self.wait_ms)
    }
}
