//! etcd as a shard's replica shows it: one log for each domain, which only its latest leader may add to.
//!
//! A leader that is replaced hears of that only when its next exchange fails.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use protocol::ErrorKind::Unavailable;
use shard::{ReplicaEvent, ReplicatedLog, ReplyTo};
use smpdc_core::{DomainSettings, DurableState, Exchange, LogQuery, Pressure};

#[derive(Clone, Copy)]
struct Lead {
    host: usize,
    term: u64,
}

/// The exchanges on their way to etcd.
#[derive(Clone, Default)]
struct Queue(Arc<Mutex<Vec<(Lead, Exchange)>>>);

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Vec<(Lead, Exchange)>> {
        self.0.lock().expect("a panic ends the simulation")
    }
}

struct Log(Lead, Queue);

impl ReplicatedLog for Log {
    fn exchange(&self, exchange: Exchange) {
        self.1.lock().push((self.0, exchange));
    }

    fn list_commits(&self, _: LogQuery, _: ReplyTo) {
        unreachable!("no client lists commits")
    }
}

/// One replicated domain.
#[derive(Default)]
pub struct EtcdLog {
    batches: Vec<Vec<u8>>,
    image: Vec<Vec<u8>>,
    /// Of its last record.
    pub index: u64,
    pub term: u64,
    /// The term in which each host believes that it leads.
    pub believers: BTreeMap<usize, u64>,
    queue: Queue,
}

/// For the domain on a host.
pub type News = Vec<(usize, ReplicaEvent)>;

impl EtcdLog {
    pub fn leader(&self) -> Option<usize> {
        self.believers.iter().find(|(_, term)| **term == self.term).map(|(host, _)| *host)
    }

    pub fn has_work(&self) -> bool {
        self.leader().is_none() || !self.queue.lock().is_empty()
    }

    pub fn elect(&mut self, host: usize, settings: &DomainSettings, random: &mut Rng) -> News {
        let mut news = self.depose(host);
        self.term += 1;
        self.believers.insert(host, self.term);
        let mut durable = Box::new(DurableState::new(settings.clone()));
        self.image.iter().try_for_each(|chunk| durable.restore(chunk)).expect("the core reads what it wrote");
        durable.log_starts_above(0);
        self.batches
            .iter()
            .try_for_each(|batch| durable.replay(batch))
            .expect("the core reads what it wrote");
        let log = Box::new(Log(Lead { host, term: self.term }, self.queue.clone()));
        news.push((
            host,
            ReplicaEvent::Lead {
                durable,
                log,
                pressure: pressure(random),
                host: format!("host-{host}").into(),
            },
        ));
        news
    }

    /// Serves one exchange. With `loses_answer`, its leader cannot tell what became of it.
    pub fn serve(&mut self, loses_answer: bool, random: &mut Rng) -> Option<News> {
        let position = random.choice(0..self.queue.lock().len())?;
        let (Lead { host, term }, Exchange { batch, image }) = self.queue.lock().remove(position);
        let batch = batch.map(|(batch, _)| batch);
        if let Some(batch) = batch.as_ref().filter(|_| term == self.term) {
            self.batches.push(batch.records.clone());
            self.index = batch.last_index;
        }
        if let Some(image) = image.filter(|_| term == self.term) {
            self.image.clear();
            let Ok(()) = image.encode::<Infallible>(1 << 16, |chunk| {
                self.image.push(chunk.into());
                Ok(())
            });
        }
        Some(match self.believers.get(&host) {
            believed if believed != Some(&term) => News::new(),
            _ if loses_answer || term != self.term => self.depose(host),
            _ => {
                vec![(host, ReplicaEvent::Pressure(pressure(random))), (host, ReplicaEvent::Confirmed(batch))]
            }
        })
    }

    fn depose(&mut self, host: usize) -> News {
        let follow = |_| {
            (
                host,
                ReplicaEvent::Follow { refusal: Unavailable.because("it follows"), index: 0, grantees: None },
            )
        };
        self.believers.remove(&host).map(follow).into_iter().collect()
    }
}

fn pressure(random: &mut Rng) -> Pressure {
    let batch_bytes = 1 << random.u32(8..20);
    Pressure {
        shortage: None,
        wants_image: random.u8(..16) == 0,
        is_log_full: false,
        batch_bytes,
        memory_bytes_max: u64::MAX,
    }
}
