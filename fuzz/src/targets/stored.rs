//! Checkpoints, and the safetensors files in them.

use std::fs;

use serde_json::{Map, Value, json};
use shoal_federated::fuzzing as federated;
use shoal_storage::{Archive, Bundle, Bytes, Dtype, Entry, Snapshot, Tensor, export};

use super::rewrite;
use crate::{Damage, Target};

/// Damages the header within a file that is otherwise sound, and then the file.
fn safetensors(file: &[u8], damage: Damage<'_>) -> Bytes {
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let mut header = damage(header);
    header.resize(header.len().next_multiple_of(8), b' ');
    damage(&[&(header.len() as u64).to_le_bytes()[..], &header, data].concat()).into()
}

fn state() -> Bytes {
    let tensor = |dtype, shape| Tensor { dtype, shape, data: vec![1; 8].into() };
    let tensors = [
        ("model.a".into(), tensor(Dtype::F32, vec![1, 2])),
        ("state.b".into(), tensor(Dtype::U8, vec![8])),
    ];
    let text = [(export::ALIASES.into(), json!({"model.c": "model.a"}).to_string())];
    Bundle { text: text.into(), tensors: tensors.into() }.into_parts().unwrap().concat().into()
}

fn snapshot(uri: String, name: &str, file: Bytes) -> Snapshot {
    Snapshot {
        saved: shoal_core::Saved { number: 1, step: 1, uri },
        files: [(name.into(), file)].into(),
    }
}

pub fn bundle() -> Target {
    let valid = state();
    Box::new(move |damage| {
        let file = safetensors(&valid, damage);
        export::files(&snapshot(String::new(), Snapshot::STATE[0], file.clone())).is_ok()
            && Bundle::parse(&file).and_then(Bundle::into_parts).is_ok()
    })
}

/// A manifest is damaged both before it gets its checksum and after.
pub fn checkpoint() -> Target {
    let folder = tempfile::tempdir().unwrap();
    let archive = Archive::new(folder.path().to_str().unwrap(), &<_>::default());
    let saved = archive.save(1, &[(Snapshot::STATE[0].into(), state())].into(), 1).unwrap();
    let path = format!("{}/manifest.json", saved.uri);
    let valid = fs::read(&path).unwrap();
    Box::new(move |damage| {
        let (_kept, mut manifest) = (&folder, damage(&valid));
        if let Ok(mut fields) = serde_json::from_slice::<Map<_, _>>(&manifest) {
            fields.remove("checksum");
            let mut fields = Value::Object(fields);
            fields.sort_all_objects();
            fields["checksum"] = json!(Entry::of(fields.to_string().as_bytes()))["xxh3_128"].take();
            manifest = fields.to_string().into();
        }
        rewrite(&path, &damage(&manifest));
        archive.newest(drop).is_ok_and(|found| found.is_some_and(|it| export::files(&it).is_ok()))
    })
}

/// The catalog has the checksum of the damaged rows, so that they are read.
pub fn tables() -> Target {
    const SAVED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../python/tests/tables-format-1");
    let catalog = fs::read(format!("{SAVED}/checkpoints/000001-step-3/tables.json")).unwrap();
    let mut catalog: Value = serde_json::from_slice(&catalog).unwrap();
    let name = format!("tables/{}", catalog["layers"][0]["parts"][0]["file"].as_str().unwrap());
    let (valid, folder) =
        (fs::read(format!("{SAVED}/{name}")).unwrap(), tempfile::tempdir().unwrap());
    let (path, uri) = (folder.path().join(name), folder.path().join("checkpoints/000001-step-3"));
    fs::create_dir_all(path.parent().unwrap()).and(fs::create_dir_all(&uri)).unwrap();
    Box::new(move |damage| {
        let rows = safetensors(&valid, damage);
        rewrite(&path, &rows);
        let part = catalog["layers"][0]["parts"][0].as_object_mut().unwrap();
        part.append(json!(Entry::of(&rows)).as_object_mut().unwrap());
        let catalog = damage(catalog.to_string().as_bytes()).into();
        let snapshot =
            snapshot(uri.display().to_string(), shoal_collective::COMPANION_FILE, catalog);
        let archive = Archive::new(folder.path().to_str().unwrap(), &<_>::default());
        shoal_embedding::export(&archive, &snapshot).is_ok()
    })
}

pub fn model() -> Target {
    let [valid, _] = federated::files();
    Box::new(move |damage| federated::take_model(&safetensors(&valid, damage)))
}

pub fn instance() -> Target {
    let [_, valid] = federated::files();
    Box::new(move |damage| federated::resume(&safetensors(&valid, damage)))
}
