//! Files that users give Shoal.

use std::io::Write;

use shoal_crds::manifest;
use shoal_federated::{Credentials, Issuer, Safeguards};
use shoal_transport::Key;
use shoal_workloads::data::Table;

use super::rewrite;
use crate::{Damage, Target};

pub fn credentials() -> Target {
    let issuer = Issuer::derive("uid", |purpose| Key::PUBLIC.derive(purpose));
    let masking = Some(Safeguards { least_updates: 3, neighbours: Some(2) });
    let valid = issuer.enroll("north", "https://localhost", masking).expose();
    let file = tempfile::NamedTempFile::new().unwrap();
    Box::new(move |damage| {
        rewrite(&file, &damage(valid.as_bytes()));
        Credentials::read(file.path()).is_ok()
    })
}

pub fn idx() -> Target {
    let array = |kind: u8, shape: &[u32], bytes: usize| {
        let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
        Vec::from_iter(
            [0, 0, kind, shape.len() as u8].into_iter().chain(sizes).chain(vec![1; bytes]),
        )
    };
    let (images, labels) = (array(0x0d, &[3, 2, 1], 24), array(0x08, &[3], 3));
    let folder = tempfile::tempdir().unwrap();
    Box::new(move |damage| {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        packed.write_all(&damage(&labels)).unwrap();
        rewrite(folder.path().join("labels"), &damage(&packed.finish().unwrap()));
        rewrite(folder.path().join("images"), &damage(&images));
        Table::read(&folder.path().join("images"), None).map(Table::hold_out).is_ok()
    })
}

pub fn csv() -> Target {
    let file = tempfile::NamedTempFile::new().unwrap();
    Box::new(move |damage| {
        let mut write = |text: &str| {
            rewrite(&file, &damage(text.as_bytes()));
            file.path()
        };
        let mut are_read = [
            "a,b,label\n1.5,60,cat\n-2,1e3,\"dog\"\n3,4,cat\n",
            "Pets\r\n\r\n;class;a;\r\n0;cat;1,5;\r\n1;dog;2;\r\n2;cat;3;\r\n",
            "0 1 2 3 4\n5 6  7 8 a\n9 8  7 6 b\n5 4  3 2 a\n",
        ]
        .into_iter()
        .map(|text| Table::read(write(text), None).map(Table::hold_out).is_ok());
        are_read.all(|it| it) && {
            let ratings = write("userId,item,rating\n7,a,4.5\n8,b,1\n9,a,2\n");
            Table::read_columns(ratings, "user*|1", &["rating*|3".into()]).is_ok()
        }
    })
}

/// Damages a manifest as it is written, and then, if that left it as it was, field by field.
fn yaml(valid: &str, damage: Damage<'_>) -> String {
    let text = damage(valid.as_bytes());
    let fields = manifest::documents(valid).unwrap()[0].to_string();
    String::from_utf8_lossy(&if text == valid.as_bytes() {
        damage(fields.as_bytes())
    } else {
        text
    })
    .into()
}

pub fn manifests() -> Target {
    let valid = [
        include_str!("../../../examples/ratings.yaml"),
        include_str!("../../../examples/federated.yaml"),
    ];
    Box::new(move |damage| {
        let texts = valid.map(|text| yaml(text, damage));
        // The rules are slow to check, so one that is undamaged is left out if the other is not.
        let is_damaged = |at: &usize| {
            manifest::documents(&texts[*at]).ok() != manifest::documents(valid[*at]).ok()
        };
        let read = manifest::parse(&texts[(0..2).find(is_damaged).unwrap_or(0)]);
        read.is_ok_and(|it| it.jobs.iter().all(|job| shoal_plan::template_mistake(job).is_none()))
    })
}

pub fn pytorch_job() -> Target {
    const VALID: &str = r#"
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: bert, labels: {team: nlp}}
spec:
  nprocPerNode: "4"
  runPolicy: {backoffLimit: 6, schedulingPolicy: {queue: gpus}}
  pytorchReplicaSpecs:
    Master:
      template: {spec: {containers: [{name: pytorch, image: a, command: [torchrun, a.py]}]}}
    Worker:
      replicas: 3
      restartPolicy: ExitCode
      template:
        spec:
          containers:
            - name: pytorch
              image: a
              command: [sh, -c]
              args: ['torchrun --rdzv-id="$A" --nnodes 4 --node_rank "$RANK" a.py']
"#;
    Box::new(|damage| {
        let converted = shoal::convert(&yaml(VALID, damage), &[], drop);
        converted
            .map(|text| manifest::documents(&text).expect("what is written can be read"))
            .is_ok()
    })
}
