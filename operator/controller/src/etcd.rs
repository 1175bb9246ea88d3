//! The control plane's [`Store`], on calls that etcd 3.4 to 3.6 all have.
//!
//! `PREFIX/term` has the newest leader's term, and a write succeeds only under it. `PREFIX/jobs/UID`
//! has a job's record, gzipped, since etcd takes only 1.5 MiB at a time.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, Error, GetOptions, Identity, KvClient,
    TlsOptions, Txn, TxnOp,
};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use parking_lot::Mutex;
use shoal_control::{Store, StoreError, Stored};

use crate::certificates::{Credentials, Source};
use crate::metrics::Metrics;

const TIMEOUT: Duration = Duration::from_secs(3);
/// Keys listed in one request, which keeps its answer far below gRPC's 4 MiB.
const PAGE: i64 = 1000;
/// Far more than the largest job's record. What fits in etcd could unpack to over a gigabyte.
const RECORD_BYTES: u64 = 128 << 20;
const RENEW_EVERY: Duration = Duration::from_secs(5);

pub struct Etcd {
    endpoints: Vec<String>,
    link: Mutex<Link>,
    prefix: String,
    term_key: String,
    term: i64,
    /// etcd is known to have this leader's term.
    has_fenced: AtomicBool,
    metrics: Metrics,
}

/// A connection to one member.
#[derive(Clone)]
struct Link {
    client: KvClient,
    credentials: Option<Credentials>,
    /// Counts through the endpoints, round and round.
    turn: usize,
}

/// Connects lazily, so the operator starts, and explains the wait, while etcd is down.
async fn connect(
    endpoints: &[String],
    turn: usize,
    credentials: Option<Credentials>,
) -> anyhow::Result<Link> {
    // etcd hangs up on clients that ping more often than every 5 s.
    let mut options = ConnectOptions::new()
        .with_connect_timeout(TIMEOUT)
        .with_keep_alive(Duration::from_secs(6), TIMEOUT)
        .with_keep_alive_while_idle(false);
    if let Some(Credentials { authority, identity }) = &credentials {
        let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(authority));
        let own = identity.iter().map(|(certificate, key)| Identity::from_pem(certificate, key));
        options = options.with_tls(own.fold(tls, TlsOptions::identity));
    }
    let client = Client::connect([&endpoints[turn % endpoints.len()]], Some(options)).await;
    let client = client.context("bad endpoints or certificates for etcd")?.kv_client();
    Ok(Link { client, credentials, turn })
}

impl Etcd {
    pub async fn new(
        endpoints: &[String],
        source: &Source,
        prefix: &str,
        term: i64,
        metrics: Metrics,
    ) -> anyhow::Result<Self> {
        let credentials = source.credentials(None).await?;
        // A mistake in any endpoint shows now, and not once it is needed.
        for turn in 1..endpoints.len() {
            connect(endpoints, turn, credentials.clone()).await?;
        }
        Ok(Self {
            link: connect(endpoints, 0, credentials).await?.into(),
            endpoints: endpoints.into(),
            prefix: format!("{prefix}/jobs/"),
            term_key: format!("{prefix}/term"),
            has_fenced: false.into(),
            term,
            metrics,
        })
    }

