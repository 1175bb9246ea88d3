//! The control plane's [`Store`], on calls that etcd 3.4 to 3.6 all have.

use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, Error, GetOptions, KvClient, Txn, TxnOp,
};
use shoal_control::{Store, StoreError, Stored};

use crate::metrics::Metrics;

const TIMEOUT: Duration = Duration::from_secs(3);
/// Keys listed in one request, which keeps its answer far below gRPC's 4 MiB.
const PAGE: i64 = 1000;

pub struct Etcd {
    client: KvClient,
    prefix: String,
    metrics: Metrics,
}

impl Etcd {
    /// Connects lazily, so the operator starts, and explains the wait, while etcd is down.
    pub async fn connect(
        endpoints: &[String],
        prefix: &str,
        metrics: Metrics,
    ) -> anyhow::Result<Self> {
        // etcd hangs up on clients that ping more often than every 5 s.
        let options = ConnectOptions::new()
            .with_connect_timeout(TIMEOUT)
            .with_keep_alive(Duration::from_secs(6), TIMEOUT)
            .with_keep_alive_while_idle(false);
        let client =
            Client::connect(endpoints, Some(options)).await.context("bad etcd endpoints")?;
        Ok(Self { client: client.kv_client(), prefix: format!("{prefix}/jobs/"), metrics })
    }

    pub async fn remove(&self, uid: &str) -> Result<(), StoreError> {
        self.call("remove", self.client.clone().delete(self.key(uid), None)).await.map(drop)
    }

    /// The jobs that have records.
    pub async fn uids(&self) -> Result<Vec<String>, StoreError> {
        let (mut uids, mut from) = (Vec::new(), self.prefix.clone());
        loop {
            let options =
                GetOptions::new().with_range(self.key("\x7f")).with_keys_only().with_limit(PAGE);
            let page = self.call("list", self.client.clone().get(from, Some(options))).await?;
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
        let failure = match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(Error::GRpcStatus(status))) => format!("etcd: {}", status.message()),
            Ok(Err(error)) => format!("etcd: {error}"),
            Err(_) => "etcd did not answer in time".into(),
        };
        self.metrics.store_errors.inc();
        Err(failure.into())
    }
}

#[async_trait]
impl Store for Etcd {
    async fn load(&self, uid: &str) -> Result<Option<Stored>, StoreError> {
        let answer = self.call("load", self.client.clone().get(self.key(uid), None)).await?;
        Ok(answer
            .kvs()
            .first()
            .map(|pair| Stored { bytes: pair.value().into(), version: pair.mod_revision() }))
    }

    async fn swap(
        &self,
        uid: &str,
        version: i64,
        bytes: Vec<u8>,
    ) -> Result<Option<i64>, StoreError> {
        // An absent key compares as revision 0.
        let swap = Txn::new()
            .when([Compare::mod_revision(self.key(uid), CompareOp::Equal, version)])
            .and_then([TxnOp::put(self.key(uid), bytes, None)]);
        let answer = self.call("swap", self.client.clone().txn(swap)).await?;
        Ok(answer.header().map(|header| header.revision()).filter(|_| answer.succeeded()))
    }
}
