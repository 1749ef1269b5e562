//! The table of methods: each one's name, parameters and result.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::across::*;
use crate::blobs::*;
use crate::branches::*;
use crate::buffers::*;
use crate::commits::*;
use crate::decision::*;
use crate::domains::*;
use crate::effects::*;
use crate::error::Error;
use crate::flows::*;
use crate::grants::*;
use crate::limits::Validate;
use crate::messages::*;
use crate::owners::*;
use crate::params::Empty;
use crate::queues::*;
use crate::releases::*;
use crate::rounds::*;
use crate::state::*;
use crate::supervision::*;
use crate::text::Text;
use crate::traces::*;

/// Parameters that know their method and its result.
pub trait Method: Serialize {
    const NAME: &'static str;
    type Output: DeserializeOwned + 'static;
}

macro_rules! methods {
    ($(
        $(#[$meta:meta])*
        $group:ident($requests:ident) { $($name:literal => $params:ident -> $output:ty,)* }
    )*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum Request { $($group($requests),)* }

        pub const METHOD_NAMES: &[&str] = &[$($($name,)*)*];

        impl Request {
            /// `Ok(None)` if there is no such method.
            pub(crate) fn read<'de, D: Deserializer<'de>>(method: &str, params: D) -> Result<Option<Self>, D::Error> {
                Ok(Some(match method {
                    $($($name => Self::$group($params::deserialize(params)?.into()),)*)*
                    _ => return Ok(None),
                }))
            }
        }

        impl Validate for Request {
            fn validate(&self) -> Result<(), Error> {
                match self { $($(Self::$group($requests::$params(params)) => params.validate(),)*)* }
            }
        }

        $(
            // Boxed, because a request is moved a dozen times on its way to its domain.
            $(#[$meta])*
            #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
            #[serde(untagged)]
            pub enum $requests { $($params(Box<$params>),)* }

            impl $requests {
                pub fn method(&self) -> &'static str {
                    match self { $(Self::$params(_) => $name,)* }
                }
            }

            $(
                impl Method for $params {
                    const NAME: &'static str = $name;
                    type Output = $output;
                }

                impl From<$params> for $requests {
                    fn from(params: $params) -> Self {
                        Self::$params(Box::new(params))
                    }
                }
            )*
        )*
    };
}

/// As `methods`, and gives every request of the last group a `domain()`.
macro_rules! protocol {
    (daemon { $($daemon:tt)* } domain { $($name:literal => $params:ident -> $output:ty,)* }) => {
        methods! {
            /// Answered by the daemon's control thread.
            Daemon(DaemonRequest) { $($daemon)* }
            /// Answered by the domains of its parts together.
            Across(AcrossRequest) { "commit.across" => CommitAcross -> DecisionAcross, }
            /// Answered by the domain that it names.
            Domain(DomainRequest) { $($name => $params -> $output,)* }
        }

        impl DomainRequest {
            pub fn domain(&self) -> &Text {
                match self { $(Self::$params(params) => &params.domain,)* }
            }

            pub(crate) fn domain_mut(&mut self) -> &mut Text {
                match self { $(Self::$params(params) => &mut params.domain,)* }
            }
        }
    };
}

protocol! {
    daemon {
        "daemon.status" => DaemonStatus -> Status,
        "daemon.config" => DaemonConfig -> ConfigInEffect,
        "daemon.quota" => DaemonQuota -> Quotas,
        "daemon.quotas" => DaemonQuotas -> AllQuotas,
        "daemon.etcd" => DaemonEtcd -> EtcdStatus,
        "daemon.backup" => DaemonBackup -> Empty,
        "domain.create" => DomainCreate -> Created,
        "domain.find" => DomainFind -> DomainFound,
        "domain.list" => DomainList -> Domains,
        "domain.delete" => DomainDelete -> Empty,
        "domain.backup" => DomainBackup -> Empty,
        "domain.restore" => DomainRestore -> Empty,
        "domain.lead" => DomainLead -> Empty,
        "buffer.lease" => BufferLease -> Leased,
        "buffer.release" => BufferRelease -> Empty,
        "buffer.launch" => BufferLaunch -> Launched,
        "buffer.status" => BufferStatus -> BufferInfo,
        "buffer.usage" => BufferUsage -> BufferTotals,
        "flow.register" => FlowRegister -> FlowInfo,
        "flow.move" => FlowMove -> FlowInfo,
        "flow.release" => FlowRelease -> Empty,
        "flow.list" => FlowList -> Flows,
        "flow.supervise" => FlowSupervise -> Supervision,
        "flow.promote" => FlowPromote -> FlowInfo,
        "flow.fence" => FlowFence -> Empty,
        "flow.restart" => FlowRestart -> Restarted,
        "flow.progress" => FlowProgress -> Empty,
        "topology.get" => TopologyGet -> Topology,
    }
    domain {
        "domain.grant" => DomainGrant -> GrantInfo,
        "domain.grants" => DomainGrants -> Grants,
        "owner.acquire" => OwnerAcquire -> Acquired,
        "owner.renew" => OwnerRenew -> Empty,
        "owner.release" => OwnerRelease -> Empty,
        "owner.list" => OwnerList -> Owners,
        "state.get" => StateGet -> Entries,
        "state.scan" => StateScan -> Scanned,
        "state.watch" => StateWatch -> Changes,
        "commit.propose" => CommitPropose -> Decision,
        "commit.query" => CommitQuery -> KeyStatus,
        "commit.abort" => CommitAbort -> KeyStatus,
        "commit.list" => CommitList -> Commits,
        "epoch.retire" => EpochRetire -> Empty,
        "branch.begin" => BranchBegin -> Begun,
        "branch.find" => BranchFind -> BranchFound,
        "branch.get" => BranchGet -> BranchEntries,
        "branch.scan" => BranchScan -> BranchScanned,
        "branch.write" => BranchWrite -> Empty,
        "branch.prepare" => BranchPrepare -> Empty,
        "branch.commit" => BranchCommit -> Decision,
        "branch.abort" => BranchAbort -> Empty,
        "branch.status" => BranchStatus -> BranchInfo,
        "branch.watch" => BranchWatch -> BranchEvents,
        "effect.claim" => EffectClaim -> Claims,
        "effect.extend" => EffectExtend -> Empty,
        "effect.settle" => EffectSettle -> Empty,
        "effect.list" => EffectList -> Effects,
        "effect.resolve" => EffectResolve -> Empty,
        "effect.report" => EffectReport -> Empty,
        "effect.get" => EffectGet -> EffectInfo,
        "effect.cancel" => EffectCancel -> Empty,
        "queue.limit" => QueueLimit -> Empty,
        "queue.schedule" => QueueSchedule -> Scheduled,
        "queue.unschedule" => QueueUnschedule -> Empty,
        "queue.list" => QueueList -> Queues,
        "buffer.attach" => BufferAttach -> Empty,
        "blob.store" => BlobStore -> Blob,
        "blob.open" => BlobOpen -> BlobOpened,
        "message.open" => MessageOpen -> EventOpened,
        "message.send" => MessageSend -> MessageSent,
        "message.receive" => MessageReceive -> Mail,
        "message.ack" => MessageAck -> Empty,
        "message.status" => MessageStatus -> EventInfo,
        "round.open" => RoundOpen -> RoundOpened,
        "round.submit" => RoundSubmit -> Submitted,
        "round.status" => RoundStatus -> RoundInfo,
        "round.cancel" => RoundCancel -> Empty,
        "round.evidence" => RoundEvidence -> Evidence,
        "round.split" => RoundSplit -> Split,
        "release.canary" => ReleaseCanary -> ReleaseInfo,
        "release.promote" => ReleasePromote -> ReleaseInfo,
        "release.rollback" => ReleaseRollback -> ReleaseInfo,
        "release.report" => ReleaseReport -> ReleaseInfo,
        "release.status" => ReleaseStatus -> ReleaseInfo,
        "release.history" => ReleaseHistory -> ReleaseEvents,
        "trace.start" => TraceStart -> TraceStarted,
        "trace.stop" => TraceStop -> Empty,
        "trace.read" => TraceRead -> TraceEvents,
    }
}

impl Request {
    /// Shows `visit` each domain and flow that it names.
    pub fn visit_names(&mut self, mut visit: impl FnMut(&mut Text)) {
        use {DaemonRequest as D, DomainRequest as R};
        match self {
            Self::Daemon(request) => match request {
                D::DomainCreate(params) => visit(&mut params.domain),
                D::DomainFind(params) => visit(&mut params.domain),
                D::DomainDelete(params) => visit(&mut params.domain),
                D::DomainBackup(params) => visit(&mut params.domain),
                D::DomainRestore(params) => {
                    params.from.iter_mut().chain([&mut params.domain]).for_each(visit)
                }
                D::DomainLead(params) => visit(&mut params.domain),
                D::FlowRegister(params) => params.near.iter_mut().chain([&mut params.flow]).for_each(visit),
                D::FlowMove(params) => params.near.iter_mut().chain([&mut params.flow]).for_each(visit),
                D::FlowRelease(params) => visit(&mut params.flow),
                D::FlowSupervise(params) => params.flows.iter_mut().map(|it| &mut it.flow).for_each(visit),
                D::FlowPromote(params) => visit(&mut params.flow),
                D::FlowFence(params) => visit(&mut params.flow),
                D::FlowRestart(params) => visit(&mut params.flow),
                _ => {}
            },
            Self::Across(AcrossRequest::CommitAcross(params)) => {
                params.parts.iter_mut().for_each(|part| visit(&mut part.domain));
            }
            Self::Domain(request) => {
                visit(request.domain_mut());
                match request {
                    R::MessageOpen(params) => params.flow.iter_mut().for_each(visit),
                    R::MessageSend(params) => visit(&mut params.to),
                    R::MessageReceive(params) => visit(&mut params.flow),
                    R::RoundOpen(params) => {
                        params.flow.iter_mut().chain(&mut params.policy.sources).for_each(visit);
                    }
                    R::RoundSubmit(params) => visit(&mut params.flow),
                    _ => {}
                }
            }
        }
    }
}

macro_rules! replies {
    ($($(#[$meta:meta])* $output:ident $(with $items:ident)?,)* + boxed { $($large:ident),* }) => {
        /// The result of any method.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
        #[serde(untagged)]
        pub enum Reply { $($(#[$meta])* $output($output),)* $($large(Box<$large>),)* }

        impl Reply {
            /// The length of its list, if it has one: what it costs to keep for a slow reader.
            #[inline]
            pub fn items(&self) -> usize {
                match self { $(Self::$output(_result) => 0 $(+ _result.$items.len())?,)* $(Self::$large(_) => 0,)* }
            }
        }

        $(impl From<$output> for Reply {
            fn from(result: $output) -> Self {
                Self::$output(result)
            }
        })*

        $(impl From<$large> for Reply {
            fn from(result: $large) -> Self {
                Self::$large(Box::new(result))
            }
        })*
    };
}

replies! {
    Empty,
    Status,
    ConfigInEffect,
    Quotas,
    AllQuotas with users,
    Grants with grants,
    EtcdStatus,
    Flows with flows,
    Supervision with flows,
    Restarted,
    Topology,
    Created,
    DomainFound,
    Domains with domains,
    Acquired,
    Owners with owners,
    Entries with entries,
    Scanned with entries,
    Changes with changes,
    #[serde(serialize_with = "Decision::serialize_with_retry")]
    Decision,
    DecisionAcross,
    KeyStatus,
    Commits with commits,
    Begun with entries,
    BranchEntries with entries,
    BranchScanned with entries,
    BranchFound,
    BranchInfo,
    BranchEvents with events,
    Claims with effects,
    Effects with effects,
    Scheduled,
    Queues with schedules,
    Launched,
    BufferInfo,
    BufferTotals,
    Blob,
    BlobOpened,
    EventOpened,
    MessageSent,
    Mail with messages,
    EventInfo,
    RoundOpened with entries,
    Submitted,
    RoundInfo with writes,
    Evidence,
    Split with shards,
    ReleaseEvents with events,
    TraceStarted,
    TraceEvents with events,
    // Every answer is moved several times, at the size of the largest.
    + boxed { EffectInfo, FlowInfo, GrantInfo, Leased, ReleaseInfo }
}

impl Reply {
    /// The size of the values in its list.
    pub fn value_bytes(&self) -> usize {
        fn sum<T>(items: &[T], value: impl Fn(&T) -> Option<&crate::value::Value>) -> usize {
            items.iter().filter_map(value).map(crate::value::Value::size).sum()
        }
        match self {
            Self::Entries(Entries { entries, .. })
            | Self::Scanned(Scanned { entries, .. })
            | Self::Changes(Changes { changes: entries, .. })
            | Self::RoundOpened(RoundOpened { entries, .. }) => sum(entries, |entry| entry.value.as_ref()),
            Self::Begun(Begun { entries, .. })
            | Self::BranchEntries(BranchEntries { entries })
            | Self::BranchScanned(BranchScanned { entries, .. }) => {
                sum(entries, |entry| entry.value.as_ref())
            }
            Self::Claims(Claims { effects }) => sum(effects, |effect| Some(&effect.payload)),
            Self::Effects(Effects { effects, .. }) => effects.iter().map(EffectInfo::value_bytes).sum(),
            Self::EffectInfo(effect) => effect.value_bytes(),
            Self::Mail(Mail { messages }) => sum(messages, |message| message.body.as_ref()),
            Self::Split(Split { shards, .. }) => sum(shards, |shard| Some(shard)),
            _ => 0,
        }
    }
}

/// What the daemon says to a request.
pub type Answer = Result<Reply, Error>;
