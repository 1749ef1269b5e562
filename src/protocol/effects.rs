//! `effect.*`.

use crate::error::{Error, ErrorKind};
use crate::limits::{ERROR_BYTES_MAX, check_size};
use crate::limits::{Validate, check_duration, check_label, check_lifetime, check_name, check_page};
use crate::text::Text;
use crate::value::{Value, ValueView, check_value};

words! {
    /// What happens when nobody knows whether an effect arrived.
    #[derive(Default)]
    Policy {
        /// Offer it again, to be delivered.
        #[default]
        AtLeastOnce,
        /// Offer it again, to ask the receiver first.
        QueryBeforeRetry,
        /// Leave it `unknown` until somebody resolves it.
        Manual,
    };

    /// What the worker that claimed an effect should do.
    Action { Deliver, Query };

    #[derive(Default)]
    Outcome {
        Acknowledged,
        /// It certainly did not take effect, and should be delivered again.
        Retry,
        /// It did not take effect, and another attempt would not help.
        Failed,
        /// It may have taken effect: the policy decides.
        #[default]
        Unknown,
    };

    EffectStatus { Pending, Delivering, Acknowledged, Unknown, Failed, Cancelled };
}

viewed_words! {
    Policy [AtLeastOnce, QueryBeforeRetry, Manual];
    Outcome [Acknowledged, Retry, Failed, Unknown];
}

viewed! {
    /// Something to be done outside the domain, once its commit is durable.
    Effect as EffectView tagged b'e' { name: Text, target: Text, payload: Value } optional {
        policy: Policy,
        /// Effects with the same target and order go one at a time, in commit order.
        order: Option<Text>,
        /// The `effect_key` of an earlier effect that this one makes up for.
        compensates: Option<Text>,
    } extra tagged b'f' {
        /// From its commit until it is due.
        delay_ms: u64,
        /// Of the due effects of a target, those with the highest go first.
        priority: i64,
        /// How long `effect.get` shows it once it is acknowledged or cancelled.
        keep_ms: u64,
    };
    EffectSettle as EffectSettleView { domain: Text, claim: Text, outcome: Outcome } optional {
        delay_ms: Option<u64>,
        /// The attempt never began, or failed through no fault of the effect's.
        uncounted: bool,
    };
}

params! {
    EffectClaim { domain: Text, target: Text } optional {
        max: Option<usize>,
        lease_ms: Option<u64>,
        wait_ms: u64,
        /// An effect is set aside if this attempt, or a later one, ends in any way but `acknowledged`.
        attempts_max: Option<u32>,
        /// The lease also ends with this connection.
        tied: bool,
        /// The caller has work in hand, so this wait does not excuse a hang.
        background: bool,
        /// Claims only the first effect of that commit, and even while it waits out a delay.
        index: Option<u64>,
    };
    EffectExtend { domain: Text, claim: Text, lease_ms: u64 };
    /// Says what an attempt has made or met, before it is settled.
    EffectReport { domain: Text, claim: Text } optional { result: Option<Value>, error: Option<Text> };
    /// It waits for the effect to end or to be set aside.
    EffectGet { domain: Text, effect_key: Text } optional { wait_ms: u64 };
    /// By its key, or as the first effect of the commit at `index`.
    EffectCancel { domain: Text } optional { effect_key: Option<Text>, index: Option<u64> };
    EffectList { domain: Text } optional {
        status: Option<EffectStatus>,
        target: Option<Text>,
        cursor: Option<Text>,
        limit: Option<usize>,
        /// Asks for each one's payload and result.
        values: bool,
    };
    EffectResolve { domain: Text, effect_key: Text, outcome: Outcome };
}

