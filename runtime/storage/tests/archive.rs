use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use shoal_storage::{Archive, Bundle, Bytes, Dtype, Error, Tensor, export, read_file};

fn archive(folder: &Path) -> Archive {
    Archive::new(folder.to_str().unwrap(), &<_>::default())
}

fn files(len: usize) -> BTreeMap<String, Bytes> {
    [("state.bin".into(), (0..len).map(|at| (at % 253) as u8).collect())].into()
}

fn newest(archive: &Archive) -> (Option<u64>, Vec<String>) {
    let mut passed_over = Vec::new();
    let found = archive.newest(|why| passed_over.push(why)).unwrap();
    (found.map(|snapshot| snapshot.saved.step), passed_over)
}

#[test]
fn files_of_any_size_come_back_from_a_folder_of_any_name() {
    let root = tempfile::tempdir().unwrap();
    let archive = archive(&root.path().join("a b%20#1?é$(x)"));
    assert_eq!(newest(&archive), (None, vec![]));
    for len in [0, 1, (32 << 20) + 5] {
        let saved = archive.save(7, &files(len), 1).unwrap();
        for archive in [&archive, &Archive::new(&saved.uri, &<_>::default())] {
            assert!(archive.newest(drop).unwrap().unwrap().files == files(len));
        }
    }
}

#[test]
fn many_files_come_back_under_their_own_names() {
    let root = tempfile::tempdir().unwrap();
    let archive = archive(root.path());
    let files = (0..70).map(|rank| (format!("local-{rank}"), vec![rank; 3].into())).collect();
    archive.save(1, &files, 1).unwrap();
    assert_eq!(archive.newest(drop).unwrap().unwrap().files, files);
}

#[test]
fn a_file_of_any_name_is_read() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("modèle [v2] ~50%.safetensors");
    fs::write(&path, "weights").unwrap();
    assert_eq!(read_file(path.to_str().unwrap(), &<_>::default()).unwrap(), "weights");
}

#[test]
fn a_change_to_any_byte_is_found() {
    let root = tempfile::tempdir().unwrap();
    let archive = archive(root.path());
    archive.save(1, &files(9), 2).unwrap();
    let uri = archive.save(2, &files(9), 2).unwrap().uri;
    for path in ["manifest.json", "state.bin"].map(|name| Path::new(&uri).join(name)) {
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut altered = whole.clone();
            altered[at] ^= 1;
            fs::write(&path, altered).unwrap();
            let (step, passed_over) = newest(&archive);
            assert!(step == Some(1) && passed_over[0].contains(&uri), "byte {at} of {path:?}");
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn unfinished_and_damaged_snapshots_take_no_good_ones_place() {
    let root = tempfile::tempdir().unwrap();
    let archive = archive(root.path());
    let [good, cut, unfinished] =
        [1, 2, 3].map(|step| archive.save(step, &files(9), 3).unwrap().uri);
    fs::write(format!("{cut}/state.bin"), "").unwrap();
    fs::remove_file(format!("{unfinished}/manifest.json")).unwrap();
    assert_eq!(newest(&archive).0, Some(1));
    let new = archive.save(2, &files(9), 2).unwrap().uri;
    assert!(Path::new(&good).exists() && !Path::new(&unfinished).exists());

    [good, new].iter().for_each(|uri| fs::remove_file(format!("{uri}/state.bin")).unwrap());
    assert!(
        matches!(archive.newest(drop), Err(Error::Damaged(_))),
        "starting afresh would lose the job"
    );
}

/// Every later release must open this folder. A new format gets a new one beside it.
#[test]
fn a_snapshot_of_format_1_opens_and_exports() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    let snapshot = archive(&folder).newest(drop).unwrap().unwrap();
    let [("model.safetensors", parts)] = &export::files(&snapshot).unwrap()[..] else { panic!() };
    let data = [1f32, 2.0].map(f32::to_le_bytes).concat().into();
    let tensor = Tensor { dtype: Dtype::F32, shape: vec![2], data };
    let tensors = Bundle::parse(&parts.concat().into()).unwrap().tensors;
    assert_eq!(tensors, ["tied", "weight"].map(|name| (name.into(), tensor.clone())).into());
}
