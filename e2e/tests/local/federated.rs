//! FLInstances, with clients that the Python library would not let a program be.

use std::fs;

use serde_json::{Value, json};
use shoal_e2e::local::Run;
use shoal_federated::messages::{Instruction, Message, Refusal, Scalars, encode};
use shoal_federated::{Client, Credentials, Error, Issuer, Kind, Link, Safeguards, Weights};
use shoal_storage::{Dtype, Tensor};

/// With a maker of credentials.
fn start(spec: Value, masking: Option<Safeguards>) -> (Run, impl Fn(&str) -> Credentials) {
    let folder = tempfile::tempdir().unwrap();
    let manifest = json!({"apiVersion": "shoal.dev/v1alpha1", "kind": "FLInstance", "metadata": {"name": "fl"}, "spec": spec});
    fs::write(folder.path().join("fl.json"), manifest.to_string()).unwrap();
    let run = Run::start_in(folder, ["fl.json"]);
    run.await_status("its servers", |status| status["phase"] == "Running");
    let keys: Value =
        serde_json::from_slice(&fs::read(run.path().join(".shoal/fl/latest/keys.json")).unwrap())
            .unwrap();
    let issuer: Issuer = serde_json::from_value(keys["issuer"].clone()).unwrap();
    (run, move |name: &str| {
        issuer.enroll(name, &format!("https://127.0.0.1:{}", keys["port"]), masking)
    })
}

fn weights(values: &[f32]) -> Weights {
    let data = bytemuck::cast_slice(values).to_vec().into();
    Weights {
        tensors: [("w".into(), Tensor { dtype: Dtype::F32, shape: vec![values.len()], data })]
            .into(),
        ..Weights::default()
    }
}

/// Answers each task with `values`, unless it has no samples, and returns the final model.
fn take_part(credentials: Credentials, values: &[f32], samples: u64) -> Result<Vec<f32>, Error> {
    let mut client = Client::new(credentials, Some(weights(&vec![0.5; values.len()])))?;
    while let Some(task) = client.next_task()? {
        if task.kind == Kind::Final {
            return Ok(bytemuck::pod_collect_to_vec(&task.weights.tensors["w"].data));
        } else if samples > 0 {
            client.submit(&weights(values), samples, &<_>::default())?;
        }
    }
    unreachable!()
}

#[test]
fn a_thousand_clients_of_very_unequal_weights_are_masked_and_a_tenth_drop_out() {
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: most, maximum: most },
    )
    .unwrap();
    let cohort = json!({"size": 1000, "joinWindowSeconds": 600, "maskingWindowSeconds": 600});
    let safeguards = Safeguards { least_updates: 800, neighbours: None };
    let (mut run, enroll) =
        start(json!({"iterations": 1, "servers": 2, "cohort": cohort}), Some(safeguards));
    let values = |number: u32| [number as f32 / 999.0, -1.0, 1e-3 * (number % 7) as f32];
    let samples = |number: u32| if number.is_multiple_of(10) { 0 } else { 6u64.pow(number % 10) };
    let clients = Vec::from_iter((0..1000).map(|number| {
        let credentials = enroll(&number.to_string());
        std::thread::spawn(move || {
            take_part(credentials, &values(number), samples(number)).unwrap()
        })
    }));
    assert_eq!(run.succeeds()["updates"], 900);
    let total = |each: &dyn Fn(u32) -> f64| {
        (0..1000).map(|number| samples(number) as f64 * each(number)).sum::<f64>()
    };
    let means = [0, 1, 2].map(|at| total(&|number| values(number)[at].into()) / total(&|_| 1.0));
    for client in clients {
        assert!(
            client
                .join()
                .unwrap()
                .into_iter()
                .zip(means)
                .all(|(got, mean)| (f64::from(got) - mean).abs() < 1e-6)
        );
    }
}

#[test]
fn uploads_that_are_wrong_are_refused_with_the_reason_and_never_reach_the_model() {
    let spec =
        json!({"iterations": 1, "cohort": {"size": 2}, "secureAggregation": {"enabled": false}});
    let (mut run, enroll) = start(spec, None);
    let mut wary = enroll("wary");
    wary.masking = Some(Safeguards { least_updates: 3, neighbours: None });
    assert!(
        take_part(wary, &[0.0; 2], 1)
            .unwrap_err()
            .to_string()
            .contains("not as this client was enrolled")
    );
    run.shoal("revoke fl --local --client wary").unwrap();
    shoal_e2e::until("the revocation", || {
        Link::new(&enroll("wary")).unwrap().get("hello/").is_err()
    });

    let (link, outsider) =
        (Link::new(&enroll("raw")).unwrap(), Link::new(&enroll("owner")).unwrap());
    let Ok(Instruction::Invite(terms)) =
        link.say(0, &Message::Wait { can_seed: false, was_put_off: false })
    else {
        panic!()
    };
    let (honest, (go, may_go)) = (enroll("honest"), std::sync::mpsc::channel());
    let honest = std::thread::spawn(move || {
        let mut client = Client::new(honest, None).unwrap();
        client.next_task().unwrap();
        may_go.recv().unwrap();
        assert!(client.submit(&weights(&[1.5, 1.5]), 1, &<_>::default()).unwrap());
        client.next_task().unwrap().unwrap().weights
    });
    while !matches!(link.say(terms.attempt, &Message::Join(None)).unwrap(), Instruction::Work(_)) {}

    let body = |values: &[f32], weight: u64| {
        let scalars = ["\0weight", "\0divisor", "\0samples"]
            .map(|name| (name.into(), [0, 0, 0, 0, weight, 0, 0, 0]));
        [bytemuck::cast_slice(values), &encode(&Scalars::from(scalars))[..]].concat()
    };
    let (path, right) = (format!("update/{}", terms.attempt), body(&[3.0, -1.0], 1));
    for (link, path, body, words) in [
        (&link, &*path, body(&[f32::NAN, 0.0], 1), "not finite"),
        (&link, &path, body(&[1.0, 1.0], u64::MAX), "weight that cannot be right"),
        (&link, &path, body(&[1.0; 3], 1), "the model's shape"),
        (&link, &path, right[..right.len() / 2].into(), "the model's shape"),
        (&link, &path, body(&[1.0; 5000], 1), "bytes, and not 8 to"),
        (&link, "update/1", right.clone(), "that attempt is over"),
        (&link, "model/0", right.clone(), "that attempt is over"),
        (&outsider, &path, right.clone(), "not in the cohort"),
    ] {
        let why = link.put(path, body.into()).unwrap_err().to_string();
        assert!(why.contains(words), "{why}");
    }
    let port = enroll("any").url.rsplit(':').next().unwrap().parse().unwrap();
    shoal_e2e::GARBAGE.into_iter().for_each(|garbage| shoal_e2e::send_garbage(port, garbage));
    link.put(&path, right.clone().into()).unwrap();
    assert!(matches!(link.put(&path, right.into()), Err(Error::Refused(Refusal::Repeated))));
    go.send(()).unwrap();
    assert_eq!(honest.join().unwrap(), weights(&[2.25, 0.25]));
    [link, outsider].iter().for_each(|link| link.mention(&Message::Goodbye));
    assert_eq!(run.succeeds()["failedIterations"], 0);
}