results! {
    Claims { effects: Vec<Claimed> };
    Claimed {
        /// The same on every attempt: the receiver's idempotency key.
        effect_key: Text,
        claim: Text,
        index: u64,
        name: Text,
        payload: Value,
        attempt: u32,
        action: Action,
        policy: Policy,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        compensates: Option<Text>,
        /// When it first became due: its commit's time plus its delay, or its schedule's tick.
        #[serde(default)]
        due_ms: u64,
        /// Whether a result that is reported is kept.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        kept: bool,
    };

    /// With `more`, pass `cursor` to get the next page. A filtered page can be empty and still have one.
    Effects { effects: Vec<EffectInfo>, more: bool, cursor: Option<Text> };
    EffectInfo {
        effect_key: Text,
        status: EffectStatus,
        index: u64,
        name: Text,
        target: Text,
        policy: Policy,
        order: Option<Text>,
        compensates: Option<Text>,
        attempts: u32,
        priority: i64,
        due_ms: u64,
        /// Of its latest change.
        time_ms: u64,
        /// Why its latest attempt failed, or why its result is missing.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        error: Option<Text>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        payload: Option<Value>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        result: Option<Value>,
    };
}

impl EffectInfo {
    pub fn value_bytes(&self) -> usize {
        self.payload.iter().chain(&self.result).map(Value::size).sum()
    }
}

fn check_effect_key(what: &str, key: &str) -> Result<(), Error> {
    if key.len() == 32 && key.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) {
        return Ok(());
    }
    Err(ErrorKind::Invalid
        .because(format_args!("{what} must be an effect key of 32 hex digits, not {key:?}")))
}

impl Validate for EffectView<'_> {
    fn validate(&self) -> Result<(), Error> {
        check_name("name", self.name)?;
        check_name("target", self.target)?;
        self.payload.validate()?;
        check_duration("delay_ms", self.delay_ms)?;
        check_duration("keep_ms", self.keep_ms)?;
        self.order.iter().try_for_each(|order| check_label("order", order))?;
        self.compensates.iter().try_for_each(|key| check_effect_key("compensates", key))
    }
}

impl Validate for EffectClaim {
    fn validate(&self) -> Result<(), Error> {
        check_name("target", &self.target)?;
        check_page("max", self.max)?;
        if self.attempts_max == Some(0) {
            return Err(ErrorKind::Invalid.because("attempts_max must be at least 1"));
        }
        check_lifetime("lease_ms", self.lease_ms)?;
        check_duration("wait_ms", self.wait_ms)
    }
}

impl Validate for EffectExtend {
    fn validate(&self) -> Result<(), Error> {
        check_lifetime("lease_ms", Some(self.lease_ms))
    }
}

impl Validate for EffectReport {
    fn validate(&self) -> Result<(), Error> {
        if self.result.as_ref().is_some_and(|result| result.as_blob().is_some()) {
            return Err(ErrorKind::Invalid.because("a result cannot be a blob; put that under a key"));
        }
        self.result.iter().try_for_each(check_value)?;
        check_size("error", self.error.as_deref().map_or(0, str::len), ERROR_BYTES_MAX, "bytes")
    }
}

impl Validate for EffectGet {
    fn validate(&self) -> Result<(), Error> {
        check_effect_key("effect_key", &self.effect_key)?;
        check_duration("wait_ms", self.wait_ms)
    }
}

impl Validate for EffectCancel {
    fn validate(&self) -> Result<(), Error> {
        if self.effect_key.is_some() == self.index.is_some() {
            return Err(ErrorKind::Invalid.because("exactly one of `effect_key` and `index` is needed"));
        }
        self.effect_key.iter().try_for_each(|key| check_effect_key("effect_key", key))
    }
}

impl Validate for EffectSettleView<'_> {
    fn validate(&self) -> Result<(), Error> {
        check_duration("delay_ms", self.delay_ms.unwrap_or(0))
    }
}

impl Validate for EffectList {
    fn validate(&self) -> Result<(), Error> {
        self.target.iter().try_for_each(|target| check_name("target", target))?;
        check_page("limit", self.limit)
    }
}

impl Validate for EffectResolve {
    fn validate(&self) -> Result<(), Error> {
        if self.outcome == Outcome::Unknown {
            return Err(ErrorKind::Invalid.because("outcome must be `acknowledged`, `retry` or `failed`"));
        }
        check_effect_key("effect_key", &self.effect_key)
    }
}
