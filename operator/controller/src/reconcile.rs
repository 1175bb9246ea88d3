//! One job: observe, plan, apply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use kube::runtime::reflector::ObjectRef;
use shoal_crds::{Phase, TrainingJob};
use shoal_plan::{PROGRESS_EVERY, Plan, Seen};

use crate::apply::{Error, PODS_A_TURN, Writer};
use crate::controller::Operator;

/// How long after a refusal or an error the next try comes.
const RETRY: Duration = Duration::from_secs(3);

pub async fn reconcile(job: Arc<TrainingJob>, operator: Arc<Operator>) -> Result<Action, Error> {
    let scope = operator.scope_of(&job);
    let _ = scope.pods.subscribe().wait_for(|pods| pods.listed).await;
    let started = Instant::now();
    let uid = job.uid().unwrap_or_default();
    let key = crate::pods::key(&job.namespace().unwrap_or_default(), &uid);
    let writer = Writer { uid, key, job: &job, operator: &operator, scope };
    let outcome = run(&writer).await;
    if let Err(error) = &outcome {
        tracing::warn!(job = %ObjectRef::from_obj(&*job), %error, "reconciling failed");
        writer.publish(&operator.repeats, true, "ReconcileFailed", error.to_string()).await;
    }
    let result = if outcome.is_ok() { "ok" } else { "error" };
    operator
        .metrics
        .reconcile_seconds
        .with_label_values(&[result])
        .observe(started.elapsed().as_secs_f64());
    outcome
}

pub fn retry(_: Arc<TrainingJob>, _: &Error, _: Arc<Operator>) -> Action {
    Action::requeue(RETRY)
}

async fn run(writer: &Writer<'_>) -> Result<Action, Error> {
    let (job, mut plan) = (writer.job, make_plan(writer));
    let until = |time: Timestamp| {
        Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default()
    };
    if plan.end_of_life.map(until) == Some(Duration::ZERO) {
        return writer.delete_job().await.map(|()| Action::await_change());
    }
    // A job's first pods bring all that they need with them.
    let is_changed = job
        .status
        .as_ref()
        .is_some_and(|it| Some(it.observed_generation) != job.metadata.generation);
    if is_changed && plan.create.is_empty() && !plan.status.phase.is_final() {
        writer.furnish().await.map_err(Error::from)?;
    }
    if !(plan.create.is_empty() && plan.delete.is_empty() && plan.stop.is_empty()) {
        [&mut plan.delete, &mut plan.stop].into_iter().for_each(|pods| pods.truncate(PODS_A_TURN));
        let ((), cleared) = tokio::join!(writer.create(&plan.create), writer.clear(&plan));
        cleared?;
        plan = make_plan(writer);
    }
    let has_more = !(plan.create.is_empty() && plan.delete.is_empty() && plan.stop.is_empty());
    let wake = match plan.status.phase {
        _ if has_more => Some(Duration::ZERO),
        Phase::Succeeded | Phase::Failed => plan.end_of_life.map(until),
        Phase::Suspended if job.spec.suspend => None,
        _ => Some(PROGRESS_EVERY),
    };
    writer.write_status(plan).await?;
    // kube's timers reach about two years.
    Ok(wake.map_or_else(Action::await_change, |wait| {
        Action::requeue(wait.min(Duration::from_secs(86_400)))
    }))
}

fn make_plan(Writer { job, uid, key, operator, scope }: &Writer<'_>) -> Plan {
    let (pods, now) = (scope.pods.borrow().of(key), Timestamp::now());
    let control = if shoal_plan::needs_control(job, &pods) {
        let (triggers, reference) = (scope.triggers.clone(), ObjectRef::from_obj(*job));
        let changed = move || triggers.send(&reference);
        operator.plane.attend(uid, shoal_plan::roster(job, &pods, now), changed).view()
    } else {
        if operator.plane.forget(uid) {
            operator.untidy.notify_one();
        }
        Err(None)
    };
    let refusal = operator.refusals.lock().get(uid).cloned();
    let refusal = refusal.filter(|(_, when)| when.elapsed() < RETRY).map(|(why, _)| why);
    shoal_plan::plan(
        job,
        &Seen { pods: &pods, control, refusal, image: Some(&operator.site.image), now },
    )
}
