//! Getting cores for this process, or for one of its threads.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::{fs, io};

use protocol::TopologyGet;
use protocol::client::Error;
use protocol::{
    CardTexts, FlowInfo, FlowList, FlowMove, FlowProgress, FlowRegister, FlowRelease, Prefer, Text,
};

use crate::daemon::Client;
use crate::openmp;
use crate::paths::{CARD_FILES, SIGNATURE_FILE, find_card};

/// A flow to register. The default is one core, anywhere. A plain name converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Flow(FlowRegister);

impl Flow {
    pub fn new(name: impl Into<Text>) -> Self {
        Self(FlowRegister { flow: name.into(), ..FlowRegister::default() })
    }

    pub fn name(&self) -> &str {
        &self.0.flow
    }

    /// Physical cores, each with all of its hardware threads.
    pub fn cores(self, cores: usize) -> Self {
        Self(FlowRegister { cores: Some(cores), ..self.0 })
    }

    /// Keeps every other flow off its cores.
    pub fn exclusive(self, exclusive: bool) -> Self {
        Self(FlowRegister { exclusive, ..self.0 })
    }

    pub fn near(self, flow: impl Into<Text>) -> Self {
        Self(FlowRegister { near: Some(flow.into()), ..self.0 })
    }

    /// Places it near the GPU with this UUID or PCI address.
    pub fn gpu(self, gpu: impl Into<Text>) -> Self {
        Self(FlowRegister { gpu: Some(gpu.into()), ..self.0 })
    }

    pub fn prefer(self, prefer: Prefer) -> Self {
        Self(FlowRegister { prefer, ..self.0 })
    }

    /// Takes the name even while another process of this user holds it.
    pub fn takeover(self, takeover: bool) -> Self {
        Self(FlowRegister { takeover, ..self.0 })
    }

    /// Runs under signed cards, which give its cores and GPU. Its commits then carry their fingerprint.
    pub fn cards(self, cards: Cards) -> Self {
        Self(FlowRegister { cards: Some(Box::new(cards.0)), ..self.0 })
    }
}

/// A pipeline card, a parameter card, an environment lock and their signature.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cards(CardTexts);

impl Cards {
    /// From their texts, in YAML or JSON.
    pub fn new(
        pipeline: impl Into<String>,
        params: impl Into<String>,
        env: impl Into<String>,
        signature: impl Into<String>,
    ) -> Self {
        let [pipeline, params, env, signature] =
            [pipeline.into(), params.into(), env.into(), signature.into()];
        Self(CardTexts { pipeline, params, env, signature, ..CardTexts::default() })
    }

    /// From a folder that `smpdc card init` or `smpdc card archive` has laid out.
    pub fn read(folder: impl AsRef<Path>) -> io::Result<Self> {
        let folder = folder.as_ref();
        let read = |names: &[&str]| -> io::Result<Option<String>> {
            let named = |path: PathBuf| {
                fs::read_to_string(&path)
                    .map_err(|cause| io::Error::new(cause.kind(), format!("{path:?}: {cause}")))
            };
            find_card(folder, names)?.map(named).transpose()
        };
        let require = |names: &[&str]| {
            read(names)?.ok_or_else(|| {
                io::Error::new(io::ErrorKind::NotFound, format!("{folder:?} has no {}", names[0]))
            })
        };
        let [pipeline, params, env, r#override] = CARD_FILES;
        let cards =
            Self::new(require(pipeline)?, require(params)?, require(env)?, require(&[SIGNATURE_FILE])?);
        Ok(Self(CardTexts { r#override: read(r#override)?, ..cards.0 }))
    }

    /// The text of an override, which the signature must cover.
    pub fn with_override(self, text: impl Into<String>) -> Self {
        Self(CardTexts { r#override: Some(text.into()), ..self.0 })
    }

    /// States a library of the lock that this program has and the system does not, such as `onnxruntime-1.20.1`.
    pub fn library(mut self, name_and_version: impl Into<Text>) -> Self {
        self.0.libraries.push(name_and_version.into());
        self
    }
}

/// Where a running flow should go. The default is to as many other cores nearby.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Destination(FlowMove);

impl Destination {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn cores(self, cores: usize) -> Self {
        Self(FlowMove { cores: Some(cores), ..self.0 })
    }

    /// Chooses among the cores of these CPUs, and by default takes them all.
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self(FlowMove { cpus: Some(cpus.into_iter().collect()), ..self.0 })
    }

    pub fn near(self, flow: impl Into<Text>) -> Self {
        Self(FlowMove { near: Some(flow.into()), ..self.0 })
    }

    pub fn gpu(self, gpu: impl Into<Text>) -> Self {
        Self(FlowMove { gpu: Some(gpu.into()), ..self.0 })
    }

    pub fn prefer(self, prefer: Prefer) -> Self {
        Self(FlowMove { prefer: Some(prefer), ..self.0 })
    }
}

/// The flow of one thread. Dropping it releases the flow, and so it stays on that thread.
#[derive(Debug)]
#[must_use = "dropping it unpins the thread"]
pub struct PinnedThread {
    client: Client,
    info: FlowInfo,
    on_its_thread: PhantomData<*const ()>,
}

impl PinnedThread {
    /// The flow as it was registered.
    pub fn info(&self) -> &FlowInfo {
        &self.info
    }
}

impl Drop for PinnedThread {
    fn drop(&mut self) {
        // The generation spares whoever has taken the name over since.
        let (flow, generation) = (self.info.flow.clone(), Some(self.info.generation));
        self.client.notify(FlowRelease { flow, generation });
    }
}

impl Client {
    /// Pins every thread of this process, until it ends or the flow is released.
    pub fn register_flow(&self, flow: impl Into<Flow>) -> Result<FlowInfo, Error> {
        openmp::check()?;
        self.call(flow.into().0).map_err(openmp::explain)
    }

    /// Pins the calling thread alone.
    pub fn pin_thread(&self, flow: impl Into<Flow>) -> Result<PinnedThread, Error> {
        let tid = Some(nix::unistd::gettid().as_raw().unsigned_abs());
        let info = self.register_flow(Flow(FlowRegister { tid, ..flow.into().0 }))?;
        Ok(PinnedThread { client: self.clone(), info, on_its_thread: PhantomData })
    }

    /// Moves one of this user's flows while it runs. Its memory stays where it is.
    pub fn move_flow(&self, name: impl Into<Text>, to: Destination) -> Result<FlowInfo, Error> {
        self.call_once(FlowMove { flow: name.into(), ..to.0 })
    }

    pub fn release_flow(&self, name: impl Into<Text>) -> Result<(), Error> {
        self.call_once(FlowRelease { flow: name.into(), generation: None }).map(drop)
    }

    /// Says that this process is getting on, so that `hang_after` starts anew. A commit says the same.
    pub fn progress(&self) -> Result<(), Error> {
        self.call(FlowProgress {}).map(drop)
    }

    /// Every user's flows, by name.
    pub fn flows(&self) -> Result<Vec<FlowInfo>, Error> {
        Ok(self.call(FlowList {})?.flows)
    }

    /// The machine, as `smpdc topology --json` prints it.
    pub fn topology(&self) -> Result<serde_json::Value, Error> {
        Ok(self.call(TopologyGet {})?.tree)
    }
}
