//! `flow.*` and `topology.get`.

use crate::error::Error;
use crate::error::ErrorKind::Invalid;
use crate::limits::{CARD_BYTES_MAX, Validate, check_count, check_label, check_size};
use crate::names::check_spelling;
use crate::supervision::Supervised;
use crate::text::Text;

words! {
    /// Which cores go first on a machine whose cores or caches differ.
    #[derive(Default)]
    Prefer {
        /// Fast cores and large caches.
        #[default]
        Fast,
        /// Slow cores and small caches.
        Efficient,
    };

    /// How a supervised command starts.
    Start {
        Holder,
        /// It gets the flow from `flow.promote`.
        Standby,
    };

    /// What keeps a flow on its cores.
    Enforcement {
        /// Its threads are pinned. Processes that are not flows may still run there.
        Affinity,
        /// A cgroup v2 cpuset partition: no other process may run there.
        Partition,
    };
}

params! {
    /// The texts of a flow's cards, in YAML or JSON.
    CardTexts { pipeline: String, params: String, env: String, signature: String } optional {
        r#override: Option<String>,
        /// What the caller has and the daemon cannot see, as `name-version`.
        libraries: Vec<Text>,
    };

    FlowRegister { flow: Text } optional {
        cores: Option<usize>,
        exclusive: bool,
        near: Option<Text>,
        gpu: Option<Text>,
        prefer: Prefer,
        tid: Option<u32>,
        takeover: bool,
        cards: Option<Box<CardTexts>>,
        /// The caller's parent is its keeper, and the keeper's parent supervises the flow.
        supervised: Option<Start>,
    };
    FlowMove { flow: Text } optional {
        cores: Option<usize>,
        cpus: Option<Vec<usize>>,
        near: Option<Text>,
        gpu: Option<Text>,
        prefer: Option<Prefer>,
    };
    FlowRelease { flow: Text } optional {
        /// Releases only this holder of the name.
        generation: Option<u64>,
    };
    FlowList {};
    TopologyGet {};
}

results! {
    /// A process, or one thread of it, and the cores that it holds.
    FlowInfo {
        /// As the caller would spell it.
        flow: Text,
        /// Rises whenever the name gets a new holder.
        generation: u64,
        uid: u32,
        /// As the daemon's pid namespace numbers it.
        pid: u32,
        /// As the flow's own process numbers it.
        tid: Option<u32>,
        cores: usize,
        cpus: Vec<usize>,
        numa_nodes: Vec<usize>,
        exclusive: bool,
        /// Whether another flow is on one of its cores.
        shared: bool,
        enforcement: Enforcement,
        /// Why an exclusive flow has no partition.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cards: Option<Box<FlowCards>>,
    };
    /// The cards that a flow runs under.
    FlowCards {
        fingerprint: Text,
        /// Who signed them, as the trusted keys name them, and with which key.
        signer: Text,
        key_id: Text,
        /// The composed settings. Only the reply to a registration has them.
        #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
        settings: serde_json::Map<String, serde_json::Value>,
    };
    Flows {
        flows: Vec<FlowInfo>,
        /// With those that have no process just now.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        supervised: Vec<Supervised>,
    };
}

/// The machine, as `smpdc topology --json` prints it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Topology {
    pub tree: serde_json::Value,
}

fn check_wishes(cores: Option<usize>, near: Option<&Text>, gpu: Option<&Text>) -> Result<(), Error> {
    if cores == Some(0) {
        return Err(Invalid.because("cores must be at least 1"));
    }
    near.into_iter().try_for_each(|flow| check_spelling("near", flow))?;
    gpu.into_iter().try_for_each(|gpu| check_label("gpu", gpu))
}

impl Validate for CardTexts {
    fn validate(&self) -> Result<(), Error> {
        let mut texts =
            [&self.pipeline, &self.params, &self.env, &self.signature].into_iter().chain(&self.r#override);
        texts.try_for_each(|text| check_size("a card", text.len(), CARD_BYTES_MAX, "bytes"))?;
        check_count("libraries", self.libraries.len())?;
        self.libraries.iter().try_for_each(|library| check_label("a library", library))
    }
}

impl Validate for FlowRegister {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("flow", &self.flow)?;
        self.cards.iter().try_for_each(|cards| cards.validate())?;
        if self.supervised.is_some() && self.tid.is_some() {
            return Err(Invalid.because("a supervised flow is a process, and not one thread"));
        }
        check_wishes(self.cores, self.near.as_ref(), self.gpu.as_ref())
    }
}

impl Validate for FlowMove {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("flow", &self.flow)?;
        if self.near.as_ref() == Some(&self.flow) {
            return Err(Invalid.because("near must name another flow"));
        }
        check_count("cpus", self.cpus.as_ref().map_or(0, Vec::len))?;
        if self.cpus.as_ref().is_some_and(Vec::is_empty) {
            return Err(Invalid.because("cpus must not be empty"));
        }
        check_wishes(self.cores, self.near.as_ref(), self.gpu.as_ref())
    }
}

impl Validate for FlowRelease {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("flow", &self.flow)
    }
}

impl Validate for FlowList {}

impl Validate for TopologyGet {}
