//! Prometheus metrics. A job's series are made afresh for each scrape, so they go when it does.
//!
//! A job is labelled `job_namespace` and `job_name`, since Prometheus gives `job` and `namespace`
//! to the scrape's target.

use std::sync::Arc;

use kube::ResourceExt;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, Opts, Registry, Result,
};
use shoal_control::ControlPlane;
use shoal_core::Figure;
use shoal_crds::{Phase, TrainingJob};

/// A figure, its name after `shoal_table_`, and its meaning. Microseconds are shown as seconds.
const TABLES: [(Figure, &str, &str); 14] = [
    (Figure::Rows, "rows", "Rows in the job's embedding tables"),
    (Figure::MemoryBytes, "memory_bytes", "Memory that all their copies take"),
    (Figure::DiskBytes, "disk_bytes", "Rows that have spilled to disk"),
    (Figure::Servers, "servers", "Servers that hold shards"),
    (Figure::Copies, "copies", "Copies of the shard that has the fewest"),
    (
        Figure::MovingShards,
        "moving_shards",
        "Copies of shards that have yet to reach their servers",
    ),
    (Figure::MovedShards, "moved_shards_total", "Copies of shards that have reached new servers"),
    (Figure::DeviceHits, "device_hits_total", "Rows found in a cache's device tier"),
    (Figure::HostHits, "host_hits_total", "Rows found in a cache's host tier"),
    (Figure::Misses, "misses_total", "Rows that lookups asked servers for"),
    (Figure::Swaps, "swaps_total", "Rows that moved between a cache's tiers"),
    (Figure::Lookups, "lookups_total", "Lookups"),
    (Figure::LookupMicros, "lookup_seconds_total", "Time in lookups"),
    (Figure::WaitMicros, "wait_seconds_total", "Time in which lookups waited for servers"),
];

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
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
            registry,
        })
    }

    pub fn render(&self, jobs: &[Arc<TrainingJob>], plane: &ControlPlane) -> Result<String> {
        let scrape = Registry::new();
        let labels = |more: &[&'static str]| [&["job_namespace", "job_name"], more].concat();
        let gauge =
            |name, help, more| add(&scrape, GaugeVec::new(Opts::new(name, help), &labels(more))?);
        let counter =
            |name, help| add(&scrape, CounterVec::new(Opts::new(name, help), &labels(&[]))?);
        let phase = gauge("shoal_job_phase", "1 for the phase that the job is in", &["phase"])?;
        let step = gauge("shoal_job_step", "The last final step", &[])?;
        let wanted = gauge("shoal_job_replicas", "Pods that the job asks for", &[])?;
        let ready = gauge("shoal_job_ready_workers", "Pods whose workers are at work", &[])?;
        let epoch = gauge("shoal_job_epoch", "The number of the current membership", &[])?;
        let standbys = gauge("shoal_job_ready_standbys", "Pods that wait to take a place", &[])?;
        let goodput = gauge("shoal_job_goodput", "The share of the time spent on kept steps", &[])?;
        let saved = gauge("shoal_job_checkpoint_step", "The last durable checkpoint's step", &[])?;
        let saved_at = gauge("shoal_job_checkpoint_timestamp_seconds", "When it was written", &[])?;
        let reported =
            gauge("shoal_job_metric", "A number that the program reported", &["metric"])?;
        let restarts =
            counter("shoal_job_restarts_total", "Program failures that the job went on from")?;
        let recoveries = counter("shoal_job_recoveries_total", "New groups formed after a loss")?;
        let lost = counter("shoal_job_lost_steps_total", "Steps that had to be done again")?;
        let iteration = gauge("shoal_fl_iteration", "Iterations that have succeeded", &[])?;
        let failed = counter("shoal_fl_failed_iterations_total", "Attempts that were made again")?;
        let updates = gauge("shoal_fl_updates", "Updates in the last iteration", &[])?;
        let late =
            gauge("shoal_fl_late_clients", "Clients that the round waits for, up to 20", &[])?;
        let epsilon = gauge("shoal_fl_epsilon", "The privacy budget that is spent", &[])?;
        let mut tables = Vec::new();
        for job in jobs {
            let (namespace, name) = (job.namespace().unwrap_or_default(), job.name_any());
            let (own, status) = ([&*namespace, &*name], job.status.clone().unwrap_or_default());
            for each in Phase::ALL {
                let value = f64::from(u8::from(each == status.phase));
                phase.with_label_values(&[own[0], own[1], &each.to_string()]).set(value);
            }
            wanted.with_label_values(&own).set(job.spec.workers.replicas.into());
            ready.with_label_values(&own).set(status.ready_workers.into());
            standbys.with_label_values(&own).set(status.ready_standbys.into());
            if let Some(rounds) = &status.rounds {
                iteration.with_label_values(&own).set(rounds.iteration as f64);
                failed.with_label_values(&own).inc_by(rounds.failed_iterations.max(0) as f64);
                updates.with_label_values(&own).set(rounds.updates.into());
                late.with_label_values(&own).set(rounds.late_clients.len() as f64);
                rounds.epsilon.inspect(|&spent| epsilon.with_label_values(&own).set(spent));
            }
            if let Some(last) = &status.last_checkpoint {
                saved.with_label_values(&own).set(last.step as f64);
                saved_at.with_label_values(&own).set(last.time.0.as_second() as f64);
            }
            restarts.with_label_values(&own).inc_by(status.restarts.max(0).into());
            recoveries.with_label_values(&own).inc_by(status.recoveries.max(0).into());
            lost.with_label_values(&own).inc_by(status.lost_steps.max(0) as f64);
            // The control plane's progress is up to two seconds fresher than the status.
            let live = job.uid().and_then(|uid| plane.job(&uid)?.view().ok());
            let live = live.filter(|view| !view.listening && !status.phase.is_final());
            if let Some(view) = &live {
                epoch.with_label_values(&own).set(view.epoch.0 as f64);
                if view.tables.figures[Figure::Copies] > 0 {
                    tables.push((own.map(String::from), view.tables.figures));
                }
            }
            if let Some(share) = live.as_ref().and_then(|view| view.goodput).or(status.goodput) {
                goodput.with_label_values(&own).set(share);
            }
            step.with_label_values(&own)
                .set(live.as_ref().map_or(status.step as f64, |view| view.step as f64));
            for (metric, &value) in live.as_ref().map_or(&status.metrics, |view| &view.metrics) {
                reported.with_label_values(&[own[0], own[1], metric]).set(value);
            }
        }
        for (figure, name, help) in TABLES {
            let options = Opts::new(format!("shoal_table_{name}"), help);
            let unit = if name.contains("seconds") { 1e-6 } else { 1.0 };
            let values = tables.iter().map(|(own, figures)| (own, figures[figure] as f64 * unit));
            if name.ends_with("_total") {
                let series = add(&scrape, CounterVec::new(options, &labels(&[]))?)?;
                values.for_each(|(own, value)| series.with_label_values(own).inc_by(value));
            } else {
                let series = add(&scrape, GaugeVec::new(options, &labels(&[]))?)?;
                values.for_each(|(own, value)| series.with_label_values(own).set(value));
            }
        }
        prometheus::TextEncoder::new()
            .encode_to_string(&[self.registry.gather(), scrape.gather()].concat())
    }
}

fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> Result<C> {
    registry.register(Box::new(collector.clone())).map(|()| collector)
}
