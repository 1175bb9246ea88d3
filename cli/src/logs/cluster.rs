//! Pods' logs, from their kubelets.

use std::collections::HashMap;
use std::time::Duration;

use futures::{AsyncBufReadExt, StreamExt, stream};
use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;
use kube::{Api, ResourceExt};
use shoal_plan::{Pod, PodState, names};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Arguments, Line};
use crate::site::explained;

/// The lines so far are sorted in memory, so the pods share this many.
const MOST_LINES: usize = 2_000_000;
const PODS_AT_ONCE: usize = 32;
/// A dead node's kubelet never answers.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Source {
    pod: String,
    container: String,
    seat: String,
    has_stopped: bool,
}

/// How far a pod's log has been shown.
#[derive(Default)]
struct Progress {
    last: Option<Timestamp>,
    is_open: bool,
    is_whole: bool,
}

enum News {
    Line(Line),
    /// With whether that was all that there will be.
    Closed(String, bool),
}

pub(super) fn show(arguments: &Arguments) -> anyhow::Result<()> {
    let site = &arguments.job.site;
    let job = site.job(&arguments.job.name)?;
    let sources = || {
        anyhow::Ok(Vec::from_iter(
            site.pods(&job)?
                .iter()
                .filter_map(source)
                .filter(|it| arguments.wants(&it.seat, &it.pod)),
        ))
    };
    let (first, mut progress) = (sources()?, HashMap::<_, Progress>::new());
    arguments.check_choice(&job, !first.is_empty())?;
    let each = arguments.tail.unwrap_or(usize::MAX).clamp(1, MOST_LINES / first.len().max(1));
    let params = LogParams { tail_lines: Some(each as i64), ..LogParams::default() };
    let (sender, mut news) = mpsc::unbounded_channel();
    site.on_cluster(async |pods: Api<k8s::Pod>| {
        let read = |it: &Source| read(pods.clone(), it.clone(), params.clone(), sender.clone());
        stream::iter(&first).for_each_concurrent(PODS_AT_ONCE, read).await;
    })?;
    let mut lines: Vec<_> = std::iter::from_fn(|| news.try_recv().ok())
        .filter_map(|it| note(&mut progress, it))
        .collect();
    lines.sort_by_key(|line| line.time);
    // Kubernetes forgets a pod's log with the pod.
    let failure = job.status.as_ref().and_then(|status| status.last_failure.as_ref());
    if let Some(failure) =
        failure.filter(|it| arguments.pod.is_none() && !progress.contains_key(&it.pod))
    {
        eprintln!("shoal: {failure}. That pod is gone");
        failure.log.iter().for_each(|line| eprintln!("shoal: | {line}"));
    } else if first.is_empty() && !arguments.follow {
        eprintln!("shoal: there is no log to show, since no pod has started or is left");
    }
    lines
        .drain(lines.len().saturating_sub(arguments.tail.unwrap_or(usize::MAX))..)
        .try_for_each(|line| arguments.print(&line))?;
    drop(lines);

    let mut is_over = !arguments.follow;
    while !is_over {
        let (has_ended, sources) = (arguments.has_ended(&job)?, sources()?);
        is_over = has_ended
            && sources.iter().all(|it| progress.get(&it.pod).is_some_and(|it| it.is_whole));
        site.on_cluster(async |pods: Api<k8s::Pod>| {
            for source in sources {
                let own = progress.entry(source.pod.clone()).or_default();
                if !own.is_whole && !std::mem::replace(&mut own.is_open, true) {
                    // The API takes whole seconds, and kube rounds to the nearest.
                    let params = LogParams {
                        follow: true,
                        since_time: own.last.map(|it| it - Duration::from_secs(1)),
                        ..<_>::default()
                    };
                    tokio::spawn(read(pods.clone(), source, params, sender.clone()));
                }
            }
            let pass_on = async {
                while let Some(news) = news.recv().await {
                    note(&mut progress, news).iter().try_for_each(|line| arguments.print(line))?;
                }
                std::io::Result::Ok(())
            };
            timeout(crate::LOOK_EVERY, pass_on).await.unwrap_or(Ok(()))
        })??;
    }
    Ok(())
}

fn source(pod: &k8s::Pod) -> Option<Source> {
    let seen = Pod::observe(pod)
        .filter(|it| it.node.is_some() && !matches!(it.state, PodState::Pending(_)))?;
    Some(Source {
        pod: pod.name_any(),
        container: pod.spec.as_ref()?.containers.first()?.name.clone(),
        seat: names::seat(seen.seat()),
        has_stopped: seen.state != PodState::Running || seen.doubted,
    })
}

fn note(progress: &mut HashMap<String, Progress>, news: News) -> Option<Line> {
    match news {
        News::Line(line) => {
            let own = progress.entry(line.pod.clone()).or_default();
            own.last = own.last.max(Some(line.time));
            Some(line)
        }
        News::Closed(pod, is_whole) => {
            let own = progress.entry(pod).or_default();
            (own.is_open, own.is_whole) = (false, is_whole);
            None
        }
    }
}

async fn read(
    pods: Api<k8s::Pod>,
    source: Source,
    params: LogParams,
    news: mpsc::UnboundedSender<News>,
) {
    let Source { pod, container, seat, has_stopped } = source;
    let shown = params.since_time.map(|it| it + Duration::from_secs(1));
    let params = LogParams { container: Some(container), timestamps: true, ..params };
    let read = async {
        let mut log =
            timeout(PATIENCE, pods.log_stream(&pod, &params)).await?.map_err(explained)?;
        let mut bytes = Vec::new();
        while log.read_until(b'\n', &mut bytes).await? > 0 {
            let whole = String::from_utf8_lossy(&bytes);
            let parts =
                whole.split_once(' ').and_then(|(time, text)| Some((time.parse().ok()?, text)));
            if let Some((time, text)) = parts.filter(|&(time, _)| Some(time) > shown) {
                let text = text.trim_end_matches(['\r', '\n']).into();
                let _ = news.send(News::Line(Line {
                    time,
                    seat: seat.clone(),
                    pod: pod.clone(),
                    text,
                }));
            }
            bytes.clear();
        }
        anyhow::Ok(())
    };
    if let (Err(error), false) = (read.await, params.follow) {
        eprintln!("shoal: cannot read the log of {pod}: {error:#}");
    }
    let _ = news.send(News::Closed(pod, has_stopped));
}
