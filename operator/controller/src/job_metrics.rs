//! Jobs' series. They are made afresh for each scrape, so they go when their job does.
//!
//! A job is labelled `job_namespace`, `job_name` and `job_kind`, since Prometheus gives `job` and
//! `namespace` to the scrape's target.

#[cfg(test)]
mod reference;

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use shoal_control::{ControlPlane, View};
use shoal_core::Figure;
use shoal_crds::{Phase, TrainingJob, TrainingJobStatus};

/// A figure, its name after `shoal_table_`, and its meaning. Microseconds are shown as seconds.
const TABLES: [(Figure, &str, &str); 14] = [
    (
        Figure::Rows,
        "rows",
        "Rows in the job's embedding tables, with expired ones that are not yet freed",
    ),
    (Figure::MemoryBytes, "memory_bytes", "Memory that all copies of the rows take"),
    (Figure::DiskBytes, "disk_bytes", "Disk that all copies of spilled rows take"),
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
    (Figure::Lookups, "lookups_total", "Lookups that workers have made"),
    (Figure::LookupMicros, "lookup_seconds_total", "Time in lookups"),
    (Figure::WaitMicros, "wait_seconds_total", "Time in which lookups waited for servers"),
];

pub fn gather(jobs: &[Arc<TrainingJob>], plane: &ControlPlane) -> Vec<MetricFamily> {
    let mut families = BTreeMap::new();
    for job in jobs {
        let status = job.status.clone().unwrap_or_default();
        // The control plane's progress is up to two seconds fresher than the status.
        let live = job.uid().and_then(|uid| plane.job(&uid)?.view().ok());
        let live = live.filter(|view| !view.listening && !status.phase.is_final());
        let mut series = Series { families: &mut families, job };
        series.of_status(&status, live.as_ref());
        live.inspect(|view| series.of_view(view));
    }
    families.into_values().collect()
}

struct Series<'a> {
    families: &'a mut BTreeMap<String, MetricFamily>,
    job: &'a TrainingJob,
}

impl Series<'_> {
    fn of_status(&mut self, status: &TrainingJobStatus, live: Option<&View>) {
        for phase in Phase::ALL {
            let value = u8::from(phase == status.phase).into();
            self.labelled(
                "job_phase",
                "1 for the phase that the job is in",
                Some(("phase", &phase.to_string())),
                value,
            );
        }
        if let Some(what) = &status.waiting_for {
            self.labelled(
                "job_waiting",
                "1 for what holds the job up",
                Some(("waiting_for", what)),
                1.0,
            );
        }
        for (name, &value) in live.map_or(&status.metrics, |view| &view.metrics) {
            self.labelled(
                "job_metric",
                "A number that the program reported",
                Some(("metric", name)),
                value,
            );
        }
        let step = live.map_or(status.step as f64, |view| view.step as f64);
        self.add("job_step", "The last final step", step);
        self.add("job_replicas", "Pods that the job asks for", self.job.spec.workers.replicas);
        self.add("job_ready_workers", "Pods whose workers are at work", status.ready_workers);
        self.add("job_ready_standbys", "Pods that wait to take a place", status.ready_standbys);
        self.add(
            "job_restarts_total",
            "Program failures that the job went on from",
            status.restarts,
        );
        self.add("job_recoveries_total", "New groups formed after a loss", status.recoveries);
        self.add(
            "job_lost_steps_total",
            "Steps that had to be done again",
            status.lost_steps as f64,
        );
        if let Some(share) = live.and_then(|view| view.goodput).or(status.goodput) {
            self.add("job_goodput", "The share of the time spent on kept steps", share);
        }
        let last = status.last_checkpoint.as_ref();
        if let Some(last) = last {
            self.add("job_checkpoint_step", "The last durable checkpoint's step", last.step as f64);
            self.add(
                "job_checkpoint_timestamp_seconds",
                "When the last durable checkpoint was written",
                last.time.0.as_second() as f64,
            );
        }
        let since =
            [last.map(|it| &it.time), status.start_time.as_ref(), status.active_since.as_ref()];
        let is_unsaved =
            self.job.spec.storage.is_some() && step > last.map_or(0.0, |it| it.step as f64);
        if let Some(since) = since
            .into_iter()
            .flatten()
            .max()
            .filter(|_| is_unsaved && status.phase == Phase::Running)
        {
            let every = self.job.spec.checkpoint.clone().unwrap_or_default().every_seconds;
            let late = Timestamp::now().duration_since(since.0).as_secs_f64() - f64::from(every);
            self.add(
                "job_checkpoint_overdue_seconds",
                "How long ago the next checkpoint was due, while there are unsaved steps",
                late.max(0.0),
            );
        }
        if let Some(rounds) = &status.rounds {
            self.add("fl_iteration", "Iterations that have succeeded", rounds.iteration as f64);
            self.add(
                "fl_failed_iterations_total",
                "Attempts that were made again",
                rounds.failed_iterations as f64,
            );
            self.add("fl_updates", "Updates in the last iteration", rounds.updates);
            self.add(
                "fl_late_clients",
                "Clients that the round waits for, up to 20",
                rounds.late_clients.len() as f64,
            );
            rounds.epsilon.inspect(|&spent| {
                self.add("fl_epsilon", "The privacy budget that is spent", spent)
            });
        }
    }

    fn of_view(&mut self, view: &View) {
        self.add("job_epoch", "The number of the current membership", view.epoch.0 as f64);
        if let Some(pace) = view.pace {
            self.add(
                "job_collectives_share",
                "The ranks' mean share of the last 5 s or so in collective calls",
                pace.mean,
            );
            self.add(
                "job_slowest_rank",
                "The rank that spends least in collective calls, and so keeps the others waiting",
                pace.slowest_rank as f64,
            );
            self.add(
                "job_slowest_rank_collectives_share",
                "The slowest rank's share of time in collective calls",
                pace.least,
            );
        }
        if view.tables.figures[Figure::Copies] > 0 {
            let wanted = self.job.spec.embedding.as_ref().map_or(1, |it| it.copies.min(it.servers));
            self.add("table_wanted_copies", "The copies that each shard is to have", wanted);
            for (figure, name, help) in TABLES {
                let unit = if name.contains("seconds") { 1e-6 } else { 1.0 };
                self.add(&format!("table_{name}"), help, view.tables.figures[figure] as f64 * unit);
            }
        }
    }

    fn add(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.labelled(name, help, None, value.into());
    }

    fn labelled(&mut self, name: &str, help: &str, label: Option<(&str, &str)>, value: f64) {
        let (namespace, job) = (self.job.namespace().unwrap_or_default(), self.job.name_any());
        let own =
            [("job_kind", self.job.kind()), ("job_name", &job), ("job_namespace", &namespace)];
        let pair = |(name, value): (&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(own.into_iter().chain(label).map(pair).collect());
        let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        let family = self.families.entry(name.into()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("shoal_{name}"));
            family.set_help(help.into());
            family.set_field_type(if name.ends_with("_total") {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            family
        });
        family.mut_metric().push(metric);
    }
}
