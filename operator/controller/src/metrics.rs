//! The operator's own metrics.

use std::sync::Arc;

use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntGauge, Registry, Result};
use shoal_control::ControlPlane;
use shoal_crds::TrainingJob;

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    leader: IntGauge,
    pub reconcile_seconds: HistogramVec,
    pub store_seconds: HistogramVec,
    pub store_errors: IntCounter,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        registry.register(Box::new(ProcessCollector::for_self()))?;
        let seconds = |name, help, label| {
            let buckets = prometheus::exponential_buckets(0.0005, 2.0, 15)?;
            add(
                &registry,
                HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets), &[label])?,
            )
        };
        Ok(Self {
            reconcile_seconds: seconds(
                "shoal_reconcile_seconds",
                "Time to reconcile a job",
                "result",
            )?,
            store_seconds: seconds("shoal_store_seconds", "Time for a call to etcd", "call")?,
            store_errors: add(
                &registry,
                IntCounter::new("shoal_store_errors_total", "Failed calls to etcd")?,
            )?,
            leader: add(&registry, IntGauge::new("shoal_leader", "1 on the replica that leads")?)?,
            registry,
        })
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    /// Only the leader has jobs.
    pub fn render(&self, led: Option<(Vec<Arc<TrainingJob>>, &ControlPlane)>) -> Result<String> {
        self.leader.set(led.is_some().into());
        let mut families = self.gather();
        families.extend(
            led.into_iter().flat_map(|(jobs, plane)| crate::job_metrics::gather(&jobs, plane)),
        );
        prometheus::TextEncoder::new().encode_to_string(&families)
    }
}

fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> Result<C> {
    registry.register(Box::new(collector.clone())).map(|()| collector)
}