    /// Connects afresh whenever the certificates change, for ever.
    pub async fn renew(&self, source: &Source) {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let Link { credentials: last, turn, .. } = self.link.lock().clone();
            let renew = async {
                let new = source.credentials(last.as_ref()).await?;
                if new != last {
                    *self.link.lock() = connect(&self.endpoints, turn, new).await?;
                    tracing::info!("renewed the certificate for etcd");
                }
                anyhow::Ok(())
            };
            if let Err(error) = renew.await {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot renew the certificate for etcd"
                );
            }
        }
    }

    fn client(&self) -> KvClient {
        self.link.lock().client.clone()
    }

    /// Connects afresh, to the next endpoint or through the Service, unless another call that
    /// failed in this `turn` has. A member that is cut off from its peers still answers pings, so
    /// its connection would last, and etcd-client's own balancer goes on choosing dead members.
    async fn move_on(&self, turn: usize) {
        let credentials = self.link.lock().credentials.clone();
        let Ok(next) = connect(&self.endpoints, turn + 1, credentials).await else { return };
        let mut link = self.link.lock();
        if link.turn == turn {
            *link = next;
        }
    }

    /// Shuts earlier leaders out, unless that is known to be done. It fails if a later one has come.
    async fn fence(&self) -> Result<(), StoreError> {
        while !self.has_fenced.load(Relaxed) {
            let found = self.call("load", self.client().get(&*self.term_key, None)).await?;
            let (term, version) = match found.kvs().first() {
                Some(pair) => (pair.value_str()?.parse()?, pair.mod_revision()),
                None => (0, 0),
            };
            if term > self.term {
                self.metrics.store_errors.inc();
                return Err(format!(
                    "etcd has the term {term} of a later leader, and this one's is {}",
                    self.term
                )
                .into());
            }
            let claim = Txn::new()
                .when([Compare::mod_revision(&*self.term_key, CompareOp::Equal, version)])
                .and_then([TxnOp::put(&*self.term_key, self.term.to_string(), None)]);
            if term == self.term || self.call("swap", self.client().txn(claim)).await?.succeeded() {
                self.has_fenced.store(true, Relaxed);
            }
        }
        Ok(())
    }

    /// Returns the new revision, or nothing if `condition` or the term did not hold.
    async fn write(
        &self,
        name: &str,
        condition: Option<Compare>,
        change: TxnOp,
    ) -> Result<Option<i64>, StoreError> {
        self.fence().await?;
        let leads = Compare::value(&*self.term_key, CompareOp::Equal, self.term.to_string());
        let write = Txn::new()
            .when(Vec::from_iter([leads].into_iter().chain(condition)))
            .and_then([change]);
        let answer = self.call(name, self.client().txn(write)).await?;
        // etcd may have been wiped, or have a later leader.
        self.has_fenced.fetch_and(answer.succeeded(), Relaxed);
        Ok(answer.header().map(|header| header.revision()).filter(|_| answer.succeeded()))
    }

    pub async fn remove(&self, uid: &str) -> Result<(), StoreError> {
        let removed = self.write("remove", None, TxnOp::delete(self.key(uid), None)).await?;
        removed.map(drop).ok_or("etcd has lost the term".into())
    }

    /// The jobs that have records.
    pub async fn uids(&self) -> Result<Vec<String>, StoreError> {
        let (mut uids, mut from) = (Vec::new(), self.prefix.clone());
        loop {
            let options =
                GetOptions::new().with_range(self.key("\x7f")).with_keys_only().with_limit(PAGE);
            let page = self.call("list", self.client().get(from, Some(options))).await?;
            let keys = page.kvs().iter().filter_map(|pair| pair.key_str().ok());
            uids.extend(keys.filter_map(|key| key.strip_prefix(&self.prefix)).map(String::from));
            match uids.last().filter(|_| page.more()) {
                Some(last) => from = self.key(last) + "\0",
                None => return Ok(uids),
            }
        }
    }

    fn key(&self, uid: &str) -> String {
        format!("{}{uid}", self.prefix)
    }

    async fn call<T>(
        &self,
        name: &str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, StoreError> {
        let _timer = self.metrics.store_seconds.with_label_values(&[name]).start_timer();
        let turn = self.link.lock().turn;
        let failure = match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(Error::GRpcStatus(status))) => format!("etcd: {}", status.message()),
            Ok(Err(error)) => format!("etcd: {error}"),
            Err(_) => "etcd did not answer in time".into(),
        };
        self.metrics.store_errors.inc();
        self.move_on(turn).await;
        Err(failure.into())
    }
}

#[async_trait]
impl Store for Etcd {
    async fn load(&self, uid: &str) -> Result<Option<Stored>, StoreError> {
        self.fence().await?;
        let answer = self.call("load", self.client().get(self.key(uid), None)).await?;
        let Some(pair) = answer.kvs().first() else { return Ok(None) };
        let bytes = unpacked(pair.value(), RECORD_BYTES)?;
        Ok(Some(Stored { bytes, version: pair.mod_revision() }))
    }

    async fn swap(
        &self,
        uid: &str,
        version: i64,
        bytes: Vec<u8>,
    ) -> Result<Option<i64>, StoreError> {
        // An absent key compares as revision 0.
        let is_unchanged = Compare::mod_revision(self.key(uid), CompareOp::Equal, version);
        self.write("swap", Some(is_unchanged), TxnOp::put(self.key(uid), packed(&bytes)?, None))
            .await
    }
}

fn packed(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let level = if bytes.len() < 1 << 20 { Compression::fast() } else { Compression::new(3) };
    let mut packed = GzEncoder::new(Vec::new(), level);
    packed.write_all(bytes).and_then(|()| packed.finish())
}

fn unpacked(packed: &[u8], most: u64) -> Result<Vec<u8>, StoreError> {
    let mut bytes = Vec::new();
    let len = GzDecoder::new(packed).take(most + 1).read_to_end(&mut bytes)?;
    if len as u64 > most {
        Err(format!("the record has over {most} bytes").into())
    } else {
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use shoal_core::{Contact, Gang, Member, MemoryAddress, WorkerId, limits, mix};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn each_failed_call_leads_to_a_new_connection_to_the_next_member() {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let members = [bind().await, bind().await];
        let urls = members.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
        let etcd = Etcd::new(&urls, &Source::None, "", 1, Metrics::new().unwrap()).await.unwrap();
        // The first member keeps its connection open and says nothing. Later ones hang up.
        let mut open = Vec::new();
        for turn in 0..3 {
            let accept = async {
                let called = tokio::time::timeout(TIMEOUT, members[turn % 2].accept()).await;
                let connection = called.expect("it is this member's turn").unwrap();
                open.extend((turn == 0).then_some(connection));
            };
            assert!(tokio::join!(etcd.uids(), accept).0.is_err());
        }
    }

    #[test]
    fn a_record_is_unpacked_only_up_to_the_limit() {
        let packed = packed(&[0; 1000]).unwrap();
        assert_eq!(unpacked(&packed, 1000).unwrap(), [0; 1000]);
        assert!(unpacked(&packed, 999).unwrap_err().to_string().contains("over 999 bytes"));
    }

    #[test]
    fn the_record_of_the_largest_job_fits_in_one_request() {
        let mut record = shoal_control::Record::default();
        let member = |number: u64| {
            let (pod, luck) = (number / 2, mix(number + 1));
            let address = (((mix(pod) as u32 >> 8) | 10 << 24).to_be_bytes(), luck as u16).into();
            let memory = MemoryAddress { host: mix(!pod), pid: 9, fd: 9 };
            let pod = format!("{}-{pod}-{:05x}", "a".repeat(50), mix(pod) >> 44);
            Member { id: WorkerId(mix(luck)), pod, contact: Contact { address, memory } }
        };
        let (orders, members) =
            (&mut record.orders, Vec::from_iter((0..limits::WORKERS.into()).map(member)));
        orders.holders = members.iter().map(|it| (it.id, it.pod.clone())).collect();
        orders.dismissed = members.iter().map(|it| it.pod.clone()).collect();
        orders.gang =
            Some(Gang { pods: orders.dismissed.clone(), master: members[0].contact.address });
        orders.membership.members = members;
        let size = packed(&record.encode()).unwrap().len();
        assert!(size < 1450 << 10, "{size}");
    }
}
